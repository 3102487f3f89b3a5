//! What the operator and the agent of a task say to each other, through one ConfigMap in the agent's cluster.

use serde::{Deserialize, Serialize};

use super::{Action, Step};

/// The key of the [`Order`]. It is there only while the step may run.
pub const ORDER: &str = "order";
/// The key of the [`Report`], which the agent writes.
pub const REPORT: &str = "report";
/// In the agent's pod. It outlasts a reboot, and goes with the pod.
pub const SCRATCH_DIRECTORY: &str = "/scratch";

/// `berth serve task`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskConfig {
    /// In the pod's own namespace.
    pub config_map: String,
    /// All steps of the task, so that a preflight knows what to check.
    pub actions: Vec<Action>,
    pub version: Option<String>,
    /// The URL of that version's programs.
    pub programs: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// New for each step, and for each try.
    pub id: String,
    pub step: Step,
    pub seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub id: String,
    /// The node's boot id when this was written.
    pub boot: String,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// Stored before anything is done.
    Begun,
    Done,
    Failed(String),
}
