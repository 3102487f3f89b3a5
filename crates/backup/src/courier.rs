//! `berth serve courier`: one errand, which can be run again from its start.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::courier::{Depot, Errand, Manifest, Origin, Receipt, Shelf};
use berth_store::data::{Data, Entry};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::bucket::Place;
use crate::convert::{Converter, SecretKey};
use crate::{archive, keys, line, sync};

const TIME_TO_CONNECT: Duration = Duration::from_mins(3);
const MOST_FILLER_FOR_A_MOVE: i64 = 20_000_000;
/// Less, since the tenant is down meanwhile.
const MOST_FILLER_FOR_A_RESTORE: i64 = 2_000_000;
/// The filler grows with the backup's age, and an old backup must not keep its tenant down for long.
const TIME_FOR_FILLER: Duration = Duration::from_secs(90);
/// A greater leap could keep the tenant from ever moving to an etcd.
const LONGEST_LEAP: i64 = 5_000_000;
/// Added to the guess of how far a tenant went on after its backup.
const LEAST_LEAD: i64 = 10_000;

pub fn run(errand: Errand) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(carry_out(errand)));
    runtime.shutdown_background();
    let words = outcome.as_ref().map_or_else(|error| Ok(format!("{error:#}")), serde_json::to_string)?;
    std::fs::write("/dev/termination-log", words).context("this role runs only in a pod")?;
    outcome.map(drop)
}

async fn carry_out(errand: Errand) -> Result<Receipt> {
    match errand {
        Errand::Backup { from, manifest, recipients, bucket } => {
            let manifest = serde_json::from_slice(&std::fs::read(manifest)?).ok().context("the manifest is damaged")?;
            back_up(&open(&from).await?, manifest, recipients, bucket).await
        }
        Errand::Load { to, key, origin } => load(&open(&to).await?, &key, origin).await,
        Errand::Copy { from, to, margin } => {
            let (from, to) = (open(&from).await?, open(&to).await?);
            let objects = sync::run(sync::entries(from.scan().await?), &to).await?;
            let floor = from.revision().await? + margin.unwrap_or_default();
            let is_in_reach = to.can_skip() || floor - to.revision().await? < MOST_FILLER_FOR_A_MOVE;
            ensure!(
                is_in_reach && to.raise_past(floor, MOST_FILLER_FOR_A_MOVE).await?,
                "the new etcd is over {MOST_FILLER_FOR_A_MOVE} revisions behind: raise it past {floor} with etcdutl"
            );
            Ok(Receipt { objects, warning: None })
        }
        Errand::Touch(depot) => {
            let store = open(&depot).await?;
            store.raise_past(store.revision().await?, 1).await?;
            Ok(Receipt::default())
        }
        Errand::Erase(depot) => sync::run(stream::empty(), &open(&depot).await?).await.map(|_| Receipt::default()),
        Errand::Fetch { url, namespace, tenant } => {
            let file = Place::open(&url)?.read(&namespace, &tenant).await?;
            line::send(&mut line::answer().await?, file).await.map(|()| Receipt::default())
        }
    }
}

/// A store that has just started takes a moment to have a name and a leader.
async fn open(depot: &Depot) -> Result<Data> {
    let deadline = Instant::now() + TIME_TO_CONNECT;
    loop {
        match Data::open(depot).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(200)).await,
            opened => return opened.context("cannot reach the tenant's storage"),
        }
    }
}

