//! The head of an HTTP/1 CONNECT exchange, after which the connection carries something else.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

const LONGEST: usize = 8192;
pub(crate) const MOST_HEADERS: usize = 64;

/// Reads at least up to the empty line. Neither side may send more until the exchange is over: see [`check`].
pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(256);
    loop {
        let searched = head.len().saturating_sub(3);
        if stream.take((LONGEST - head.len()) as u64).read_buf(&mut head).await? == 0 {
            return Err(io::Error::other(format!("the HTTP head was cut short or is longer than {LONGEST} bytes")));
        }
        if head[searched..].windows(4).any(|window| window == b"\r\n\r\n") {
            return Ok(head);
        }
    }
}

/// Fails unless the parser took exactly `head`.
pub(crate) fn check(parsed: httparse::Result<usize>, head: &[u8]) -> io::Result<()> {
    match parsed.map_err(|error| io::Error::other(format!("malformed HTTP: {error}")))? {
        httparse::Status::Complete(length) if length == head.len() => Ok(()),
        _ => Err(io::Error::other("data came before the CONNECT exchange was over")),
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn check_response(head: &[u8]) -> io::Result<()> {
        check(httparse::Response::new(&mut [httparse::EMPTY_HEADER; MOST_HEADERS]).parse(head), head)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_head_is_read_whole_however_it_is_cut(headers in vec("[a-z]{1,9}: [ -~]{0,80}\r\n", 0..8), from_end in 1..20usize) {
            let head = format!("HTTP/1.1 200 OK\r\n{}\r\n", headers.concat()).into_bytes();
            let (mut front, back) = head.split_at(head.len() - from_end);
            prop_assert_eq!(&block_on(read(&mut front.chain(back))).unwrap(), &head);
            prop_assert!(check_response(&head).is_ok());
            prop_assert!(block_on(read(&mut front)).is_err());
        }

        #[test]
        fn bytes_after_the_head_are_refused_and_never_lost(early in vec(any::<u8>(), 1..400)) {
            let head = block_on(read(&mut &[&b"HTTP/1.1 200 OK\r\n\r\n"[..], &early].concat()[..])).unwrap();
            prop_assert!(check_response(&head).is_err());
        }

        #[test]
        fn an_endless_head_is_cut_off(start in "[a\n]{0,20}\r?", filler: u8) {
            let error = block_on(read(&mut start.as_bytes().chain(tokio::io::repeat(filler)))).unwrap_err();
            prop_assert!(error.to_string().contains("longer than"));
        }
    }
}
