//! `TenantCluster`: one Kubernetes cluster whose control plane runs as pods.

mod access;
mod addons;
mod certificates;
mod charts;
mod endpoint;
mod extras;
mod flags;
mod handover;
mod monitoring;
mod network;
mod sleep;
mod status;
mod storage;
mod transfer;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::access::*;
pub use self::addons::*;
pub use self::certificates::*;
pub use self::charts::*;
pub use self::endpoint::*;
pub use self::extras::*;
pub use self::handover::*;
pub use self::monitoring::*;
pub use self::network::*;
pub use self::sleep::*;
pub use self::status::*;
pub use self::storage::*;
pub use self::transfer::*;
use crate::Reason;
use crate::backup::BackupPolicy;
use crate::condition::{self, CONTROL_PLANE_READY, Conditioned};
use crate::pod::{Component, Container, Images, Metadata, PodSettings};
use crate::schema::{field_or, is_set, not_removed, stay_set_or_unset, unchanged};
use crate::version::VersionText;

/// What the tenant should be. An empty spec is a working cluster.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "TenantCluster",
    doc = "A Kubernetes cluster whose control plane runs as pods in this namespace.",
    shortname = "tc",
    category = "berth",
    namespaced,
    status = "TenantClusterStatus",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Up-to-date",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"UpToDate\")].reason"
    ),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".status.endpoint"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    unchanged("network.podCIDRs", "[]")
        => "cannot be changed, since nodes and pods have addresses from it: create a new tenant", at ".network.podCIDRs";
    unchanged("network.serviceCIDRs", "[]")
        => "cannot be changed, since Services have addresses from it: create a new tenant", at ".network.serviceCIDRs";
    unchanged("network.domain", "'cluster.local'")
        => "cannot be changed, since tokens and pods carry it: create a new tenant", at ".network.domain";
    unless_moved(&not_removed("storage.etcd.volume.claim.size", "'2Gi'"))
        => "cannot be removed, since a claim that grew to the default could not shrink", at ".storage.etcd.volume.claim.size";
    format!("!({}) || {} <= 7 || ({})", is_set("self", "backup.schedule"), field_or("oldSelf", "backup.keep", "7"), is_set("self", "backup.keep"))
        => "cannot be removed, since all but 7 backups would be deleted: if that is meant, set it to 7", at ".backup.keep";
    unless_moved(&format!("!quantity({}).isLessThan(quantity({}))", claim_size("self"), claim_size("oldSelf")))
        => "a claim can grow but not shrink", at ".storage.etcd.volume.claim.size";
    unless_moved(&stay_set_or_unset(&["storage.etcd.volume.claim.spec"]))
        => "cannot be changed once the claim exists: create a new tenant", at ".storage.etcd.volume.claim.spec";
    unless_moved(&stay_set_or_unset(&["storage.etcd.volume.hostPath", "storage.etcd.volume.emptyDir"]))
        => "the kind of volume cannot be changed: move to a DataStore and back, or restore a backup", at ".storage";
    format!("!({}) || !has(self.sleep)", is_set("self", "storage.etcd.volume.emptyDir"))
        => "would lose the data on an emptyDir, which goes with its pod: use a claim", at ".sleep";
    format!("!({}) || {} == 'Gateway'", is_set("self", "sleep.afterIdle"), field_or("self", "endpoint.type", "'Gateway'"))
        => "needs endpoint.type Gateway, since only the gateway sees who comes", at ".sleep.afterIdle";
    format!("!({}) || {} != 'Retain'", is_set("self", "storage.etcd.volume.emptyDir"), field_or("self", "deletion.data", "'Delete'"))
        => "cannot be Retain on an emptyDir, which goes with its pod: use a claim", at ".deletion.data";
]))]
#[schemars(transform = flags::beside_addons)]
pub struct TenantClusterSpec {
    /// The Kubernetes version, such as v1.37.2. While it is unset, a new tenant gets Berth's default and then keeps
    /// the version that it has.
    pub version: Option<VersionText>,
    /// Upgrades the joined machines, one at a time, once the control plane has a new version.
    /// The workers of pools follow it anyway.
    pub upgrade_machines: bool,
    /// How many control-plane pods run.
    #[schemars(range(min = 1, max = 15))]
    pub replicas: i32,
    /// While true, Berth changes nothing about the tenant or its pools, and holds back its deletion.
    pub paused: bool,
    /// What happens when the tenant is deleted.
    pub deletion: Deletion,
    /// Put on every object that Berth makes for the tenant in the management cluster, but never in a selector.
    pub common_metadata: Metadata,
    /// How users and nodes reach the tenant's API.
    pub endpoint: Endpoint,
    /// The tenant's address ranges and DNS domain. They cannot be changed.
    pub network: Network,
    /// Where the tenant's data is kept. Naming another kind of storage, or another DataStore, moves it there.
    pub storage: Storage,
    /// The control-plane pods.
    pub control_plane: ControlPlane,
    /// Your own CAs and keys, and how long certificates last.
    pub certificates: Certificates,
    /// Overrides the install-wide defaults for pulling images.
    pub images: Images,
    /// How the API server reaches kubelets, webhooks and aggregated APIs.
    pub tunnel: Tunnel,
    /// What Berth runs and keeps inside the tenant.
    pub addons: Addons,
    /// The control plane's metrics, for Prometheus.
    pub monitoring: Monitoring,
    /// Scheduled backups, and the defaults of others.
    pub backup: Option<BackupPolicy>,
    /// When the tenant and its virtual or shared workers stop. A connection through the gateway wakes them.
    pub sleep: Sleep,
    /// The kubelets of machines and hosts that join.
    pub kubelet: Kubelet,
    /// Keeps a cluster Secret for the management cluster's Argo CD, if the namespace's policy names one.
    #[serde(rename = "argoCD")]
    pub argo_cd: bool,
}

