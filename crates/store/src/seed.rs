//! The database of an etcd that has not run yet, which makes it begin at a chosen revision, and with any data.
//!
//! `etcdutl` raises a snapshot's revision by marking that as compacted. This sets the same mark.

use std::collections::BTreeSet;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use prost::Message;
use tempfile::NamedTempFile;

use crate::bolt;
use crate::data::Entry;
use crate::etcd::messages::{KeyValue, StoredLease};

const FILE: &str = "member/snap/db";

/// Leaves a member that has a database as it is. Every member of a cluster needs the same `revision`, since one that
/// joins may replay the log from its start.
pub fn write(data_directory: &Path, revision: i64) -> io::Result<()> {
    if data_directory.join(FILE).try_exists()? { Ok(()) } else { Seed::begin(data_directory, revision)?.finish() }
}

pub struct Seed {
    directory: PathBuf,
    database: bolt::Writer<BufWriter<NamedTempFile>>,
    revision: i64,
    /// The seconds of each, which are also its id.
    leases: BTreeSet<i64>,
}

impl Seed {
    /// Each entry gets a revision after this one.
    pub fn begin(data_directory: &Path, revision: i64) -> io::Result<Self> {
        std::fs::create_dir_all(data_directory.join(FILE).with_file_name(""))?;
        let database = bolt::Writer::new(BufWriter::new(NamedTempFile::new_in(data_directory)?))?;
        Ok(Self { directory: data_directory.into(), database, revision, leases: BTreeSet::new() })
    }

    pub fn add(&mut self, prefix: &str, Entry { key, value, ttl }: Entry) -> io::Result<()> {
        self.revision += 1;
        let (key, revision, lease) = ([prefix.as_bytes(), b"/", &key].concat(), self.revision, ttl.into());
        self.leases.extend((lease > 0).then_some(lease));
        let stored = KeyValue { key, create_revision: revision, mod_revision: revision, version: 1, value, lease };
        self.database.put(&first_change(revision), stored.encode_to_vec())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.database.end_bucket("key")?;
        for id in self.leases {
            self.database.put(&id.to_be_bytes(), StoredLease { id, seconds: id }.encode_to_vec())?;
        }
        self.database.end_bucket("lease")?;
        for mark in ["finishedCompactRev", "scheduledCompactRev"] {
            self.database.put(mark.as_bytes(), first_change(self.revision))?;
        }
        self.database.end_bucket("meta")?;
        let (draft, path) = (self.database.finish()?.into_inner()?, self.directory.join(FILE));
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
        std::fs::File::open(path.with_file_name(""))?.sync_all()
    }
}

/// A revision, and the number of a change within it.
fn first_change(revision: i64) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &[0; 8]].concat()
}
