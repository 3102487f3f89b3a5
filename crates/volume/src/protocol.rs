//! What a backup job and a virtual worker, or the syncer of shared ones, say to each other, over TLS.
//!
//! ```text
//! backup:         Copy, Copy… ─► Prepare ─► Freeze ─► Thaw
//! by a snapshot:  Prepare ─► (Sync ─► Freeze) ─► Sync ─► Thaw        and to the snapshot's pod:  Copy
//! restore:        Describe ─► Fill, records, Commit
//! move, from:     Measure ─► Copy, Copy… ─► Release ─► Retire        to:  Fill, records, ReadBack, records, Commit
//! to another cluster:  Copy, Copy… ─► Halt ─► Copy
//! ```
//!
//! Each frame is a byte that tells a record from a message, and a field. Every request but `Fill` gets one answer, which
//! may follow records. A worker that loses the connection thaws its pods, and runs the hooks that it still owes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read, Write};

use anyhow::{Context, Result, bail};
use berth_api::volume::Shape;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::record::{Record, read_field, write_field};

const RECORD: u8 = b'r';
const MESSAGE: u8 = b'm';
const BUFFER: usize = 256 << 10;

/// The names of the directories on a worker's claim, by the names of their PersistentVolumes.
pub type Directories = BTreeMap<String, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered with `Claim`.
    Describe,
    /// The same for shared workers, whose `Describe` takes every volume for one that holds data.
    Inspect,
    /// A live pass over each that exists. Answered with records and `Done`.
    Copy(Directories),
    /// Waits until no other backup is between this and `Thaw`. Then runs the first hooks of the pods that use the volumes.
    Prepare { volumes: Vec<String>, hooks: Vec<Hook> },
    /// Has the claim's file system write everything to its disk.
    Sync,
    /// Freezes those pods for at most so many milliseconds. After a `Copy`, it makes a last pass, which it keeps.
    Freeze(u64),
    /// Runs the last hooks. Answered with the records of that pass, and `Thawed`.
    Thaw,
    /// Answered with `Sizes`.
    Measure(Directories),
    /// Answered with `InUse` while a pod uses one. Then with a last pass and `Done`, after which no pod can mount them
    /// until the connection ends.
    Release(Directories),
    /// Keeps pods from this released directory for good, since its volume is now elsewhere.
    Retire(String),
    /// Ends all pods, after which a `Copy` is a last pass. The worker starts anew when the connection ends.
    Halt,
    /// Only for shared workers, before `Fill`: what claim each volume gets.
    Shapes(BTreeMap<String, Shape>),
    /// The records that follow go to new directories of these names.
    Fill(Directories),
    /// Reads those as they are so far, so that `Commit` need only read what follows.
    ReadBack,
    /// Verifies them, and only then gives them their names.
    Commit,
    /// These directories.
    Erase(Vec<String>),
    /// All directories that have this suffix.
    Discard(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Claim(Claim),
    /// The bytes of each volume that has a directory, and the pods that use any.
    Sizes {
        bytes: BTreeMap<String, u64>,
        pod_uids: BTreeSet<String>,
    },
    InUse,
    Thawed {
        milliseconds: u64,
        warnings: Vec<String>,
    },
    Failed(String),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    pub free_bytes: u64,
    /// The directories of volumes that are not empty, from the oldest.
    pub directories: Vec<String>,
}

/// What a pod has asked for in its annotations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    /// As NAMESPACE/NAME.
    pub pod: String,
    pub uid: String,
    pub container: String,
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub seconds: u32,
    /// What is wrong with the annotations. That matters only if the pod uses one of the volumes.
    pub fault: Option<String>,
}

pub enum Frame<M> {
    Record(Record),
    Message(M),
}

/// The stream must have deadlines of its own.
pub struct Connection<S> {
    stream: BufReader<S>,
    unsent: Vec<u8>,
}

impl<S: Read + Write> Connection<S> {
    pub fn new(stream: S) -> Self {
        Self { stream: BufReader::new(stream), unsent: Vec::new() }
    }

    pub fn stream(&self) -> &S {
        self.stream.get_ref()
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.unsent.push(MESSAGE);
        write_field(&mut self.unsent, &serde_json::to_vec(message)?)?;
        self.flush()
    }

    /// It may wait in a buffer until the next message.
    pub fn send_record(&mut self, record: &Record) -> Result<()> {
        self.unsent.push(RECORD);
        record.write(&mut self.unsent)?;
        if self.unsent.len() < BUFFER { Ok(()) } else { self.flush() }
    }

    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Frame<M>> {
        let mut kind = [0];
        self.stream.read_exact(&mut kind).context("the connection broke")?;
        Ok(match kind {
            [RECORD] => Frame::Record(Record::read(&mut self.stream)?.context("a record is empty")?),
            [MESSAGE] => Frame::Message(serde_json::from_slice(&read_field(&mut self.stream)?)?),
            _ => bail!("the other side speaks another protocol"),
        })
    }

    fn flush(&mut self) -> Result<()> {
        let stream = self.stream.get_mut();
        stream.write_all(&self.unsent).and_then(|()| stream.flush()).context("the connection broke")?;
        self.unsent.clear();
        Ok(())
    }
}
