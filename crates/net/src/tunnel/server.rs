//! The server's side towards agents: admits them and keeps their sessions.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::{self, Cursor};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::control;
use super::sessions::{Session, Sessions};
use super::wire::{self, Answer, Greeting};
use crate::pending::{self, PendingConnections};
use crate::tls::TlsAcceptor;
use crate::{copy, hello, socket};

const MOST_UNFINISHED_HANDSHAKES: usize = 256;
const MOST_TOKEN_CHECKS: usize = 16;

/// Which agent may dial a target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// The target names this node, whose agent dials its own machine: on loopback, or else at `address`.
    Machine {
        node: String,
        address: Option<IpAddr>,
    },
    /// This node's agent and no other.
    Through(String),
    /// This node's agent, or any other while it has none.
    Prefer(String),
    Any,
}

/// What the server needs to know of its cluster. Errors are shown to the peer.
pub trait Directory: Send + Sync + 'static {
    /// The node of the agent that holds `token`.
    fn admit(&self, token: &str) -> impl Future<Output = Result<String, String>> + Send;

    /// `host` is a lower-case name or a bare address.
    fn route(&self, host: &str) -> Result<Route, String>;

    /// Where to pass on a connection that is meant for another replica, or `None` to serve it here.
    fn other_replica(&self, server_name: &str) -> impl Future<Output = Option<SocketAddr>> + Send;
}

pub struct Server<D> {
    pub(super) directory: D,
    pub(super) sessions: watch::Sender<Sessions>,
    pub(super) dials: Family<[(&'static str, &'static str); 1], Counter>,
    agents: Gauge,
    id: String,
    replicas: watch::Sender<BTreeSet<String>>,
    tls: TlsAcceptor,
    pending: PendingConnections,
    token_checks: Semaphore,
}

enum Arrival<S> {
    Agent { node: String, stream: S },
    ForAnother { client: TcpStream, replica: TcpStream },
}

impl<D: Directory> Server<D> {
    /// `id` names this replica to agents.
    pub fn new(id: String, directory: D, tls: TlsAcceptor, registry: &mut Registry) -> Arc<Self> {
        let (dials, agents) = (Family::default(), Gauge::default());
        registry.register("berth_tunnel_dials", "Connections that the API server asked for, by outcome", dials.clone());
        registry.register("berth_tunnel_agents", "Nodes that have an agent connected to this replica", agents.clone());
        Arc::new(Self {
            directory,
            sessions: watch::Sender::default(),
            dials,
            agents,
            replicas: watch::Sender::new([id.clone()].into()),
            id,
            tls,
            pending: PendingConnections::new(MOST_UNFINISHED_HANDSHAKES),
            token_checks: Semaphore::new(MOST_TOKEN_CHECKS),
        })
    }

    /// Tells agents, now and later, which replicas to keep sessions to.
    pub fn set_replicas(&self, ids: BTreeSet<String>) {
        self.replicas.send_if_modified(|known| std::mem::replace(known, ids) != *known);
    }

    pub fn has_agent(&self, node: &str) -> bool {
        self.sessions.borrow().of(node).is_some()
    }

    pub fn end_sessions(&self, node: &str) {
        self.change_sessions(|sessions| sessions.end(node));
    }

    fn change_sessions(&self, change: impl FnOnce(&mut Sessions)) {
        self.sessions.send_modify(change);
        self.agents.set(self.sessions.borrow().nodes().try_into().unwrap_or(i64::MAX));
    }

    pub async fn serve_agents(self: Arc<Self>, listener: TcpListener) -> Infallible {
        loop {
            let (client, _) = socket::accept(&listener).await;
            let server = self.clone();
            tokio::spawn(async move {
                match Box::pin(server.pending.hold(server.greet(client))).await {
                    Ok(Arrival::Agent { node, stream }) => {
                        let cause = Box::pin(server.keep(&node, stream)).await.err();
                        tracing::info!(node, cause = cause.map(tracing::field::display), "an agent left");
                    }
                    Ok(Arrival::ForAnother { client, replica }) => {
                        let _ = copy::join(client, replica, &Counter::default()).await;
                    }
                    // Anyone can cause this, and an agent logs the cause on its own side.
                    Err(error) => tracing::debug!(%error, "a connection was not admitted"),
                }
            });
        }
    }

