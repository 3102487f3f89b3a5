//! `WorkerPool`: some of a tenant's nodes.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::operation::Pace;
use crate::pod::ObjectName;
use crate::policy::WorkerKind;
use crate::schema::{field_or, is_set, not_removed, unchanged};
use crate::shared::SharedWorkers;
use crate::span::Span;
use crate::version::VersionText;
pub use crate::workers::VirtualWorkers;

/// What the pool should be.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "WorkerPool",
    doc = "A set of like nodes for a tenant in this namespace.",
    shortname = "wp",
    category = "berth",
    namespaced,
    status = "WorkerPoolStatus",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Confinement", type_ = "string", json_path = ".status.confinement"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "has(self.hosts) == has(oldSelf.hosts)" => "the kind of workers cannot be changed: create another pool", at ".hosts";
    "has(self.shared) == has(oldSelf.shared)" => "the kind of workers cannot be changed: create another pool", at ".shared";
    "[has(self.virtual), has(self.shared), has(self.hosts)].filter(is_set, is_set).size() <= 1"
        => "set only one of virtual, shared and hosts";
    "!has(self.shared) || self.replicas <= 100" => "a pool has at most 100 shared workers: raise shared.capacity", at ".replicas";
    unchanged("virtual.volumes.enabled", "true") => FIXED, at ".virtual.volumes.enabled";
    not_removed("virtual.volumes.size", "'10Gi'") => WOULD_GROW, at ".virtual.volumes.size";
    not_removed("virtual.imageClaim.size", "'2Gi'") => WOULD_GROW, at ".virtual.imageClaim.size";
    "(has(self.virtual) && has(self.virtual.imageClaim)) == (has(oldSelf.virtual) && has(oldSelf.virtual.imageClaim))"
        => FIXED, at ".virtual.imageClaim";
    not_smaller("virtual.volumes.size", "'10Gi'") => "a claim can grow but not shrink", at ".virtual.volumes.size";
    not_smaller("virtual.imageClaim.size", "'2Gi'") => "a claim can grow but not shrink", at ".virtual.imageClaim.size";
]))]
pub struct WorkerPoolSpec {
    /// The TenantCluster that the workers join. Deleting it deletes the pool.
    #[schemars(extend("x-kubernetes-validations" = rules![
        "self == oldSelf" => "cannot be changed: create another pool"
    ]))]
    pub cluster: ObjectName,
    /// How many workers there are.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: i32,
    /// How long a worker that is removed or replaced waits for its pods to move, as disruption budgets allow.
    #[serde(default = "five_minutes")]
    pub drain_timeout: Span,
    /// Kept on the pool's Nodes. A change replaces no worker.
    #[serde(default)]
    pub node: NodeSettings,
    /// Workers that are pods, each with a kubelet and containerd. Privileged ones need a grant.
    #[serde(default, skip_serializing_if = "crate::schema::is_default")]
    pub r#virtual: VirtualWorkers,
    /// Workers that are Hosts of the inventory, in place of virtual ones. {} takes any that is granted to the namespace.
    pub hosts: Option<HostWorkers>,
    /// Workers that stand for the management cluster, which runs the tenant's pods as its own. {} takes the defaults.
    /// Such a pool is its tenant's only one.
    pub shared: Option<SharedWorkers>,
}

impl WorkerPoolSpec {
    pub fn kind(&self) -> WorkerKind {
        match (&self.hosts, &self.shared) {
            (Some(_), _) => WorkerKind::Hosts,
            (None, Some(_)) => WorkerKind::Shared,
            (None, None) => WorkerKind::Virtual,
        }
    }
}

/// What keeps a tenant's admin from being root on a management node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Confinement {
    Privileged,
    UserNamespace,
    Kata,
    Baseline,
    Restricted,
    Machine,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostWorkers {
    /// Which Hosts the pool may take. One that stops matching stays.
    pub selector: LabelSelector,
    /// A label of Hosts, such as a rack's or a zone's, over whose values the pool is spread.
    pub spread_over: Option<LabelKey>,
    /// Replaces a host whose Node stays not ready, if there is a spare. {} turns it on.
    pub repair: Option<Repair>,
    /// The Kubernetes version of the hosts, if not the tenant's. When either changes, an Operation upgrades them.
    pub version: Option<VersionText>,
    /// How fast that Operation goes.
    pub upgrade: Option<Pace>,
}

