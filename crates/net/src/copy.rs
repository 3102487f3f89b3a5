//! Joins two TCP connections, passing on half-closes.
//!
//! On Linux the bytes move by `splice` and never enter the process. A pipe is borrowed only while bytes are in flight,
//! so an idle connection holds no buffer and no extra descriptor.

use std::io;

use prometheus_client::metrics::counter::Counter;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

/// Adds the bytes that pass either way to `moved`.
pub(crate) async fn join(mut one: TcpStream, mut other: TcpStream, moved: &Counter) -> io::Result<()> {
    let ((from_one, to_one), (from_other, to_other)) = (one.split(), other.split());
    tokio::try_join!(one_way(from_one, to_other, moved), one_way(from_other, to_one, moved)).map(drop)
}

#[cfg(not(target_os = "linux"))]
async fn one_way(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, moved: &Counter) -> io::Result<()> {
    moved.inc_by(tokio::io::copy(&mut from, &mut to).await?);
    to.shutdown().await
}

#[cfg(target_os = "linux")]
async fn one_way(from: ReadHalf<'_>, mut to: WriteHalf<'_>, moved: &Counter) -> io::Result<()> {
    use tokio::io::Interest;

    let (source, sink): (&TcpStream, &TcpStream) = (from.as_ref(), to.as_ref());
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
