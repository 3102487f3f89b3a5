//! `Host`: a machine in the inventory, which a pool can claim.

pub mod protocol;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::pod::ObjectName;

/// On a Host: what the machine reports of itself, as `arch`, `os`, `os-version`, `cpus`, `memory-gib`, `disks` (how
/// many) and `ssd` (whether any is one). Base no grant on these. You may select by it.
pub const LABEL_PREFIX: &str = "host.berth.dev/";
/// On a Host: its own name, so that a selector can name one host. You may select by it.
pub const NAME_LABEL: &str = "host.berth.dev/name";
/// On a Host: the namespace of the paused Machine that has it. The host is not cleaned when its pool vanishes in
/// `clusterctl move`. You may select by it.
pub const HELD_LABEL: &str = "berth.dev/held-for";
/// On a Host whose tenant has moved: where its agent is to report from now on, as JSON. This cluster never cleans it.
pub const MOVED_TO_ANNOTATION: &str = "berth.dev/moved-to";

/// Who the machine is, who may have it, and who has.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "Host",
    doc = "A machine that has enrolled, and is named after its host name. Deleting it revokes it.",
    status = "HostStatus",
    printcolumn(name = "Approved", type_ = "boolean", json_path = ".spec.approved"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.binding.namespace"),
    printcolumn(name = "Pool", type_ = "string", json_path = ".spec.binding.pool"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "self.key == oldSelf.key" => "cannot be changed: delete the Host and enrol the machine again", at ".key";
    "!has(oldSelf.binding) || (has(self.binding) ? self.binding.id == oldSelf.binding.id : oldSelf.binding.state == 'Cleaning')"
        => "ends only through cleaning: use `berth host release`", at ".binding";
]))]
pub struct HostSpec {
    /// The hash of the public key that the machine made for itself.
    #[schemars(length(max = 80))]
    pub key: String,
    /// Pools take only approved hosts. Withdrawing the approval releases the host.
    #[serde(default)]
    pub approved: bool,
    /// The namespaces whose pools may take it. Removing that of its pool releases it.
    #[serde(default)]
    #[schemars(length(max = 256))]
    pub granted_to: Vec<ObjectName>,
    /// The namespace whose tenant was root on it. Berth writes this at a release, and no other namespace can take the
    /// host until it is removed, which `berth host approve` does.
    pub used_by: Option<ObjectName>,
    /// Who has it. Berth writes this.
    pub binding: Option<Binding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Binding {
    /// Tells this binding from every other.
    #[schemars(length(max = 64))]
    pub id: String,
    /// The namespace of the pool.
    pub namespace: String,
    /// The WorkerPool.
    pub pool: String,
    /// The pool's TenantCluster.
    pub cluster: String,
    /// It only moves forward. A host that is Cleaning no longer counts for its pool.
    pub state: BindingState,
    /// When it entered that state.
    #[schemars(with = "String")]
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum BindingState {
    Bound,
    Draining,
    Cleaning,
}

/// What Berth last saw of the machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// Ready sums up Approved, Connected, Healthy and Settled. Settled gives the step of a join or a cleaning that is
    /// under way, and the output of one that fails.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Where it is between enrolment and release.
    pub phase: Option<Phase>,
    /// What the machine says of itself.
    pub inventory: Option<Inventory>,
    /// What a worker needs. Healthy is true when all pass.
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Pending,
    Free,
    Joining,
    Joined,
    Draining,
    Cleaning,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Inventory {
    /// Its host name at present.
    pub hostname: String,
    /// amd64 or arm64.
    pub architecture: String,
    /// The ID of /etc/os-release.
    pub os: String,
    /// Its VERSION_ID.
    pub os_version: String,
    /// The kernel's release.
    pub kernel: String,
    /// How many logical processors it has.
    pub cpus: u32,
    /// The name of the first.
    pub cpu_model: String,
    /// Memory in MiB.
    #[serde(rename = "memoryMiB")]
    pub memory: u32,
    /// Swap in use or ready for it, in MiB.
    #[serde(rename = "swapMiB")]
    pub swap: u32,
    /// The version of containerd, if it answers as a runtime for Kubernetes.
    pub runtime: Option<String>,
    /// Whether that containerd leaves cgroups to itself, although the kubelet would leave them to systemd.
    pub has_other_cgroup_driver: bool,
    /// The CNI plugins of Berth's pod network that containerd would not find.
    pub missing_plugins: Vec<String>,
    /// Whether it has cgroup v1.
    pub has_cgroup_v1: bool,
    /// Whether a file in /etc/kubelet.conf.d sets failCgroupV1 to false.
    pub allows_cgroup_v1: bool,
    /// Whether its firewall would keep pods from the API. It is tried only while the host is in no pool.
    pub firewall_blocks_pods: bool,
    /// Whether it is a node of a cluster that Berth did not join it to.
    pub in_other_cluster: bool,
    /// Its disks.
    pub disks: Vec<Disk>,
    /// Its network interfaces, without those of pods.
    pub interfaces: Vec<Interface>,
    /// The digest of the agent that it runs.
    pub agent: String,
}

impl Inventory {
    /// The major of its containerd.
    pub fn containerd(&self) -> Option<u32> {
        crate::minors::containerd_major(self.runtime.as_ref()?.strip_prefix("containerd ")?)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Disk {
    /// The kernel's name for it.
    pub name: String,
    /// Its size in GiB.
    #[serde(rename = "sizeGiB")]
    pub size: u32,
    /// Whether it spins.
    pub rotational: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interface {
    /// The kernel's name for it.
    pub name: String,
    /// Its hardware address.
    pub mac: String,
    /// Its IPv4 addresses.
    pub addresses: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    /// Size, Swap, Clock, Runtime, Hostname, Firewall or Vacant.
    pub name: String,
    /// Whether it passes.
    pub passed: bool,
    /// What to fix, if not.
    pub reason: Option<String>,
}