    async fn greet(&self, mut client: TcpStream) -> io::Result<Arrival<impl AsyncRead + AsyncWrite + Unpin + use<D>>> {
        let hello = hello::read(&mut client).await?;
        if let Some(address) = self.directory.other_replica(hello.server_name.as_deref().unwrap_or_default()).await {
            let mut replica = socket::connect_any([address], Duration::from_secs(2)).await?;
            replica.write_all(&hello.bytes).await?;
            return Ok(Arrival::ForAnother { client, replica });
        }
        let (reader, writer) = client.into_split();
        let reader = Cursor::new(hello.bytes).chain(BufReader::with_capacity(wire::READ_BUFFER, reader));
        let mut stream = self.tls.accept(tokio::io::join(reader, writer)).await?;
        stream.get_mut().1.set_buffer_limit(Some(wire::WRITE_BUFFER));

        let greeting: Greeting = wire::receive(&mut stream).await?;
        let admitted = if greeting.version == wire::VERSION {
            let _turn = self.token_checks.acquire().await;
            self.directory.admit(&greeting.token).await
        } else {
            Err(format!("the agent speaks tunnel version {}, and the server {}", greeting.version, wire::VERSION))
        };
        let answer = match &admitted {
            Ok(_) => Answer::Welcome { replica: self.id.clone() },
            Err(cause) => Answer::Refused { cause: wire::one_line(cause) },
        };
        wire::send(&mut stream, &answer).await?;
        Ok(Arrival::Agent { node: admitted.map_err(io::Error::other)?, stream: Box::new(stream) })
    }

    async fn keep(&self, node: &str, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let (stream, silence) = control::watch_link(stream);
        let mut http = h2::client::Builder::new();
        http.initial_window_size(wire::STREAM_WINDOW)
            .initial_connection_window_size(wire::CONNECTION_WINDOW)
            .max_frame_size(wire::LARGEST_FRAME)
            .max_send_buffer_size(wire::LARGEST_FRAME as usize)
            .data_frame_budget(wire::SMALL_FRAME_BUDGET)
            .max_header_list_size(wire::LONGEST_HEADERS)
            .reset_stream_duration(wire::RESET_MEMORY)
            .enable_push(false);
        let handshake = async { http.handshake(stream).await.map_err(io::Error::other) };
        let (requests, connection) = socket::within(pending::DEADLINE, "the HTTP/2 handshake", handshake).await?;
        let session = Arc::new(Session {
            node: node.to_owned(),
            requests,
            // One is left for the control stream.
            streams: Semaphore::new(wire::MOST_STREAMS as usize - 1),
            end: CancellationToken::new(),
        });
        let result = tokio::select! {
            result = connection => result.map_err(io::Error::other),
            error = silence => Err(error),
            result = self.converse(&session) => result,
            () = session.end.cancelled() => Err(io::Error::other("its node was deleted or has newer sessions")),
        };
        self.change_sessions(|sessions| sessions.remove(&session));
        result
    }

    async fn converse(&self, session: &Arc<Session>) -> io::Result<()> {
        let opening = async {
            let request = Request::post("https://agent/control").body(()).map_err(io::Error::other)?;
            let mut requests = session.requests.clone().ready().await.map_err(io::Error::other)?;
            let (response, outgoing) = requests.send_request(request, false).map_err(io::Error::other)?;
            Ok((outgoing, response.await.map_err(io::Error::other)?.into_body()))
        };
        let stream = socket::within(pending::DEADLINE, "the agent's first answer", opening).await?;
        // No sooner: an agent that was looking for another replica hangs up, and must not displace its own session.
        self.change_sessions(|sessions| sessions.add(session.clone()));
        tracing::info!(node = session.node, "an agent connected");
        control::converse(stream, self.replicas.subscribe(), drop).await
    }
}
