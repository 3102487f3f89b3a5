//! Carries connections from a loopback port of the computer to an address in the lab.

use std::io::Seek;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::{TcpListener, TcpStream};

use crate::paths::Paths;
use crate::state::State;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BUFFER: usize = 64 << 10;

pub struct Forward {
    listener: std::net::TcpListener,
    target: SocketAddr,
    guard: Option<Arc<Guard>>,
}

/// Admits root and the sandbox's owner.
struct Guard {
    paths: Paths,
    /// Opened outside, so it goes on listing the computer's connections whoever reads it.
    sockets: std::sync::Mutex<std::fs::File>,
}

impl Forward {
    /// Call it outside.
    pub fn bind(port: u16, target: SocketAddr) -> Result<Self> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| {
            format!("cannot listen on loopback port {port}, which this sandbox's kubeconfigs name; stop what holds it")
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, target, guard: None })
    }

    /// Call it outside.
    pub fn only_for_owner_of(self, paths: &Paths) -> Result<Self> {
        let sockets = std::fs::File::open("/proc/self/net/tcp").context("cannot list the computer's connections")?;
        Ok(Self { guard: Some(Arc::new(Guard { paths: paths.clone(), sockets: sockets.into() })), ..self })
    }

    /// Call it inside.
    pub fn serve(self) -> Result<()> {
        let listener = TcpListener::from_std(self.listener)?;
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    // A connection that fails is closed, which tells the client all that there is to tell.
                    Ok((client, _)) => drop(tokio::spawn(carry(client, self.target, self.guard.clone()))),
                    Err(_) => tokio::time::sleep(super::PAUSE).await,
                }
            }
        });
        Ok(())
    }
}

async fn carry(mut client: TcpStream, target: SocketAddr, guard: Option<Arc<Guard>>) -> Result<()> {
    if let Some(guard) = guard {
        guard.admit(&client)?;
    }
    let mut server = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(target)).await??;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await?;
    Ok(())
}

impl Guard {
    fn admit(&self, client: &TcpStream) -> Result<()> {
        let mut file = self.sockets.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        file.rewind()?;
        let user = user_of(&std::io::read_to_string(&*file)?, client.peer_addr()?, client.local_addr()?);
        let owner = State::require(&self.paths)?.owner;
        ensure!(user.is_some_and(|user| user == 0 || user == owner), "not the sandbox's owner");
        Ok(())
    }
}

/// The user who made the connection from `from` to `to`, by the kernel's table of TCP sockets.
fn user_of(table: &str, from: SocketAddr, to: SocketAddr) -> Option<u32> {
    // A socket that has been closed is listed as root's.
    const ESTABLISHED: &str = "01";
    let notation = |address| match address {
        SocketAddr::V4(it) => Some(format!("{:08X}:{:04X}", u32::from_ne_bytes(it.ip().octets()), it.port())),
        SocketAddr::V6(_) => None,
    };
    let (from, to) = (notation(from)?, notation(to)?);
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, ESTABLISHED, _, _, _, user, ..] if local == from && remote == to => user.parse().ok(),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_traced_to_its_user_while_it_is_open() {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (from, to) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
        let user = || user_of(&std::fs::read_to_string("/proc/self/net/tcp").unwrap(), from, to);
        assert_eq!(user(), Some(nix::unistd::geteuid().as_raw()));
        client.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(user(), None);
    }
}
