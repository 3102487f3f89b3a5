//! What each `berth serve ROLE` is told by the pod that runs it.
//!
//! A role reads its settings as JSON from [`CONFIG_VARIABLE`], so a change of settings is a change of the pod
//! template, and rolls the pod. Settings hold paths to credentials, never the credentials.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::address::HostPort;
use crate::gateway::GatewayNames;

pub const CONFIG_VARIABLE: &str = "BERTH_CONFIG";
/// Set from the downward API for every role.
pub const POD_NAME_VARIABLE: &str = "POD_NAME";
/// Set from the downward API for every role.
pub const POD_IP_VARIABLE: &str = "POD_IP";
/// Set from the downward API for every role.
pub const NODE_NAME_VARIABLE: &str = "NODE_NAME";

/// What `berth serve seeder` gives to a member of etcd that has no data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdSeed {
    pub data_directory: PathBuf,
    pub revision: i64,
}

pub mod port {
    /// The tenant's API server, in a control-plane pod.
    pub const API: u16 = 6443;
    /// The controller manager's health and metrics.
    pub const CONTROLLER_MANAGER: u16 = 10257;
    /// The scheduler's.
    pub const SCHEDULER: u16 = 10259;
    /// The tunnel server of either provider, in a control-plane pod.
    pub const TUNNEL: u16 = 8132;
    /// The sidecar's relay, which carries connections to `kubernetes.default` inside TLS that has a server name.
    pub const RELAY: u16 = 8133;
    /// `/livez`, `/readyz` and `/metrics` of the operator, the gateway, the sidecar and a virtual worker.
    pub const HEALTH: u16 = 8080;
    /// The same for the node agent, which shares the node's ports and so listens on loopback alone.
    pub const AGENT_HEALTH: u16 = 10267;
    /// Likewise for the pod that moves a node to a new CA.
    pub const MOVER_HEALTH: u16 = 10268;
    /// The metrics of an Operation's agent, on its node's address.
    pub const TASK_METRICS: u16 = 10269;
    /// The operator's answer to whether a token may scrape.
    pub const REVIEW: u16 = 8081;
    /// Where the leading operator hears from the gateways who has come.
    pub const VISITS: u16 = 8082;
    /// The console, in plain HTTP for the proxy in front of it.
    pub const CONSOLE: u16 = 8090;
    /// On loopback in a backup job, for a port-forward of the command line. A Restore's pod serves it to other pods.
    pub const BACKUP_JOB: u16 = 7070;
    /// Where a virtual worker serves its volumes to backup jobs.
    pub const VOLUMES: u16 = 7071;
    /// A kubelet's, and on loopback the syncer's in its place.
    pub const KUBELET: u16 = 10250;
    /// Where the leading operator talks to the agents of hosts.
    pub const HOSTS: u16 = 8444;
    /// Where the leading operator asks the users of a tenant that is slow to wake to try again.
    pub const RETRY_LATER: u16 = 8445;
    /// All metrics of a control-plane pod.
    pub const METRICS: u16 = 9090;
    /// The gateway, in its pod.
    pub const GATEWAY: u16 = 8443;
    /// The node-local address of the tenant's API. New tenants use the first, which charts' NetworkPolicies expect.
    pub const LOCAL_API: [u16; 2] = [6443, 7443];
    /// UDP. Not a usual VXLAN port, because the network that virtual workers run on may filter its own.
    pub const VXLAN: u16 = 8473;
}

/// The address behind `kubernetes.default`, bound on every node. Endpoints refuse loopback and link-local addresses,
/// so this comes from the range reserved for benchmarks.
pub const LOCAL_API_V4: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
/// The same where the tenant's first service range is IPv6.
pub const LOCAL_API_V6: Ipv6Addr = Ipv6Addr::new(0xfd62, 0x6572, 0x7468, 0, 0, 0, 0, 1);

/// The tunnel admits tokens of this ServiceAccount in the tenant's `kube-system`.
pub const AGENT_SERVICE_ACCOUNT: &str = "berth-agent";
/// The audience of those tokens.
pub const TUNNEL_AUDIENCE: &str = "berth-tunnel";
/// The tenant namespace in which each tunnel server keeps a Lease, so that the others know of it.
pub const TUNNEL_LEASE_NAMESPACE: &str = "berth-tunnel";
/// Kept by the tunnel server beside its socket, and mounted as the API server's `/etc/hosts`.
pub const TUNNEL_HOSTS_FILE: &str = "hosts";

