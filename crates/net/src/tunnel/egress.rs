//! The server's side towards the API server: HTTP CONNECT on a Unix socket. Nothing here dials.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use http::uri::Authority;
use http::{Method, Request, Uri};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};

use super::sessions::Session;
use super::stream::Side;
use super::{Directory, Route, Server, stream, wire};
use crate::dial::bare;
use crate::socket::within;
use crate::{http_head, pending};

/// Longer than the agent's own, so that its more telling error arrives first.
const OPEN_DEADLINE: Duration = Duration::from_secs(15);

impl<D: Directory> Server<D> {
    pub async fn serve_api_server(self: Arc<Self>, listener: UnixListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(self.clone().carry(client))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection from the API server");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn carry(self: Arc<Self>, mut client: UnixStream) {
        let Err(error) = self.try_carry(&mut client).await else { return };
        self.dials.get_or_create(&[("outcome", "failed")]).inc();
        // The API server shows the status line and nothing else.
        let refusal = format!("HTTP/1.1 502 {}\r\nContent-Length: 0\r\n\r\n", wire::one_line(&error.to_string()));
        let _ = client.write_all(refusal.as_bytes()).await;
    }

    async fn try_carry(&self, client: &mut UnixStream) -> io::Result<()> {
        let target = parse_target(&within(pending::DEADLINE, "the request", http_head::read(client)).await?)?;
        let route = self.directory.route(&bare(target.host()).to_ascii_lowercase()).map_err(io::Error::other)?;
        let session = self.sessions.borrow().choose(&route).map_err(io::Error::other)?;
        let blame = |cause: String| io::Error::other(format!("the tunnel agent on node {}: {cause}", session.node));
        let _stream = session.streams.try_acquire().map_err(|_| blame("too many connections are open".into()))?;
        let opening = Box::pin(within(OPEN_DEADLINE, "the dial", open(&session, target, &route)));
        let (outgoing, incoming) = opening.await.map_err(|error| blame(error.to_string()))?;
        self.dials.get_or_create(&[("outcome", "connected")]).inc();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        stream::join(client.split(), outgoing, incoming, Side::Socket).await;
        Ok(())
    }
}

pub fn parse_target(head: &[u8]) -> io::Result<Authority> {
    let mut headers = [httparse::EMPTY_HEADER; http_head::MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    http_head::check(request.parse(head), head)?;
    request
        .path
        .filter(|target| request.method == Some("CONNECT") && !target.contains('@'))
        .and_then(|target| target.parse::<Authority>().ok())
        .filter(|target| target.port_u16().is_some() && !target.host().is_empty())
        .ok_or_else(|| io::Error::other("the request must be CONNECT host:port"))
}

async fn open(session: &Session, mut target: Authority, route: &Route) -> io::Result<(SendStream<Bytes>, RecvStream)> {
    let mut request = Request::builder().method(Method::CONNECT);
    if let Route::Machine { address, .. } = route {
        request = request.header(wire::OWN_MACHINE_HEADER, "true");
        if let Some(address) = address.zip(target.port_u16()) {
            target = SocketAddr::from(address).to_string().parse().map_err(io::Error::other)?;
        }
    }
    let request = request.uri(Uri::from(target)).body(()).map_err(io::Error::other)?;
    let mut requests = session.requests.clone().ready().await.map_err(io::Error::other)?;
    let (response, outgoing) = requests.send_request(request, false).map_err(io::Error::other)?;
    let response = response.await.map_err(io::Error::other)?;
    if !response.status().is_success() {
        let cause = response.headers().get(wire::CAUSE_HEADER).and_then(|cause| cause.to_str().ok());
        return Err(io::Error::other(cause.unwrap_or("it refused")));
    }
    Ok((outgoing, response.into_body()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn reads_what_the_api_server_sends(host in "[a-z][a-z0-9.-]{0,30}|\\[fd00::[0-9a-f]{1,4}\\]", port: u16) {
            let head = format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n");
            let target = parse_target(head.as_bytes()).unwrap();
            prop_assert_eq!((target.host(), target.port_u16()), (host.as_str(), Some(port)));
        }

        #[test]
        fn takes_nothing_but_a_host_and_a_port(method in "CONNECT|GET", target in "[a1:/@\\[\\] \r\n]{0,8}") {
            if let Ok(parsed) = parse_target(format!("{method} {target} HTTP/1.1\r\n\r\n").as_bytes()) {
                prop_assert!(method == "CONNECT" && parsed == *target && parsed.port().is_some());
            }
        }
    }
}
