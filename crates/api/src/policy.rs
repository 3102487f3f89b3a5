//! `TenantPolicy`: what the platform's admin allows, limits and overrides in some namespaces.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, LimitRangeSpec, ResourceQuotaSpec, SecurityContext};
use k8s_openapi::api::networking::v1::{NetworkPolicyEgressRule, NetworkPolicyIngressRule};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::{BackupTarget, Encryption};
use crate::condition::Condition;
use crate::pod::{ObjectName, Reference};
use crate::shared::Amount;
use crate::span::Span;
use crate::tenant::{Enabled, Exposure, SleepTimes, TunnelProvider};
use crate::time::{Cron, ZoneName};

/// What the policy says.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "TenantPolicy",
    plural = "tenantpolicies",
    doc = "Rules for the tenants and pools of some namespaces. It wins over their specs, and never changes them.",
    shortname = "tp",
    category = "berth",
    status = "TenantPolicyStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Priority", type_ = "integer", json_path = ".spec.priority"),
    printcolumn(name = "Namespaces", type_ = "string", json_path = ".status.namespaces"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct TenantPolicySpec {
    /// The namespaces that it is for. {} selects all, but never Berth's own or those whose names start with kube-.
    pub namespace_selector: LabelSelector,
    /// Of the policies that select a namespace, only one holds: that of the highest priority, then the first by name.
    #[serde(default)]
    pub priority: i32,
    /// What tenants may choose. A list that is unset allows everything, and an empty one nothing.
    #[serde(default)]
    pub allowed: Allowed,
    /// How much each namespace may have.
    #[serde(default)]
    pub limits: Limits,
    /// Kept as a ResourceQuota in each namespace.
    pub resource_quota: Option<ResourceQuotaSpec>,
    /// Kept as a LimitRange in each namespace.
    pub limit_range: Option<LimitRangeSpec>,
    /// The Pod Security level that each namespace enforces. Only Privileged admits virtual workers.
    pub pod_security: Option<PodSecurity>,
    /// The NetworkPolicies around each tenant, which it also has where no policy holds.
    #[serde(default)]
    pub isolation: Isolation,
    /// Used in place of what the specs say.
    #[serde(default)]
    pub overrides: Overrides,
    /// Used where a tenant's spec says nothing.
    #[serde(default)]
    pub defaults: Lifecycle,
    /// Lets tenants publish Ingresses and HTTPRoutes.
    pub ingress: Option<IngressGrant>,
    /// Lets tenants ask for a cluster Secret of this Argo CD.
    #[serde(rename = "argoCD")]
    pub argo_cd: Option<ArgoCd>,
}

checked_string! {
    /// A DNS domain, in which {namespace} stands for the tenant's namespace.
    GrantedDomain, 120,
    "self.matches('^(([-a-z0-9]|[{]namespace[}])+[.])*[a-z]([-a-z0-9]*[a-z0-9])?$')"
        => "must be a lower-case DNS domain with no * or final dot, such as {namespace}.apps.example.com"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IngressGrant {
    /// Hosts must lie below one of these, in which {namespace} stands for the tenant's. Berth makes names in the first.
    #[schemars(length(min = 1, max = 16))]
    pub domains: Vec<GrantedDomain>,
    /// The management cluster's IngressClass, if not its default.
    pub class_name: Option<ObjectName>,
    /// The management cluster's Gateway. It gets HTTPRoutes, and also Ingresses if there is no className.
    pub gateway: Option<GatewayReference>,
    /// Annotations of the management cluster's Ingresses and HTTPRoutes. None is copied from a tenant.
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    /// The port in http URLs, if not 80.
    #[schemars(range(min = 1, max = 65535))]
    pub http_port: Option<u16>,
    /// The port in https URLs, if not 443.
    #[schemars(range(min = 1, max = 65535))]
    pub https_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GatewayReference {
    /// Its name. It must allow routes from Berth's own namespace.
    pub name: ObjectName,
    /// Its namespace.
    pub namespace: ObjectName,
    /// One of its listeners, if not all.
    pub section_name: Option<ObjectName>,
    /// Whether it serves these hosts with TLS, so that their URLs begin with https.
    #[serde(default)]
    pub https: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArgoCd {
    /// Where Argo CD runs.
    pub namespace: ObjectName,
    /// The only project that may use the tenants.
    pub project: Option<ObjectName>,
    /// Labels of the Secrets, for ApplicationSets to select.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    /// When tenants sleep.
    pub sleep: SleepTimes,
    /// After how long a tenant is deleted, counted from when this first holds for it. As a default it gives way to the
    /// annotation berth.dev/expires-at, and as an override to an earlier one. A protected tenant stays.
    pub expire_after: Option<Span>,
    /// When and where tenants are backed up.
    pub backup: Option<BackupSchedule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupSchedule {
    /// When to make a Backup, such as "0 3 * * *".
    pub schedule: Cron,
    /// The schedule's time zone, if not UTC.
    pub time_zone: Option<ZoneName>,
    /// How many scheduled backups stay, if not 7. A tenant's own number counts if it is higher.
    #[schemars(range(min = 1, max = 1000))]
    pub keep: Option<u16>,
    /// Where the files go. Each namespace must have the Secret or the ServiceAccount.
    pub target: BackupTarget,
    /// Who can read them.
    pub encryption: Encryption,
}

checked_string! {
    /// A minor or a whole version.
    VersionPattern, 16,
    "self.matches('^v?1[.][0-9]+([.][0-9]+)?$')" => "must be a minor such as v1.34, or a whole version such as v1.34.3"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Allowed {
    /// The kinds of pools.
    pub workers: Option<Vec<WorkerKind>>,
    /// Kubernetes versions. A minor, such as v1.34, stands for all its patches.
    #[schemars(length(max = 64))]
    pub versions: Option<Vec<VersionPattern>>,
    /// The values of endpoint.type.
    pub exposures: Option<Vec<Exposure>>,
    /// Where tenants keep their data. Etcd does not include HostPath, an etcd that runs as root on a node's directory.
    pub storage: Option<Vec<StorageKind>>,
    /// The values of tunnel.provider.
    pub tunnels: Option<Vec<TunnelProvider>>,
    /// Where the images and charts that specs name may come from: each a host, or a host and a path. Berth's own
    /// defaults are always allowed.
    #[schemars(length(max = 64))]
    pub registries: Option<Vec<Reference>>,
    /// False forbids controlPlane.extraContainers and controlPlane.extraVolumes.
    pub extra_containers: Enabled,
    /// False forbids kubelet.config.
    pub kubelet_config: Enabled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WorkerKind {
    Virtual,
    Shared,
    Hosts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StorageKind {
    Etcd,
    HostPath,
    DataStore,
    ConnectionSecret,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    /// The most tenants. Those that run keep running, and of the rest the oldest start first.
    pub tenants: Option<u16>,
    /// The most workers of all pools together. None that runs is removed.
    pub workers: Option<u16>,
    /// The most LoadBalancer Services, for tenants' APIs and for their own Services together.
    pub load_balancers: Option<u16>,
    /// The longest life of a certificate that Berth signs for a person or a job.
    #[serde(rename = "accessTTL")]
    pub access_ttl: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PodSecurity {
    Privileged,
    Baseline,
    Restricted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Isolation {
    /// False removes the NetworkPolicies.
    pub enabled: Enabled,
    /// What all of a tenant's pods may also reach, such as a registry at a private address.
    pub allow_egress: Vec<NetworkPolicyEgressRule>,
    /// What may also reach virtual workers and pods on shared workers, such as the same tenant's machines.
    pub allow_ingress: Vec<NetworkPolicyIngressRule>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Overrides {
    /// For the pods of control planes and of their etcd.
    pub control_plane: Placement,
    /// For virtual workers. Shared workers get the placement, the RuntimeClass and the capacity.
    pub workers: WorkerOverrides,
    #[serde(flatten)]
    pub lifecycle: Lifecycle,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    /// Replaces the pods' affinity.
    pub affinity: Option<Affinity>,
    /// Replaces the pods' whole node selector.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// Replaces the pods' PriorityClass.
    pub priority_class_name: Option<ObjectName>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerOverrides {
    #[serde(flatten)]
    pub placement: Placement,
    /// Replaces the workers' whole security context.
    pub security_context: Option<SecurityContext>,
    /// Replaces the workers' RuntimeClass.
    pub runtime_class_name: Option<ObjectName>,
    /// Replaces the workers' hostUsers.
    pub host_users: Option<bool>,
    /// Replaces the whole capacity of shared workers.
    pub capacity: Option<BTreeMap<String, Amount>>,
}

/// What Berth last saw of the policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TenantPolicyStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready is true when its namespaces have their quota, limit range, Pod Security level and admission policy.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The namespaces in which it holds.
    pub namespaces: Vec<String>,
    /// The namespaces that it selects, but in which another policy holds.
    pub outranked_in: Vec<String>,
}

/// What a policy does to a tenant or a pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyEffect {
    /// The TenantPolicy that holds in this namespace.
    pub name: String,
    /// The fields of the spec in whose place its values are used.
    pub overridden: Vec<String>,
}
