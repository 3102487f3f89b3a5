//! Shared workers: Nodes that stand for the management cluster, in which a syncer runs the tenant's pods.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{NodeAffinity, Toleration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::address::HostPort;
use crate::gateway::GatewayNames;
use crate::names::{digest, to_label};
use crate::pod::{ObjectName, PullPolicy};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SharedWorkers {
    /// The Pod Security level that the tenant's pods must meet. It is Restricted wherever this namespace is.
    pub pod_security: Level,
    /// What each worker adds to the tenant's quota. The defaults are cpu 4, memory 4Gi, ephemeral-storage 20Gi, storage
    /// 10Gi, pods 110 and services 100. An extended resource, such as nvidia.com/gpu, is offered only if it is listed.
    #[schemars(extend("maxProperties" = 32, "x-kubernetes-validations" = rules![
        "self.all(k, k in ['cpu', 'memory', 'ephemeral-storage', 'storage', 'pods', 'services'] || k.contains('/'))"
            => "must have only cpu, memory, ephemeral-storage, storage, pods, services and extended resources";
    ]))]
    pub capacity: BTreeMap<String, Amount>,
    /// The management cluster's storage class for the tenant's class berth, if not its default.
    pub storage_class_name: Option<ObjectName>,
    /// More storage classes of the management cluster, which the tenant gets under the same names.
    #[schemars(length(max = 16))]
    pub extra_storage_classes: Vec<ObjectName>,
    /// Labels that a management node must have for the tenant's pods.
    pub node_selector: BTreeMap<String, String>,
    /// Which management nodes they may run on.
    pub node_affinity: Option<NodeAffinity>,
    /// Taints of management nodes that they tolerate.
    pub tolerations: Vec<Toleration>,
    /// Their PriorityClass in the management cluster.
    #[schemars(extend("x-kubernetes-validations" = rules!["!self.startsWith('system-')" => "cannot be one of the system's"]))]
    pub priority_class_name: Option<ObjectName>,
    /// Their RuntimeClass in the management cluster.
    pub runtime_class_name: Option<ObjectName>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Level {
    #[default]
    Baseline,
    Restricted,
}

/// A number, or a quantity such as 500m or 2Gi.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Amount(pub k8s_openapi::apimachinery::pkg::api::resource::Quantity);

impl JsonSchema for Amount {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Amount".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let pattern = "^[0-9]{1,12}([.][0-9]{1,3})?([mkMGT]|[KMGT]i)?$";
        schemars::json_schema!({ "x-kubernetes-int-or-string": true, "pattern": pattern, "minimum": 0 })
    }
}

const DEFAULT_CAPACITY: [(&str, &str); 6] = [
    ("cpu", "4"),
    ("memory", "4Gi"),
    ("ephemeral-storage", "20Gi"),
    ("storage", "10Gi"),
    ("pods", "110"),
    ("services", "100"),
];

impl SharedWorkers {
    /// Of one worker, with the defaults.
    pub fn whole_capacity(&self) -> BTreeMap<&str, &str> {
        DEFAULT_CAPACITY.into_iter().chain(self.capacity.iter().map(|(name, it)| (&**name, &*it.0.0))).collect()
    }
}

/// On a Node: `virtual` or `shared`, for a worker of that kind. You may select by it.
pub const WORKERS_LABEL: &str = "berth.dev/workers";
/// Also the name of the one worker that holds all volumes, as backups see it.
pub const SHARED: &str = "shared";
pub const VIRTUAL: &str = "virtual";
/// On a shared worker's Node: a mark of the CAs that the syncer trusts and is signed by, for a rotation to wait on.
pub const KEYS_ANNOTATION: &str = "berth.dev/keys";
/// On a Service in a tenant: the syncer has given it another address. While it does so, this holds the spec.
pub const READDRESSED_ANNOTATION: &str = "berth.dev/readdressed";
/// The syncer's user in the tenant, and the ClusterRole there that owns what it sets up.
pub const SYNCER_USER: &str = "berth:syncer";
/// Where the API server finds the syncer. Only its tunnel agents know this address.
pub const SYNCER_ADDRESS: &str = "198.19.255.253";
/// The host names of the Nodes end in this, so that one certificate serves any number of them.
pub const NODE_DOMAIN: &str = "shared.berth.invalid";

/// Names and labels in the namespace of the tenant's pods.
pub mod workloads {
    /// The namespace's own `app.kubernetes.io/component`.
    pub const COMPONENT: &str = "workloads";
    /// On a pod that runs in the management cluster for shared workers: its namespace in the tenant. You may select by
    /// it.
    pub const NAMESPACE_LABEL: &str = "berth.dev/namespace";
    /// A ConfigMap that owns the syncer's objects but claims and those of the next two. It goes with the pool.
    pub const OBJECTS_OWNER: &str = "berth-objects";
    /// A ConfigMap that owns the tenant's pods. It is there only while they should run.
    pub const PODS_OWNER: &str = "berth-pods";
    /// A ConfigMap that owns the pods that serve volumes, and their Secrets. It is there only while the syncer should
    /// run, since one that is stopped may not get to delete them.
    pub const VOLUME_SERVERS_OWNER: &str = "berth-volume-servers";
    /// The NetworkPolicy with all that the platform lets the pods reach and be reached by.
    pub const OPEN_POLICY: &str = "berth-open";
    /// On a pod that runs in the management cluster for shared workers: `true` if none of the tenant's NetworkPolicies
    /// for that direction selects it.
    pub const OPEN_LABELS: [&str; 2] = ["berth.dev/open-ingress", "berth.dev/open-egress"];

    /// Of the policy for ingress and the one for egress.
    pub fn open_policies() -> [String; 2] {
        ["ingress", "egress"].map(|direction| format!("{OPEN_POLICY}-{direction}"))
    }
}

/// The name in the management cluster of what the tenant has at `path`. It suits every kind.
pub fn management_name(readable: &str, path: &str) -> String {
    format!("{}-{}", to_label(readable, 44), digest(path, 16))
}

/// `berth serve syncer`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SyncerConfig {
    /// Of the tenant's pods.
    pub namespace: String,
    /// Selects the pool's Nodes.
    pub nodes: String,
    pub workers: SharedWorkers,
    /// The Service that has the tenant's API on port 443.
    pub api: IpAddr,
    /// Has `ca.crt`, and `tls.crt` and `tls.key`, with which it both serves and calls.
    pub files: PathBuf,
    /// Changes with the CAs that it trusts, and the one that has signed for it.
    pub keys: String,
    pub names: GatewayNames,
    pub tunnel: HostPort,
    pub domain: String,
    /// The management cluster's.
    pub service_ranges: Vec<IpNet>,
    /// Berth's own.
    pub image: String,
    pub pull_policy: PullPolicy,
    /// In the tenant's `kube-system`.
    pub pull_secrets: Vec<String>,
    pub enforces_policies: bool,
    pub serves_metrics: bool,
}

impl SyncerConfig {
    /// Of the first service range.
    pub fn ip_family(&self) -> &'static str {
        if self.api.is_ipv6() { "IPv6" } else { "IPv4" }
    }
}

/// `berth serve hosts-file`, which gives a pod the whole name that `hostname -f` prints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostsFileConfig {
    pub name: String,
    pub path: PathBuf,
}
