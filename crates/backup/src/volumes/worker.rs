//! A connection to a virtual worker, for a thread that may block. The tenant can be root there, so nothing is trusted.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_api::backup_job::Workers;
use berth_api::roles::port;
use berth_api::volume::{Location, SERVER_NAME, split_directory};
use berth_net::socket;
use berth_net::tls::{BlockingClient, Identity};
use berth_volume::protocol::{Answer, Claim, Connection, Frame, Request};
use berth_volume::record::Record;
use berth_volume::syntax::Syntax;
use tokio::net::TcpStream;
use tokio::runtime::Handle;

/// A worker that has just started takes a moment to listen, and one that runs to get a renewed certificate.
const TIME_TO_CONNECT: Duration = Duration::from_mins(2);
/// For a pass that finds nothing new, and for hooks.
const PATIENCE: Duration = Duration::from_mins(30);
/// How many times its claim's size it may send. Not every storage class enforces that size.
const MOST_CLAIMS: u64 = 20;
/// In bytes a second: a disk that is slower takes too long to verify.
const SLOWEST_DISK: u64 = 10 << 20;

pub struct Worker {
    pub name: String,
    /// As it was last described.
    pub claim: Claim,
    connection: Connection<BlockingClient>,
    syntax: Syntax,
    bytes_left: u64,
}

fn find<'a>(workers: &'a Workers, name: &str) -> Result<&'a berth_api::backup_job::Worker> {
    workers.all.get(name).with_context(|| format!("worker {name} does not exist"))
}

impl Worker {
    pub fn connect(workers: &Workers, name: &str) -> Result<Self> {
        let ip = find(workers, name)?.ip.as_ref().map_err(|why| anyhow!("worker {name} {why}"))?;
        let dial = || Ok(Handle::current().block_on(socket::connect(ip, port::VOLUMES, Duration::from_secs(5)))?);
        Self::over(workers, name, dial)
    }

    pub fn over(workers: &Workers, name: &str, dial: impl Fn() -> Result<TcpStream>) -> Result<Self> {
        let worker = find(workers, name)?;
        let greet = || {
            let [ca, certificate, key] = ["ca.crt", "tls.crt", "tls.key"].map(|file| workers.files.join(file));
            let stream = socket::blocking(dial()?, TIME_TO_CONNECT)?;
            let stream = Identity::load(&ca, &certificate, &key)?.connect_blocking(SERVER_NAME, stream)?;
            let mut this = Self {
                name: name.into(),
                claim: Claim::default(),
                connection: Connection::new(stream),
                syntax: Syntax::default(),
                bytes_left: worker.claim_mebibytes.saturating_mul(MOST_CLAIMS << 20),
            };
            this.describe(&Request::Describe)?;
            this.set_patience(PATIENCE).map(|()| this)
        };
        let deadline = Instant::now() + TIME_TO_CONNECT;
        loop {
            match greet() {
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(250)),
                greeted => return greeted.with_context(|| format!("cannot reach worker {name}")),
            }
        }
    }

    /// `request` is one that is answered with a `Claim`.
    pub fn describe(&mut self, request: &Request) -> Result<()> {
        self.connection.send(request)?;
        let Frame::Message(Answer::Claim(claim)) = self.connection.receive()? else {
            bail!("it cannot list its claim")
        };
        self.claim = claim;
        Ok(())
    }

    /// The directories on its claim that hold data, each with its volume's name, from the oldest.
    pub fn directories(&self) -> impl Iterator<Item = (String, Location)> {
        self.claim.directories.iter().filter_map(|directory| {
            let place = Location { worker: self.name.clone(), directory: directory.clone() };
            Some((split_directory(directory)?.0.to_owned(), place))
        })
    }

    pub fn send(&mut self, request: &Request) -> Result<()> {
        self.connection.send(request).with_context(|| format!("worker {}", self.name))
    }

    pub fn send_record(&mut self, record: &Record) -> Result<()> {
        self.connection.send_record(record).with_context(|| format!("worker {}", self.name))
    }

    /// For a request that is answered with no records.
    pub fn ask(&mut self, request: &Request) -> Result<()> {
        self.send(request).and_then(|()| self.wait())
    }

    pub fn wait(&mut self) -> Result<()> {
        self.answer().map(drop)
    }

    /// One that follows no records.
    pub fn answer(&mut self) -> Result<Answer> {
        self.receive(&mut |_| bail!("it sends data unasked"))
    }

    /// Has it verify `bytes`, and returns at once.
    pub fn commit(&mut self, bytes: u64) -> Result<()> {
        self.set_patience(PATIENCE + Duration::from_secs(bytes / SLOWEST_DISK))?;
        self.send(&Request::Commit)
    }

    /// Hands `take` the records before the answer.
    pub fn receive(&mut self, take: &mut dyn FnMut(Record) -> Result<()>) -> Result<Answer> {
        let mut receive = || loop {
            match self.connection.receive()? {
                Frame::Message(Answer::Failed(why)) => bail!("{why:.1000}"),
                Frame::Message(answer) => return self.syntax.check_end().map(|()| answer),
                Frame::Record(record) => {
                    let length = record.encoded_len() as u64;
                    ensure!(
                        length <= self.bytes_left,
                        "it has sent over {MOST_CLAIMS} times the size of its claim: raise the pool's virtual.volumes.size"
                    );
                    self.bytes_left -= length;
                    self.syntax.check(&record)?;
                    take(record)?;
                }
            }
        };
        receive().with_context(|| format!("worker {}", self.name))
    }

    fn set_patience(&self, patience: Duration) -> Result<()> {
        let socket = &self.connection.stream().sock;
        Ok(socket.set_read_timeout(Some(patience)).and_then(|()| socket.set_write_timeout(Some(patience)))?)
    }
}
