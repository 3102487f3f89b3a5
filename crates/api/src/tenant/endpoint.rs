use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Cidr;

checked_string! {
    /// A DNS name or an IP address.
    HostText, 253,
    "isIP(self) || self.matches('^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])*[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')"
        => "must be a lower-case DNS name or an IP address, with no scheme, port or brackets"
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(self.loadBalancer) || self.type == 'LoadBalancer'"
        => "has no effect unless type is LoadBalancer: remove it or set the type", at ".loadBalancer";
    "self.type != 'Gateway' || !has(self.tunnelPort)"
        => "has no effect behind the gateway, which has one port: remove it", at ".tunnelPort";
    "self.type == 'Gateway' || !has(self.gatewayDomain)"
        => "has no effect unless type is Gateway: remove it", at ".gatewayDomain";
    "self.type != 'Gateway' || !has(self.ipFamilies)"
        => "has no effect behind the gateway: remove it", at ".ipFamilies";
    "self.type != 'Gateway' || !has(self.port) || has(self.address)"
        => "behind the gateway, a port goes with an address: set both or neither", at ".port";
    "self.?port.orValue(6443) != self.?tunnelPort.orValue(8132) || self.type == 'Gateway'"
        => "must differ from port", at ".tunnelPort";
]))]
pub struct Endpoint {
    /// Gateway shares one port with all tenants. The others give the tenant a Service of that type.
    #[serde(rename = "type")]
    pub exposure: Exposure,
    /// The address in kubeconfigs, in place of the one that Berth finds. Behind the gateway, a DNS name must be granted
    /// by the namespace's berth.dev/gateway-names annotation.
    pub address: Option<HostText>,
    /// The API's port: the node port for NodePort (any free one by default), the Service's port for LoadBalancer and
    /// ClusterIP (6443 by default), and for Gateway the port at which address leads to the gateway.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<u16>,
    /// The tunnel's port, likewise (8132 by default).
    #[schemars(range(min = 1, max = 65535))]
    pub tunnel_port: Option<u16>,
    /// More names and addresses for the API server's certificate. The gateway also routes those that are granted.
    #[schemars(length(max = 32))]
    pub extra_names: Vec<HostText>,
    /// The domain of the names that Berth gives the tenant, in place of the gateway's own. `berth move` sets it, so that
    /// the names stay the same.
    #[schemars(
        length(max = 189),
        regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$")
    )]
    pub gateway_domain: Option<String>,
    /// The Service's IP families. The first is that of the address that Berth finds.
    #[schemars(length(max = 2))]
    pub ip_families: Vec<IpFamily>,
    /// For the LoadBalancer type.
    pub load_balancer: LoadBalancer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Exposure {
    #[default]
    Gateway,
    NodePort,
    LoadBalancer,
    ClusterIP,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum IpFamily {
    IPv4,
    IPv6,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LoadBalancer {
    /// The Service's loadBalancerClass. Changing it replaces the Service.
    pub class: Option<String>,
    /// Annotations of the Service.
    pub annotations: BTreeMap<String, String>,
    /// The only ranges that may connect. Include those of the tenant's nodes.
    #[schemars(length(max = 64))]
    pub source_ranges: Vec<Cidr>,
}
