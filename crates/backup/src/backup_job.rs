//! `berth serve courier`: one task, which can be run again from its start.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use berth_api::backup_job::{BackupSource, JobResult, JobSpec, StoreLocation, UnusedVolumes, Workers};
use berth_api::roles::port;
use berth_net::socket;
use berth_store::data::Data;
use bytes::Bytes;
use futures::{Stream, stream};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::bucket::Place;
use crate::keys::Keys;
use crate::lines::{self, Lines};
use crate::source::Stored;
use crate::volumes::objects::{self, Volume};
use crate::{copy, file_stream, load, save, sync, volumes};

const TIME_TO_CONNECT: Duration = Duration::from_mins(3);

pub fn run(job_spec: JobSpec) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(carry_out(job_spec)));
    runtime.shutdown_background();
    let words =
        outcome.as_ref().map_or_else(|error| Ok(format!("{error:#}")), |result| result.clone().into_message())?;
    std::fs::write("/dev/termination-log", words).context("this role runs only in a pod")?;
    outcome.map(drop)
}

async fn carry_out(job_spec: JobSpec) -> Result<JobResult> {
    match job_spec {
        JobSpec::Backup { from, recipients, bucket } => save::run(from, recipients, bucket).await,
        JobSpec::Load { to, key, origin, source, volumes } => load::run(&to, &key, origin, source, volumes).await,
        JobSpec::Serve { from, files, scratch } => {
            let (stored, url) = fetch(from, &scratch).await?;
            match stored.serve(url, &files).await? {}
        }
        JobSpec::Copy { from, to, stopped } => {
            copy::run(async || open(&from).await, &to, &stopped).await.map(|()| JobResult::default())
        }
        JobSpec::Arrive { to, stopped, workers } => arrive(&to, &stopped, workers).await.map(|()| JobResult::default()),
        JobSpec::Share { store, workers } => match lines::share(&store, &workers).await? {},
        JobSpec::Touch(location) => {
            let store = open(&location).await?.regardless_of_room();
            store.raise_past(store.revision().await?).await?;
            Ok(JobResult::default())
        }
        JobSpec::Erase { place, live_prefix, volumes } => erase(&place, &live_prefix, volumes).await,
        JobSpec::MoveVolumes(orders) => {
            let store = open(&orders.store).await?;
            spawn_blocking(move || volumes::moves::run(&store, &orders)).await?
        }
        JobSpec::Prepare(location) => open(&location).await.map(|_| JobResult::default()),
        JobSpec::List { url, login, wanted } => {
            let files = serde_json::to_vec(&Place::open(&url, login)?.files_of(&wanted).await?)?;
            let files = stream::iter([Ok(files.into())]);
            file_stream::send(&mut file_stream::answer().await?, files).await.map(|()| JobResult::default())
        }
        JobSpec::Fetch { url, login, wanted } => {
            let (_, file) = Place::open(&url, login)?.read(&wanted).await?;
            file_stream::send(&mut file_stream::answer().await?, file).await.map(|()| JobResult::default())
        }
    }
}

/// A store that has just started takes a moment to have a name and a leader.
pub(crate) async fn open(location: &StoreLocation) -> Result<Data> {
    let deadline = Instant::now() + TIME_TO_CONNECT;
    loop {
        match Data::open(location).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
            opened => return opened.context("cannot reach the tenant's storage"),
        }
    }
}

/// Answers the pod's probe until it is dropped. That is how a job asks the operator for its part.
pub(crate) fn say_ready() -> Result<AbortOnDropHandle<()>> {
    let listener = socket::listen(socket::any_address(port::HEALTH))?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            socket::accept(&listener).await;
        }
    })))
}

