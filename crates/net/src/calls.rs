//! HTTP over TLS, one call for each connection, from callers who may have a certificate.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, TryFutureExt, TryStreamExt};
use http::header::HOST;
use http::{Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::dial::Dialer;
use crate::pending::{self, PendingConnections};
use crate::quota::Quota;
use crate::socket;
use crate::tls::{Identity, TlsAcceptor};

/// Long enough for a large download over a slow line.
const CALL_DEADLINE: Duration = Duration::from_mins(15);
const MOST_HANDSHAKES: usize = 256;
/// Counted apart, so that strangers cannot crowd out those who are known.
const MOST_STRANGERS: usize = 256;
const MOST_FOR_A_CERTIFICATE: usize = 8;
const LONGEST_HEAD: usize = 8192;

pub struct Call {
    pub path: String,
    /// In DER form, and signed by the CA that the acceptor trusts.
    pub certificate: Option<Vec<u8>>,
    pub body: Bytes,
}

pub type Answer = Response<UnsyncBoxBody<Bytes, io::Error>>;

pub fn answer(status: StatusCode, text: impl Into<String>) -> Answer {
    let mut answer = Response::new(Full::from(text.into()).map_err(|never| match never {}).boxed_unsync());
    *answer.status_mut() = status;
    answer
}

pub fn streamed(parts: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Answer {
    Response::new(StreamBody::new(parts.map_ok(Frame::data)).boxed_unsync())
}

/// A body of more than `limit` bytes is refused.
pub async fn serve<F: Future<Output = Answer> + Send + 'static>(
    listener: TcpListener,
    tls: TlsAcceptor,
    limit: usize,
    handle: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
) -> Infallible {
    let rooms = Arc::new((
        PendingConnections::new(MOST_HANDSHAKES),
        PendingConnections::with_deadline(MOST_STRANGERS, CALL_DEADLINE),
        Quota::new(MOST_FOR_A_CERTIFICATE),
    ));
    loop {
        let ((stream, _), rooms, tls, handle) =
            (socket::accept(&listener).await, rooms.clone(), tls.clone(), handle.clone());
        tokio::spawn(async move {
            let (pending, strangers, known) = &*rooms;
            let stream = pending.hold(Box::pin(tls.accept(stream))).await.ok()?;
            let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| Some(chain.first()?.to_vec()));
            let share = match &certificate {
                Some(certificate) => Some(known.take(&String::from_utf8_lossy(certificate))?),
                None => None,
            };
            let service = service_fn(move |request: Request<Incoming>| {
                let (path, certificate, handle) =
                    (request.uri().path().to_owned(), certificate.clone(), handle.clone());
                async move {
                    Ok::<_, Infallible>(
                        match timeout(pending::DEADLINE, Limited::new(request, limit).collect()).await {
                            Ok(Ok(body)) => handle(Call { path, certificate, body: body.to_bytes() }).await,
                            Ok(Err(error)) if error.is::<LengthLimitError>() => answer(
                                StatusCode::PAYLOAD_TOO_LARGE,
                                format!("the request has more than {limit} bytes"),
                            ),
                            _ => answer(StatusCode::BAD_REQUEST, "the request is cut short or too slow"),
                        },
                    )
                }
            });
            let mut http = hyper::server::conn::http1::Builder::new();
            http.keep_alive(false)
                .max_buf_size(LONGEST_HEAD)
                .timer(TokioTimer::new())
                .header_read_timeout(pending::DEADLINE);
            let served = Box::pin(http.serve_connection(TokioIo::new(stream), service).map_err(io::Error::other));
            if share.is_some() {
                socket::within(CALL_DEADLINE, "the call", served).await
            } else {
                strangers.hold(served).await
            }
            .ok()
        });
    }
}

pub struct Caller {
    pub dialer: Dialer,
    pub server_name: String,
    pub identity: Identity,
}

impl Caller {
    /// Writes at most `limit` bytes of the answer to `sink`. A refusal is an error with the server's words.
    pub async fn call(
        &self,
        path: &str,
        body: Vec<u8>,
        (limit, deadline): (usize, Duration),
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let request = Request::builder().method(if body.is_empty() { Method::GET } else { Method::POST });
        let request = request.uri(path).header(HOST, &self.server_name).body(Full::<Bytes>::from(body));
        let request = request.map_err(io::Error::other)?;
        let work = async {
            let stream = self.identity.connect(&self.server_name, self.dialer.connect().await?).await?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
            // It owns the sender, and dropping that ends the connection.
            let exchange = async move {
                let (head, body) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
                if !head.status.is_success() {
                    let words = Limited::new(body, LONGEST_HEAD).collect().await.map_err(io::Error::other)?;
                    return Err(io::Error::other(String::from_utf8_lossy(&words.to_bytes()).into_owned()));
                }
                let mut parts = Limited::new(body, limit).into_data_stream();
                while let Some(part) = parts.try_next().await.map_err(io::Error::other)? {
                    sink.write_all(&part).await?;
                }
                sink.flush().await
            };
            tokio::join!(exchange, connection).0
        };
        socket::within(deadline, "the call", Box::pin(work)).await
    }
}