/// What `work` sends on a thread of its own, and then its failure, so that no reader takes a part for the whole.
pub fn from_thread<T: Send + 'static, W>(work: W) -> impl Stream<Item = Result<T>> + use<T, W>
where
    W: FnOnce(&dyn Fn(T) -> Result<()>) -> Result<()> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(8);
    tokio::task::spawn_blocking(move || {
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

async fn back_up(
    store: &Data,
    mut manifest: Manifest,
    recipients: Vec<String>,
    bucket: Option<Shelf>,
) -> Result<Receipt> {
    // First, since the revision that is read lasts only until the next compaction but one.
    let (place, mut line) = match &bucket {
        Some(shelf) => (Some(Place::open(&shelf.url)?), None),
        None => (None, Some(line::answer().await?)),
    };
    let (mut scan, (sender, mut pages)) = (store.scan().await?, mpsc::channel::<Option<Vec<Entry>>>(1));
    (manifest.revision, manifest.created_at) = (scan.revision, Timestamp::now());
    let file = from_thread(move |send| {
        keys::seal(&recipients, parts(send), |sink| {
            let mut writer = archive::Writer::start(sink, &manifest)?;
            while let Some(page) = pages.blocking_recv().context("the tenant's data could not be read")? {
                page.iter().try_for_each(|entry| writer.add(entry))?;
            }
            writer.finish().map(drop)
        })
    });
    let read = async move {
        let mut objects = 0;
        loop {
            let page = scan.next().await.context("cannot read the tenant's data")?;
            let size = page.as_ref().map(Vec::len);
            // If nobody takes it, the other side says why.
            let (Ok(()), Some(size)) = (sender.send(page).await, size) else { return anyhow::Ok(objects) };
            objects += i64::try_from(size)?;
        }
    };
    let write = async {
        match (&place, &mut line) {
            (Some(place), _) => place.write(file).await.context("cannot store the backup"),
            (None, line) => line::send(line.as_mut().context("there is no line")?, file).await,
        }
    };
    let (objects, stored) = tokio::join!(read, write);
    let (objects, mut warning) = (objects?, stored.map(|()| None)?);
    if let Some((place, keep)) = place.zip(bucket.and_then(|shelf| shelf.keep)) {
        warning =
            place.thin_out(keep.into()).await.err().map(|error| format!("old backups were not deleted: {error:#}"));
    }
    Ok(Receipt { objects, warning })
}

async fn load(store: &Data, key: &Path, origin: Origin) -> Result<Receipt> {
    let own = SecretKey::new(std::fs::read_to_string(key.join("name"))?, &std::fs::read_to_string(key.join("key"))?)?;
    let upload = line::receive(line::answer().await?).map_err(std::io::Error::other).boxed();
    let (upload, (tell, floor)) =
        (SyncIoBridge::new(StreamReader::new(upload.fuse())), tokio::sync::oneshot::channel());
    let entries = from_thread(move |send| {
        let (mut reader, manifest) = archive::Reader::open(upload)?;
        let theirs = manifest.keys.get("encryption").map(SecretKey::all_in).transpose()?.unwrap_or_default();
        let converter = Converter { theirs, own, is_fork: origin == Origin::OtherTenant };
        let _ = tell.send(reached_since(&manifest, Timestamp::now()));
        while let Some(entry) = reader.next_entry()? {
            converter.convert(entry)?.map(send).transpose()?;
        }
        Ok(())
    });
    let objects = sync::run(entries, store).await?;
    let is_ahead = origin != Origin::OtherStore || {
        let raise = store.raise_past(floor.await?, MOST_FILLER_FOR_A_RESTORE);
        timeout(TIME_FOR_FILLER, raise).await.unwrap_or(Ok(false))?
    };
    let advice = "restart the kubelets and the pods of machines that were its nodes, or they will miss changes";
    Ok(Receipt {
        objects,
        warning: (!is_ahead).then(|| format!("the store's revision may be below the old one: {advice}")),
    })
}

/// A revision that the tenant cannot have reached, unless it has since written twice as fast as in its whole life.
fn reached_since(manifest: &Manifest, now: Timestamp) -> i64 {
    let life = manifest.created_at.duration_since(manifest.tenant_created_at).as_secs().max(60);
    let since = now.duration_since(manifest.created_at).as_secs().max(0);
    let more = manifest.revision.saturating_mul(since).saturating_mul(2) / life;
    let more = more.min(LONGEST_LEAP);
    manifest.revision.saturating_add(more).saturating_add(LEAST_LEAD).clamp(0, 1 << 52)
}
