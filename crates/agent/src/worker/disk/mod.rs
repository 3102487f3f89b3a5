//! Keeps the worker within its limit on ephemeral storage, at which the management cluster would evict it whole.
//!
//! The kubelet cannot: it goes by the free space of a file system, and this one is shared with the whole computer.

mod eviction;
pub(super) mod usage;

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::roles::{WORKER_STATE_DIRECTORY, WorkerConfig};
use nix::sys::statvfs::{Statvfs, statvfs};
use tokio::time::{Instant, sleep};

use self::eviction::Disk;
use crate::cri::Runtime;
use crate::repeated_errors::RepeatedErrors;

const COLLECTION_PERCENT: u64 = 70;
/// The rest is for what is written before a pod has been stopped, and for the worker's own log.
const EVICTION_PERCENT: u64 = 80;
/// A worker that uses less is not why the computer's disk is full.
const LEAST_ROOM: u64 = 2 << 30;
/// Of a disk. By default, a kubelet evicts pods once less is free.
const KUBELET_MARGIN_PERCENT: u64 = 15;
/// A worker that uses less is not why the disk has come near that margin.
const LEAST_ROOM_NEAR_MARGIN: u64 = 8 << 30;
const POLL: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// For the kubelet to remove an evicted pod's files, before another pod is blamed for them.
const TIME_TO_REMOVE: Duration = Duration::from_secs(15);

/// The bytes of the file system that are not this worker's to fill.
pub fn reserved(config: &WorkerConfig) -> Result<u64> {
    let (found, own) = (file_system()?, config.disk_mebibytes.saturating_mul(1 << 20) / 100 * EVICTION_PERCENT);
    Ok(size(&found).saturating_sub(own))
}

/// Does not return.
pub async fn guard(config: &WorkerConfig, worker: &str) {
    let mut errors = RepeatedErrors::default();
    loop {
        if let Err(error) = check(config, worker).await {
            errors.note("make room on the disk", &error);
            sleep(10 * POLL).await;
        }
    }
}

/// Returns when the next check is due.
async fn check(config: &WorkerConfig, worker: &str) -> Result<()> {
    let (began, mut used) = (Instant::now(), usage().await?);
    let (walk, mut last) = (began.elapsed(), free()?);
    let room = room(config.disk_mebibytes, used, last, size(&file_system()?));
    let (most, collection) = (room / 100 * EVICTION_PERCENT, room / 100 * COLLECTION_PERCENT);
    if used > collection {
        let runtime = Runtime::connect().await?;
        if !config.collects_images && collect_images(config, &runtime).await? {
            used = usage().await?;
        }
        if used > most {
            eviction::evict_largest(config, &runtime, worker, Disk { used, room }).await?;
            let deadline = Instant::now() + TIME_TO_REMOVE;
            while Instant::now() < deadline && usage().await? > most {
                sleep(POLL).await;
            }
            return Ok(());
        }
    }
    // A walk is costly, so the next waits until the file system has grown by as much as the worker has left.
    sleep(walk).await;
    let mut growth = 0;
    while growth <= most - used && began.elapsed() < LONGEST_PAUSE {
        sleep(POLL).await;
        let now = free()?;
        growth += std::mem::replace(&mut last, now).saturating_sub(now);
    }
    Ok(())
}

/// The bytes that the worker has: its limit, or less on a disk that would be full, or within the kubelet's margin, before.
fn room(limit_mebibytes: u64, used: u64, free: u64, disk_size: u64) -> u64 {
    let (all, margin) = (used.saturating_add(free), disk_size / 100 * KUBELET_MARGIN_PERCENT);
    // A node that would be within the margin even without this worker, such as a laptop, has a lower threshold.
    let share = all.checked_sub(margin).map_or(all, |rest| rest.max(LEAST_ROOM_NEAR_MARGIN).min(all));
    limit_mebibytes.saturating_mul(1 << 20).min(share.max(LEAST_ROOM))
}

/// Returns whether any was removed.
async fn collect_images(config: &WorkerConfig, runtime: &Runtime) -> Result<bool> {
    let (images, containers) = (runtime.images().await?, runtime.containers().await?);
    let mut has_removed = false;
    for image in images {
        let is_used = containers.iter().any(|container| container.uses(&image));
        if !is_used && !image.pinned && !image.tags.contains(&config.pause_image) {
            tracing::info!(?image.tags, "removing an unused image");
            has_removed |= runtime.remove(&image).await.inspect_err(|error| tracing::warn!("{error:#}")).is_ok();
        }
    }
    Ok(has_removed)
}

async fn usage() -> Result<u64> {
    usage::of(vec![WORKER_STATE_DIRECTORY.into()]).await
}

/// Of the whole file system, in bytes.
fn free() -> Result<u64> {
    file_system().map(|found| found.blocks_available() * found.fragment_size())
}

fn size(found: &Statvfs) -> u64 {
    found.blocks() * found.fragment_size()
}

fn file_system() -> Result<Statvfs> {
    statvfs(WORKER_STATE_DIRECTORY).context("cannot find the size of the disk")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gibibytes(used: u64, free: u64, disk_size: u64) -> u64 {
        room(20 << 10, used << 30, free << 30, disk_size << 30) >> 30
    }

    #[test]
    fn a_disk_that_is_smaller_than_the_limit_is_not_filled() {
        assert_eq!([gibibytes(5, 100, 200), gibibytes(4, 3, 10), gibibytes(0, 0, 10)], [20, 7, 2]);
    }

    #[test]
    fn only_a_large_worker_yields_to_the_margin_of_the_node() {
        // The margin is 150 GiB.
        assert_eq!([170, 160, 150, 100].map(|free| gibibytes(2, free, 1000)), [20, 12, 8, 20]);
        assert_eq!(gibibytes(12, 148, 1000), 10);
    }
}
