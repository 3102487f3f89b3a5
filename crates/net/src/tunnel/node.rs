//! What an agent needs of the node that it speaks for.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::net::TcpStream;

use crate::socket;

const ADDRESS_PATIENCE: Duration = Duration::from_secs(5);

/// What the API server wants a connection to.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub host: &'a str,
    pub port: u16,
    /// Whether `host` names the agent's own node.
    pub is_own_machine: bool,
}

pub trait Node: Send + Sync {
    /// Asked for each session.
    fn token(&self) -> BoxFuture<'_, io::Result<String>>;

    fn dial<'a>(&'a self, target: Target<'a>) -> BoxFuture<'a, io::Result<TcpStream>>;
}

/// The machine that the agent runs on. It dials whatever it is asked to.
pub struct Machine {
    pub token: PathBuf,
}

impl Node for Machine {
    fn token(&self) -> BoxFuture<'_, io::Result<String>> {
        let unreadable = |error| io::Error::other(format!("cannot read {}: {error}", self.token.display()));
        Box::pin(std::future::ready(std::fs::read_to_string(&self.token).map_err(unreadable)))
    }

    fn dial<'a>(&'a self, Target { host, port, is_own_machine }: Target<'a>) -> BoxFuture<'a, io::Result<TcpStream>> {
        if !is_own_machine {
            return Box::pin(socket::connect(host, port, ADDRESS_PATIENCE));
        }
        // A node's name need not resolve there, and a kubelet may listen on its node's address alone.
        let addresses = [Some(Ipv4Addr::LOCALHOST.into()), host.parse().ok()];
        let addresses: Vec<_> = addresses.into_iter().flatten().map(|ip| SocketAddr::new(ip, port)).collect();
        Box::pin(socket::connect_any(addresses, ADDRESS_PATIENCE))
    }
}
