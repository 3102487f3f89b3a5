use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Template;
use crate::condition::Condition;
use crate::tenant::TenantClusterSpec;

/// All that a TenantCluster's spec has. Ranges and a domain that it leaves out come from the Cluster's clusterNetwork.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "BerthControlPlane",
    doc = "The control plane of a Cluster of Cluster API. It keeps a TenantCluster that is named after the Cluster.",
    shortname = "bcp",
    category = "cluster-api",
    namespaced,
    status = "BerthControlPlaneStatus",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".metadata.labels.cluster\\.x-k8s\\.io/cluster-name"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct BerthControlPlaneSpec {
    #[serde(flatten)]
    pub tenant: TenantClusterSpec,
    /// The address that nodes dial. Berth writes this; to choose it, set endpoint.
    pub control_plane_endpoint: Option<ApiEndpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApiEndpoint {
    /// A DNS name or an IP address.
    pub host: String,
    /// The port.
    pub port: u16,
}

/// What Berth last saw of the tenant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BerthControlPlaneStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready, Available and UpToDate follow the tenant. RollingOut, ScalingUp, ScalingDown, Deleting and Paused are
    /// Cluster API's. Movable says whether `clusterctl move` would keep the data.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Whether the API has answered yet.
    pub initialization: Option<ControlPlaneInitialization>,
    /// Always true. It tells Cluster API to drain Nodes although no Machine belongs to the control plane.
    pub external_managed_control_plane: Option<bool>,
    /// The version that every API server has reached.
    #[schemars(length(max = 16))]
    pub version: Option<String>,
    /// The versions that run, from the oldest.
    pub versions: Vec<VersionCount>,
    /// How many control-plane pods exist.
    pub replicas: Option<i32>,
    /// How many of them are ready.
    pub ready_replicas: Option<i32>,
    /// The same.
    pub available_replicas: Option<i32>,
    /// How many of them are known to run the current spec.
    pub up_to_date_replicas: Option<i32>,
    /// The label selector of those pods.
    pub selector: Option<String>,
    /// The line that a machine needs in /etc/hosts, where the endpoint's host is not in DNS.
    pub hosts_line: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlaneInitialization {
    /// Once true, it stays so.
    pub control_plane_initialized: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VersionCount {
    /// A Kubernetes version.
    pub version: String,
    /// How many pods run it, if any still does.
    pub replicas: Option<i32>,
}

/// What each is made from.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "BerthControlPlaneTemplate",
    doc = "Makes BerthControlPlanes for a ClusterClass.",
    category = "cluster-api",
    namespaced
)]
pub struct BerthControlPlaneTemplateSpec {
    /// Its spec is that of a TenantCluster, but the version is the Cluster's.
    pub template: Template<TenantClusterSpec>,
}
