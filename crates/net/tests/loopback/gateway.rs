use std::sync::Arc;
use std::time::Duration;

use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::support::*;

/// What a TLS client sends first, in records of at most `record_size`.
fn hello_in_records(name: &str, record_size: usize) -> Vec<u8> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    config.max_fragment_size = Some(record_size);
    let mut client = ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
    let mut bytes = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut bytes).unwrap();
    }
    bytes
}

fn hello(name: &str) -> Vec<u8> {
    hello_in_records(name, 16384)
}

async fn send(gateway: &RunningGateway, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(gateway.address).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream
}

/// A connection that has reached the echo server behind `name`.
async fn echoing(gateway: &RunningGateway, name: &str) -> TcpStream {
    let mut stream = send(gateway, &[]).await;
    assert_echoes(&mut stream, &hello(name)).await;
    stream
}

fn in_front_of_echo() -> RunningGateway {
    let gateway = RunningGateway::start();
    gateway.routes.add("a.test", echo());
    gateway
}

#[tokio::test]
async fn each_name_reaches_its_own_server_with_the_tls_unopened() {
    let gateway = RunningGateway::start();
    let tenants = ["a.test", "b.test"].map(|name| (name, Pki::new()));
    for (name, pki) in &tenants {
        let (name, tls) = (*name, pki.acceptor());
        let server = serve(move |stream| {
            let handshake = tls.accept(stream);
            async move {
                let mut stream = handshake.await?;
                stream.write_all(name.as_bytes()).await?;
                stream.shutdown().await
            }
        });
        gateway.routes.add(name, server);
    }
    for (name, pki) in &tenants {
        for spelling in [(*name).to_owned(), name.to_uppercase(), format!("{name}.")] {
            let mut stream = pki.trust().connect(&spelling, send(&gateway, &[]).await).await.unwrap();
            assert_eq!(rest(&mut stream).await, name.as_bytes());
        }
    }
    assert_eq!(gateway.counted("routed"), 6);
    until("all to be closed", || gateway.open() == 0).await;
}

#[tokio::test]
async fn an_unknown_or_missing_name_gets_a_tls_alert() {
    let (gateway, pki) = (in_front_of_echo(), Pki::new());
    for name in ["b.test", "x.a.test", "127.0.0.1"] {
        let error = pki.trust().connect(name, send(&gateway, &[]).await).await.unwrap_err();
        assert!(error.to_string().contains("UnrecognisedName"), "{name}: {error}");
    }
    assert_eq!(gateway.counted("unknown_name"), 3);
}

