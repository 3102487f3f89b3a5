//! Who is admitted to the tunnel, which agent dials, and how sessions come back.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cluster::*;
use crate::link::Link;
use crate::support::*;

fn ids<const N: usize>(ids: [&str; N]) -> BTreeSet<String> {
    ids.map(str::to_owned).into()
}

#[tokio::test]
async fn with_no_agent_a_dial_fails_and_says_so() {
    let (cluster, target) = (Cluster::new(), echo());
    let replica = cluster.replica("1");
    let refusal = replica.dial(target).await.unwrap_err();
    assert_eq!(refusal, "HTTP/1.1 502 no tunnel agent is connected; does the cluster have a running node?");
    let refusal = replica.dial(format!("a.machine:{}", target.port())).await.unwrap_err();
    assert_eq!(refusal, "HTTP/1.1 502 no tunnel agent is connected from node a");
}

#[tokio::test]
async fn with_no_replica_the_agent_says_so() {
    let (cluster, (_kept, dead)) = (Cluster::new(), closed_port());
    cluster.gateway.routes.add(TUNNEL_NAME, dead);
    cluster.node("a").wait_for_log("is the control plane running?").await;
}

#[tokio::test]
async fn a_refused_token_is_explained_and_read_again() {
    let cluster = Cluster::new();
    let replica = cluster.replica("1");
    let spoil =
        |_: &mut berth_net::tunnel::Agent| std::fs::write(cluster.pki.path("a.token"), "another-tenants").unwrap();
    let node = cluster.node_with("a", Link::to(cluster.gateway.address), spoil);
    until("several attempts", || node.link.dials().len() >= 3).await;
    let log = node.log();
    assert_eq!(log.matches("the server refused: the token is not this cluster's").count(), 1, "{log}");
    assert!(!log.contains("another-tenants") && replica.dial(echo()).await.is_err());

    std::fs::write(&node.token, "of-a").unwrap();
    replica.wait_for("a").await;
}

#[tokio::test]
async fn an_agent_talks_only_to_a_server_of_its_ca_and_reads_the_ca_again() {
    let (cluster, other) = (Cluster::new(), Pki::new());
    let replica = cluster.replica("1");
    let node = cluster.node_with("a", Link::to(cluster.gateway.address), |agent| agent.trust = other.trust());
    node.wait_for_log("invalid peer certificate").await;
    assert!(!replica.server.has_agent("a"));

    let bundle = [&other, &cluster.pki].map(|pki| std::fs::read(pki.path("ca.crt")).unwrap()).concat();
    std::fs::write(other.path("ca.crt"), bundle).unwrap();
    replica.wait_for("a").await;
}

#[tokio::test]
async fn another_certificate_of_the_same_ca_will_not_do() {
    let cluster = Cluster::new();
    let replica = cluster.replica("1");
    let node = cluster.node_with("a", Link::to(replica.address), |agent| agent.trust.name = "other.test".into());
    node.wait_for_log("not valid for name").await;
    assert!(!replica.server.has_agent("a"));
}

#[tokio::test]
async fn a_bad_or_missing_greeting_ends_the_connection() {
    let cluster = Cluster::new();
    let replica = cluster.replica("1");
    let answer = async |greeting: &[u8]| {
        let link = TcpStream::connect(replica.address).await.unwrap();
        let mut stream = cluster.pki.trust().connect(TUNNEL_NAME, link).await.unwrap();
        stream.write_all(greeting).await.unwrap();
        String::from_utf8_lossy(&rest(&mut stream).await).into_owned()
    };
    let newer = answer(b"\x00\x1c{\"version\":9,\"token\":\"of-a\"}").await;
    assert!(newer.contains("the agent speaks tunnel version 9, and the server 1"), "{newer}");
    for greeting in [&b"\xff\xff"[..], b"\x00\x02[]", b""] {
        assert_eq!(answer(greeting).await, "");
    }
    assert!(!replica.server.has_agent("a"));
}

#[tokio::test]
async fn traffic_for_a_node_uses_that_nodes_agent() {
    let (cluster, replica, a) = Cluster::connected().await;
    let b = cluster.node("b");
    replica.wait_for("b").await;
    let carrier = async |target: String| {
        let before = [a.link.bytes(), b.link.bytes()];
        assert_echoes(&mut replica.dial(target).await.unwrap(), &pattern(100_000)).await;
        match (a.link.bytes() - before[0], b.link.bytes() - before[1]) {
            (200_000.., ..100_000) => 'a',
            (..100_000, 200_000..) => 'b',
            moved => panic!("the links carried {moved:?}"),
        }
    };
    // A kubelet may listen on loopback, or on its node's address alone.
    for port in [echo().port(), echo_at(MACHINE).port()] {
        for node in ['a', 'a', 'b', 'b'] {
            assert_eq!(carrier(format!("{node}.Machine:{port}")).await, node);
        }
    }
    let (only_a, rather_a, anywhere) = (echo_at(ONLY_A), echo_at(RATHER_A), echo());
    for target in [only_a, only_a, rather_a, rather_a] {
        assert_eq!(carrier(target.to_string()).await, 'a');
    }
    assert_ne!(carrier(anywhere.to_string()).await, carrier(anywhere.to_string()).await);

    drop(a);
    until("node a to go", || !replica.server.has_agent("a")).await;
    replica.assert_reaches(rather_a).await;
    assert!(replica.dial(only_a).await.unwrap_err().ends_with("no tunnel agent is connected from node a"));
}

