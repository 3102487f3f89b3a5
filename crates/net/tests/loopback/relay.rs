//! A pod's way to `kubernetes.default`.

use std::net::SocketAddr;

use berth_net::dial::Dialer;
use berth_net::relay::{self, Wrapping};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

const RELAY_NAME: &str = "relay.test";

fn local_address(upstream: Dialer, wrapping: Option<Wrapping>) -> SocketAddr {
    let (listener, address) = listen();
    tokio::spawn(relay::forward(listener, upstream, wrapping));
    address
}

/// The node-local address of an agent that trusts `trusted`, on the way to a relay with a certificate of `served`.
fn relayed(gateway: &RunningGateway, trusted: &Pki, served: &Pki, api: SocketAddr) -> SocketAddr {
    let (listener, address) = listen();
    tokio::spawn(relay::serve(listener, served.acceptor(), api));
    gateway.routes.add(RELAY_NAME, address);
    local_address(direct(gateway.address), Some(Wrapping { trust: trusted.trust(), server_name: RELAY_NAME.into() }))
}

#[tokio::test]
async fn tls_without_a_server_name_crosses_the_gateway() {
    let (gateway, pki, api_pki) = (RunningGateway::start(), Pki::new(), Pki::new());
    let tls = api_pki.acceptor();
    let api = serve(move |stream| {
        let handshake = tls.accept(stream);
        async move {
            let mut stream = handshake.await?;
            assert_eq!(stream.get_ref().1.server_name(), None);
            stream.write_all(&pattern(4 * MIB)).await?;
            stream.shutdown().await
        }
    });
    let link = TcpStream::connect(relayed(&gateway, &pki, &pki, api)).await.unwrap();
    let mut pod = api_pki.trust().connect("10.96.0.1", link).await.unwrap();
    assert!(rest(&mut pod).await == pattern(4 * MIB));
    drop(pod);
    until("the gateway's connection to end", || gateway.open() == 0).await;
}

#[tokio::test]
async fn the_answer_follows_a_half_close_wrapped_or_not() {
    let (gateway, pki, api, bytes) = (RunningGateway::start(), Pki::new(), late_echo(), pattern(2 * MIB));
    for address in [relayed(&gateway, &pki, &pki, api), local_address(direct(api), None)] {
        let mut pod = TcpStream::connect(address).await.unwrap();
        pod.write_all(&bytes).await.unwrap();
        pod.shutdown().await.unwrap();
        assert!(rest(&mut pod).await == bytes);
    }
}

#[tokio::test]
async fn nothing_is_sent_to_a_relay_of_another_ca() {
    let (gateway, trusted, served) = (RunningGateway::start(), Pki::new(), Pki::new());
    let mut pod = TcpStream::connect(relayed(&gateway, &trusted, &served, echo())).await.unwrap();
    pod.write_all(b"hello").await.unwrap();
    assert_eq!(rest(&mut pod).await, b"");
    assert_eq!(gateway.counted("routed"), 1);
}

#[tokio::test]
async fn a_pod_is_not_left_waiting_when_the_api_is_down() {
    let (gateway, pki, (_kept, closed)) = (RunningGateway::start(), Pki::new(), closed_port());
    for address in [relayed(&gateway, &pki, &pki, closed), local_address(direct(closed), None)] {
        assert_eq!(rest(&mut TcpStream::connect(address).await.unwrap()).await, b"");
    }
}

#[tokio::test]
async fn a_client_cannot_stay_at_the_relay_once_the_api_has_left() {
    let ((listener, address), pki) = (listen(), Pki::new());
    // It keeps reading, so that only the relay can end the connection.
    let (left, mut api_done) = tokio::sync::mpsc::unbounded_channel();
    let api = serve(move |mut stream| {
        let left = left.clone();
        async move {
            stream.shutdown().await.unwrap();
            rest(&mut stream).await;
            left.send(())
        }
    });
    tokio::spawn(relay::serve(listener, pki.acceptor(), api));
    let _client = pki.trust().connect(RELAY_NAME, TcpStream::connect(address).await.unwrap()).await.unwrap();
    soon("the relay to let go", api_done.recv()).await.unwrap();
}
