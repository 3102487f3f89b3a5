//! Dialling out through an HTTP proxy.

use std::net::SocketAddr;

use berth_net::dial::{Dialer, Proxies};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

use crate::cluster::Cluster;
use crate::link::Link;
use crate::support::*;

/// Only the proxy knows this name.
const GATEWAY: &str = "gateway.invalid:443";

/// Leads the user `node` with the password `p@ss` from [`GATEWAY`] to `upstream`.
fn proxy(upstream: SocketAddr) -> SocketAddr {
    serve(move |mut client| async move {
        let request = head(&mut client).await;
        assert!(request.starts_with(&format!("CONNECT {GATEWAY} HTTP/1.1\r\n")), "{request}");
        if !request.contains("\r\nProxy-Authorization: Basic bm9kZTpwQHNz\r\n") {
            return client.write_all(b"HTTP/1.1 407 Who Are You\r\nContent-Length: 2\r\n\r\nno").await;
        }
        client.write_all(b"HTTP/1.0 200 Connection established\r\nVia: test\r\n\r\n").await?;
        copy_bidirectional(&mut client, &mut TcpStream::connect(upstream).await?).await.map(drop)
    })
}

fn through(url: String) -> std::io::Result<Dialer> {
    Dialer::new(GATEWAY, &Proxies::builder().https(url).build())
}

#[tokio::test]
async fn the_tunnel_works_through_a_proxy_with_a_password() {
    let cluster = Cluster::new();
    let (replica, link) = (cluster.replica("1"), Link::to(proxy(cluster.gateway.address)));
    let dialer = through(format!("http://node:p%40ss@{}", link.address)).unwrap();
    let _node = cluster.node_with("a", link, |agent| agent.dialer = dialer);
    replica.wait_for("a").await;
    assert_echoes(&mut replica.dial(echo()).await.unwrap(), &pattern(MIB)).await;
}

#[tokio::test]
async fn a_proxys_refusal_is_passed_on_without_the_password() {
    let error = through(format!("http://node:wrong@{}", proxy(echo()))).unwrap().connect().await.unwrap_err();
    assert_eq!(error.to_string(), "cannot reach gateway.invalid:443: through the proxy: it answered 407 Who Are You");
}

#[tokio::test]
async fn a_silent_proxy_is_given_up() {
    let (_listener, silent) = listen();
    let error = soon("the dial", through(format!("http://{silent}")).unwrap().connect()).await.unwrap_err();
    assert!(error.to_string().contains("through the proxy: the request timed out"), "{error}");
}

#[tokio::test]
async fn no_proxy_is_honoured() {
    let (_kept, closed) = closed_port();
    let proxies = Proxies::builder().https(format!("http://{closed}")).no("example.com, 127.0.0.0/8").build();
    assert_echoes(&mut Dialer::new(&echo().to_string(), &proxies).unwrap().connect().await.unwrap(), b"hello").await;
}

#[test]
fn other_kinds_of_proxy_are_refused() {
    let error = through("socks5://127.0.0.1:1".into()).err().unwrap();
    assert_eq!(error.to_string(), "HTTPS_PROXY must be an http:// URL, not socks5://");
}
