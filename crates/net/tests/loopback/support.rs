//! Servers, certificates and waits that all the tests use.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::dial::{Dialer, Proxies};
use berth_net::gateway::{Gateway, Router};
use berth_net::socket;
use berth_net::tls::{self, TlsAcceptor, Trust};
use prometheus_client::registry::Registry;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// Far longer than any limit under test, so that a busy computer fails nothing.
const DEADLINE: Duration = Duration::from_mins(1);
/// The name in the servers' certificate.
pub const TUNNEL_NAME: &str = "tunnel.test";
pub const MIB: usize = 1024 * 1024;

pub async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(DEADLINE, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn until(what: &str, holds: impl Fn() -> bool) {
    let polls = async {
        while !holds() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    soon(what, polls).await;
}

pub fn listen() -> (TcpListener, SocketAddr) {
    listen_at(Ipv4Addr::LOCALHOST)
}

fn listen_at(ip: Ipv4Addr) -> (TcpListener, SocketAddr) {
    socket::raise_descriptor_limit();
    let listener = socket::listen((ip, 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// An address that refuses connections for as long as the socket is kept.
pub fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub fn serve<F: Future<Output: Send> + Send + 'static>(handle: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr {
    serve_at(Ipv4Addr::LOCALHOST, handle)
}

fn serve_at<F: Future<Output: Send> + Send + 'static>(
    ip: Ipv4Addr,
    handle: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let (listener, address) = listen_at(ip);
    tokio::spawn(async move {
        loop {
            let (stream, _) = socket::accept(&listener).await;
            tokio::spawn(handle(stream));
        }
    });
    address
}

pub fn echo() -> SocketAddr {
    echo_at(Ipv4Addr::LOCALHOST)
}

pub fn echo_at(ip: Ipv4Addr) -> SocketAddr {
    serve_at(ip, |mut stream| async move {
        let (mut reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader, &mut writer).await
    })
}

/// Answers with all that it was sent, but only once the client has finished sending.
pub fn late_echo() -> SocketAddr {
    serve(|mut stream| async move {
        let request = rest(&mut stream).await;
        stream.write_all(&request).await
    })
}

/// The period is prime, so that a lost or repeated buffer shows.
pub fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

pub async fn assert_echoes(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), bytes: &[u8]) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut answer = vec![0; bytes.len()];
    soon("the echo", async { tokio::try_join!(writer.write_all(bytes), reader.read_exact(&mut answer)) })
        .await
        .unwrap();
    assert!(answer == bytes, "the echo differs");
}

/// What arrives until the connection is closed or reset.
pub async fn rest(stream: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = soon("the end of the connection", stream.read_to_end(&mut bytes)).await;
    bytes
}

/// Reads an HTTP head, and no further.
pub async fn head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(soon("an HTTP head", stream.read_u8()).await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

pub fn direct(address: SocketAddr) -> Dialer {
    Dialer::new(&address.to_string(), &Proxies::builder().build()).unwrap()
}

/// Zero if the series does not exist yet.
pub fn metric(registry: &Registry, series: &str) -> usize {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry).unwrap();
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}

/// A CA, and a certificate of it for [`TUNNEL_NAME`].
pub struct Pki(TempDir);

impl Pki {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new([TUNNEL_NAME.to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
        let pki = Self(TempDir::new().unwrap());
        for (name, contents) in [("ca.crt", ca.pem()), ("tls.crt", leaf.pem()), ("tls.key", key.serialize_pem())] {
            std::fs::write(pki.path(name), contents).unwrap();
        }
        pki
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        tls::acceptor(&self.path("tls.crt"), &self.path("tls.key")).unwrap()
    }

    pub fn trust(&self) -> Trust {
        Trust { ca: self.path("ca.crt"), name: TUNNEL_NAME.to_owned() }
    }
}

#[derive(Clone, Default)]
pub struct Routes(Arc<Mutex<HashMap<String, Vec<SocketAddr>>>>);

impl Routes {
    pub fn add(&self, name: &str, backend: SocketAddr) {
        self.0.lock().unwrap().entry(name.to_owned()).or_default().push(backend);
    }

    pub fn get(&self, name: &str) -> Option<Vec<SocketAddr>> {
        self.0.lock().unwrap().get(name).cloned()
    }
}

impl Router for Routes {
    async fn backends(&self, server_name: &str) -> Option<Vec<SocketAddr>> {
        self.get(server_name)
    }
}

pub struct RunningGateway {
    pub address: SocketAddr,
    pub routes: Routes,
    pub registry: Registry,
    pub stop: Option<oneshot::Sender<()>>,
    pub task: JoinHandle<()>,
}

impl RunningGateway {
    pub const MOST_FOR_ONE_NAME: usize = 100;

    pub fn start() -> Self {
        Self::with_drain(2 * DEADLINE)
    }

    pub fn with_drain(drain: Duration) -> Self {
        let ((listener, address), routes, mut registry) = (listen(), Routes::default(), Registry::default());
        let (stop, stopped) = oneshot::channel();
        let gateway = Gateway::new(routes.clone(), Self::MOST_FOR_ONE_NAME, &mut registry);
        let task = tokio::spawn(gateway.serve(listener, async { stopped.await.unwrap_or_default() }, drain));
        Self { address, routes, registry, stop: Some(stop), task }
    }

    pub fn counted(&self, outcome: &str) -> usize {
        metric(&self.registry, &format!("berth_gateway_connections_total{{outcome=\"{outcome}\"}}"))
    }

    pub fn bytes(&self) -> usize {
        metric(&self.registry, "berth_gateway_bytes_total")
    }

    pub fn open(&self) -> usize {
        metric(&self.registry, "berth_gateway_open_connections")
    }
}
