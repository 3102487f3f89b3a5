//! This crate's parsers for the fuzzer, and sound inputs for them. Each returns whether it accepted its input.

use std::sync::Arc;

use futures::executor::block_on;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::AsyncReadExt;

use crate::tunnel::{control, egress, wire};
use crate::{hello, http_head};

pub fn hello(bytes: &[u8]) -> bool {
    let (front, back) = bytes.split_at(bytes.len() / 3);
    let Ok(hello) = block_on(hello::read(&mut front.chain(back))) else { return false };
    // What the backend gets must be what the client sent.
    assert!(bytes.starts_with(&hello.bytes));
    true
}

pub fn hellos() -> Vec<Vec<u8>> {
    [64, 4000].into_iter().filter_map(|record_size| hello_for("a.example", record_size)).collect()
}

pub fn hello_for(name: &str, record_size: usize) -> Option<Vec<u8>> {
    let builder = ClientConfig::builder_with_provider(crate::tls::provider()).with_safe_default_protocol_versions();
    let mut config = builder.ok()?.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    config.max_fragment_size = Some(record_size);
    let (mut client, mut bytes) =
        (ClientConnection::new(Arc::new(config), name.to_owned().try_into().ok()?).ok()?, Vec::new());
    while client.wants_write() {
        client.write_tls(&mut bytes).ok()?;
    }
    Some(bytes)
}

/// As the API server's CONNECT, as an agent's greeting, and as a line of the control stream.
pub fn tunnel(bytes: &[u8]) -> bool {
    let target = block_on(http_head::read(&mut &*bytes)).and_then(|head| egress::parse_target(&head));
    assert!(target.iter().all(|target| target.port().is_some() && !target.as_str().contains('@')));
    let mut has_replicas = false;
    let _ = control::decode(&mut Vec::new(), bytes, |replicas| has_replicas |= !replicas.is_empty());
    target.is_ok() | block_on(wire::receive::<wire::Greeting>(&mut &*bytes)).is_ok() | has_replicas
}

pub fn tunnel_messages() -> Vec<Vec<u8>> {
    let messages: [&[u8]; 3] = [
        b"CONNECT [fd00::1]:10250 HTTP/1.1\r\nHost: node\r\n\r\n",
        b"\0\x19{\"version\":1,\"token\":\"t\"}",
        b"a1,b2\n",
    ];
    messages.map(Vec::from).into()
}