/// `berth serve sidecar`, in each control-plane pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SidecarConfig {
    /// The API server is held back until one of these accepts connections.
    pub datastores: Vec<HostPort>,
    /// The Service that leads to the ready API servers.
    pub service: HostPort,
    /// Served by the tunnel and the relay. Signed by the tenant's CA, for [`GatewayNames::tunnel`].
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// For the API server in the same pod. May review tokens, read Nodes and keep Leases in its namespace.
    pub kubeconfig: PathBuf,
    /// Whether to serve [`port::RELAY`].
    pub relay: bool,
    pub tunnel: Option<TunnelServerConfig>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub monitoring: Option<MonitoringConfig>,
    /// While this file says `true`, the pod's other processes are stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<PathBuf>,
    /// A file with the tenant's record. No API server starts while that awaits its data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<PathBuf>,
}

/// Where `berth serve launcher` puts the program that holds each of Kubernetes' programs back until it can work.
pub const LAUNCHER: &str = "/run/berth-launcher/launcher";

/// The Leases in the tenant's `kube-system` by which these programs are elected, which have the programs' names.
pub const ELECTED: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MonitoringConfig {
    /// For every series.
    pub labels: BTreeMap<String, String>,
    pub sources: Vec<MetricsSource>,
    /// The trust bundle, the certificate and the key for sources that need TLS.
    pub identity: [PathBuf; 3],
    pub review: Option<Review>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MetricsSource {
    pub labels: BTreeMap<String, String>,
    pub address: HostPort,
    pub tls: bool,
}

/// The label of a control plane's series that names the program they come from.
pub const SOURCE_LABEL: &str = "tenant_component";

/// Where a role asks whether a scrape's token is good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub address: HostPort,
    /// `/` for Berth's own metrics, and `/NAMESPACE/NAME` for a tenant's.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TunnelServerConfig {
    pub names: GatewayNames,
    /// The Unix socket on which the API server sends HTTP CONNECT.
    pub socket: PathBuf,
    /// A DNS name for the addresses of all replicas, ready or not. Set where there is no gateway in front, so that a
    /// replica can pass on a connection that is meant for another.
    pub replicas: Option<String>,
}

/// `berth serve agent`, a DaemonSet on the network of every tenant node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentConfig {
    pub names: GatewayNames,
    /// The tenant's trust bundle.
    pub ca: PathBuf,
    pub local_api: LocalApiConfig,
    pub tunnel: Option<TunnelAgentConfig>,
    pub pod_network: Option<PodNetworkConfig>,
    /// Selects the Services whose node ports are closed on every other node.
    pub services_for_virtual_workers: String,
}

/// For the machine that was the control plane of an imported cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForwarderConfig {
    pub port: u16,
    pub gateway: HostPort,
    pub names: GatewayNames,
    pub ca: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalApiConfig {
    /// Added to the node's loopback interface, and listened on.
    pub listen: std::net::SocketAddr,
    /// Served too, for programs that are told the API's address.
    pub second_port: Option<u16>,
    pub upstream: HostPort,
    /// Whether `upstream` is the gateway, which needs each connection wrapped in TLS for [`GatewayNames::relay`].
    pub relay: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TunnelAgentConfig {
    /// Dialled for every replica; the server name chooses among them.
    pub server: HostPort,
    /// A projected token for [`TUNNEL_AUDIENCE`].
    pub token: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodNetworkConfig {
    /// The whole tenant's pod ranges, one for each IP family.
    pub cidrs: Vec<IpNet>,
    /// The node's `/etc/cni/net.d`.
    pub cni_directory: PathBuf,
    /// One that a boot empties, at the same path on the node.
    pub run_directory: PathBuf,
    /// For pods. Detected from the node's interface when unset.
    pub mtu: Option<u32>,
    pub port: u16,
    pub enforces_policies: bool,
}

/// The name by which the CNI plugins know Berth's pod network.
pub const POD_NETWORK: &str = "berth";
/// On a node: where its pods' addresses are recorded. A boot empties it.
pub const POD_ADDRESS_DIRECTORY: &str = "/run/berth/ipam";
/// On a node: where the container runtime records which pod each network namespace is for.
pub const CNI_RESULT_DIRECTORY: &str = "/var/lib/cni/results";

/// `berth serve probe`, whose NetworkPolicy lets it reach the first address and not the second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeConfig {
    pub allowed: std::net::SocketAddr,
    pub forbidden: std::net::SocketAddr,
}

impl ProbeConfig {
    /// Its exit code if it reaches both.
    pub const NOT_ENFORCED: i32 = 3;
}

/// `berth serve policies`, which enforces NetworkPolicies on a management node of the sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoliciesConfig {
    pub api: std::net::SocketAddr,
}

