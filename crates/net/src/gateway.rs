//! One port for many TLS servers, chosen by server name. The TLS is passed on unopened.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use rustls::AlertDescription;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::pending::PendingConnections;
use crate::quota::{Quota, Share};
use crate::{copy, hello, socket};

const MOST_UNFINISHED_HELLOS: usize = 1024;
const BACKEND_PATIENCE: Duration = Duration::from_secs(2);
/// client-go gives up on a handshake at 10 s, and retries only if the connection was closed before that.
const ROUTING_DEADLINE: Duration = Duration::from_secs(9);

pub trait Router: Send + Sync + 'static {
    /// The backends for a lower-case name, in the order to try them, or `None` if the name is unknown.
    /// The client is held while this waits.
    fn backends(&self, server_name: &str) -> impl Future<Output = Option<Vec<SocketAddr>>> + Send;

    /// What is returned is kept until the connection ends, so that the router can count those that are open.
    fn attend(&self, _server_name: &str) -> Option<Arc<()>> {
        None
    }
}

pub struct Gateway<R> {
    router: R,
    pending: PendingConnections,
    quota: Quota,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
    open: Gauge,
    bytes: Counter,
}

impl<R: Router> Gateway<R> {
    /// Connections for a server name that has `most_for_one_name` open are closed.
    pub fn new(router: R, most_for_one_name: usize, registry: &mut Registry) -> Self {
        let (outcomes, open, bytes) = (Family::default(), Gauge::default(), Counter::default());
        registry.register("berth_gateway_connections", "Connections accepted, by outcome", outcomes.clone());
        registry.register("berth_gateway_open_connections", "Connections joined to a backend", open.clone());
        registry.register("berth_gateway_bytes", "Bytes passed on in either direction", bytes.clone());
        let (pending, quota) = (PendingConnections::new(MOST_UNFINISHED_HELLOS), Quota::new(most_for_one_name));
        Self { router, pending, quota, outcomes, open, bytes }
    }

    /// Accepts until `stop`, then gives open connections `drain` to end.
    pub async fn serve(self, listener: TcpListener, stop: impl Future<Output = ()>, drain: Duration) {
        let (gateway, connections, mut stop) = (Arc::new(self), TaskTracker::new(), pin!(stop));
        loop {
            tokio::select! {
                (client, _) = socket::accept(&listener) => connections.spawn(gateway.clone().handle(client)),
                () = &mut stop => break,
            };
        }
        drop(listener);
        connections.close();
        if timeout(drain, connections.wait()).await.is_err() {
            tracing::info!(open = connections.len(), "some connections outlasted the drain");
        }
    }

    async fn handle(self: Arc<Self>, mut client: TcpStream) {
        // Boxed, so that a long-lived connection does not keep the memory of its first moments.
        let routed = Box::pin(self.route(&mut client)).await;
        self.outcomes.get_or_create(&[("outcome", routed.as_ref().err().copied().unwrap_or("routed"))]).inc();
        if let Ok((backend, _share, _attendance)) = routed {
            self.open.inc();
            let _ = copy::join(client, backend, &self.bytes).await;
            self.open.dec();
        }
    }

    /// A backend that has been sent the hello, or the outcome to count.
    async fn route(&self, client: &mut TcpStream) -> Result<(TcpStream, Share<'_>, Option<Arc<()>>), &'static str> {
        let hello = self.pending.hold(hello::read(client)).await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => "malformed",
            io::ErrorKind::QuotaExceeded => "crowded_out",
            _ => "silent",
        })?;
        let name = hello.server_name.as_deref().unwrap_or_default();
        let share = self.quota.take(name).ok_or("over_limit")?;
        let dial = async {
            let Some(backends) = self.router.backends(name).await else {
                let fatal_alert = [21, 3, 3, 0, 2, 2, AlertDescription::UnrecognisedName.into()];
                let _ = client.write_all(&fatal_alert).await;
                return Err("unknown_name");
            };
            let mut backend = socket::connect_untuned(backends, BACKEND_PATIENCE).await.map_err(|error| {
                tracing::debug!(name, %error, "no backend answered");
                "no_backend"
            })?;
            backend.write_all(&hello.bytes).await.map_err(|_| "no_backend")?;
            // Only now, while the server is busy with the hello.
            socket::tune(&(&backend).into()).map_err(|_| "no_backend")?;
            Ok((backend, share, self.router.attend(name)))
        };
        timeout(ROUTING_DEADLINE, dial).await.unwrap_or(Err("no_backend"))
    }
}
