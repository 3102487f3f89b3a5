//! Where a tenant is reached. Certificates, kubeconfigs, `cluster-info` and agents all follow from one [`Address`].

use std::net::IpAddr;

use berth_api::Reason;
use berth_api::address::HostPort;
use berth_api::gateway::{GatewayRoute, UNRESOLVED_DOMAIN};
use berth_api::tenant::{Exposure, NodeAccess};
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Home, Management, Tenant, services};
use crate::objects::{HasFiles, Inventory, Key, Object, Typed, kind, listed};
use crate::verdict::Cause;

const FILE: &str = "address.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Address {
    pub users: HostPort,
    /// What users must send as the TLS server name, where `users` is not a name that the gateway routes.
    pub server_name: Option<String>,
    pub nodes: HostPort,
    pub tunnel: HostPort,
    pub route: Option<GatewayRoute>,
    pub hosts_line: Option<String>,
}

/// What an address is found from.
pub struct Surroundings<'a> {
    pub inventory: &'a Inventory,
    pub gateway_service: Option<&'a Service>,
    pub management: &'a Management,
    /// The custom gateway names that the tenant owns.
    pub custom_names: Vec<String>,
}

impl Address {
    pub fn find(tenant: &Tenant, surroundings: Surroundings) -> Result<Self, Cause> {
        let previous = Self::last_found(&tenant.home, surroundings.inventory);
        match tenant.spec.endpoint.exposure {
            Exposure::Gateway => Self::behind_gateway(tenant, surroundings, previous.as_ref()),
            _ => Self::of_own_service(tenant, &surroundings, previous.as_ref()),
        }
    }

    /// Stays in use while a new address is awaited.
    pub fn last_found(home: &Home, inventory: &Inventory) -> Option<Self> {
        Self::read(&inventory.get(&key(home))?)
    }

    /// From the ConfigMap at [`key`].
    pub fn read(found: &ConfigMap) -> Option<Self> {
        serde_json::from_str(&found.file(FILE)?).ok()
    }

    pub fn object(&self, home: &Home) -> Object {
        Object::verbatim(key(home), json!({ "data": { FILE: json!(self).to_string() } }))
    }

    pub fn node_access(&self) -> NodeAccess {
        NodeAccess { address: self.nodes.to_string(), hosts_line: self.hosts_line.clone() }
    }

    /// Every name by which the API is dialled.
    pub(crate) fn api_names(&self) -> Vec<String> {
        let routed = self.route.iter().map(|route| route.names.users());
        routed.chain([self.users.host(), self.nodes.host()]).collect()
    }

    fn behind_gateway(tenant: &Tenant, surroundings: Surroundings, previous: Option<&Self>) -> Result<Self, Cause> {
        let (gateway, names, endpoint) = (&tenant.settings.gateway, &tenant.gateway_names, &tenant.spec.endpoint);
        let missing = || Cause::new(Reason::GatewayMissing, "the gateway's Service is gone: run `berth install` again");
        let found = surroundings.gateway_service.ok_or_else(missing);
        let found = found.and_then(|service| host_of(service, surroundings.management, previous));

        let resolves = names.domain() != UNRESOLVED_DOMAIN;
        let users = match (&endpoint.address, &gateway.address, resolves) {
            (Some(address), ..) => host_port(address, endpoint.port.unwrap_or(gateway.port))?,
            (None, Some(address), _) => address.clone(),
            (None, None, true) => HostPort::from_name(names.users(), gateway.port),
            (None, None, false) => host_port(&found.clone()?, gateway.port)?,
        };
        let is_routed = users.host() == names.users() || surroundings.custom_names.contains(&users.host());
        let machines_dial = gateway.node_address.or_else(|| found.ok()?.parse().ok());
        Ok(Self {
            server_name: (!is_routed).then(|| names.users()),
            users,
            nodes: HostPort::from_name(names.nodes(), gateway.port),
            tunnel: HostPort::from_name(names.tunnel(), gateway.port),
            hosts_line: machines_dial
                .filter(|_| !resolves)
                .map(|ip| format!("{ip} {} {}", names.nodes(), names.tunnel())),
            route: Some(GatewayRoute {
                names: names.clone(),
                custom_names: surroundings.custom_names,
                service: services::api_key(&tenant.home).name,
                presence: None,
                forward_to: None,
            }),
        })
    }

    fn of_own_service(tenant: &Tenant, surroundings: &Surroundings, previous: Option<&Self>) -> Result<Self, Cause> {
        let key = services::endpoint_key(&tenant.home);
        let pending = || Cause::new(Reason::AddressPending, format!("{key} is not made yet"));
        let service: Service = surroundings.inventory.get(&key).ok_or_else(pending)?;
        let host = match &tenant.spec.endpoint.address {
            Some(address) => address.0.clone(),
            None => host_of(&service, surroundings.management, previous)?,
        };
        let spec = service.spec.unwrap_or_default();
        let port = |name: &str| {
            let port = listed(spec.ports.as_ref()).iter().find(|port| port.name.as_deref() == Some(name))?;
            u16::try_from(if spec.type_.as_deref() == Some("NodePort") { port.node_port? } else { port.port }).ok()
        };
        let api = host_port(&host, port("api").ok_or_else(pending)?)?;
        let tunnel = host_port(&host, port("tunnel").unwrap_or(api.port()))?;
        Ok(Self { users: api.clone(), server_name: None, nodes: api, tunnel, route: None, hosts_line: None })
    }

    /// Whether `ip` is the node that this address, or its line for `/etc/hosts`, already leads to.
    fn uses(&self, ip: IpAddr) -> bool {
        let in_hosts_line = self.hosts_line.as_deref().and_then(|line| line.split(' ').next()?.parse().ok());
        self.users.ip() == Some(ip) || in_hosts_line == Some(ip)
    }
}

pub fn key(home: &Home) -> Key {
    home.key(kind::CONFIG_MAP, home.name.data("address"))
}

fn host_port(host: &str, port: u16) -> Result<HostPort, Cause> {
    HostPort::new(host, port).map_err(|error| Cause::new(Reason::AddressRefused, error.to_string()))
}

/// The name or IP address at which a Service of any type is reached from outside.
pub fn host_of(service: &Service, management: &Management, previous: Option<&Address>) -> Result<String, Cause> {
    let spec = service.spec.clone().unwrap_or_default();
    let is_ipv6 = listed(spec.ip_families.as_ref()).first().is_some_and(|family| family == "IPv6");
    let (host, waiting_for) = match spec.type_.as_deref().unwrap_or_default() {
        "LoadBalancer" => {
            let ingress = listed(service.status.as_ref().and_then(|it| it.load_balancer.as_ref()?.ingress.as_ref()));
            let (ips, names) = (ingress.iter().flat_map(|it| &it.ip), ingress.iter().flat_map(|it| &it.hostname));
            let of_family = ips.clone().filter(|ip| ip.contains(':') == is_ipv6);
            (of_family.chain(names).chain(ips).next().cloned(), "its load balancer")
        }
        "NodePort" => {
            let mut nodes = management.node_addresses.iter().filter(|ip| ip.is_ipv6() == is_ipv6);
            let kept = nodes.clone().find(|ip| previous.is_some_and(|previous| previous.uses(**ip)));
            (kept.or_else(|| nodes.next()).map(ToString::to_string), "a node of its IP family")
        }
        _ => (spec.cluster_ip, "the cluster"),
    };
    host.ok_or_else(|| {
        Cause::new(Reason::AddressPending, format!("Service {} has no address from {waiting_for} yet", service.name()))
    })
}
