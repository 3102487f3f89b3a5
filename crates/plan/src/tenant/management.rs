//! What is known of the management cluster's network.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::objects::{is_ready, items, text};

#[derive(Clone, Debug, Default)]
pub struct Management {
    /// Its nodes, pods and Services use these.
    pub ranges: Vec<IpNet>,
    /// Of its ready nodes, the external ones first.
    pub node_addresses: Vec<IpAddr>,
    external: usize,
}

impl Management {
    pub fn add_node(&mut self, node: &Value) {
        self.add_ranges(&node["spec"]["podCIDRs"]);
        for address in items(&node["status"]["addresses"]) {
            let Ok(ip) = text(&address["address"]).parse::<IpAddr>() else { continue };
            self.ranges.push(ip.into());
            if is_ready(node) && address["type"] == "ExternalIP" {
                self.node_addresses.insert(self.external, ip);
                self.external += 1;
            } else if is_ready(node) {
                self.node_addresses.push(ip);
            }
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
