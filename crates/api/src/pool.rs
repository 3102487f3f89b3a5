//! `WorkerPool`: some of a tenant's nodes.

use k8s_openapi::api::core::v1::SecurityContext;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::pod::{Container, ObjectName, PodSettings};
use crate::span::Span;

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
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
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
    /// Workers that are pods, each with a kubelet and containerd. They are privileged unless set otherwise.
    #[serde(default)]
    pub r#virtual: VirtualWorkers,
}

fn five_minutes() -> Span {
    "5m".into()
}

fn one() -> i32 {
    1
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualWorkers {
    #[serde(flatten)]
    pub container: Container,
    /// The workers' pods.
    pub pod: PodSettings,
    /// Replaces the default, which is privileged. A worker runs as root, and must be able to mount and make cgroups.
    pub security_context: Option<SecurityContext>,
    /// The RuntimeClass of the workers' pods.
    pub runtime_class_name: Option<ObjectName>,
    /// False gives each worker a user namespace, in which its root is nobody on the management node.
    pub host_users: Option<bool>,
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
    /// How many workers exist.
    pub replicas: Option<i32>,
    /// How many of them are ready Nodes of the tenant.
    pub ready_replicas: Option<i32>,
    /// The Kubernetes version that all its workers last had.
    pub version: Option<String>,
    /// What the namespace's policy does to the pool.
    pub policy: Option<crate::policy::PolicyEffect>,
    /// The label selector of the workers' pods.
    pub selector: Option<String>,
}
