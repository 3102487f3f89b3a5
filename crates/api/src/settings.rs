//! What the platform's admin chooses once, at `berth install`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::address::HostPort;
use crate::gateway::UNRESOLVED_DOMAIN;
use crate::pod::PullPolicy;
use crate::roles::{Review, port};

/// Where Berth is installed unless told otherwise.
pub const DEFAULT_NAMESPACE: &str = "berth-system";
/// In Berth's namespace: holds [`Settings`] as JSON under [`SETTINGS_KEY`].
pub const SETTINGS_CONFIG_MAP: &str = "berth";
pub const SETTINGS_KEY: &str = "settings.json";
/// The operator's Deployment and Service.
pub const OPERATOR: &str = "berth-operator";
/// The gateway's Deployment and Service.
pub const GATEWAY: &str = "berth-gateway";
pub const UPSTREAM_REGISTRY: &str = "registry.k8s.io";
pub const UPSTREAM_RELEASES: &str = "https://dl.k8s.io/release";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub namespace: String,
    /// Berth's own image. The node image is named after it.
    pub image: String,
    /// Used in place of [`UPSTREAM_REGISTRY`].
    pub registry: String,
    pub pull_policy: PullPolicy,
    /// Looked for in the namespace of each pod.
    pub pull_secrets: Vec<String>,
    /// The tag for new tenants. Each keeps the one that it was created with.
    pub etcd_version: String,
    pub core_dns_version: String,
    /// Of the operator and of the gateway.
    pub replicas: i32,
    pub gateway: GatewaySettings,
    /// Whether a scrape of the operator or the gateway needs a token.
    pub metrics_need_token: bool,
    /// Where hosts get kubeadm and the kubelet, laid out as [`UPSTREAM_RELEASES`] is.
    pub releases: String,
}

impl Settings {
    /// `path` says whose metrics are asked for.
    pub fn review(&self, path: String) -> Review {
        Review { address: HostPort::from_name(format!("{OPERATOR}.{}.svc", self.namespace), port::REVIEW), path }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespace: DEFAULT_NAMESPACE.into(),
            image: String::new(),
            registry: UPSTREAM_REGISTRY.into(),
            pull_policy: PullPolicy::default(),
            pull_secrets: Vec::new(),
            etcd_version: "3.6.5-0".into(),
            core_dns_version: "v1.12.1".into(),
            replicas: 2,
            gateway: GatewaySettings::default(),
            metrics_need_token: false,
            releases: UPSTREAM_RELEASES.into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewaySettings {
    pub service_type: ServiceType,
    /// The Service's port, which is also its node port for [`ServiceType::NodePort`]. Nodes dial this port.
    pub port: u16,
    pub annotations: BTreeMap<String, String>,
    /// A domain whose wildcard record leads to the gateway.
    pub domain: Option<String>,
    /// Where users reach the gateway, in place of the domain's names or the Service's address.
    pub address: Option<HostPort>,
    /// Where machines reach the gateway, for their `/etc/hosts`, in place of the Service's address.
    pub node_address: Option<std::net::IpAddr>,
}

impl Default for GatewaySettings {
    fn default() -> Self {
        Self {
            service_type: ServiceType::LoadBalancer,
            port: 443,
            annotations: BTreeMap::new(),
            domain: None,
            address: None,
            node_address: None,
        }
    }
}

impl GatewaySettings {
    /// The first is for new hosts. The other keeps those in touch that enrolled before there was a domain.
    pub fn names_for_hosts(&self) -> Vec<String> {
        [self.domain(), UNRESOLVED_DOMAIN].map(crate::host::protocol::server_name).into()
    }

    pub fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or(UNRESOLVED_DOMAIN)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceType {
    LoadBalancer,
    NodePort,
    ClusterIP,
}
