//! What must be known of a backup before anything is changed for it.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::{Result, ensure};
use berth_api::backup_job::Summary;
use berth_volume::record::Record;

use crate::archive::Reader;
use crate::convert::is_bound_to_its_key;
use crate::volumes::MOST_VOLUMES;

/// Reads all of it, and fails unless it is whole.
pub fn read(source: impl Read) -> Result<Summary> {
    let mut present = BTreeSet::new();
    let (mut reader, manifest) = Reader::open(source, |record| {
        present.extend(if let Record::Begin(volume) = record { Some(volume) } else { None });
        ensure!(present.len() <= MOST_VOLUMES, "the backup has over {MOST_VOLUMES} volumes");
        Ok(())
    })?;
    let is_whole = manifest.volumes.iter().flatten().all(|volume| present.contains(&volume.name));
    ensure!(is_whole, "the backup is damaged: it lacks a volume that it lists");
    let mut summary = Summary { manifest, ..Summary::default() };
    while let Some(entry) = reader.next_entry()? {
        summary.bytes += entry.key.len() + entry.value.len();
        summary.objects += 1;
        summary.cron_jobs += usize::from(entry.key.starts_with(b"cronjobs/"));
        summary.persistent_volumes += usize::from(entry.key.starts_with(b"persistentvolumes/"));
        summary.is_bound_to_prefix |= is_bound_to_its_key(&entry);
    }
    Ok(summary)
}
