//! Joins a client's connection to a server's, passing on half-closes.
//!
//! Between TCP sockets on Linux the bytes move by `splice` and never enter the process. A pipe is borrowed only while bytes are in flight,
//! so an idle connection holds no buffer and no extra descriptor.

use std::io;
use std::pin::pin;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::socket::within;

/// How long a peer may go on once the control plane has closed its side. Without a limit it could stay for ever.
pub(crate) const LINGER: Duration = Duration::from_secs(10);

/// Adds the bytes that pass either way to `moved`.
pub async fn join(mut client: TcpStream, mut server: TcpStream, moved: &Counter) -> io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let requests = async {
        let passed = one_way(&mut from_client, &mut to_server, moved).await;
        if passed.is_ok() { passed } else { discard(from_client, to_server).await }
    };
    both_ways(requests, one_way(&mut from_server, &mut to_client, moved)).await
}

/// For streams whose bytes must pass through the process, such as TLS.
pub(crate) async fn join_streams(
    client: impl AsyncRead + AsyncWrite,
    server: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let ((mut from_client, to_client), (from_server, mut to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let requests = async {
        let passed = buffered(&mut from_client, &mut to_server).await;
        if passed.is_ok() { passed } else { discard(from_client, to_server).await.map(|()| 0) }
    };
    both_ways(requests, buffered(from_server, to_client)).await.map(drop)
}

/// For a client that may write on, as kubectl's pings do, while it reads the last answers of a server that has closed.
/// Closing its socket now would answer those writes with a reset, and throw the unread answers away.
async fn discard(mut from_client: impl AsyncRead + Unpin, mut to_server: impl AsyncWrite + Unpin) -> io::Result<()> {
    // It may as well be the client that has gone.
    let _ = to_server.shutdown().await;
    tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await.map(drop)
}

async fn both_ways<T>(
    requests: impl Future<Output = io::Result<T>>,
    answers: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let (mut requests, mut answers) = (pin!(requests), pin!(answers));
    tokio::select! {
        result = &mut requests => {
            result?;
            answers.await
        }
        result = &mut answers => {
            result?;
            within(LINGER, "the client's close", requests).await
        }
    }
}

async fn buffered(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<u64> {
    let moved = tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await.map(|()| moved)
}

#[cfg(not(target_os = "linux"))]
async fn one_way(from: &mut ReadHalf<'_>, to: &mut WriteHalf<'_>, moved: &Counter) -> io::Result<()> {
    moved.inc_by(buffered(from, to).await?);
    Ok(())
}

#[cfg(target_os = "linux")]
async fn one_way(from: &mut ReadHalf<'_>, to: &mut WriteHalf<'_>, moved: &Counter) -> io::Result<()> {
    use tokio::io::Interest;

    let (source, sink): (&TcpStream, &TcpStream) = ((*from).as_ref(), (*to).as_ref());
    loop {
        let mut pipe = source.async_io(Interest::READABLE, || pipe::Pipe::filled_from(source)).await?;
        if pipe.held() == 0 {
            break;
        }
        moved.inc_by(pipe.held() as u64);
        while pipe.held() > 0 {
            sink.async_io(Interest::WRITABLE, || pipe.drain_into(sink)).await?;
        }
    }
    to.shutdown().await
}

#[cfg(target_os = "linux")]
mod pipe {
    use std::cell::RefCell;
    use std::io;
    use std::os::fd::OwnedFd;

    use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
    use tokio::net::TcpStream;

    const CAPACITY: i32 = 512 * 1024;
    const MOST_SPARE: usize = 8;

    thread_local! {
        static SPARE: RefCell<Vec<Ends>> = const { RefCell::new(Vec::new()) };
    }

    /// The read end, then the write end.
    type Ends = (OwnedFd, OwnedFd);

    pub struct Pipe {
        ends: Option<Ends>,
        held: usize,
    }

    impl Pipe {
        /// Holds nothing at the end of the stream.
        pub fn filled_from(source: &TcpStream) -> io::Result<Self> {
            let ends = SPARE.with_borrow_mut(Vec::pop).map_or_else(open, Ok)?;
            let filled = splice(source, None, &ends.1, None, CAPACITY as usize, SpliceFFlags::SPLICE_F_NONBLOCK);
            let pipe = Self { ends: Some(ends), held: filled.unwrap_or(0) };
            filled?;
            Ok(pipe)
        }

        pub fn held(&self) -> usize {
            self.held
        }

        pub fn drain_into(&mut self, sink: &TcpStream) -> io::Result<()> {
            if let Some((output, _)) = &self.ends {
                self.held -= splice(output, None, sink, None, self.held, SpliceFFlags::SPLICE_F_NONBLOCK)?;
            }
            Ok(())
        }
    }

    fn open() -> io::Result<Ends> {
        let ends = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // Past the user's quota the pipe stays small, which is slower and still correct.
        let _ = fcntl(&ends.1, FcntlArg::F_SETPIPE_SZ(CAPACITY));
        Ok(ends)
    }

    impl Drop for Pipe {
        fn drop(&mut self) {
            // A pipe that holds one connection's bytes must never serve another.
            if self.held == 0 {
                let _ = SPARE.try_with(|spare| {
                    let mut spare = spare.borrow_mut();
                    if spare.len() < MOST_SPARE {
                        spare.extend(self.ends.take());
                    }
                });
            }
        }
    }
}
