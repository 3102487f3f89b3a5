//! What a backup job and the operator tell each other of CSI snapshots of the workers' claims.
//!
//! The job wants them for as long as it is ready. The operator answers in an annotation of its pod, which it reads as a file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotOrders {
    /// Whose claims the operator takes snapshots of.
    pub workers: BTreeSet<String>,
    /// Has the [`SnapshotProgress`] as JSON, or nothing yet.
    pub progress_file: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SnapshotProgress {
    pub stage: SnapshotStage,
    /// What holds up the next stage, or why they have ended.
    pub why: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum SnapshotStage {
    #[default]
    Taking,
    /// Later writes are in none of them.
    Taken,
    /// With the address of the pod that serves each worker's.
    Served(BTreeMap<String, String>),
    /// They have failed, or the job has let go of them.
    Ended,
}

/// `berth serve snapshot`, which serves volumes as a worker does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeServerConfig {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}
