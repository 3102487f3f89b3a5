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
