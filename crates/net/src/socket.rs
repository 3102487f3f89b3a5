//! TCP sockets, set up the same way everywhere.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

/// `port` on every address of the pod.
pub fn any_address(port: u16) -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, port).into()
}

/// Either unspecified address takes both IP families, or IPv4 alone where IPv6 is off.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    listen_as(address, false)
}

/// Lets one program of the same user have the port on one address, and another on all the rest.
pub fn listen_beside_others(address: SocketAddr) -> io::Result<TcpListener> {
    listen_as(address, true)
}

fn listen_as(address: SocketAddr, shares_port: bool) -> io::Result<TcpListener> {
    let bind = |address| bind(address, shares_port);
    let listener = if address.ip().is_unspecified() {
        bind((Ipv6Addr::UNSPECIFIED, address.port()).into()).or_else(|_| bind(any_address(address.port())))
    } else {
        bind(address)
    };
    listener.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))
}

fn bind(address: SocketAddr, shares_port: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(shares_port)?;
    socket.set_nonblocking(true)?;
    // Accepted sockets inherit these, which saves the system calls for each.
    tune(&SockRef::from(&socket))?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

/// Sends small writes at once, and notices a dead peer within a minute.
pub(crate) fn tune(socket: &SockRef<'_>) -> io::Result<()> {
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);
    socket.set_tcp_keepalive(&probes)?;
    socket.set_tcp_nodelay(true)
}

/// The next connection. Failures, such as a lack of descriptors, pass with time and are waited out.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

/// Connects to the first address of `host` that answers, giving each `patience`.
pub async fn connect(host: &str, port: u16, patience: Duration) -> io::Result<TcpStream> {
    let addresses = within(Duration::from_secs(10), "the DNS lookup", tokio::net::lookup_host((host, port))).await?;
    connect_any(addresses, patience).await
}

pub async fn connect_any(addresses: impl IntoIterator<Item = SocketAddr>, patience: Duration) -> io::Result<TcpStream> {
    let stream = connect_untuned(addresses, patience).await?;
    tune(&SockRef::from(&stream)).map(|()| stream)
}

/// The caller must [`tune`] it.
pub(crate) async fn connect_untuned(
    addresses: impl IntoIterator<Item = SocketAddr>,
    patience: Duration,
) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("there is no address to dial");
    for address in addresses {
        match within(patience, "the connection", TcpStream::connect(address)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Fails with an error that names `step` if it takes longer than `limit`.
pub(crate) async fn within<T>(limit: Duration, step: &str, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("{step} timed out after {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}

/// Takes all the descriptors that the process may have. Container runtimes start it with as few as 1024.
#[allow(unsafe_code, reason = "the standard library has no way to set a resource limit")]
pub fn raise_descriptor_limit() {
    #[cfg(target_os = "linux")]
    {
        use nix::libc::{RLIMIT_NOFILE, getrlimit, rlimit, setrlimit};
        let mut limit = rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls get a pointer to a live `rlimit`, and keep nothing.
        unsafe {
            if getrlimit(RLIMIT_NOFILE, &raw mut limit) == 0 {
                limit.rlim_cur = limit.rlim_max;
                setrlimit(RLIMIT_NOFILE, &raw const limit);
            }
        }
    }
}

/// For a thread of its own. Each read and each write fails after `patience`.
pub fn blocking(stream: TcpStream, patience: Duration) -> io::Result<std::net::TcpStream> {
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience)).map(|()| stream)
}
