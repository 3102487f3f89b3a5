//! How far an Operation has come. Its size does not depend on the number of nodes.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Action;
use crate::condition::Condition;

/// How far the Operation has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OperationStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready is true once it has succeeded. Until then it says what is going on.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Succeeded, Cancelled and Refused are final. Held waits for a resume, and Failed for a retry or a skip.
    pub phase: Option<Phase>,
    /// How many of all tasks have ended, such as 3/10. A task is one group's work on one node.
    pub progress: Option<String>,
    /// When its list of nodes was fixed.
    #[schemars(with = "Option<String>")]
    pub started_at: Option<Timestamp>,
    /// When it came to its end.
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
    /// Its groups, in their order.
    pub groups: Vec<GroupStatus>,
    /// The tasks that are under way, failed ones first, and then the last 100 that have ended.
    pub tasks: Vec<TaskStatus>,
    /// By annotation, the last value that it has acted on.
    pub heard: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Pending,
    Running,
    Waiting,
    Held,
    Paused,
    Failed,
    Succeeded,
    Cancelled,
    Refused,
}

impl Phase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Cancelled | Self::Refused)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupStatus {
    /// Its name.
    pub name: String,
    /// What is done on each of its nodes.
    pub steps: Vec<Action>,
    /// How many nodes it has.
    pub nodes: usize,
    /// How many of them have come to the end of their steps.
    pub succeeded: usize,
    /// How many were skipped, or had left the cluster.
    pub skipped: usize,
    /// The next few that have not begun.
    pub next: Vec<String>,
    /// When its first node began.
    #[schemars(with = "Option<String>")]
    pub started_at: Option<Timestamp>,
    /// When its last one ended.
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskStatus {
    /// The Node.
    pub node: String,
    /// The group.
    pub group: String,
    /// Queued waits for another Operation to let go of the Node, and Held before a step.
    pub phase: TaskPhase,
    /// The step that it is at, until it ends.
    pub step: Option<Action>,
    /// The number of that step, from 1.
    pub step_number: Option<usize>,
    /// Since when it is at that step.
    #[schemars(with = "Option<String>")]
    pub step_started_at: Option<Timestamp>,
    /// The steps that failed and were skipped.
    #[serde(default)]
    pub skipped_steps: Vec<Action>,
    /// What the step waits for, or the end of its output if it failed.
    pub message: Option<String>,
    /// When it began.
    #[schemars(with = "String")]
    pub started_at: Timestamp,
    /// When it ended.
    #[schemars(with = "Option<String>")]
    pub finished_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaskPhase {
    Queued,
    Held,
    Running,
    Failed,
    Succeeded,
    Skipped,
    Cancelled,
}
