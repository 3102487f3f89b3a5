//! What a connection through the tunnel can count on.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::cluster::*;
use crate::support::*;

const MOST_STREAMS: usize = 2047;

/// Writes the pattern until it fails, counting the bytes.
async fn pour(mut stream: impl AsyncWrite + Unpin, poured: Arc<AtomicUsize>) {
    let bytes = pattern(251 * 256);
    while stream.write_all(&bytes).await.is_ok() {
        poured.fetch_add(bytes.len(), Relaxed);
    }
}

/// Stalls `reader` while other streams carry far more than any buffer holds, then reads on.
async fn assert_stalls_alone(
    replica: &Replica,
    writer: impl AsyncWrite + Unpin + Send + 'static,
    mut reader: impl AsyncRead + Unpin,
) {
    let (poured, target, load) = (Arc::new(AtomicUsize::new(0)), echo(), pattern(4 * MIB));
    tokio::spawn(pour(writer, poured.clone()));
    let mut quiet_rounds = 0;
    while quiet_rounds < 4 {
        let before = poured.load(Relaxed);
        assert_echoes(&mut replica.dial(target).await.unwrap(), &load).await;
        quiet_rounds = if poured.load(Relaxed) == before { quiet_rounds + 1 } else { 0 };
        // Nearly all of this is for the kernel's buffers.
        assert!(before < 48 * MIB, "the stalled stream took {before} bytes");
    }
    let mut received = vec![0; poured.load(Relaxed) + MIB];
    soon("the stalled stream", reader.read_exact(&mut received)).await.unwrap();
    assert!(received == pattern(received.len()));
}

#[tokio::test]
async fn a_stalled_api_server_stalls_only_its_stream() {
    let ((_cluster, replica, _node), (listener, address)) = (Cluster::connected().await, listen());
    let client = replica.dial(address).await.unwrap();
    assert_stalls_alone(&replica, listener.accept().await.unwrap().0, client).await;
}

#[tokio::test]
async fn a_stalled_target_stalls_only_its_stream() {
    let ((_cluster, replica, _node), (listener, address)) = (Cluster::connected().await, listen());
    let client = replica.dial(address).await.unwrap();
    assert_stalls_alone(&replica, client, listener.accept().await.unwrap().0).await;
}

#[tokio::test]
async fn many_streams_at_once_keep_their_own_bytes() {
    let ((_cluster, replica, _node), target, bytes) = (Cluster::connected().await, echo(), pattern(300_000));
    join_all((0..100).map(async |n| assert_echoes(&mut replica.dial(target).await.unwrap(), &bytes[n..]).await)).await;
}

#[tokio::test]
async fn either_end_can_half_close() {
    let ((_cluster, replica, _node), bytes) = (Cluster::connected().await, pattern(2 * MIB));
    let mut client = replica.dial(late_echo()).await.unwrap();
    client.write_all(&bytes).await.unwrap();
    client.shutdown().await.unwrap();
    assert!(rest(&mut client).await == bytes);

    let (listener, address) = listen();
    let mut client = replica.dial(address).await.unwrap();
    let (mut target, _) = listener.accept().await.unwrap();
    target.shutdown().await.unwrap();
    assert_eq!(rest(&mut client).await, b"");
    let upload = async {
        client.write_all(&bytes).await.unwrap();
        client.shutdown().await.unwrap();
    };
    assert!(tokio::join!(upload, rest(&mut target)).1 == bytes);
}

#[tokio::test]
async fn a_failed_dial_names_the_node_the_target_and_the_cause() {
    let ((_cluster, replica, _node), (_kept, closed)) = (Cluster::connected().await, closed_port());
    let refusal = replica.dial(closed).await.unwrap_err();
    let expected = format!("HTTP/1.1 502 the tunnel agent on node a: cannot reach {closed}: Connection refused");
    assert!(refusal.starts_with(&expected), "{refusal}");
}

#[tokio::test]
async fn only_connect_is_served() {
    let (_cluster, replica, _node) = Cluster::connected().await;
    let endless = format!("CONNECT {}", "a".repeat(8184));
    for (request, cause) in [
        ("GET / HTTP/1.1\r\n\r\n", "must be CONNECT host:port"),
        ("CONNECT no-port HTTP/1.1\r\n\r\n", "must be CONNECT host:port"),
        ("\0\r\n\r\n", "malformed HTTP"),
        (&endless, "longer than 8192 bytes"),
    ] {
        let mut stream = UnixStream::connect(&replica.socket).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let answer = head(&mut stream).await;
        assert!(answer.starts_with("HTTP/1.1 502 ") && answer.contains(cause), "{answer}");
    }
}

/// Accepts connections and then neither reads nor closes them, as a stopped process does.
fn wedged() -> SocketAddr {
    serve(|stream| async move {
        let _kept = stream;
        std::future::pending::<()>().await;
    })
}

#[tokio::test]
async fn streams_are_limited_and_a_wedged_target_cannot_keep_them() {
    let ((_cluster, replica, _node), wedged, target) = (Cluster::connected().await, wedged(), echo());
    let mut held = Vec::new();
    for _ in 0..MOST_STREAMS {
        held.push(replica.dial(wedged).await.unwrap());
    }
    assert!(replica.dial(target).await.unwrap_err().contains("too many connections are open"));
    held.clear();
    let room = async {
        while replica.dial(target).await.is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    soon("room for a stream", room).await;
}

#[tokio::test]
async fn abandoned_downloads_end_at_the_target_and_spare_the_session() {
    const AT_ONCE: usize = 200;
    let (_cluster, replica, _node) = Cluster::connected().await;
    let mut lasting = replica.dial(echo()).await.unwrap();
    let (ended, mut endings) = mpsc::unbounded_channel();
    let source = serve(move |mut stream| {
        let ended = ended.clone();
        async move {
            while stream.write_all(b"a line of a log\n").await.is_ok() {
                tokio::task::yield_now().await;
            }
            ended.send(())
        }
    });
    for _ in 0..10 {
        join_all((0..AT_ONCE).map(async |_| replica.dial(source).await.unwrap().read_u8().await.unwrap())).await;
        for _ in 0..AT_ONCE {
            soon("the target to be told", endings.recv()).await;
        }
    }
    assert_echoes(&mut lasting, b"still here").await;
}
