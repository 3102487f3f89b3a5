//! Loads a backup into a place that the tenant does not use yet.
//!
//! The upload begins with its [`Summary`], since the volumes must be placed before the file's own manifest has come.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use berth_api::backup_job::{JobResult, Origin, SourcePod, StoreLocation, Summary, VolumeTarget};
use berth_volume::record::read_field;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::backup_job::{from_thread, open, volumes_at};
use crate::convert::{Converter, SecretKey, check_prefix};
use crate::revision::{self, MOST_FILLER_FOR_A_RESTORE};
use crate::volumes::load::{Loader, outcome};
use crate::{archive, file_stream, source, sync};

pub async fn run(
    to: &StoreLocation,
    key: &Path,
    origin: Origin,
    source: Option<SourcePod>,
    target: VolumeTarget,
) -> Result<JobResult> {
    let own = SecretKey::new(std::fs::read_to_string(key.join("name"))?, &std::fs::read_to_string(key.join("key"))?)?;
    let (store, live_prefix, choice) = (open(to).await?, target.live_prefix.clone(), target.choice);
    let live_volumes = async || match &live_prefix {
        Some(prefix) => volumes_at(to, prefix).await.map(Some),
        None => Ok(None),
    };
    let live = live_volumes().await?;
    if store.needs_room() {
        // What an earlier try has left would count twice.
        sync::erase(&store).await?;
    }
    let upload = match source {
        Some(pod) => source::file(&pod).await?.boxed(),
        None => file_stream::receive(file_stream::answer().await?).boxed(),
    };
    let mut upload = SyncIoBridge::new(StreamReader::new(upload.map_err(std::io::Error::other).fuse()));
    let (Summary { manifest, bytes, .. }, upload) =
        spawn_blocking(move || read_summary(&mut upload).map(|summary| (summary, upload))).await??;
    store.make_room(bytes.try_into()?).await?;
    let mut floor = 0;
    if let Origin::NewTenant { is_ahead } = origin {
        let otherwise = if target.has_lost_its_store {
            "move it to an etcd of its own by changing spec.storage, and restore again"
        } else {
            "delete it and add --own-etcd (storage: {})"
        };
        let advice = &format!(
            "If the tenant last ran in this very store, add --same-store (sameStore in a Restore). If not, {otherwise}"
        );
        floor = revision::after_restore(&manifest, store.can_skip(), is_ahead, Timestamp::now());
        revision::check_reach(&store, floor, MOST_FILLER_FOR_A_RESTORE, advice).await?;
    }
    let theirs = manifest.keys.get("encryption").map(SecretKey::all_in).transpose()?.unwrap_or_default();
    let (is_fork, prefix, (done, loaded)) = (origin == Origin::OtherTenant, to.prefix.clone(), oneshot::channel());
    let entries = from_thread(move |send| {
        let mut workers = Loader::start(&manifest, &target, is_fork, live.as_ref())?;
        let (mut reader, _) = archive::Reader::open(upload, |record| workers.add(&record))?;
        let capacities = live.into_iter().flatten().map(|(name, volume)| (name, volume.capacity)).collect();
        let mut converter = Converter {
            theirs,
            own,
            is_fork,
            placement: workers.commit()?,
            capacities,
            vacated: [].into(),
            volumes: [].into(),
        };
        while let Some(entry) = reader.next_entry()? {
            check_prefix(&entry, manifest.prefix(), &prefix)?;
            converter.convert(entry)?.map(send).transpose()?;
        }
        drop(done.send((workers, manifest, converter.placement, converter.volumes)));
        Ok(())
    });
    let objects = sync::run(entries, &store).await?;
    store.raise_past(floor).await?;
    let (workers, manifest, placement, restored) = loaded.await?;
    spawn_blocking(|| workers.wait_until_verified()).await??;
    // The tenant has served meanwhile, and may have made more.
    let outcome = outcome(&manifest, choice, (&placement, &restored), live_volumes().await?.as_ref());
    Ok(JobResult { objects, volumes: outcome.changed, notes: outcome.notes, ..JobResult::default() })
}

fn read_summary(upload: &mut impl Read) -> Result<Summary> {
    let summary = read_field(upload).and_then(|field| Ok(serde_json::from_slice(&field)?));
    // Its own words could quote a key.
    summary.ok().context("the upload has no summary: it broke off, or the command is older than the installation")
}
