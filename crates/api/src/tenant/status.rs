use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Departure, DepartureStage, SleepStatus, SleepTimes, StorageRecord, StorageStatus, Transfer, TransferEnd};
use crate::condition::Condition;
use crate::gateway::GatewayRoute;
use crate::policy::PolicyEffect;

/// What Berth last saw of the tenant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TenantClusterStatus {
    /// The last generation of the spec that the operator has seen. A condition can lag behind it, and has its own.
    pub observed_generation: Option<i64>,
    /// Ready is true when CredentialsReady, EndpointReady, StorageReady, ControlPlaneReady and AddonsApplied are, and
    /// otherwise gives the first cause. The other conditions stand apart.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The URL of the API, as in the kubeconfig.
    pub endpoint: Option<String>,
    /// The version that every API server has reached.
    #[schemars(length(max = 16))]
    pub version: Option<String>,
    /// How many control-plane pods exist.
    pub replicas: Option<i32>,
    /// How many of them are ready.
    pub ready_replicas: Option<i32>,
    /// The label selector of the control-plane pods.
    pub selector: Option<String>,
    /// The Secret whose key `value` holds the admin's kubeconfig.
    pub kubeconfig_secret: Option<String>,
    /// How nodes reach the API.
    pub nodes: Option<NodeAccess>,
    /// What the gateway routes to the tenant.
    pub gateway: Option<GatewayRoute>,
    /// The tunnel's agents.
    pub tunnel: Option<TunnelStatus>,
    /// The image of Berth's agent on the tenant's nodes. Virtual workers bring it along under this name.
    pub agent_image: Option<String>,
    /// When certificates expire, and which rotations are done.
    pub credentials: Option<super::CredentialsStatus>,
    /// What the namespace's policy does to the tenant.
    pub policy: Option<PolicyEffect>,
    /// The tenant's etcd members, or its account in a DataStore.
    pub storage: Option<StorageStatus>,
    /// Whether it sleeps, once it has been told to.
    pub sleep: Option<SleepStatus>,
    /// When it sleeps by itself, where its policy makes that differ from its spec.
    pub sleep_by_policy: Option<SleepTimes>,
    /// When Berth deletes it.
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<jiff::Timestamp>,
    /// From when a policy's expireAfter counts.
    #[schemars(with = "Option<String>")]
    pub expiry_counts_from: Option<jiff::Timestamp>,
    /// Where its Ingresses and HTTPRoutes are published.
    pub urls: Vec<String>,
    /// The last time of backup.schedule that was acted on.
    #[schemars(with = "Option<String>")]
    pub backup_scheduled_at: Option<jiff::Timestamp>,
    /// When the newest scheduled backup that succeeded was begun.
    #[schemars(with = "Option<String>")]
    pub last_backup_at: Option<jiff::Timestamp>,
    /// When the one after that is due. It is in the past while a backup is overdue.
    #[schemars(with = "Option<String>")]
    pub backup_due_at: Option<jiff::Timestamp>,
    /// When a drill last restored a backup.
    #[schemars(with = "Option<String>")]
    pub last_drill_at: Option<jiff::Timestamp>,
    /// What was settled when the tenant was created, and where its data is. A copy of the ConfigMap NAME-record.
    pub record: Option<Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeAccess {
    /// The host and port that nodes dial.
    pub address: String,
    /// The line that a node needs in /etc/hosts, where that host is not in DNS.
    pub hosts_line: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TunnelStatus {
    /// How many nodes should run an agent.
    pub agents: i32,
    /// How many agents are ready.
    pub ready_agents: i32,
}

/// Choices that must outlast a change of Berth's defaults, a restore of the management cluster, and the tenant itself
/// when its data is retained.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The pods' ranges.
    #[serde(rename = "podCIDRs")]
    #[schemars(with = "Vec<String>")]
    pub pod_cidrs: Vec<ipnet::IpNet>,
    /// The Services' ranges.
    #[serde(rename = "serviceCIDRs")]
    #[schemars(with = "Vec<String>")]
    pub service_cidrs: Vec<ipnet::IpNet>,
    /// The DNS domain of Services.
    pub domain: String,
    /// The Kubernetes version that the data is of.
    pub version: Option<String>,
    /// The tag of etcd's image. It follows spec.storage.etcd.version once every member runs that.
    pub etcd_version: String,
    /// Where the data is.
    #[serde(default)]
    pub storage: StorageRecord,
    /// Whether deleting the tenant keeps its data. It follows spec.deletion.data while that is set.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retains_data: bool,
    /// Whether it was created for a backup that has not come yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_data: bool,
    /// Whether what is left of a store that lost its data is being removed, for a restore.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub discards_store: bool,
    /// Of the volumes' directories that the next restore fills. Until one succeeds, each finds what the last has left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_suffix: Option<String>,
    /// The move or restore that is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transfer>,
    /// Moves and restores whose unused data could not be erased yet. Berth tries again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub leftovers: Vec<Transfer>,
    /// How the last move ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_move: Option<TransferEnd>,
    /// How the last restore ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_restore: Option<TransferEnd>,
    /// How far it is on its way to another management cluster, or out of Berth.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub departure: Option<Departure>,
}

impl Record {
    /// The transfer, unless it only tries again to erase a leftover, which holds nothing up.
    pub fn active_transfer(&self) -> Option<&Transfer> {
        self.transfer.as_ref().filter(|transfer| transfer.failure.is_none())
    }

    /// `CalledOff` also where there has been none.
    pub fn departure_stage(&self) -> DepartureStage {
        self.departure.as_ref().map_or(DepartureStage::CalledOff, |it| it.stage)
    }

    pub fn is_departing(&self) -> bool {
        self.departure_stage() != DepartureStage::CalledOff
    }

    /// Whether its data is on its way to or from anywhere.
    pub fn is_in_transit(&self) -> bool {
        self.active_transfer().is_some() || self.is_departing()
    }
}
