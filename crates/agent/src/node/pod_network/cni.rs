//! The settings of the CNI plugins.

use std::net::IpAddr;

use anyhow::Context;
use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};
use serde_json::{Value, json};

pub const FILE: &str = "10-berth.conflist";

pub fn conflist(tenant_ranges: &[IpNet], node_ranges: &[IpNet], mtu: u32) -> anyhow::Result<Value> {
    let (mut ranges, mut routes) = (Vec::new(), Vec::new());
    for range in node_ranges {
        let tenant = tenant_ranges.iter().find(|tenant| tenant.contains(range));
        let tenant = tenant.with_context(|| format!("the Node's pod range {range} is outside the cluster's"))?;
        let (gateway, first, last) = layout(*range).with_context(|| format!("the pod range {range} is too small"))?;
        // `ipMasq` spares traffic to `subnet`, so naming the whole tenant's keeps pods' addresses between nodes.
        ranges.push(json!([{"subnet": tenant.trunc(), "gateway": gateway, "rangeStart": first, "rangeEnd": last}]));
        routes.push(json!({"dst": if range.addr().is_ipv4() { "0.0.0.0/0" } else { "::/0" }}));
    }
    // Under /run, so that a reboot frees the addresses.
    let ipam = json!({"type": "host-local", "dataDir": "/run/berth/ipam", "ranges": ranges, "routes": routes});
    Ok(json!({
        "cniVersion": "1.0.0",
        "name": "berth",
        "plugins": [
            {"type": "ptp", "ipMasq": true, "mtu": mtu, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    }))
}

/// The gateway, and the first and last address for pods.
fn layout(range: IpNet) -> Option<(IpAddr, IpAddr, IpAddr)> {
    let mut all: IpAddrRange = match range {
        IpNet::V4(range) => Ipv4AddrRange::new(range.network(), range.broadcast()).into(),
        IpNet::V6(range) => Ipv6AddrRange::new(range.network(), range.broadcast()).into(),
    };
    let (_device, _broadcast) = (all.next()?, all.next_back()?);
    let (gateway, first) = (all.next()?, all.next()?);
    Some((gateway, first, all.next_back().unwrap_or(first)))
}
