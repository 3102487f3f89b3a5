//! How a backup job reaches the store and the workers of another cluster: through the command line, which joins a
//! port-forward to it with one to that cluster, and keeps one such line spare.
//!
//! ```text
//! job ─ greeting, a Destination ─► command line ─► the other side ─ dials ─► store or worker
//!     ◄─ a Reply, and from then on that one's own protocol ─┘
//! ```

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use berth_api::backup_job::{StoreAccess, StoreLocation, Worker};
use berth_api::roles::port;
use berth_net::socket;
use berth_store::data::{self, Data, Duplex};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

const TIME_TO_COME: Duration = Duration::from_mins(5);
/// The command always holds a line. Without any for so long, it is gone, and the tenant should serve again.
const TIME_TO_RETURN: Duration = Duration::from_secs(30);
const TIME_TO_DIAL: Duration = Duration::from_secs(5);
const BUFFER: usize = 64 << 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub enum Destination {
    Store,
    Worker(String),
}

/// Of a store.
#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    pub prefix: String,
    pub is_kine: bool,
}

type Reply = Result<Layout, String>;

/// The side that asks.
pub struct Lines {
    spare: Mutex<mpsc::Receiver<TcpStream>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Lines {
    pub fn listen() -> Result<Self> {
        let (listener, (sender, spare)) = (listen()?, mpsc::channel(1));
        let accepting = tokio::spawn(async move { while sender.send(greet(&listener).await).await.is_ok() {} });
        Ok(Self { spare: spare.into(), _accepting: AbortOnDropHandle::new(accepting) })
    }

    pub async fn store(&self) -> Result<Data> {
        let (line, Layout { prefix, is_kine }) = self.open(&Destination::Store).await?;
        Data::over(line, prefix, is_kine).await.context("cannot read the storage that the data comes from")
    }

    /// A spare line may have broken, and what it leads to may be starting.
    pub async fn open(&self, destination: &Destination) -> Result<(TcpStream, Layout)> {
        let mut failure = anyhow!("the command line did not come");
        let tries = async {
            loop {
                let mut line = self.spare.lock().await.recv().await?;
                match ask(&mut line, destination).await {
                    Ok(layout) => return Some((line, layout)),
                    Err(error) => failure = error,
                }
                sleep(BETWEEN_TRIES).await;
            }
        };
        timeout(TIME_TO_COME, tries).await.ok().flatten().ok_or(failure)
    }
}

pub async fn ask(line: &mut impl Duplex, destination: &Destination) -> Result<Layout> {
    let exchange = async {
        write(line, destination).await?;
        read::<Reply>(line).await
    };
    timeout(4 * TIME_TO_DIAL, exchange).await.context("the other side does not answer")??.map_err(|why| anyhow!(why))
}

/// The side that leads on. Ends with the line.
pub async fn answer(
    mut line: impl Duplex,
    dial: impl AsyncFnOnce(Destination) -> Result<(Box<dyn Duplex>, Layout)>,
) -> Result<()> {
    match dial(read(&mut line).await?).await {
        Ok((far, layout)) => {
            write(&mut line, &Reply::Ok(layout)).await?;
            join(line, far).await;
            Ok(())
        }
        Err(error) => write(&mut line, &Reply::Err(format!("{:.1000}", format!("{error:#}")))).await,
    }
}

/// Until either side ends, since a port-forward passes on no half-close.
pub async fn join(one: impl Duplex, other: impl Duplex) {
    let ((one_in, mut one_out), (other_in, mut other_out)) = (tokio::io::split(one), tokio::io::split(other));
    let (mut one_in, mut other_in) =
        (BufReader::with_capacity(BUFFER, one_in), BufReader::with_capacity(BUFFER, other_in));
    tokio::select! {
        _ = tokio::io::copy_buf(&mut one_in, &mut other_out) => {}
        _ = tokio::io::copy_buf(&mut other_in, &mut one_out) => {}
    }
}

/// The job in a tenant that leaves. It only ever ends with a failure, and is deleted once it is not needed.
pub async fn share(store: &StoreLocation, workers: &BTreeMap<String, Worker>) -> Result<std::convert::Infallible> {
    let dial = async |destination| -> Result<(Box<dyn Duplex>, Layout)> {
        let Destination::Worker(name) = destination else {
            let is_kine = matches!(store.access, StoreAccess::Kine { .. });
            return Ok((data::dial(store).await?, Layout { prefix: store.prefix.clone(), is_kine }));
        };
        let worker = workers.get(&name).with_context(|| format!("worker {name} does not exist"))?;
        let ip = worker.ip.as_ref().map_err(|why| anyhow!("worker {name} {why}"))?;
        Ok((Box::new(socket::connect(ip, port::VOLUMES, TIME_TO_DIAL).await?), Layout::default()))
    };
    let (listener, mut open, mut patience) = (listen()?, FuturesUnordered::new(), TIME_TO_COME);
    loop {
        tokio::select! {
            line = greet(&listener) => open.push(answer(line, &dial)),
            Some(_) = open.next() => patience = TIME_TO_RETURN,
            () = sleep(patience), if open.is_empty() => anyhow::bail!("the command has gone"),
        }
    }
}

fn listen() -> Result<TcpListener> {
    Ok(socket::listen((Ipv4Addr::LOCALHOST, port::BACKUP_JOB).into())?)
}

/// As for a [`crate::file_stream`].
async fn greet(listener: &TcpListener) -> TcpStream {
    let (mut line, _) = socket::accept(listener).await;
    // A failure shows again when the line is used.
    let _ = line.write_u8(1).await;
    line
}

async fn write(line: &mut impl Duplex, message: &impl Serialize) -> Result<()> {
    let message = serde_json::to_vec(message)?;
    line.write_all(&[&u16::try_from(message.len())?.to_be_bytes(), &message[..]].concat()).await?;
    Ok(line.flush().await?)
}

async fn read<M: DeserializeOwned>(line: &mut impl Duplex) -> Result<M> {
    let mut message = vec![0; line.read_u16().await.context("the line broke")?.into()];
    line.read_exact(&mut message).await.context("the line broke")?;
    Ok(serde_json::from_slice(&message)?)
}
