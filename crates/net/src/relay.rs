//! Carries pods' connections to `kubernetes.default`.
//!
//! A client sends no server name to an IP address, so the gateway could not route it. The agent wraps the connection
//! in TLS that has one, and the sidecar unwraps it. The pod's own TLS stays closed all the way.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use tokio::net::{TcpListener, TcpStream};

use crate::dial::Dialer;
use crate::pending::PendingConnections;
use crate::tls::{TlsAcceptor, Trust};
use crate::{copy, socket};

const MOST_UNFINISHED_HANDSHAKES: usize = 256;

/// The TLS in which connections cross the gateway.
#[derive(Clone)]
pub struct Wrapping {
    pub trust: Trust,
    pub server_name: String,
}

/// The agent's end. Without `wrapping`, it forwards plain TCP.
pub async fn forward(listener: TcpListener, upstream: Dialer, wrapping: Option<Wrapping>) -> Infallible {
    let forwarder = Arc::new(Forwarder { upstream, wrapping, failing: AtomicBool::new(false) });
    loop {
        let (client, _) = socket::accept(&listener).await;
        let forwarder = forwarder.clone();
        tokio::spawn(async move {
            if let Err(error) = forwarder.carry(client).await
                && !forwarder.failing.swap(true, Ordering::Relaxed)
            {
                tracing::warn!(%error, "cannot forward connections to the API");
            }
        });
    }
}

struct Forwarder {
    upstream: Dialer,
    wrapping: Option<Wrapping>,
    /// An outage is logged once, however often pods retry.
    failing: AtomicBool,
}

impl Forwarder {
    /// Fails only while setting up: how an established connection ends is its own business.
    async fn carry(&self, client: TcpStream) -> io::Result<()> {
        let server = Box::pin(self.upstream.connect()).await?;
        if let Some(Wrapping { trust, server_name }) = &self.wrapping {
            let server = trust.connect(server_name, server).await?;
            self.failing.store(false, Ordering::Relaxed);
            let _ = copy::join_streams(client, server).await;
        } else {
            self.failing.store(false, Ordering::Relaxed);
            let _ = copy::join(client, server, &Counter::default()).await;
        }
        Ok(())
    }
}

/// The sidecar's end, which leads to `api` and nowhere else.
pub async fn serve(listener: TcpListener, tls: TlsAcceptor, api: SocketAddr) -> Infallible {
    let pending = Arc::new(PendingConnections::new(MOST_UNFINISHED_HANDSHAKES));
    loop {
        let (client, _) = socket::accept(&listener).await;
        let (pending, tls) = (pending.clone(), tls.clone());
        tokio::spawn(async move {
            let client = Box::pin(pending.hold(tls.accept(client))).await?;
            let server = socket::connect_any([api], Duration::from_secs(5)).await?;
            copy::join_streams(client, server).await
        });
    }
}
