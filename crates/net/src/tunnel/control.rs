//! The stream that lasts as long as a session. Each end writes a line every few seconds: the server its list of
//! replicas, the agent an empty one.
//!
//! A session is dead when no bytes of any stream arrive. Pings would not do: on a slow, busy link their answers wait
//! behind data for longer than a dead link should go unnoticed.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::io::InspectReader;

const BEAT: Duration = Duration::from_secs(2);
const MOST_MISSED_BEATS: u32 = 4;
const MOST_REPLICAS: usize = 64;
const LONGEST_ID: usize = 16;
const LONGEST_LINE: usize = MOST_REPLICAS * (LONGEST_ID + 1);

/// The ids of replicas.
pub type Replicas = BTreeSet<String>;

/// The same link, and a future that ends when it falls silent.
pub fn watch_link(
    link: impl AsyncRead + AsyncWrite + Unpin,
) -> (impl AsyncRead + AsyncWrite + Unpin, impl Future<Output = io::Error>) {
    let heard = Arc::new(AtomicBool::new(false));
    let flag = heard.clone();
    let silence = async move {
        // Beats are counted, and not time, so that a pause of this process is not blamed on the link.
        let mut missed = 0;
        while missed < MOST_MISSED_BEATS {
            sleep(BEAT).await;
            missed = if heard.swap(false, Ordering::Relaxed) { 0 } else { missed + 1 };
        }
        io::Error::new(io::ErrorKind::TimedOut, format!("nothing arrived for {:?}", BEAT * MOST_MISSED_BEATS))
    };
    (InspectReader::new(link, move |_| flag.store(true, Ordering::Relaxed)), silence)
}

/// Sends `ours` at every beat and every change, and hands each list of the peer's to `learn`.
pub async fn converse(
    (outgoing, incoming): (SendStream<Bytes>, RecvStream),
    ours: watch::Receiver<Replicas>,
    learn: impl Fn(Replicas),
) -> io::Result<()> {
    tokio::select! {
        result = tell(outgoing, ours) => result,
        result = listen(incoming, learn) => result,
    }
}

async fn tell(mut stream: SendStream<Bytes>, mut replicas: watch::Receiver<Replicas>) -> io::Result<()> {
    loop {
        let line = encode(&replicas.borrow_and_update());
        // Lines that the peer does not take are skipped, since the next one says it all.
        stream.reserve_capacity(line.len());
        if stream.capacity() >= line.len() {
            stream.send_data(line.into(), false).map_err(io::Error::other)?;
        }
        timeout(BEAT, replicas.changed()).await.unwrap_or(Ok(())).map_err(io::Error::other)?;
    }
}

async fn listen(mut stream: RecvStream, learn: impl Fn(Replicas)) -> io::Result<()> {
    let mut line = Vec::new();
    while let Some(frame) = stream.data().await {
        let frame = frame.map_err(io::Error::other)?;
        decode(&mut line, &frame, &learn)?;
        stream.flow_control().release_capacity(frame.len()).map_err(io::Error::other)?;
    }
    Ok(())
}

fn encode(ids: &Replicas) -> String {
    ids.iter().map(String::as_str).filter(|id| is_id(id)).take(MOST_REPLICAS).collect::<Vec<_>>().join(",") + "\n"
}

/// `line` keeps what is not yet a whole line.
pub fn decode(line: &mut Vec<u8>, bytes: &[u8], mut learn: impl FnMut(Replicas)) -> io::Result<()> {
    for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
        line.extend(piece);
        if line.len() > LONGEST_LINE {
            return Err(io::Error::other("the list of replicas is too long"));
        }
        if let Some(list) = String::from_utf8_lossy(line).strip_suffix('\n') {
            learn(list.split(',').filter(|id| is_id(id)).take(MOST_REPLICAS).map(str::to_owned).collect());
            line.clear();
        }
    }
    Ok(())
}

/// An id becomes part of a DNS label.
fn is_id(id: &str) -> bool {
    (1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_ids_arrive_however_lines_are_cut(lists in vec(btree_set("[a-c,.\n]{0,3}", 0..9), 0..4), size in 1..40usize) {
            let (text, mut line, mut learnt) = (lists.iter().map(encode).collect::<String>(), Vec::new(), Vec::new());
            for frame in text.as_bytes().chunks(size) {
                decode(&mut line, frame, |list| learnt.push(list)).unwrap();
            }
            let ids = lists.into_iter().map(|list| list.into_iter().filter(|id| is_id(id)).collect::<Replicas>());
            prop_assert_eq!(learnt, ids.collect::<Vec<_>>());
        }
    }

    #[test]
    fn the_longest_list_fits_and_an_endless_one_does_not() {
        let (ids, mut learnt) = ((0..100).map(|n| format!("{n:016}")).collect(), 0);
        decode(&mut Vec::new(), encode(&ids).as_bytes(), |list| learnt = list.len()).unwrap();
        assert_eq!(learnt, MOST_REPLICAS);
        assert!(decode(&mut Vec::new(), &[b'a'; LONGEST_LINE + 1], drop).is_err());
    }
}
