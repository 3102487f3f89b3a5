use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Chart;
use crate::pod::{Component, ObjectName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(self.kubeProxy) || !has(self.kubeProxy.extraArgs) || !('--proxy-mode=ipvs' in self.kubeProxy.extraArgs) \
     || !self.?networkPolicy.?enabled.orValue(true) || !self.?podNetwork.?enabled.orValue(true)"
        => "cannot have --proxy-mode=ipvs, whose traffic would get past NetworkPolicies: use nftables, or turn networkPolicy off", at ".kubeProxy.extraArgs";
]))]
pub struct Addons {
    /// The cluster's DNS.
    #[serde(rename = "coreDNS")]
    pub core_dns: CoreDns,
    /// Routes to Services on every node.
    pub kube_proxy: KubeProxy,
    /// Connects pods across nodes with VXLAN.
    pub pod_network: PodNetwork,
    /// Enforces NetworkPolicies on that network.
    pub network_policy: NetworkPolicy,
    /// metrics-server, for kubectl top and autoscaling. It runs while the tenant has nodes and a tunnel, and no other
    /// server of that API.
    pub metrics: Metrics,
    /// Publishes Ingresses and HTTPRoutes through the management cluster, under the domains that a policy grants.
    pub ingress: Ingress,
    /// Helm charts that Berth installs and upgrades, in this order. A release that is dropped from the list stays.
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["namespace", "name"]))]
    pub charts: Vec<Chart>,
    /// Gives the tenant's LoadBalancer Services an address, while it has virtual or shared workers.
    pub load_balancers: LoadBalancers,
    /// YAML that Berth keeps applied in the tenant. An object that is dropped from it is deleted, but a Namespace, a
    /// CRD, a PVC, a volume or a snapshot only if it has the annotation berth.dev/prune: "true".
    #[schemars(length(max = 64))]
    pub manifests: Vec<ManifestSource>,
}

/// A switch that is on unless set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Enabled(pub bool);

impl Default for Enabled {
    fn default() -> Self {
        Self(true)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CoreDns {
    /// False removes what Berth made, and leaves room for your own.
    pub enabled: Enabled,
    /// Runs this many pods in a Deployment. By default every node has its own, so that DNS also works on nodes that
    /// cannot reach each other.
    #[schemars(range(min = 1, max = 1000))]
    pub replicas: Option<i32>,
    /// Replaces the whole configuration. Keep the health and ready plugins, which the probes use.
    #[schemars(length(max = 65536))]
    pub corefile: Option<String>,
    #[serde(flatten)]
    pub component: Component,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeProxy {
    /// False removes what Berth made, and leaves room for a replacement.
    pub enabled: Enabled,
    #[serde(flatten)]
    pub component: Component,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodNetwork {
    /// False removes what Berth made, and leaves room for any CNI.
    pub enabled: Enabled,
    /// The pods' MTU. By default it is that of the node's interface, less VXLAN's header.
    #[schemars(range(min = 576, max = 9000))]
    pub mtu: Option<u32>,
    /// The UDP port on which nodes reach each other, if not 8473.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetworkPolicy {
    /// False lets all traffic through, and leaves room for another enforcer.
    pub enabled: Enabled,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Metrics {
    /// False removes what Berth made, and leaves room for your own.
    pub enabled: Enabled,
    #[serde(flatten)]
    pub component: Component,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    /// False removes what Berth made, and leaves room for your own controller.
    pub enabled: Enabled,
    /// More ingress classes and Gateway names that Berth serves, beside berth and Ingresses with no class.
    #[schemars(length(max = 8))]
    pub classes: Vec<ObjectName>,
    /// Adds the tenant's name and a digest to the first label of each hostname, so that copies of an app do not clash.
    /// A fork has it.
    pub unique_hosts: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LoadBalancers {
    /// False removes what Berth made, and leaves room for your own implementation.
    pub enabled: Enabled,
    /// The loadBalancerClass of the Services in the management cluster. Changing it replaces them.
    pub class: Option<String>,
    /// Annotations of those Services. None is copied from the tenant.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "has(self.configMap) != has(self.secret)" => "must name either a configMap or a secret"
]))]
pub struct ManifestSource {
    /// A ConfigMap of this namespace. Each of its keys holds YAML or JSON documents.
    pub config_map: Option<ObjectName>,
    /// A Secret of this namespace, likewise.
    pub secret: Option<ObjectName>,
}
