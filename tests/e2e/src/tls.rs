//! A blocking TLS client that trusts one CA.

use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub const DEADLINE: Duration = Duration::from_secs(20);

pub fn connect(address: impl ToSocketAddrs, name: &str, ca: &str) -> Result<StreamOwned<ClientConnection, TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(berth_pki::der_blocks(ca).into_iter().map(Into::into));
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let socket = TcpStream::connect_timeout(&address.to_socket_addrs()?.next().context("no address")?, DEADLINE)?;
    socket.set_read_timeout(Some(DEADLINE))?;
    Ok(StreamOwned::new(ClientConnection::new(Arc::new(config), name.to_owned().try_into()?)?, socket))
}
