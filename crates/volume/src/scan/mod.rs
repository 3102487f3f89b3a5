//! Reads a volume, and in each later pass what has changed since.
//!
//! A file is read again if its time of change is new, or too close to the last pass to tell. A write through a memory
//! map sets that time only when it makes a clean page dirty, so a live pass first has all pages written out.

mod contents;
mod index;
mod walk;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{self, Timespec, Timestamps};

use self::index::Sums;
use self::walk::Walk;
use crate::confined;
use crate::record::{End, Record};

/// File systems' clocks are coarse, and a long write sets the time as it begins.
const SLACK_SECONDS: i64 = 2;

type Sink<'a, 'b> = &'a mut (dyn FnMut(Record) -> Result<()> + 'b);

pub struct Scanner {
    volume: String,
    root: OwnedFd,
    scratch: PathBuf,
    seed: u64,
    index: index::Reader,
    sums: Sums,
    /// What last changed before this second, and looks the same, is as it was sent.
    trusted_before: i64,
}

/// Whether the volume's writers are running. With the second at which a live pass begins.
#[derive(Clone, Copy)]
pub enum Pass {
    Live(i64),
    Frozen,
}

impl Pass {
    /// For the volumes in `claim`, by its file system's own clock.
    pub fn live(claim: &Path) -> Result<Self> {
        let begin = || {
            let (claim, now) = (confined::root(claim)?, Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW });
            fs::futimens(&claim, &Timestamps { last_access: now, last_modification: now })?;
            let began = fs::fstat(&claim)?.st_ctime;
            fs::syncfs(&claim).map(|()| Self::Live(began))
        };
        begin().with_context(|| format!("cannot sync {}", claim.display()))
    }
}

impl Scanner {
    /// It keeps its notes in unnamed files in `scratch`.
    pub fn new(volume: &str, directory: &Path, scratch: &Path) -> Result<Self> {
        Self::with_seed(volume, directory, scratch, RandomState::new().hash_one(()))
    }

    pub(crate) fn with_seed(volume: &str, directory: &Path, scratch: &Path, seed: u64) -> Result<Self> {
        Ok(Self {
            volume: volume.into(),
            root: confined::root(directory).with_context(|| format!("cannot open {}", directory.display()))?,
            scratch: scratch.into(),
            seed,
            index: index::Reader::empty(),
            sums: Sums::new(scratch)?,
            trusted_before: i64::MIN,
        })
    }

    /// After a failure, it is of no more use.
    pub fn pass(&mut self, pass: Pass, sink: Sink) -> Result<End> {
        sink(Record::Begin(self.volume.clone()))?;
        let (root, index) = (self.root.try_clone()?, index::Writer::new(&self.scratch)?);
        let (end, index) = Walk::new(self, index, sink).run(&root)?;
        self.index = index.finish()?;
        self.sums.flush()?;
        if let Pass::Live(began) = pass {
            self.trusted_before = began - SLACK_SECONDS;
        }
        sink(Record::End(end.clone())).map(|()| end)
    }

    /// For tests, which cannot wait for the slack.
    #[cfg(test)]
    pub(crate) fn trust_times(&mut self) {
        self.trusted_before = i64::MAX;
    }
}
