//! Answers in the place of an API server that is not there yet.
//!
//! Kubernetes' Go client gives up on a handshake after ten seconds, and repeats no write whose connection has failed.
//! But it does repeat any request that is answered with `Retry-After`.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use futures::TryStreamExt;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::LazyConfigAcceptor;

use crate::pending::PendingConnections;
use crate::socket;
use crate::tls::TlsAcceptor;

const MOST_CONNECTIONS: usize = 256;
/// Above the largest tokens of identity providers.
const LONGEST_HEAD: usize = 64 << 10;
const STATUS: &str = r#"{"apiVersion":"v1","kind":"Status","status":"Failure","code":429,"reason":"TooManyRequests","message":"the control plane is starting: try again"}"#;

pub struct Certificates {
    /// Of the relay, for a connection that comes wrapped.
    pub wrapping: Option<TlsAcceptor>,
    pub api_server: TlsAcceptor,
}

/// `tls_for` is given the server name in lower case.
pub async fn serve(
    listener: TcpListener,
    tls_for: impl Fn(&str) -> Option<Certificates> + Send + Sync + 'static,
) -> Infallible {
    let shared = Arc::new((PendingConnections::new(MOST_CONNECTIONS), tls_for));
    loop {
        let ((stream, _), shared) = (socket::accept(&listener).await, shared.clone());
        tokio::spawn(async move { shared.0.hold(Box::pin(answer(stream, &shared.1))).await });
    }
}

async fn answer(stream: TcpStream, tls_for: impl Fn(&str) -> Option<Certificates>) -> io::Result<()> {
    let greeted = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await?;
    let name = greeted.client_hello().server_name().unwrap_or_default().trim_end_matches('.').to_ascii_lowercase();
    let Certificates { wrapping, api_server } = tls_for(&name).ok_or(io::ErrorKind::NotFound)?;
    let stream = greeted.into_stream(wrapping.as_ref().unwrap_or(&api_server).config().clone()).await?;
    if wrapping.is_some() { refuse(api_server.accept(stream).await?).await } else { refuse(stream).await }
}

async fn refuse(stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let service = service_fn(async |request: Request<Incoming>| {
        // A client that is still sending would see a reset, and not the answer.
        let mut body = request.into_data_stream();
        while body.try_next().await.map_err(io::Error::other)?.is_some() {}
        let response = Response::builder().status(StatusCode::TOO_MANY_REQUESTS).header(RETRY_AFTER, "1");
        response.header(CONTENT_TYPE, "application/json").body(STATUS.to_owned()).map_err(io::Error::other)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).max_buf_size(LONGEST_HEAD);
    http.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}
