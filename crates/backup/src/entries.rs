//! A store's entries as of one revision, for a thread that may block.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_api::backup_job::Manifest;
use berth_store::data::{Data, Entry};
use tokio::runtime::Handle;

use crate::archive::{Reader, VolumeWriter};
use crate::keys::{self, Keys};

pub fn each(store: &Data, revision: i64, mut take: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
    let mut scan = store.scan_at(revision);
    while let Some(page) = Handle::current().block_on(scan.next()).context("cannot read the tenant's data")? {
        page.iter().try_for_each(&mut take)?;
    }
    Ok(())
}

/// A copy on the pod's disk, which outlasts the store's compaction. Its key is never stored.
pub struct Spool {
    path: PathBuf,
    keys: Keys,
}

impl Spool {
    pub fn write(store: &Data, revision: i64, directory: &Path) -> Result<Self> {
        let (path, keys) = (directory.join("entries"), Keys::generate());
        keys::seal(&keys.recipients(), BufWriter::new(File::create(&path)?), |sink| {
            let mut writer = VolumeWriter::start(sink)?.finish(&Manifest::default())?;
            each(store, revision, |entry| writer.add(entry))?;
            writer.finish().map(drop)
        })?;
        Ok(Self { path, keys })
    }

    pub fn each(self, mut take: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
        let (mut reader, _) = Reader::open(self.keys.open(BufReader::new(File::open(&self.path)?))?, |_| Ok(()))?;
        while let Some(entry) = reader.next_entry()? {
            take(&entry)?;
        }
        Ok(std::fs::remove_file(self.path)?)
    }
}
