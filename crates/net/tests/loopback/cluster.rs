//! Tunnel servers and agents around a gateway. Each has a runtime of its own, so that dropping it is like a kill.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use berth_net::tunnel::{Agent, Directory, Route, Server};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::{Builder, Runtime};
use tracing::instrument::WithSubscriber;

use crate::link::Link;
use crate::support::*;

struct Process(Option<Runtime>);

impl Process {
    fn start<T>(main: impl FnOnce() -> T) -> (Self, T) {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let entered = runtime.enter();
        let result = main();
        drop(entered);
        (Self(Some(runtime)), result)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}

/// The address of every node's machine.
pub const MACHINE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
/// Reached through node `a` alone.
pub const ONLY_A: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
/// Reached through node `a` if it has an agent.
pub const RATHER_A: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 4);

/// Admits the token `of-NODE`, and knows each node's machine as `NODE.machine`.
pub struct Nodes {
    replicas: Routes,
    own_name: String,
}

impl Directory for Nodes {
    async fn admit(&self, token: &str) -> Result<String, String> {
        token.strip_prefix("of-").map(str::to_owned).ok_or_else(|| "the token is not this cluster's".to_owned())
    }

    fn route(&self, host: &str) -> Result<Route, String> {
        Ok(match (host.strip_suffix(".machine"), host.parse()) {
            (Some(node), _) => Route::Machine { node: node.into(), address: Some(MACHINE.into()) },
            (_, Ok(ONLY_A)) => Route::Through("a".into()),
            (_, Ok(RATHER_A)) => Route::Prefer("a".into()),
            _ => Route::Any,
        })
    }

    async fn other_replica(&self, server_name: &str) -> Option<SocketAddr> {
        self.replicas.get(server_name).filter(|_| ![TUNNEL_NAME, &self.own_name].contains(&server_name))?.pop()
    }
}

fn replica_name(id: &str) -> String {
    format!("r{id}.test")
}

pub struct Cluster {
    pub pki: Pki,
    pub gateway: RunningGateway,
}

pub struct Replica {
    pub server: Arc<Server<Nodes>>,
    pub address: SocketAddr,
    pub socket: PathBuf,
    _process: Process,
}

pub struct Node {
    pub link: Link,
    pub token: PathBuf,
    sessions: Gauge,
    log: Log,
    _process: Process,
}

impl Cluster {
    pub fn new() -> Self {
        Self { pki: Pki::new(), gateway: RunningGateway::start() }
    }

    /// With one replica, to which the agent of node `a` is connected.
    pub async fn connected() -> (Self, Replica, Node) {
        let cluster = Self::new();
        let (replica, node) = (cluster.replica("1"), cluster.node("a"));
        replica.wait_for("a").await;
        (cluster, replica, node)
    }

    pub fn replica(&self, id: &str) -> Replica {
        let (socket, routes) = (self.pki.path(&format!("{id}.sock")), &self.gateway.routes);
        let nodes = Nodes { replicas: routes.clone(), own_name: replica_name(id) };
        let server = Server::new(id.to_owned(), nodes, self.pki.acceptor(), &mut Registry::default());
        let (process, address) = Process::start(|| {
            let (listener, address) = listen();
            tokio::spawn(server.clone().serve_agents(listener));
            tokio::spawn(server.clone().serve_api_server(UnixListener::bind(&socket).unwrap()));
            address
        });
        routes.add(TUNNEL_NAME, address);
        routes.add(&replica_name(id), address);
        Replica { server, address, socket, _process: process }
    }

    pub fn node(&self, name: &str) -> Node {
        self.node_with(name, Link::to(self.gateway.address), |_| ())
    }

    pub fn node_with(&self, name: &str, link: Link, change: impl FnOnce(&mut Agent)) -> Node {
        let (token, sessions, log) = (self.pki.path(&format!("{name}.token")), Gauge::default(), Log::default());
        std::fs::write(&token, format!("of-{name}\n")).unwrap();
        let mut agent = Agent {
            dialer: direct(link.address),
            trust: self.pki.trust(),
            node: std::sync::Arc::new(berth_net::tunnel::Machine { token: token.clone() }),
            replica_name: Box::new(replica_name),
            sessions: sessions.clone(),
        };
        change(&mut agent);
        let writer = log.clone();
        let logger = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
        let (process, _) = Process::start(|| tokio::spawn(agent.run().with_subscriber(logger)));
        Node { link, token, sessions, log, _process: process }
    }
}

impl Replica {
    pub async fn wait_for(&self, node: &str) {
        until(&format!("the agent of {node}"), || self.server.has_agent(node)).await;
    }

    /// Asks as the API server does. The error is the status line, which is all that the API server shows.
    pub async fn dial(&self, target: impl Display) -> Result<UnixStream, String> {
        let mut stream = UnixStream::connect(&self.socket).await.unwrap();
        stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes()).await.unwrap();
        match head(&mut stream).await.lines().next().unwrap() {
            "HTTP/1.1 200 OK" => Ok(stream),
            refusal => Err(refusal.to_owned()),
        }
    }

    pub async fn assert_reaches(&self, echo: impl Display) {
        assert_echoes(&mut self.dial(echo).await.unwrap(), b"hello").await;
    }
}

impl Node {
    pub fn sessions(&self) -> i64 {
        self.sessions.get()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log.0.lock().unwrap()).into_owned()
    }

    pub async fn wait_for_log(&self, text: &str) {
        until(&format!("the agent to log {text:?}"), || self.log().contains(text)).await;
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
