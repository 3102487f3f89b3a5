use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pod::{Claim, Component, PodSettings};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Storage {
    /// An etcd of the tenant's own, run by Berth.
    pub etcd: Etcd,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Etcd {
    /// How many members it has.
    #[schemars(range(min = 1, max = 1))]
    pub members: i32,
    /// Where each member keeps its data.
    pub volume: EtcdVolume,
    #[serde(flatten)]
    pub component: Component,
    /// The members' pods.
    pub pod: PodSettings,
}

impl Default for Etcd {
    fn default() -> Self {
        Self { members: 1, volume: EtcdVolume::default(), component: Component::default(), pod: PodSettings::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EtcdVolume {
    /// A PersistentVolumeClaim.
    pub claim: Claim,
}
