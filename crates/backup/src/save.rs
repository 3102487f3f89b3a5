//! Makes a backup: the volumes, and then the store as it was while their writers were frozen.

use anyhow::{Context, Result};
use berth_api::backup_job::{BucketFile, JobResult, Manifest, Original};
use berth_store::data::{Data, Entry};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::oneshot;

use crate::archive::VolumeWriter;
use crate::backup_job::{from_thread, open, parts};
use crate::bucket::Place;
use crate::{entries, file_stream, keys, volumes};

pub async fn run(original: Original, recipients: Vec<String>, bucket: Option<BucketFile>) -> Result<JobResult> {
    let store = open(&original.store).await?;
    let Some(bucket) = bucket else {
        // First, since the revision that is read lasts only until the next compaction but one.
        let mut line = file_stream::answer().await?;
        let send = async |file| file_stream::send(&mut line, file).await;
        return Ok(archive_of(store, original, recipients, send).await?.0);
    };
    let place = Place::open(&bucket.url, bucket.login)?;
    let (mut result, ()) = archive_of(store, original, recipients, async |file| place.write(file).await).await?;
    if let Some(keep) = bucket.keep {
        match place.prune(keep.into()).await {
            Ok(oldest_kept) => result.oldest_kept = oldest_kept,
            Err(error) => result.warning = Some(format!("old backups were not deleted: {error:#}")),
        }
    }
    Ok(result)
}

/// Hands `write` the file.
pub async fn archive_of<T>(
    store: Data,
    original: Original,
    recipients: Vec<String>,
    write: impl AsyncFnOnce(BoxStream<'static, Result<Bytes>>) -> Result<T>,
) -> Result<(JobResult, T)> {
    let (done, result) = oneshot::channel();
    let file = from_thread(move |send| {
        keys::seal(&recipients, parts(send), |sink| {
            drop(done.send(write_archive(&store, &original, sink)?));
            Ok(())
        })
    });
    let written = write(file.boxed()).await?;
    Ok((result.await?, written))
}

fn write_archive(store: &Data, original: &Original, sink: &mut dyn std::io::Write) -> Result<JobResult> {
    let mut manifest: Manifest =
        serde_json::from_slice(&std::fs::read(&original.manifest)?).ok().context("the manifest is damaged")?;
    let mut writer = VolumeWriter::start(sink)?;
    let moment = volumes::save::capture(store, original, &mut |record| writer.add(record))?;
    let mut result = JobResult {
        volumes: moment.saved.len(),
        volume_bytes: moment.saved.iter().fold(0, |sum, volume| sum.saturating_add(volume.bytes)),
        pause_milliseconds: moment.pause_milliseconds,
        notes: moment.left_out.iter().map(ToString::to_string).collect(),
        snapshots: moment.snapshots,
        snapshot_failure: moment.snapshot_failure,
        hook_failure: moment.warnings.into_iter().next(),
        ..JobResult::default()
    };
    (manifest.revision, manifest.created_at) = (moment.revision, moment.time);
    (manifest.volumes, manifest.left_out) = (original.workers.is_some().then_some(moment.saved), moment.left_out);
    manifest.prefix = Some(store.prefix().to_owned());
    let mut writer = writer.finish(&manifest)?;
    let add = |entry: &Entry| writer.add(entry).map(|()| result.objects += 1);
    match moment.entries {
        Some(spool) => spool.each(add)?,
        None => entries::each(store, moment.revision, add)?,
    }
    writer.finish().map(|_| result)
}
