//! Settings that every kind of generated pod shares.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, EnvVar, ResourceRequirements, Toleration, TopologySpreadConstraint};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

checked_string! {
    /// The name of an object.
    ObjectName, 253,
    "self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')" => "must be an object's name: lower-case letters, digits, - and ."
}

checked_string! {
    /// An image's reference, or a registry's host and path.
    Reference, 512,
    "self.matches('^[a-zA-Z0-9\\\\[][-a-zA-Z0-9_.:/@\\\\]]*$') && !self.contains('://') && !self.endsWith('/')"
        => "must be written as in an image's name, such as example.com/team, with no scheme, space or final /"
}

checked_string! {
    /// A flag, written --name=value, or --name- to remove a default.
    Flag, 8192,
    "self.matches('^--[a-zA-Z0-9][-a-zA-Z0-9_.]*(=|$)')"
        => "must be one item written --name=value or --name, or --name- to remove a default"
}

checked_string! {
    /// An absolute path.
    AbsolutePath, 1024,
    "self.matches('^(/[^/]+)+/?$') && !self.matches('/[.][.](/|$)')" => "must be an absolute path below /, without .."
}

/// A container whose command line is Berth's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    /// A whole image reference, used in place of the default.
    pub image: Option<Reference>,
    /// Environment variables. One with the name of a default replaces it.
    pub env: Vec<EnvVar>,
    /// Replaces the default requests.
    pub resources: Option<ResourceRequirements>,
}

/// A container that runs an upstream program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Component {
    #[serde(flatten)]
    pub container: Container,
    /// Flags, passed in this order after the defaults. --name=value replaces the default of that name and may be
    /// repeated; --name- removes the default. As in any pod, $(NAME) stands for a variable of env.
    #[schemars(length(max = 128))]
    pub extra_args: Vec<Flag>,
}

/// Where pods run, and what they carry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSettings {
    /// Labels of the pods. Berth's own labels win.
    pub labels: BTreeMap<String, String>,
    /// Annotations of the pods.
    pub annotations: BTreeMap<String, String>,
    /// Labels that a management node must have.
    pub node_selector: BTreeMap<String, String>,
    /// Taints of management nodes that the pods tolerate.
    pub tolerations: Vec<Toleration>,
    /// The pods' affinity.
    pub affinity: Option<Affinity>,
    /// Replaces the default, which spreads replicas over zones and then over nodes.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The pods' PriorityClass.
    pub priority_class_name: Option<ObjectName>,
    /// Secrets of this namespace to mount, read-only.
    #[schemars(length(max = 32))]
    pub secret_mounts: Vec<SecretMount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretMount {
    /// The Secret's name.
    pub secret: ObjectName,
    /// The directory in which each of its keys becomes a file.
    pub mount_path: AbsolutePath,
}

/// Overrides the install-wide defaults for pulling images.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Images {
    /// Used in place of registry.k8s.io.
    pub registry: Option<Reference>,
    /// When to pull.
    pub pull_policy: Option<PullPolicy>,
    /// Secrets to pull with: in this namespace for pods of the management cluster, and in the tenant's kube-system for
    /// addons. Berth copies none of them.
    #[schemars(length(max = 16))]
    pub pull_secrets: Option<Vec<ObjectName>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    #[default]
    IfNotPresent,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Metadata {
    /// Labels. Berth's own labels win.
    pub labels: BTreeMap<String, String>,
    /// Annotations.
    pub annotations: BTreeMap<String, String>,
}

checked_string! {
    /// An amount of storage.
    Size, 32,
    "isQuantity(self) && quantity(self).isGreaterThan(quantity('0'))" => "must be a size such as 2Gi"
}

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    /// The size to ask for, if not 2Gi. It can grow if the storage class allows that.
    #[schemars(extend("default" = null))]
    pub size: Size,
    /// The storage class, if not the cluster's default. It cannot be changed once the PVC is bound.
    pub storage_class_name: Option<ObjectName>,
}

impl Default for Claim {
    fn default() -> Self {
        Self { size: "2Gi".into(), storage_class_name: None }
    }
}
