//! Joins a socket to an HTTP/2 stream.
//!
//! The socket is read only while the stream has credit, and credit is returned only for bytes that the socket took.
//! So a stalled reader stalls its own sender and nothing else. An idle stream holds no buffer.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::future::{Either, select};
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::io::poll_read_buf;

use super::wire::LARGEST_FRAME;
use crate::copy::LINGER;

const SMALL_READ: usize = 4096;
const LARGE_READ: usize = LARGEST_FRAME as usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Socket,
    Stream,
}

/// Once the side of the `api_server` has ended one direction, the other has [`LINGER`] to follow. So a target that
/// hangs cannot use up a session's streams.
pub async fn join(
    (reader, writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    mut outgoing: SendStream<Bytes>,
    mut incoming: RecvStream,
    api_server: Side,
) {
    let (sending, delivery) = (pin!(send(reader, &mut outgoing)), pin!(deliver(&mut incoming, writer)));
    match select(sending, delivery).await {
        Either::Left((ended, rest)) => finish(ended, rest, api_server).await,
        Either::Right((ended, rest)) => finish(ended, rest, api_server).await,
    }
}

async fn finish(ended_by: io::Result<Side>, rest: impl Future, api_server: Side) {
    match ended_by {
        Ok(side) if side == api_server => drop(timeout(LINGER, rest).await),
        Ok(_) => drop(rest.await),
        Err(_) => {}
    }
}

/// Returns the side that ended it. A reset is not an error here, so that what arrived before it is still delivered.
async fn send(mut reader: impl AsyncRead + Unpin, stream: &mut SendStream<Bytes>) -> io::Result<Side> {
    let mut size = SMALL_READ;
    loop {
        stream.reserve_capacity(LARGE_READ);
        let Some(chunk) = poll_fn(|context| poll_chunk(context, &mut reader, stream, size)).await? else {
            return Ok(Side::Stream);
        };
        size = if chunk.len() < SMALL_READ { SMALL_READ } else { LARGE_READ };
        let last = chunk.is_empty();
        if stream.send_data(chunk, last).is_err() {
            return Ok(Side::Stream);
        }
        if last {
            return Ok(Side::Socket);
        }
    }
}

/// Empty at the end of the socket, and `None` once the stream is gone.
fn poll_chunk(
    context: &mut Context<'_>,
    reader: &mut (impl AsyncRead + Unpin),
    stream: &mut SendStream<Bytes>,
    size: usize,
) -> Poll<io::Result<Option<Bytes>>> {
    if stream.poll_reset(context).is_ready() {
        return Poll::Ready(Ok(None));
    }
    while stream.capacity() == 0 {
        if !matches!(ready!(stream.poll_capacity(context)), Some(Ok(_))) {
            return Poll::Ready(Ok(None));
        }
    }
    let size = size.min(stream.capacity());
    let mut chunk = Vec::with_capacity(size);
    ready!(poll_read_buf(Pin::new(reader), context, &mut (&mut chunk).limit(size)))?;
    // Flow control counts the bytes of a queued chunk, not its allocation.
    if chunk.len() < size / 2 {
        chunk.shrink_to_fit();
    }
    Poll::Ready(Ok(Some(chunk.into())))
}

/// A failed write is not an error here, so that what the socket's peer sent before closing is still passed on.
async fn deliver(stream: &mut RecvStream, mut writer: impl AsyncWrite + Unpin) -> io::Result<Side> {
    let mut inbox = Inbox { stream, backlog: BytesMut::new(), end: None };
    if poll_fn(|context| inbox.poll_write(context, &mut writer)).await.is_err() {
        return Ok(Side::Socket);
    }
    inbox.end.transpose().map_err(io::Error::other)?;
    let _ = writer.shutdown().await;
    Ok(Side::Stream)
}

struct Inbox<'a> {
    stream: &'a mut RecvStream,
    /// What the socket has not taken. Frames are merged here, since many small ones would cost far more than their bytes.
    backlog: BytesMut,
    end: Option<Result<(), h2::Error>>,
}

impl Inbox<'_> {
    /// Ready when the stream has ended and all of it is written.
    fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        writer: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        if !self.backlog.is_empty() {
            write_some(context, writer, &mut self.backlog, self.stream)?;
            if self.backlog.is_empty() {
                self.backlog = BytesMut::new();
            }
        }
        while self.end.is_none() {
            match ready!(self.stream.poll_data(context)) {
                Some(Ok(mut frame)) => {
                    if self.backlog.is_empty() {
                        write_some(context, writer, &mut frame, self.stream)?;
                    }
                    self.backlog.extend_from_slice(&frame);
                }
                Some(Err(error)) => self.end = Some(Err(error)),
                None => self.end = Some(Ok(())),
            }
        }
        if self.backlog.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

/// Writes what the socket takes now, and returns as much credit to the sender.
fn write_some(
    context: &mut Context<'_>,
    writer: &mut (impl AsyncWrite + Unpin),
    bytes: &mut impl Buf,
    stream: &mut RecvStream,
) -> io::Result<()> {
    while bytes.has_remaining() {
        match Pin::new(&mut *writer).poll_write(context, bytes.chunk())? {
            Poll::Pending => break,
            Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
            Poll::Ready(written) => {
                bytes.advance(written);
                let _ = stream.flow_control().release_capacity(written);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, duplex, split};
    use tokio::task::yield_now;

    use super::*;

    const WINDOW: usize = 65_535;
    const SOCKET_BUFFER: usize = 1000;

    /// In memory, so that no kernel buffer hides what the two ends hold.
    #[tokio::test]
    async fn a_stalled_stream_holds_one_window_however_small_its_writes() {
        let (near, far) = duplex(4096);
        let ((mut source, sender), (receiver, mut sink)) = (duplex(SOCKET_BUFFER), duplex(SOCKET_BUFFER));
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(far).await.unwrap();
            let (request, mut respond) = connection.accept().await.unwrap().unwrap();
            let outgoing = respond.send_response(http::Response::new(()), false).unwrap();
            tokio::join!(connection.accept(), join(split(receiver), outgoing, request.into_body(), Side::Stream));
        });
        let (mut requests, connection) = h2::client::handshake(near).await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::connect("target:1").body(()).unwrap();
        let (response, outgoing) = requests.send_request(request, false).unwrap();
        tokio::spawn(join(split(sender), outgoing, response.await.unwrap().into_body(), Side::Socket));

        let mut written = 0;
        for _ in 0..WINDOW / 2 {
            written += source.write(&[7; 5]).now_or_never().map_or(0, Result::unwrap);
            yield_now().await;
        }
        assert!((WINDOW..=WINDOW + 3 * SOCKET_BUFFER).contains(&written), "{written}");
        timeout(6 * LINGER, sink.read_exact(&mut vec![0; written])).await.unwrap().unwrap();
    }
}
