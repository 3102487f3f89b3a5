//! What is known of the management cluster's network.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::objects::{is_ready, items, text};

#[derive(Clone, Debug, Default)]
pub struct Management {
    /// Its nodes, pods and Services use these.
    pub ranges: Vec<IpNet>,
    /// Of its nodes: first the external and then the other addresses of ready ones, and then the rest.
    pub node_addresses: Vec<IpAddr>,
    external: usize,
    ready: usize,
}

impl Management {
    pub fn add_node(&mut self, node: &Value) {
        self.add_ranges(&node["spec"]["podCIDRs"]);
        for address in items(&node["status"]["addresses"]) {
            let Ok(ip) = text(&address["address"]).parse::<IpAddr>() else { continue };
            self.ranges.push(ip.into());
            // An address that is in use is kept while its node reboots, so those of unready nodes count too.
            let (ready, external) = (is_ready(node), address["type"] == "ExternalIP");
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

    pub fn add_service_range(&mut self, service_cidr: &Value) {
        self.add_ranges(&service_cidr["spec"]["cidrs"]);
    }

    /// From the EndpointSlice of its own API.
    pub fn add_api_servers(&mut self, slice: &Value) {
        for address in items(&slice["endpoints"]).iter().flat_map(|endpoint| items(&endpoint["addresses"])) {
            self.add_address(text(address));
        }
    }

    pub fn add_address(&mut self, address: &str) {
        self.ranges.extend(address.parse::<IpAddr>().map(IpNet::from));
    }

    pub fn is_ipv6_only(&self) -> bool {
        !self.ranges.is_empty() && self.ranges.iter().all(|range| range.addr().is_ipv6())
    }

    fn add_ranges(&mut self, ranges: &Value) {
        self.ranges.extend(items(ranges).iter().filter_map(|range| text(range).parse::<IpNet>().ok()));
    }
}