/// A rule about the tenant's own etcd holds only while it has one before and after.
fn unless_moved(rule: &str) -> String {
    let places =
        ["self", "oldSelf"].map(|root| ["storage.dataStore", "storage.connectionSecret"].map(|it| is_set(root, it)));
    format!("({}) || ({rule})", places.as_flattened().join(") || ("))
}

/// For a whole TenantCluster. Until a claim is bound it holds nothing, so a mistyped class can be corrected.
pub(crate) fn bound_claim_rules() -> serde_json::Value {
    const CLASS: &str = "spec.storage.etcd.volume.claim.storageClassName";
    let bound = "status.storage.claimClass";
    let is_free = format!(
        "{} || !({}) || {} == oldSelf.{bound} || ({}) || ({})",
        unchanged(CLASS, "''"),
        is_set("oldSelf", bound),
        field_or("self", CLASS, "''"),
        is_set("self", "spec.storage.dataStore"),
        is_set("self", "spec.storage.connectionSecret"),
    );
    rules![is_free => "cannot be changed once the claim is bound: create a new tenant", at format!(".{CLASS}")]
}

fn claim_size(root: &str) -> String {
    field_or(root, "storage.etcd.volume.claim.size", "'2Gi'")
}

impl Default for TenantClusterSpec {
    fn default() -> Self {
        Self {
            version: None,
            upgrade_machines: false,
            replicas: 1,
            paused: false,
            deletion: Deletion::default(),
            common_metadata: Metadata::default(),
            endpoint: Endpoint::default(),
            network: Network::default(),
            storage: Storage::default(),
            control_plane: ControlPlane::default(),
            certificates: Certificates::default(),
            images: Images::default(),
            tunnel: Tunnel::default(),
            addons: Addons::default(),
            monitoring: Monitoring::default(),
            backup: None,
            sleep: Sleep::default(),
            kubelet: Kubelet::default(),
            argo_cd: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Deletion {
    /// While true, deleting the tenant or its namespace is refused.
    pub protected: bool,
    /// Retain keeps the data, CAs and keys, which a later tenant of the same name in this namespace adopts. While it
    /// is unset, the last choice holds: at first Delete, or Retain for a tenant that has adopted data.
    pub data: Option<DataPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DataPolicy {
    Delete,
    Retain,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = flags::beside_fields()))]
pub struct ControlPlane {
    /// kube-apiserver.
    #[schemars(transform = flags::api_server)]
    pub api_server: Component,
    /// kube-controller-manager.
    #[schemars(transform = flags::controller_manager)]
    pub controller_manager: Component,
    /// kube-scheduler.
    #[schemars(transform = flags::scheduler)]
    pub scheduler: Component,
    /// Berth's own container, which serves the built-in tunnel.
    pub sidecar: Container,
    /// Lets users in with the tokens of an OpenID Connect issuer.
    pub oidc: Option<Oidc>,
    /// Writes an audit log, as JSON lines, to the log of the kube-apiserver container. {} turns it on.
    pub audit: Option<Audit>,
    /// The pod that holds them. Secret mounts appear in the three Kubernetes containers and in the extra ones.
    pub pod: PodSettings,
    /// More containers in that pod, such as a KMS plugin or a cloud controller. They are confined as Berth's are.
    #[schemars(length(max = MOST_EXTRA_CONTAINERS), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub extra_containers: Vec<ExtraContainer>,
    /// More volumes. Each is mounted in the three Kubernetes containers and in the extra ones.
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["mountPath"]))]
    pub extra_volumes: Vec<ExtraVolume>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(self.konnectivity) || self.provider == 'Konnectivity'"
        => "has no effect unless provider is Konnectivity: remove it or set the provider", at ".konnectivity"
]))]
pub struct Tunnel {
    /// Builtin and Konnectivity go through agents on the tenant's nodes. With None the API server dials directly,
    /// which lets the tenant's admin make it dial the management network.
    pub provider: TunnelProvider,
    /// Berth's agent on every node, which also serves the in-cluster API address and the pod network. It honours
    /// HTTPS_PROXY and NO_PROXY in env.
    pub agent: Container,
    /// For the Konnectivity provider.
    pub konnectivity: Konnectivity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TunnelProvider {
    #[default]
    Builtin,
    Konnectivity,
    None,
}

checked_string! {
    /// An image's tag.
    Tag, 128,
    "self.matches('^[a-zA-Z0-9_][-a-zA-Z0-9_.]*$')" => "must be an image tag, such as v0.36.0"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Konnectivity {
    /// The tag of upstream's two images.
    pub version: Option<Tag>,
    /// The server, beside each API server.
    pub server: Component,
    /// The agent, on every node.
    pub agent: Component,
}

impl TenantCluster {
    /// The version that it should run: the one that it names, else the one that it has.
    pub fn version(&self) -> Option<VersionText> {
        self.spec.version.clone().or_else(|| self.record()?.version.clone().map(VersionText))
    }

    pub fn record(&self) -> Option<&Record> {
        self.status.as_ref()?.record.as_ref()
    }

    /// Whether its data stays when it is deleted.
    pub fn retains_data(&self) -> bool {
        let recorded = self.record().is_some_and(|record| record.retains_data);
        self.spec.deletion.data.map_or(recorded, |policy| policy == DataPolicy::Retain)
    }

    /// Whether its control plane can be worked with, if only between restarts.
    pub fn api_answers(&self) -> bool {
        condition::find(self.conditions(), CONTROL_PLANE_READY)
            .is_some_and(|it| it.status == "True" || it.reason == Reason::Restarting)
    }

    /// When it sleeps by itself: as its policy has it, or else its spec.
    pub fn sleep_times(&self) -> SleepTimes {
        let of_policy = self.status.as_ref().and_then(|status| status.sleep_by_policy.clone());
        of_policy.unwrap_or_else(|| self.spec.sleep.times())
    }

    /// Whether it runs elsewhere now.
    pub fn is_handed_over(&self) -> bool {
        self.record().is_some_and(|record| record.departure_stage() == DepartureStage::HandedOver)
    }

    pub fn is_asleep(&self) -> bool {
        self.status.iter().flat_map(|status| &status.sleep).any(|sleep| sleep.state == SleepState::Asleep)
    }
}
