//! What is known of the management cluster's network and size.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;

use super::start::Cores;
use crate::objects::{NodeExt, listed};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Management {
    /// Its nodes, pods and Services use these.
    pub ranges: Vec<IpNet>,
    /// Of its nodes: first the external and then the other addresses of ready ones, and then the rest.
    pub node_addresses: Vec<IpAddr>,
    /// Those of its Services alone.
    pub service_ranges: Vec<IpNet>,
    /// Its API servers listen on these.
    pub api_ports: Vec<u16>,
    /// The name servers that its pods ask.
    pub resolvers: Vec<IpAddr>,
    pub cores: Cores,
    external: usize,
    ready: usize,
}

impl Management {
    pub fn add_node(&mut self, node: &Node) {
        self.cores.add(node);
        self.add_ranges(node.spec.as_ref().and_then(|spec| spec.pod_cidrs.as_ref()));
        for address in node.addresses() {
            let Ok(ip) = address.address.parse::<IpAddr>() else { continue };
            self.ranges.push(ip.into());
            // An address that is in use is kept while its node reboots, so those of unready nodes count too.
            let (ready, external) = (node.is_ready(), address.type_ == "ExternalIP");
            let place = match (ready, external) {
                (true, true) => self.external,
                (true, false) => self.ready,
                (false, _) => self.node_addresses.len(),
            };
            self.node_addresses.insert(place, ip);
            self.ready += usize::from(ready);
            self.external += usize::from(ready && external);
        }
    }

    pub fn add_service_range(&mut self, range: &ServiceCIDR) {
        let known = self.ranges.len();
        self.add_ranges(range.spec.as_ref().and_then(|spec| spec.cidrs.as_ref()));
        self.service_ranges.extend(&self.ranges[known..]);
    }

    /// From the EndpointSlice of its own API.
    pub fn add_api_servers(&mut self, slice: &EndpointSlice) {
        self.api_ports.extend(listed(slice.ports.as_ref()).iter().filter_map(|it| u16::try_from(it.port?).ok()));
        for address in slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses) {
            self.add_address(address);
        }
    }

    pub fn add_address(&mut self, address: &str) {
        self.ranges.extend(address.parse::<IpAddr>().map(IpNet::from));
    }

    /// From a pod's `/etc/resolv.conf`.
    pub fn add_resolvers(&mut self, file: &str) {
        self.resolvers
            .extend(file.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse::<IpAddr>().ok()));
    }

    pub fn is_ipv6_only(&self) -> bool {
        !self.ranges.is_empty() && self.ranges.iter().all(|range| range.addr().is_ipv6())
    }

    fn add_ranges(&mut self, ranges: Option<&Vec<String>>) {
        self.ranges.extend(listed(ranges).iter().filter_map(|range| range.parse::<IpNet>().ok()));
    }
}