/// What `work` sends on a thread of its own, and then its failure, so that no reader takes a part for the whole.
pub fn from_thread<T: Send + 'static, W>(work: W) -> impl Stream<Item = Result<T>> + use<T, W>
where
    W: FnOnce(&dyn Fn(T) -> Result<()>) -> Result<()> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(8);
    spawn_blocking(move || {
        let outcome = work(&|item| sender.blocking_send(Ok(item)).map_err(|_| anyhow!("nobody reads on")));
        outcome.map_err(|error| sender.blocking_send(Err(error)).is_ok())
    });
    stream::poll_fn(move |context| receiver.poll_recv(context))
}

/// Passes on what is written, in parts.
pub fn parts(send: &dyn Fn(Bytes) -> Result<()>) -> impl Write {
    struct Parts<'a>(&'a dyn Fn(Bytes) -> Result<()>);
    impl Write for Parts<'_> {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0(Bytes::copy_from_slice(bytes)).map(|()| bytes.len()).map_err(std::io::Error::other)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    BufWriter::with_capacity(64 << 10, Parts(send))
}

/// Also returns the file's URL, if it is from a bucket.
async fn fetch(from: BackupSource, scratch: &Path) -> Result<(Stored, Option<String>)> {
    match from {
        BackupSource::Bucket { url, login, wanted, key } => {
            let keys = key.map(|file| Keys::parse(&std::fs::read_to_string(file)?)).transpose();
            let keys = keys.context("cannot use the key `key` of from.keySecret")?.unwrap_or_default();
            let (url, file) = Place::open(&url, login)?.read(&wanted).await?;
            Ok((Stored::write(scratch, keys, file).await?, Some(url)))
        }
        BackupSource::Tenant(original) => {
            // With a key that is never stored, since the file is on a node's disk for a while.
            let keys = Keys::generate();
            let write = async |file| Stored::write(scratch, keys.clone(), file).await;
            Ok((save::archive_of(open(&original.store).await?, original, keys.recipients(), write).await?.1, None))
        }
    }
}

/// The volumes take long, and the store's changes can be followed only until it compacts them. So the volumes begin.
async fn arrive(to: &StoreLocation, stopped: &Path, workers: Workers) -> Result<()> {
    let lines = Arc::new(Lines::listen()?);
    let list = async || objects::volumes_now(&lines.store().await?).await;
    let (volumes, mut copies) = (list().await?, volumes::arrival::Copies::new(lines.clone(), workers));
    let copies = spawn_blocking(move || copies.begin(&volumes).map(|()| copies)).await??;
    copy::run(async || lines.store().await, to, stopped).await?;
    let volumes = list().await?;
    spawn_blocking(move || copies.finish(&volumes)).await?
}

/// The volumes go first, since only the place's own objects tell which they are.
async fn erase(place: &StoreLocation, live_prefix: &str, volumes: Option<UnusedVolumes>) -> Result<JobResult> {
    let is_in_use = place.prefix == live_prefix;
    match volumes {
        None => {}
        Some(UnusedVolumes { workers, suffix: Some(suffix), .. }) => {
            spawn_blocking(move || volumes::erase::given_up(&workers, &suffix)).await??;
        }
        Some(UnusedVolumes { workers, .. }) if is_in_use => {
            let live = volumes_at(place, live_prefix).await?;
            spawn_blocking(move || volumes::erase::superseded(&workers, &live)).await??;
        }
        Some(orders) => {
            let (unused, live) = (volumes_at(place, &place.prefix).await?, volumes_at(place, live_prefix).await?);
            spawn_blocking(move || volumes::erase::unused(&orders, &unused, &live)).await??;
        }
    }
    if !is_in_use {
        sync::erase(&open(place).await?).await?;
    }
    Ok(JobResult::default())
}

/// The PersistentVolumes below another prefix of the same store.
pub(crate) async fn volumes_at(store: &StoreLocation, prefix: &str) -> Result<BTreeMap<String, Volume>> {
    objects::volumes_now(&open(&StoreLocation { prefix: prefix.into(), ..store.clone() }).await?).await
}
