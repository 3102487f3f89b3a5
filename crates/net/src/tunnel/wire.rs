//! What both ends of the tunnel agree on.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const VERSION: u32 = 1;
const LONGEST_MESSAGE: u16 = 16 * 1024;

/// The most that a stalled stream holds at its receiver.
pub const STREAM_WINDOW: u32 = 512 * 1024;
pub const MOST_STREAMS: u32 = 2048;
/// Room for every stream to stall, with as much again for credit that is yet to be returned.
pub const CONNECTION_WINDOW: u32 = MOST_STREAMS * STREAM_WINDOW * 2 - 1;
/// Large, because each frame costs system calls and wake-ups.
pub const LARGEST_FRAME: u32 = 128 * 1024;
/// For the bookkeeping of small frames between their arrival and their stream's next turn.
pub const SMALL_FRAME_BUDGET: usize = 16 * 1024 * 1024;
pub const LONGEST_HEADERS: u32 = 4096;
/// rustls reads a few kilobytes at a time, which without this would each be a system call.
pub const READ_BUFFER: usize = 64 * 1024;
/// Lets a whole frame leave in one system call.
pub const WRITE_BUFFER: usize = LARGEST_FRAME as usize + 4096;
/// How long frames of a stream that was reset are expected. Later ones count as errors, and enough end the session.
pub const RESET_MEMORY: Duration = Duration::from_secs(30);

/// On a CONNECT: the target is the agent's own machine.
pub const OWN_MACHINE_HEADER: &str = "berth-own-machine";
/// On a refused CONNECT: why.
pub const CAUSE_HEADER: &str = "berth-cause";

/// The agent's first message. Not `Debug`, since it holds the token.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    #[serde(default)]
    pub token: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Answer {
    Welcome { replica: String },
    Refused { cause: String },
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let length = u16::try_from(json.len()).ok().filter(|length| *length <= LONGEST_MESSAGE).ok_or_else(too_long)?;
    stream.write_all(&[&length.to_be_bytes()[..], &json].concat()).await?;
    stream.flush().await
}

pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let length = stream.read_u16().await?;
    if length > LONGEST_MESSAGE {
        return Err(too_long());
    }
    let mut json = vec![0; length.into()];
    stream.read_exact(&mut json).await?;
    // The parser's own message could quote the token.
    serde_json::from_slice(&json).map_err(|_| io::Error::other("the peer does not speak Berth's tunnel protocol"))
}

fn too_long() -> io::Error {
    io::Error::other(format!("a tunnel greeting may have at most {LONGEST_MESSAGE} bytes"))
}

/// Text from elsewhere, made fit for a header, a status line or a log.
pub fn one_line(text: &str) -> String {
    text.chars().take(400).map(|c| if c.is_ascii_graphic() { c } else { ' ' }).collect()
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_message_arrives_whole_or_not_at_all(cause: String, cut: usize) {
            let (sent, mut bytes) = (Answer::Refused { cause }, Vec::new());
            block_on(send(&mut bytes, &sent)).unwrap();
            prop_assert!(block_on(receive::<Answer>(&mut &bytes[..cut % bytes.len()])).is_err());
            prop_assert_eq!(block_on(receive::<Answer>(&mut &bytes[..])).unwrap(), sent);
        }

        #[test]
        fn noise_is_no_greeting(bytes: Vec<u8>) {
            prop_assert!(block_on(receive::<Greeting>(&mut &bytes[..])).is_err());
        }
    }
}
