//! The tenant's node ports, on the syncer's own address. Load balancers and Ingresses come in by them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::{copy, socket};
use berth_plan::objects::items;
use prometheus_client::metrics::counter::Counter;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::Item;
use crate::cache::lock;

/// For each port.
const MOST_CLIENTS: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(2);
/// After a wake, a connection waits for its pods to start.
const TIME_TO_START: Duration = Duration::from_mins(3);
const POLL: Duration = Duration::from_millis(200);
const LONGEST_UDP_SILENCE: Duration = Duration::from_secs(30);
const LARGEST_DATAGRAM: usize = 9000;

/// Whether it is for UDP, the node port, and where it leads.
type Route = (bool, u16, SocketAddr);

#[derive(Default)]
pub struct NodePorts(Mutex<BTreeMap<Item, BTreeMap<Route, AbortOnDropHandle<Infallible>>>>);

impl NodePorts {
    pub fn close(&self, service: &Item) {
        lock(&self.0).remove(service);
    }

    /// `address` and `ports` are the Service's. Fails while an earlier listener has not ended yet.
    pub fn open(&self, service: &Item, address: IpAddr, ports: &Value, started: Instant) -> io::Result<()> {
        let number = |port: &Value| u16::try_from(port.as_u64()?).ok();
        let route = |it: &Value| {
            Some((it["protocol"] == "UDP", number(&it["nodePort"])?, (address, number(&it["port"])?).into()))
        };
        let (wanted, mut all): (Vec<Route>, _) = (items(ports).iter().filter_map(route).collect(), lock(&self.0));
        let open = all.entry(service.clone()).or_default();
        open.retain(|route, _| wanted.contains(route));
        for route @ (is_udp, port, target) in wanted {
            if let Entry::Vacant(place) = open.entry(route) {
                let task = if is_udp {
                    tokio::spawn(serve_udp(bind_udp(address, port)?.into(), target))
                } else {
                    tokio::spawn(serve_tcp(socket::listen(socket::any_address(port))?, target, started))
                };
                place.insert(AbortOnDropHandle::new(task));
            }
        }
        Ok(())
    }
}

async fn serve_tcp(listener: TcpListener, target: SocketAddr, started: Instant) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        let (client, _) = socket::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        if connections.len() < MOST_CLIENTS {
            connections.spawn(carry(client, target, started));
        }
    }
}

async fn carry(client: TcpStream, target: SocketAddr, started: Instant) -> io::Result<()> {
    loop {
        match socket::connect_any([target], PATIENCE).await {
            Err(_) if started.elapsed() < TIME_TO_START => sleep(POLL).await,
            server => return copy::join(client, server?, &Counter::default()).await,
        }
    }
}

/// In the IP family of `like`.
fn bind_udp(like: IpAddr, port: u16) -> io::Result<UdpSocket> {
    let any: IpAddr = if like.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = std::net::UdpSocket::bind((any, port))?;
    socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket))
}

/// Each client gets a socket of its own, by which the answers find their way back.
async fn serve_udp(outer: Arc<UdpSocket>, target: SocketAddr) -> Infallible {
    let mut clients = BTreeMap::<SocketAddr, (Arc<UdpSocket>, AbortOnDropHandle<()>)>::new();
    let mut datagram = vec![0; LARGEST_DATAGRAM];
    loop {
        let Ok((length, client)) = outer.recv_from(&mut datagram).await else { continue };
        if clients.get(&client).is_none_or(|(_, answers)| answers.is_finished()) {
            clients.retain(|_, (_, answers)| !answers.is_finished());
            let Some(inner) = bind_udp(target.ip(), 0).ok().filter(|_| clients.len() < MOST_CLIENTS).map(Arc::new)
            else {
                continue;
            };
            drop(inner.connect(target).await);
            let answers = tokio::spawn(return_answers(inner.clone(), outer.clone(), client));
            clients.insert(client, (inner, AbortOnDropHandle::new(answers)));
        }
        drop(clients[&client].0.send(&datagram[..length]).await);
    }
}

async fn return_answers(inner: Arc<UdpSocket>, outer: Arc<UdpSocket>, client: SocketAddr) {
    let mut datagram = vec![0; LARGEST_DATAGRAM];
    while let Ok(Ok(length)) = timeout(LONGEST_UDP_SILENCE, inner.recv(&mut datagram)).await {
        drop(outer.send_to(&datagram[..length], client).await);
    }
}
