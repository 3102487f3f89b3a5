use k8s_openapi::api::core::v1::PersistentVolumeClaimSpec;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pod::{AbsolutePath, Claim, Component, Metadata, ObjectName, PodSettings, Size};
use crate::schema::is_default;

pub const MOST_ETCD_MEMBERS: u8 = 5;

checked_string! {
    /// The tag of an image of etcd.
    EtcdVersion, 64,
    // Older ones lack the pages that its probes ask for.
    "self.matches('^v?3[.]([5-9]|[1-9][0-9])[.][0-9]{1,4}(-[-a-zA-Z0-9_.]+)?$') && !self.matches('^v?3[.]5[.]([0-9]|10)(-|$)')"
        => "must be the tag of an etcd from 3.5.11 on, such as 3.6.5-0"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "[has(self.etcd), has(self.dataStore), has(self.connectionSecret)].filter(set, set).size() <= 1"
        => "set only one of etcd, dataStore and connectionSecret";
    "!has(self.kine) || has(self.dataStore) || has(self.connectionSecret)"
        => "has no effect without dataStore or connectionSecret: remove it", at ".kine";
]))]
pub struct Storage {
    /// An etcd of the tenant's own, run by Berth. This is the default.
    #[serde(skip_serializing_if = "is_default")]
    pub etcd: Etcd,
    /// The name of a DataStore, in which the tenant gets an account of its own.
    pub data_store: Option<ObjectName>,
    /// A Secret in this namespace whose key url names a PostgreSQL or MySQL database of the tenant's own. It may also
    /// have ca.crt, tls.crt and tls.key.
    pub connection_secret: Option<ObjectName>,
    /// kine, which runs beside each API server whose data is in PostgreSQL or MySQL.
    #[serde(skip_serializing_if = "is_default")]
    pub kine: Component,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Backend {
    #[default]
    Claim,
    HostPath,
    EmptyDir,
    DataStore,
    ConnectionSecret,
}

impl Backend {
    pub fn is_managed_etcd(self) -> bool {
        matches!(self, Self::Claim | Self::HostPath | Self::EmptyDir)
    }

    pub fn obstacle_to_sleep(self) -> Option<&'static str> {
        (self == Self::EmptyDir).then_some("its data is on an emptyDir, and would be lost")
    }
}

impl Storage {
    pub fn backend(&self) -> Backend {
        match self {
            Self { data_store: Some(_), .. } => Backend::DataStore,
            Self { connection_secret: Some(_), .. } => Backend::ConnectionSecret,
            Self { etcd, .. } if etcd.volume.host_path.is_some() => Backend::HostPath,
            Self { etcd, .. } if etcd.volume.empty_dir.is_some() => Backend::EmptyDir,
            Self { .. } => Backend::Claim,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "self.members in [1, 3, 5]"
        => "must be 1, 3 or 5: an even number survives no more failures than the odd number below it", at ".members";
    "self.members == 1 || !has(self.volume) || !has(self.volume.hostPath)"
        => "must be 1 on a hostPath, where all members would share one disk: use claims of a local storage class",
        at ".members";
    "self.members == 1 || !has(self.volume) || !has(self.volume.claim) || !has(self.volume.claim.spec) \
        || !has(self.volume.claim.spec.volumeName)"
        => "must be 1 while the claim names its volume, since each member needs its own", at ".members";
]))]
pub struct Etcd {
    /// How many members it has: 1, 3 or 5. It can be changed at any time.
    pub members: u8,
    /// The tag of etcd's image, such as 3.6.5-0. It can move up by one minor at a time. While it is unset, the tenant
    /// keeps the version that it has.
    pub version: Option<EtcdVersion>,
    /// Where each member keeps its data. The kind of volume cannot be changed.
    pub volume: EtcdVolume,
    #[serde(flatten)]
    pub component: Component,
    /// The members' pods.
    pub pod: PodSettings,
}

impl Default for Etcd {
    fn default() -> Self {
        let (volume, component, pod) = Default::default();
        Self { members: 1, version: None, volume, component, pod }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "[has(self.claim), has(self.hostPath), has(self.emptyDir)].filter(set, set).size() <= 1"
        => "set only one of claim, hostPath and emptyDir";
]))]
pub struct EtcdVolume {
    /// A PersistentVolumeClaim for each member. This is the default.
    #[serde(skip_serializing_if = "is_default")]
    pub claim: EtcdClaim,
    /// A directory on one node of the management cluster. etcd then runs as root, and the namespace must allow
    /// privileged pods.
    pub host_path: Option<HostPath>,
    /// Throwaway storage: the data is gone for good when a majority of the members' pods are.
    pub empty_dir: Option<EmptyDir>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EtcdClaim {
    #[serde(flatten)]
    pub basics: Claim,
    #[serde(flatten)]
    pub metadata: Metadata,
    /// Any other field of the PVCs' spec. It cannot be changed.
    #[schemars(extend("x-kubernetes-validations" = rules![
        "!has(self.resources) && !has(self.storageClassName)" => "set size and storageClassName beside spec, not in it";
        "!has(self.volumeMode) || self.volumeMode == 'Filesystem'" => "etcd needs a file system", at ".volumeMode";
        "self == oldSelf" => "cannot be changed once the claim exists: create a new tenant";
    ]))]
    pub spec: Option<PersistentVolumeClaimSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules![
    "self == oldSelf" => "cannot be changed, since the data is there: create a new tenant";
]))]
pub struct HostPath {
    /// The name of the node.
    pub node: ObjectName,
    /// The directory in which the tenant gets one of its own.
    pub path: AbsolutePath,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    /// Keeps the data in memory, which counts as the pod's.
    pub in_memory: bool,
    /// The most that it may hold.
    pub size_limit: Option<Size>,
}

/// Where the data is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageRecord {
    /// The kind of storage.
    pub backend: Backend,
    /// The name of the DataStore or of the connectionSecret, or the node and path of a hostPath.
    pub place: Option<String>,
    /// Names the tenant's account and its database, prefix or directory.
    pub identity: String,
    /// How often the data has moved.
    #[serde(skip_serializing_if = "is_default")]
    pub moves: u16,
    /// How often it has been restored here, each time under a prefix of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub restores: u16,
    /// The prefix that the keys had before they came here, where they must keep it: some encryption is bound to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// The revision at which an etcd of its own begins, so that it is above all that clients saw of earlier storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_revision: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageStatus {
    /// The tenant's account in its DataStore, once it has one.
    pub account: Option<String>,
    /// The members of the tenant's own etcd.
    pub members: Vec<EtcdMember>,
    /// The storage class of their PVCs, once one is bound.
    #[schemars(length(max = 253))]
    pub claim_class: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EtcdMember {
    /// The name of its pod.
    pub name: String,
    /// What it does. A learner is catching up, and has no vote yet.
    pub role: EtcdRole,
    /// The version that it reports.
    pub version: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EtcdRole {
    Leader,
    Follower,
    Learner,
    Unreachable,
}
