//! The settings of virtual workers.

use k8s_openapi::api::core::v1::{ResourceRequirements, SecurityContext};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pod::{Claim, Container, Flag, Images, ObjectName, PodSettings, Size};
use crate::tenant::Enabled;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualWorkers {
    #[serde(flatten)]
    pub container: Container,
    /// Requests and limits of the whole pod. The management cluster must have the PodLevelResources feature.
    pub pod_resources: Option<ResourceRequirements>,
    /// How many processes and threads the pods of one worker may have together. One pod may have half. The default is
    /// one for each MiB of the memory limit, and at least 4096.
    #[schemars(range(min = 512, max = 4_194_304))]
    pub max_processes: Option<u32>,
    /// The workers' pods.
    pub pod: PodSettings,
    /// Overrides the tenant's settings for pulling the workers' image and their pause image.
    pub images: Images,
    /// Replaces the default: all capabilities in a user namespace, and privileged otherwise. A worker runs as root, and
    /// must be able to mount and make cgroups.
    pub security_context: Option<SecurityContext>,
    /// The RuntimeClass of the workers' pods. One with kata in its name is taken for Kata Containers. Confined workers
    /// have berth-confined, unless another is named.
    pub runtime_class_name: Option<ObjectName>,
    /// False gives each worker a user namespace, in which its root is nobody on the management node. True makes it
    /// privileged, which takes a grant. If it is left out, a pool that exists stays as it is, and a new one that names no
    /// RuntimeClass is confined where the nodes allow that.
    pub host_users: Option<bool>,
    /// The kubelet in each worker.
    pub kubelet: Kubelet,
    /// How each worker pulls the tenant's images.
    pub containerd: Containerd,
    /// Gives each worker a PVC on which pulled images outlast its pod. It cannot be added or removed later.
    pub image_claim: Option<Claim>,
    /// Each worker's PVC for the tenant's PersistentVolumes.
    pub volumes: Volumes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Kubelet {
    /// Flags, which win over Berth's configuration file.
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = rules![
        "self.all(f, !f.matches('^--(config|kubeconfig|bootstrap.kubeconfig|hostname.override|node.ip|(root|cert).dir)(=|-?$)'))"
            => "cannot change the kubelet's name, address, directories, configuration file or kubeconfigs, which Berth relies on";
    ]))]
    pub extra_args: Vec<Flag>,
}

checked_string! {
    /// A registry as it is written in an image's name, or * for all others.
    RegistryHost, 260,
    "self.matches('^([*]|[a-z0-9]([-a-z0-9.]*[a-z0-9])?(:[0-9]{1,5})?)$')"
        => "must be a host with no scheme or path, such as docker.io or registry.example.com:5000, or *"
}

checked_string! {
    /// An http or https URL.
    ServerUrl, 512,
    "isURL(self) && self.matches('^https?://[^@?#/ ]+(/[^@?# ]*)?$')"
        => "must be an http or https URL with no query, user or password: credentials go in a Secret"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Containerd {
    /// Mirrors and CAs, by registry.
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["host"]))]
    pub registries: Vec<Registry>,
    /// Secrets of this namespace, of type kubernetes.io/dockerconfigjson, with logins for registries and mirrors. The
    /// tenant's admin can read them on the worker.
    #[schemars(length(max = 16))]
    pub credential_secrets: Vec<ObjectName>,
    /// The proxy through which images are pulled. The kubelet and the tenant's pods do not use it.
    pub proxy: Option<Proxy>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Registry {
    /// The registry, such as docker.io, or * for all that are not listed.
    pub host: RegistryHost,
    /// Tried in this order, before the registry itself. /v2 is added to a path that does not start with it.
    #[serde(default)]
    #[schemars(length(max = 8))]
    pub mirrors: Vec<ServerUrl>,
    /// A Secret of this namespace whose key ca.crt is trusted for the registry and its mirrors, beside the usual roots.
    pub ca_secret: Option<ObjectName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Proxy {
    /// The proxy, for http and https alike.
    pub url: ServerUrl,
    /// Hosts, domains and ranges that are dialled directly.
    #[serde(default)]
    #[schemars(length(max = 64))]
    pub no_proxy: Vec<String>,
    /// A Secret of this namespace with the keys username and password.
    pub credential_secret: Option<ObjectName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Volumes {
    /// False gives the workers no such PVC. It cannot be changed.
    pub enabled: Enabled,
    /// The size of each worker's PVC, which its volumes share, if not 10Gi. It can grow if the storage class allows
    /// that.
    #[schemars(extend("default" = null))]
    pub size: Size,
    /// The storage class in the management cluster, if not its default. It cannot be changed once a PVC is bound.
    pub storage_class_name: Option<ObjectName>,
    /// For a worker that is to go while it holds volumes. Keep moves them to another worker. If none has room, it
    /// leaves the worker running, or leaves its PVC if the pool is deleted. Delete destroys the volumes.
    pub on_removal: OnRemoval,
}

impl Default for Volumes {
    fn default() -> Self {
        Self { enabled: Enabled(true), size: "10Gi".into(), storage_class_name: None, on_removal: OnRemoval::Keep }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnRemoval {
    Keep,
    Delete,
}