impl HostWorkers {
    /// The one Host that the selector names, if it does.
    pub fn only(&self) -> Option<&str> {
        self.selector.match_labels.as_ref()?.get(crate::host::NAME_LABEL).map(String::as_str)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Repair {
    /// How long a Node must have been not ready.
    pub after: Span,
    /// Repair stands down while more than one host, and more than this share of the pool, is not ready.
    #[schemars(range(max = 100))]
    pub max_unhealthy_percent: u8,
}

impl Default for Repair {
    fn default() -> Self {
        Self { after: five_minutes(), max_unhealthy_percent: 40 }
    }
}

const FIXED: &str = "cannot be changed, since the workers' claims exist: create another pool";

const WOULD_GROW: &str = "cannot be removed, since a claim that grew to the default could not shrink";

/// For a whole WorkerPool.
pub(crate) fn status_rules() -> serde_json::Value {
    // Until a claim is bound it holds nothing, so a mistyped class can be corrected.
    let class_is_free = |claim: &str, bound: &str| {
        let (class, bound) = (format!("spec.virtual.{claim}.storageClassName"), format!("status.{bound}"));
        let (same, asked) = (unchanged(&class, "''"), field_or("self", &class, "''"));
        format!("{same} || !({}) || {asked} == oldSelf.{bound}", is_set("oldSelf", &bound))
    };
    let is_bound = "cannot be changed once a worker's claim is bound: create another pool";
    let minor = |path: &str| format!("oldSelf.{path}.split('.')[1]");
    let keeps_the_minor = format!(
        "({}) || !({}) || ({} && {} == {})",
        is_set("self", "spec.hosts.version"),
        is_set("oldSelf", "spec.hosts.version"),
        is_set("oldSelf", "status.clusterVersion"),
        minor("status.clusterVersion"),
        minor("spec.hosts.version"),
    );
    rules![
        class_is_free("volumes", "volumeClaimClass") => is_bound, at ".spec.virtual.volumes.storageClassName";
        class_is_free("imageClaim", "imageClaimClass") => is_bound, at ".spec.virtual.imageClaim.storageClassName";
        keeps_the_minor
            => "cannot be removed, since that would upgrade the hosts: set it to the tenant's version first", at ".spec.hosts.version";
    ]
}

fn not_smaller(path: &str, default: &str) -> String {
    let [new, old] = ["self", "oldSelf"].map(|root| field_or(root, path, default));
    format!("!quantity({new}).isLessThan(quantity({old}))")
}

fn five_minutes() -> Span {
    "5m".into()
}

fn one() -> i32 {
    1
}

checked_string! {
    /// The key of a label or a taint.
    LabelKey, 317,
    "!format.qualifiedName().validate(self).hasValue()" => "must be a key such as team or example.com/team"
}

checked_string! {
    /// The value of a label or a taint.
    LabelValue, 63,
    "self.matches('^([a-zA-Z0-9]([-a-zA-Z0-9_.]*[a-zA-Z0-9])?)?$')" => "must be letters and digits, with - _ and . between them"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeSettings {
    /// Labels, also those that a kubelet may not set, such as node-role.kubernetes.io/worker.
    #[schemars(extend("maxProperties" = 64, "x-kubernetes-validations" = rules![
        "self.all(k, !format.qualifiedName().validate(k).hasValue())" => "must have keys such as team or example.com/team";
        "self.all(k, !k.startsWith('berth.dev/') && k != 'kubernetes.io/hostname')"
            => "cannot set kubernetes.io/hostname or a key under berth.dev/, which Berth relies on";
    ]))]
    pub labels: BTreeMap<String, LabelValue>,
    /// Taints. No pod is scheduled on a new Node before it has them.
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["key", "effect"]))]
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Taint {
    /// The taint's key.
    pub key: LabelKey,
    /// The taint's value.
    pub value: Option<LabelValue>,
    /// What it does to pods that do not tolerate it.
    pub effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

/// What Berth last saw of the pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerPoolStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready is true when the pool has as many ready Nodes as it should, and no others.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// What keeps the tenant's admin from being root on a management node. With Privileged, nothing does.
    pub confinement: Option<Confinement>,
    /// The namespace in which shared workers run the tenant's pods.
    pub workload_namespace: Option<String>,
    /// How many workers exist.
    pub replicas: Option<i32>,
    /// How many of them are ready Nodes of the tenant.
    pub ready_replicas: Option<i32>,
    /// The tenant's version, or hosts.version, with which all its workers were last up to date.
    pub version: Option<String>,
    /// The version that the tenant runs.
    #[schemars(length(max = 16))]
    pub cluster_version: Option<String>,
    /// How many of the tenant's volumes are on its workers.
    pub volumes: Option<i32>,
    /// The workers that hold them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub workers_with_volumes: Vec<String>,
    /// When volumes last moved off one of its workers.
    pub volumes_moved_at: Option<Time>,
    /// How often the move of a worker's volumes has failed.
    pub failed_volume_moves: Option<u8>,
    /// The storage class of the workers' PVCs for volumes, once one is bound.
    #[schemars(length(max = 253))]
    pub volume_claim_class: Option<String>,
    /// The same for their PVCs for images.
    #[schemars(length(max = 253))]
    pub image_claim_class: Option<String>,
    /// What the namespace's policy does to the pool.
    pub policy: Option<crate::policy::PolicyEffect>,
    /// The label selector of the workers' pods.
    pub selector: Option<String>,
}
