//! What can be done on a node.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::span::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules![
    "has(self.command) == (self.action == 'Run')" => "must be set for Run, and only for it", at ".command";
    "has(self.duration) == (self.action == 'Wait')" => "must be set for Wait, and only for it", at ".duration";
    "!has(self.timeout) || self.action != 'Wait'" => "is not for Wait, which ends after its duration", at ".timeout";
    "!has(self.flags) || self.action in ['UpgradeApply', 'UpgradeNode']"
        => "are only for UpgradeApply and UpgradeNode", at ".flags";
]))]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// After how long it has failed, in place of the group's timeout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// For Run: a program of the node and its arguments. It runs as root, with no shell.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), inner(length(max = 16384)))]
    pub command: Vec<String>,
    /// For Wait: how long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duration: Option<Span>,
    /// For UpgradeApply and UpgradeNode: more flags for kubeadm.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 8192), pattern("^--")))]
    pub flags: Vec<String>,
}

impl From<Action> for Step {
    fn from(action: Action) -> Self {
        Self { action, timeout: None, command: Vec::new(), duration: None, flags: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    Preflight,
    Fetch,
    Drain,
    UpgradeApply,
    UpgradeNode,
    Install,
    RestartKubelet,
    RenewCertificates,
    RestartComponents,
    CheckCertificates,
    Reboot,
    HealthGate,
    Uncordon,
    Wait,
    Run,
}

impl Action {
    /// The others take only requests to the cluster's API, which the operator makes.
    pub fn is_on_the_node(self) -> bool {
        !matches!(self, Self::Drain | Self::HealthGate | Self::Uncordon | Self::Wait)
    }

    /// Whether it takes systemd and kubeadm, which a virtual worker lacks.
    pub fn needs_a_machine(self) -> bool {
        self.is_on_the_node() && !matches!(self, Self::Preflight | Self::Run)
    }

    pub fn needs_a_version(self) -> bool {
        matches!(self, Self::Fetch | Self::UpgradeApply | Self::UpgradeNode | Self::Install)
    }

    /// Whether cutting it short could leave the node between two states.
    pub fn is_delicate(self) -> bool {
        matches!(self, Self::UpgradeApply | Self::UpgradeNode | Self::Install | Self::RenewCertificates)
    }

    pub fn disturbs_the_node(self) -> bool {
        matches!(
            self,
            Self::UpgradeApply | Self::UpgradeNode | Self::RestartKubelet | Self::RestartComponents | Self::Reboot
        )
    }
}