#[tokio::test]
async fn a_client_that_writes_after_the_servers_close_still_gets_the_whole_answer() {
    const LENGTH: usize = 400_000;
    let (gateway, hello) = (RunningGateway::start(), hello("a.test"));
    let (expected, closed) = (hello.len(), Arc::new(tokio::sync::Notify::new()));
    let closing = closed.clone();
    let server = serve(move |mut stream| {
        let closing = closing.clone();
        async move {
            stream.read_exact(&mut vec![0; expected]).await?;
            stream.write_all(&vec![7; LENGTH]).await?;
            drop(stream);
            closing.notify_one();
            std::io::Result::Ok(())
        }
    });
    gateway.routes.add("a.test", server);
    let mut client = send(&gateway, &hello).await;
    closed.notified().await;
    until("the gateway to have the answer", || gateway.bytes() >= LENGTH).await;
    for _ in 0..5 {
        client.write_all(b"ping").await.unwrap();
        sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(rest(&mut client).await.len(), LENGTH);
}

#[tokio::test]
async fn a_dead_backend_is_passed_over() {
    let (gateway, (_kept, dead)) = (RunningGateway::start(), closed_port());
    gateway.routes.add("a.test", dead);
    assert_eq!(rest(&mut send(&gateway, &hello("a.test")).await).await, b"");
    assert_eq!(gateway.counted("no_backend"), 1);
    gateway.routes.add("a.test", echo());
    echoing(&gateway, "a.test").await;
}

#[tokio::test]
async fn a_hello_in_many_records_and_packets_arrives_unchanged() {
    let (gateway, hello) = (in_front_of_echo(), hello_in_records("a.test", 32));
    let mut stream = send(&gateway, &[]).await;
    stream.set_nodelay(true).unwrap();
    for piece in hello.chunks(7) {
        stream.write_all(piece).await.unwrap();
        sleep(Duration::from_millis(1)).await;
    }
    stream.shutdown().await.unwrap();
    assert_eq!(rest(&mut stream).await, hello);
}

#[tokio::test]
async fn connections_that_share_pipes_keep_their_own_bytes() {
    let gateway = in_front_of_echo();
    let transfers = (0..16).map(|client| {
        let gateway = &gateway;
        async move {
            let mut stream = echoing(gateway, "a.test").await;
            if client % 2 == 0 {
                return assert_echoes(&mut stream, &pattern(4 * MIB)[client..]).await;
            }
            // Leaves with bytes in flight.
            let _ = tokio::time::timeout(Duration::from_millis(100), stream.write_all(&vec![255; 16 * MIB])).await;
        }
    });
    futures::future::join_all(transfers).await;
    assert_echoes(&mut echoing(&gateway, "a.test").await, &pattern(MIB)).await;
    until("all to be closed", || gateway.open() == 0).await;
}

#[tokio::test]
async fn the_answer_follows_a_half_close() {
    let gateway = RunningGateway::start();
    gateway.routes.add("a.test", late_echo());
    let request = [hello("a.test"), pattern(2 * MIB)].concat();
    let mut stream = send(&gateway, &request).await;
    stream.shutdown().await.unwrap();
    assert!(rest(&mut stream).await == request);
}

#[tokio::test]
async fn a_client_cannot_stay_once_its_backend_has_left() {
    let gateway = RunningGateway::start();
    let backend = serve(|mut stream| async move { stream.read(&mut [0; 4096]).await });
    gateway.routes.add("a.test", backend);
    let mut stream = send(&gateway, &hello("a.test")).await;
    rest(&mut stream).await;
    assert_eq!(gateway.counted("routed"), 1);
    until("the gateway to let go", || gateway.open() == 0).await;
}

#[tokio::test]
async fn what_is_not_a_hello_is_closed() {
    let gateway = in_front_of_echo();
    let endless = [&[22, 3, 1, 0x40, 0, 1, 0, 0xf0, 0][..], &vec![0; 20_000]].concat();
    for bytes in [&b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"[..], &[0; 64], &[22, 3, 1, 0xff, 0xff, 1], &endless] {
        assert_eq!(rest(&mut send(&gateway, bytes).await).await, b"");
    }
    assert_eq!(gateway.counted("malformed"), 4);
}

#[tokio::test]
async fn silent_and_dripping_clients_are_closed_and_idle_ones_are_not() {
    let gateway = in_front_of_echo();
    let mut idle = echoing(&gateway, "a.test").await;
    let (mut silent, mut dripping) = (send(&gateway, &[]).await, send(&gateway, &[]).await);
    let drip = async {
        for byte in hello("a.test") {
            if dripping.write_u8(byte).await.is_err() {
                return;
            }
            sleep(Duration::from_secs(1)).await;
        }
        panic!("the whole hello was taken");
    };
    tokio::join!(rest(&mut silent), soon("the dripping client to be closed", drip));
    assert_eq!(gateway.counted("silent"), 2);
    assert_echoes(&mut idle, b"still here").await;
}

#[tokio::test]
async fn a_flood_of_silent_clients_pushes_out_only_its_own_oldest() {
    let gateway = in_front_of_echo();
    let mut established = echoing(&gateway, "a.test").await;
    let mut flood = Vec::new();
    for _ in 0..1024 + 200 {
        flood.push(send(&gateway, &[22]).await);
    }
    echoing(&gateway, "a.test").await;
    rest(&mut flood[0]).await;
    until("the oldest to be closed", || gateway.counted("crowded_out") >= 200).await;
    assert!(gateway.counted("crowded_out") <= 201);
    assert_echoes(&mut established, b"still here").await;
}

#[tokio::test]
async fn one_name_cannot_take_all_connections() {
    let gateway = in_front_of_echo();
    gateway.routes.add("b.test", echo());
    let mut held = Vec::new();
    for _ in 0..RunningGateway::MOST_FOR_ONE_NAME {
        held.push(echoing(&gateway, "a.test").await);
    }
    assert_eq!(rest(&mut send(&gateway, &hello("a.test")).await).await, b"");
    assert_eq!(gateway.counted("over_limit"), 1);
    echoing(&gateway, "b.test").await;

    held.clear();
    until("all to be closed", || gateway.open() == 0).await;
    echoing(&gateway, "a.test").await;
}

#[tokio::test]
async fn a_drain_refuses_new_connections_and_ends_with_the_last_open_one() {
    let mut gateway = in_front_of_echo();
    let mut stream = echoing(&gateway, "a.test").await;
    gateway.stop.take();
    until("the port to close", || std::net::TcpStream::connect(gateway.address).is_err()).await;
    assert_echoes(&mut stream, &pattern(MIB)).await;
    assert!(!gateway.task.is_finished());
    drop(stream);
    soon("the drain to end", gateway.task).await.unwrap();
}

#[tokio::test]
async fn a_drain_has_a_deadline() {
    let mut gateway = RunningGateway::with_drain(Duration::from_millis(200));
    gateway.routes.add("a.test", echo());
    let _open = echoing(&gateway, "a.test").await;
    gateway.stop.take();
    soon("the drain to end", gateway.task).await.unwrap();
}