#[tokio::test]
async fn ending_a_nodes_sessions_ends_its_streams() {
    let (_cluster, replica, node) = Cluster::connected().await;
    let mut stream = replica.dial(echo()).await.unwrap();
    std::fs::write(&node.token, "revoked").unwrap();
    replica.server.end_sessions("a");
    assert_eq!(rest(&mut stream).await, b"");
    node.wait_for_log("the server refused").await;
}

#[tokio::test]
async fn a_nodes_third_session_ends_its_oldest() {
    let (cluster, replica, _first) = Cluster::connected().await;
    let mut stream = replica.dial(echo()).await.unwrap();
    let second = cluster.node("a");
    until("the second session", || second.sessions() == 1).await;
    assert_echoes(&mut stream, b"still here").await;
    let _third = cluster.node("a");
    assert!(rest(&mut stream).await.is_empty());
}

#[tokio::test]
async fn an_agent_follows_the_replicas_as_they_come_and_go() {
    let (cluster, first, node) = Cluster::connected().await;
    let (second, third, target) = (cluster.replica("2"), cluster.replica("3"), echo());
    for replica in [&first, &second, &third] {
        replica.server.set_replicas(ids(["1", "2", "3"]));
    }
    for replica in [&first, &second, &third] {
        replica.wait_for("a").await;
        replica.assert_reaches(target).await;
    }
    assert_eq!(node.link.dials().len(), 3);

    let mut lasting = second.dial(target).await.unwrap();
    drop(first);
    for replica in [&second, &third].repeat(50) {
        replica.assert_reaches(target).await;
    }
    until("the agent to notice", || node.sessions() == 2).await;

    let fourth = cluster.replica("4");
    third.server.set_replicas(ids(["2", "3", "4"]));
    fourth.wait_for("a").await;
    fourth.assert_reaches(target).await;
    assert_echoes(&mut lasting, b"still here").await;
}

#[tokio::test]
async fn without_a_gateway_a_replica_passes_connections_on() {
    let cluster = Cluster::new();
    let (first, second) = (cluster.replica("1"), cluster.replica("2"));
    first.server.set_replicas(ids(["1", "2"]));
    let _node = cluster.node_with("a", Link::to(first.address), |_| ());
    second.wait_for("a").await;
    second.assert_reaches(echo()).await;
    assert_eq!(cluster.gateway.counted("routed"), 0);
}

#[tokio::test]
async fn the_search_for_dead_replicas_does_not_disturb_a_live_one() {
    let (cluster, target) = (Cluster::new(), echo());
    let replica = cluster.replica("1");
    let node = cluster.node_with("a", Link::to(replica.address), |_| ());
    replica.wait_for("a").await;
    let mut lasting = replica.dial(target).await.unwrap();
    replica.server.set_replicas(ids(["1", "2", "3", "4", "5"]));
    let traffic = async {
        while node.link.dials().len() < 16 {
            replica.assert_reaches(target).await;
        }
    };
    soon("the search", traffic).await;
    assert_echoes(&mut lasting, b"still here").await;
}

#[tokio::test]
async fn both_ends_notice_a_cut_link_and_recover() {
    let ((_cluster, replica, node), target) = (Cluster::connected().await, echo());
    let mut stream = replica.dial(target).await.unwrap();
    node.link.cut();
    let (_, refusal) = tokio::join!(rest(&mut stream), replica.dial(target));
    assert!(refusal.unwrap_err().contains("the tunnel agent on node a"));
    until("both ends to notice", || !replica.server.has_agent("a") && node.sessions() == 0).await;

    node.link.restore();
    replica.wait_for("a").await;
    replica.assert_reaches(target).await;
}

#[tokio::test]
async fn a_crowded_slow_link_is_not_taken_for_a_cut_one() {
    let (_cluster, replica, node) = Cluster::connected().await;
    let source = serve(|mut stream| async move {
        stream.read_u8().await?;
        stream.write_all(&pattern(400_000)).await
    });
    let mut streams = Vec::new();
    for _ in 0..4 {
        streams.push(replica.dial(source).await.unwrap());
    }
    // A ping now waits behind twenty seconds of data.
    node.link.slow_down();
    let downloads = streams.iter_mut().map(async |stream| {
        stream.write_u8(0).await.unwrap();
        assert_eq!(rest(stream).await.len(), 400_000);
    });
    futures::future::join_all(downloads).await;
}

#[tokio::test]
async fn an_agent_waits_longer_after_each_failure() {
    let cluster = Cluster::new();
    let (link, began) = (Link::to(cluster.gateway.address), Instant::now());
    link.cut();
    let node = cluster.node_with("a", link, |_| ());
    until("six attempts", || node.link.dials().len() >= 6).await;
    assert!(node.link.dials()[5] - began >= Duration::from_millis(50 + 100 + 200 + 400 + 800));
}
