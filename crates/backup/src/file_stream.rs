//! A file between a backup job and the command line, over a port-forward, which passes on no half-close.
//!
//! The backup job greets with one byte. The file goes in parts, each after its length, and ends with an empty one. Its
//! receiver answers that with one byte. A sender that has nothing for a while says so.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::roles::port;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const LONGEST_PART: usize = 256 << 10;
/// A receiver may wait so long for a worker, or for an etcd to make room.
const PATIENCE: Duration = Duration::from_mins(5);
/// In place of a length.
const STILL_AT_WORK: u32 = u32::MAX;

pub async fn answer() -> Result<TcpStream> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port::BACKUP_JOB)).await?;
    let (mut stream, _) = timeout(PATIENCE, listener.accept()).await.context("the command line did not come")??;
    stream.write_u8(1).await?;
    Ok(stream)
}

/// Whether a backup job is at the other end yet.
pub async fn is_answered(line: &mut (impl AsyncRead + Unpin)) -> bool {
    matches!(timeout(Duration::from_secs(10), line.read_u8()).await, Ok(Ok(1)))
}

async fn in_time<T>(work: impl Future<Output = std::io::Result<T>>) -> Result<T> {
    timeout(PATIENCE, work).await.context("the connection has stalled")?.context("the connection broke")
}

pub async fn send(
    line: &mut (impl AsyncRead + AsyncWrite + Unpin),
    file: impl Stream<Item = Result<Bytes>>,
) -> Result<()> {
    let mut file = std::pin::pin!(file);
    loop {
        let Ok(next) = timeout(PATIENCE / 10, file.try_next()).await else {
            in_time(line.write_u32(STILL_AT_WORK)).await?;
            in_time(line.flush()).await?;
            continue;
        };
        let Some(bytes) = next? else { break };
        for part in bytes.chunks(LONGEST_PART) {
            in_time(line.write_all(&[&u32::try_from(part.len())?.to_be_bytes(), part].concat())).await?;
        }
    }
    in_time(line.write_u32(0)).await?;
    in_time(line.flush()).await?;
    in_time(line.read_u8()).await.map(drop)
}

pub fn receive(line: impl AsyncRead + AsyncWrite + Unpin) -> impl Stream<Item = Result<Bytes>> {
    futures::stream::try_unfold(line, async |mut line| {
        let mut length = STILL_AT_WORK;
        while length == STILL_AT_WORK {
            length = in_time(line.read_u32()).await?;
        }
        let length = usize::try_from(length)?;
        ensure!(length <= LONGEST_PART, "a part is too long");
        if length == 0 {
            in_time(line.write_u8(1)).await?;
            in_time(line.flush()).await?;
            // Until the sender has heard it, and hangs up.
            let _ = timeout(Duration::from_secs(5), line.read_u8()).await;
            return Ok(None);
        }
        let mut part = vec![0; length];
        in_time(line.read_exact(&mut part)).await?;
        Ok(Some((part.into(), line)))
    })
}
