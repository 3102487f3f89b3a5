//! Every name and address in the lab. All sandboxes use the same ones, since each has its own network.

use std::net::{Ipv4Addr, Ipv6Addr};

/// The registry's name, and the parent of the lab's other names.
pub const DOMAIN: &str = "sandbox.local";
/// Every name below this one is the first machine.
pub const GATEWAY_DOMAIN: &str = "gateway.sandbox.local";
/// The gateway's node port.
pub const GATEWAY_PORT: u16 = 30443;
/// The ingress controller's node ports, for HTTP and for HTTPS.
pub const INGRESS_PORTS: [u16; 2] = [30080, 30444];
/// Browsers and curl take every name below `localhost` for this computer.
pub const APPS_DOMAIN: &str = "apps.localhost";
pub const API_PORT: u16 = 6443;
pub const REGISTRY_PORT: u16 = 80;
/// Where hosts fetch kubeadm and the kubelet.
pub const RELEASES_PORT: u16 = 8080;

/// The last part of the first machine's addresses. Later machines count up from here.
pub const FIRST_NUMBER: u8 = 10;

/// DNS, the registry, and the default route of ordinary machines.
pub const SWITCH: Ipv4Addr = ordinary_v4(1);
/// The registry too, for a sandbox whose NetworkPolicies close private addresses. No host of the internet has it.
pub const PUBLIC: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// Where connections from behind NAT seem to come from.
pub const ROUTER: Ipv4Addr = ordinary_v4(2);
pub const FIRST_MACHINE: Ipv4Addr = ordinary_v4(FIRST_NUMBER);

pub const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd77:0:0:100::/56"];
pub const SERVICE_RANGES: [&str; 2] = ["10.96.0.0/16", "fd77:0:0:96::/112"];

/// The part of [`POD_RANGES`] for the management node with this number. Kubernetes itself chooses that of the first.
pub(crate) fn pod_ranges(number: u8) -> [String; 2] {
    let index = number - FIRST_NUMBER;
    [format!("10.244.{index}.0/24"), format!("fd77:0:0:1{index:02x}::/64")]
}

pub const fn ordinary_v4(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, number)
}

pub const fn ordinary_v6(number: u8) -> Ipv6Addr {
    Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, number as u16)
}

/// The range that the switch routes to the first machine, for LoadBalancer Services.
pub const fn balancer(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 2, number)
}

pub const fn behind_nat(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 168, 77, number)
}

/// The IPv4 member of a pair, or both.
pub(crate) fn families<T>(pair: &[T; 2], ipv6: bool) -> &[T] {
    &pair[..=usize::from(ipv6)]
}
