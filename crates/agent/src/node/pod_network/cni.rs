//! The settings of the CNI plugins.

use std::net::IpAddr;

use anyhow::Context;
use berth_api::roles::{POD_ADDRESS_DIRECTORY, POD_NETWORK, PodNetworkConfig};
use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};
use serde_json::{Value, json};

use crate::files;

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
    let ipam = json!({"type": "host-local", "dataDir": POD_ADDRESS_DIRECTORY, "ranges": ranges, "routes": routes});
    Ok(json!({
        "cniVersion": "1.0.0",
        "name": POD_NETWORK,
        "plugins": [
            {"type": "ptp", "ipMasq": true, "mtu": mtu, "ipam": ipam},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    }))
}

/// The file is a link to where a boot empties. A boot also empties nftables, and no pod may start before that is filled again.
pub fn publish(config: &PodNetworkConfig, conflist: &str) -> anyhow::Result<()> {
    let (link, file) = (config.cni_directory.join(FILE), config.run_directory.join(FILE));
    if std::fs::read_link(&link).is_ok_and(|to| to == file)
        && std::fs::read(&link).is_ok_and(|it| it == conflist.as_bytes())
    {
        return Ok(());
    }
    files::replace(&file, conflist)?;
    // Anew each time, since the runtime watches only the link's directory.
    let draft = link.with_extension("draft");
    files::remove(&draft)?;
    std::os::unix::fs::symlink(file, &draft)
        .and_then(|()| std::fs::rename(draft, &link))
        .with_context(|| format!("cannot write {}", link.display()))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn for_range(node: &str) -> anyhow::Result<Value> {
        conflist(&["10.244.0.0/16".parse().unwrap(), "fd00:10::/56".parse().unwrap()], &[node.parse().unwrap()], 1450)
    }

    #[test]
    fn pods_get_what_the_device_and_the_gateway_leave() {
        for (node, gateway, first, last) in [
            ("10.244.3.64/26", "10.244.3.65", "10.244.3.66", "10.244.3.126"),
            ("10.244.3.4/30", "10.244.3.5", "10.244.3.6", "10.244.3.6"),
            ("fd00:10:0:3::/64", "fd00:10:0:3::1", "fd00:10:0:3::2", "fd00:10:0:3:ffff:ffff:ffff:fffe"),
        ] {
            let range = &for_range(node).unwrap()["plugins"][0]["ipam"]["ranges"][0][0];
            assert_eq!([&range["gateway"], &range["rangeStart"], &range["rangeEnd"]], [gateway, first, last]);
        }
    }

    #[test]
    fn an_unusable_range_is_named() {
        assert_eq!(for_range("10.244.3.4/31").unwrap_err().to_string(), "the pod range 10.244.3.4/31 is too small");
        assert!(for_range("10.9.0.0/24").unwrap_err().to_string().contains("10.9.0.0/24 is outside"));
    }
}
