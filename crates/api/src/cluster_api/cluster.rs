use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Provisioning;
use crate::condition::Condition;
use crate::pod::Metadata;

/// It has no settings.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "BerthCluster",
    doc = "The infrastructure of a Cluster whose Machines are Hosts. They need none, but a Cluster must name some.",
    category = "cluster-api",
    namespaced,
    status = "BerthClusterStatus",
    printcolumn(name = "Provisioned", type_ = "boolean", json_path = ".status.initialization.provisioned"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct BerthClusterSpec {}

/// What Cluster API waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BerthClusterStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready is true once the operator has seen it.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Likewise.
    pub initialization: Option<Provisioning>,
}

/// What each is made from.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "BerthClusterTemplate",
    doc = "Makes BerthClusters for a ClusterClass.",
    category = "cluster-api",
    namespaced
)]
pub struct BerthClusterTemplateSpec {
    /// Write it as {spec: {}}.
    pub template: Template<BerthClusterSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template<S> {
    /// Of each copy.
    pub metadata: Option<Metadata>,
    /// Of each copy.
    pub spec: S,
}