/// `berth serve mover`, a privileged DaemonSet that exists only while the tenant's CA is rotated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoverConfig {
    /// The CAs that the kubelet should trust.
    pub bundle: String,
    /// The CA that the kubelet's own certificates should come from, once they should change.
    pub signer: Option<String>,
}

/// `berth serve worker`, the init of a virtual worker. Its Node is named after its pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerConfig {
    /// The URL of the tenant's API.
    pub server: String,
    /// The tenant's trust bundle.
    pub ca: PathBuf,
    /// Holds a bootstrap token, and may change while the worker joins.
    pub token: PathBuf,
    /// The certificate and the key for [`port::VOLUMES`], if it has a claim for volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_identity: Option<[PathBuf; 2]>,
    pub cluster_dns: Vec<std::net::IpAddr>,
    pub cluster_domain: String,
    pub pause_image: String,
    /// The name under which it gives containerd its own Berth, so that the agent needs no registry.
    pub agent_image: String,
    pub node_labels: BTreeMap<String, String>,
    pub kubelet_flags: Vec<String>,
    pub registries: Vec<RegistryConfig>,
    /// Files in the form of Docker's `config.json`. They may change while the worker runs.
    pub logins: Vec<PathBuf>,
    pub proxy: Option<ProxyConfig>,
    /// Whether images have a disk to themselves, which the kubelet must keep from filling up.
    pub collects_images: bool,
    /// The pod's limit on ephemeral storage, at which the management cluster would evict the whole worker.
    pub disk_mebibytes: u64,
    /// For all its pods together. Threads count.
    pub max_processes: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RegistryConfig {
    pub host: String,
    pub mirrors: Vec<String>,
    pub ca: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyConfig {
    pub url: String,
    pub no_proxy: Vec<String>,
    /// A directory with the files `username` and `password`.
    pub login: Option<PathBuf>,
}

/// What the operator asks of a virtual worker, as JSON under [`ORDERS_ANNOTATION`] of its Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerOrders {
    /// The directories that must exist in [`crate::volume::WORKER_VOLUME_DIRECTORY`].
    pub make: Vec<String>,
    /// Those that must not. The worker repeats them under [`ERASED_ANNOTATION`] once they are gone.
    pub erase: Vec<String>,
    /// The size of each directory in `make`.
    pub mebibytes: BTreeMap<String, u64>,
    /// Whether the worker is of no use to a load balancer until kube-proxy runs on it.
    pub awaits_kube_proxy: bool,
}

/// On a virtual worker's Node: what the operator asks of the worker, such as which volumes to make and erase, as JSON.
pub const ORDERS_ANNOTATION: &str = "berth.dev/orders";
/// On a virtual worker's Node: the directories of volumes that it has erased as ordered, separated by commas.
pub const ERASED_ANNOTATION: &str = "berth.dev/erased";
/// On a virtual worker's Node: its management node's `fs.inotify.max_user_instances`.
pub const INOTIFY_ANNOTATION: &str = "berth.dev/inotify-instances";
/// All nested kubelets and containers on a computer draw on root's one allowance.
pub const LEAST_INOTIFY_INSTANCES: u32 = 512;
/// On a confined worker's Node: the lesser of its management node's `net.core.wmem_default` and `net.core.wmem_max`.
pub const SEND_BUFFER_ANNOTATION: &str = "berth.dev/send-buffer-bytes";
/// kube-proxy sends all its rules in one message, and in a user namespace it cannot ask for a larger buffer. The usual
/// 208 KiB hold some 30 Services.
pub const LEAST_SEND_BUFFER: u32 = 16 << 20;
/// On a new virtual worker's Node: it keeps pods away until the Node has its pool's labels and taints.
pub const UNPREPARED_TAINT: &str = "berth.dev/unprepared";
/// containerd's root in a virtual worker.
pub const WORKER_IMAGE_DIRECTORY: &str = "/var/lib/containerd";

/// The volume that holds all that a virtual worker writes, since overlay mounts cannot sit on the image's own.
pub const WORKER_STATE_DIRECTORY: &str = "/var/lib";

/// For `berth serve console`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConsoleConfig {
    /// Where browsers reach it.
    pub url: String,
    /// The CA of the management cluster's API.
    pub ca_file: PathBuf,
}

impl ConsoleConfig {
    pub const CA_DIRECTORY: &str = "/etc/berth/api";
}

impl Default for ConsoleConfig {
    fn default() -> Self {
        Self { url: String::new(), ca_file: PathBuf::from(Self::CA_DIRECTORY).join("ca.crt") }
    }
}
