//! gRPC calls over one HTTP/2 connection.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, Request};
use percent_encoding::percent_decode;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

use crate::{Error, Result};

const LONGEST_ANSWER: usize = 4 << 20;
const WINDOW: u32 = 1 << 20;
const LONGEST_HEADERS: u32 = 16 << 10;
/// A flag for compression, and the message's length.
const FRAME_HEADER: usize = 5;

pub struct Channel {
    sender: h2::client::SendRequest<Bytes>,
    driver: AbortHandle,
}

impl Channel {
    pub async fn open(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Self> {
        let handshake = h2::client::Builder::new()
            .max_header_list_size(LONGEST_HEADERS)
            .initial_window_size(WINDOW)
            .initial_connection_window_size(2 * WINDOW)
            .handshake(stream);
        let (sender, connection) = handshake.await.map_err(Error::unreachable)?;
        Ok(Self { sender, driver: tokio::spawn(connection).abort_handle() })
    }

    /// `method` is a service of the package `etcdserverpb`, a slash, and one of its methods.
    pub async fn call<Answer: Message + Default>(&self, method: &str, message: &impl Message) -> Result<Answer> {
        self.call_in("etcdserverpb", method, message).await
    }

    /// The same for another package.
    pub async fn call_in<Answer: Message + Default>(
        &self,
        package: &str,
        method: &str,
        message: &impl Message,
    ) -> Result<Answer> {
        let (response, _) = self.send(package, method, message, true).await?;
        let (head, mut body) = response.await.map_err(Error::unreachable)?.into_parts();
        let mut answer = Vec::new();
        while let Some(chunk) = body.data().await.transpose().map_err(Error::unreachable)? {
            if answer.len() + chunk.len() > LONGEST_ANSWER {
                return Err(Error::TooLong);
            }
            answer.extend_from_slice(&chunk);
            body.flow_control().release_capacity(chunk.len()).map_err(Error::unreachable)?;
        }
        // A refusal may come as headers alone.
        verdict(&body.trailers().await.map_err(Error::unreachable)?.unwrap_or(head.headers))?;
        Answer::decode(answer.get(FRAME_HEADER..).unwrap_or_default()).map_err(Error::unreachable)
    }

    /// For a method of `etcdserverpb` that goes on answering.
    pub async fn subscribe(&self, method: &str, message: &impl Message) -> Result<Answers> {
        let (response, requests) = self.send("etcdserverpb", method, message, false).await?;
        let (head, body) = response.await.map_err(Error::unreachable)?.into_parts();
        Ok(Answers { _requests: requests, headers: head.headers, body, unread: BytesMut::new() })
    }

    async fn send(
        &self,
        package: &str,
        method: &str,
        message: &impl Message,
        is_last: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>)> {
        let request = Request::post(format!("https://etcd/{package}.{method}"));
        let request = request.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").body(());
        let request = request.map_err(Error::unreachable)?;
        let mut sender = self.sender.clone().ready().await.map_err(Error::unreachable)?;
        let (response, mut stream) = sender.send_request(request, false).map_err(Error::unreachable)?;
        stream.send_data(frame(message)?, is_last).map_err(Error::unreachable)?;
        Ok((response, stream))
    }
}

pub struct Answers {
    /// The call lasts while this is open.
    _requests: SendStream<Bytes>,
    headers: HeaderMap,
    body: RecvStream,
    unread: BytesMut,
}

impl Answers {
    /// It has no deadline, and loses nothing if it is dropped before its end.
    pub async fn next<Answer: Message + Default>(&mut self) -> Result<Answer> {
        loop {
            if let Some([_, length @ ..]) = self.unread.first_chunk::<FRAME_HEADER>() {
                let length = usize::try_from(u32::from_be_bytes(*length)).unwrap_or(usize::MAX);
                if length > LONGEST_ANSWER {
                    return Err(Error::TooLong);
                } else if self.unread.len() >= FRAME_HEADER + length {
                    self.unread.advance(FRAME_HEADER);
                    return Answer::decode(self.unread.split_to(length)).map_err(Error::unreachable);
                }
            }
            let Some(chunk) = self.body.data().await.transpose().map_err(Error::unreachable)? else {
                verdict(self.body.trailers().await.map_err(Error::unreachable)?.as_ref().unwrap_or(&self.headers))?;
                return Err(Error::Unreachable("it has ended the call".into()));
            };
            self.unread.extend_from_slice(&chunk);
            self.body.flow_control().release_capacity(chunk.len()).map_err(Error::unreachable)?;
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

fn frame(message: &impl Message) -> Result<Bytes> {
    let message = message.encode_to_vec();
    let mut frame = BytesMut::with_capacity(FRAME_HEADER + message.len());
    frame.put_u8(0);
    frame.put_u32(message.len().try_into().map_err(Error::unreachable)?);
    frame.put_slice(&message);
    Ok(frame.freeze())
}

fn verdict(trailers: &HeaderMap) -> Result<()> {
    let message = trailers.get("grpc-message").map(|text| percent_decode(text.as_bytes()).decode_utf8_lossy());
    match trailers.get("grpc-status") {
        Some(status) if status == "0" => Ok(()),
        Some(_) => Err(Error::Refused(message.unwrap_or_default().into_owned())),
        None => Err(Error::Unreachable("it does not answer in gRPC".into())),
    }
}
