//! A network path that can be cut without either end being told.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::support::serve;

pub struct Link {
    pub address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    down: AtomicBool,
    slow: AtomicBool,
    cuts: Notify,
    bytes: AtomicUsize,
    dials: Mutex<Vec<Instant>>,
}

impl Link {
    pub fn to(upstream: SocketAddr) -> Self {
        let state = Arc::new(State::default());
        let shared = state.clone();
        Self { address: serve(move |client| shared.clone().carry(client, upstream)), state }
    }

    /// Open connections fall silent for good, as when a NAT forgets them. New ones are closed until [`Self::restore`].
    pub fn cut(&self) {
        self.state.down.store(true, Relaxed);
        self.state.cuts.notify_waiters();
    }

    pub fn restore(&self) {
        self.state.down.store(false, Relaxed);
    }

    /// Passes at most 80 KiB a second each way.
    pub fn slow_down(&self) {
        self.state.slow.store(true, Relaxed);
    }

    pub fn bytes(&self) -> usize {
        self.state.bytes.load(Relaxed)
    }

    /// When each connection came.
    pub fn dials(&self) -> Vec<Instant> {
        self.state.dials.lock().unwrap().clone()
    }
}

impl State {
    async fn carry(self: Arc<Self>, mut client: TcpStream, upstream: SocketAddr) -> std::io::Result<()> {
        self.dials.lock().unwrap().push(Instant::now());
        let cut = self.cuts.notified();
        if self.down.load(Relaxed) {
            return Ok(());
        }
        let mut server = TcpStream::connect(upstream).await?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            biased;
            () = cut => std::future::pending().await,
            result = self.pass(from_client, to_server) => result,
            result = self.pass(from_server, to_client) => result,
        }
    }

    async fn pass(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> std::io::Result<()> {
        let mut buffer = vec![0; 16 * 1024];
        while let length @ 1.. = from.read(&mut buffer).await? {
            self.bytes.fetch_add(length, Relaxed);
            to.write_all(&buffer[..length]).await?;
            if self.slow.load(Relaxed) {
                sleep(Duration::from_millis(200)).await;
            }
        }
        Ok(())
    }
}
