use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Template;
use crate::condition::Condition;
use crate::pool::NodeSettings;

/// Which Host the Machine may get, and which it has.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "BerthMachine",
    doc = "One Host of the inventory as a Machine of Cluster API, in a Cluster that has a BerthControlPlane.",
    category = "cluster-api",
    namespaced,
    status = "BerthMachineStatus",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".metadata.labels.cluster\\.x-k8s\\.io/cluster-name"),
    printcolumn(name = "Provider ID", type_ = "string", json_path = ".spec.providerID"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(oldSelf.providerID) || (has(self.providerID) && self.providerID == oldSelf.providerID)"
        => "cannot be changed: delete the Machine to give its host back", at ".providerID";
]))]
pub struct BerthMachineSpec {
    #[serde(flatten)]
    pub wishes: MachineWishes,
    /// berth:// and the name of its Host. Berth writes this once the host has joined.
    #[serde(rename = "providerID")]
    #[schemars(length(max = 80), extend("x-kubernetes-validations" = rules![
        "self.matches('^berth://[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?$')" => "must be berth:// and the name of a Host"
    ]))]
    pub provider_id: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MachineWishes {
    /// Which Hosts it may take. A Machine's failureDomain must also be the Host's label topology.kubernetes.io/zone.
    pub selector: LabelSelector,
    /// Kept on its Node.
    pub node: NodeSettings,
}

/// What Berth last saw of the Machine's host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BerthMachineStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready is true while its host is a ready Node. Paused follows the Cluster.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Whether it has had a Node.
    pub initialization: Option<Provisioning>,
    /// Those of its Node.
    pub addresses: Vec<MachineAddress>,
    /// Its Host's label topology.kubernetes.io/zone.
    pub failure_domain: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Provisioning {
    /// Once true, it stays so.
    pub provisioned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineAddress {
    /// Such as Hostname or InternalIP.
    #[serde(rename = "type")]
    pub kind: String,
    /// The name or the address.
    pub address: String,
}

/// What each is made from.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "BerthMachineTemplate",
    doc = "Makes BerthMachines for a MachineDeployment or a ClusterClass.",
    category = "cluster-api",
    namespaced
)]
pub struct BerthMachineTemplateSpec {
    /// A change reaches only the Machines that are made after it.
    pub template: Template<MachineWishes>,
}
