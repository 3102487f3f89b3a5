//! The VXLAN device, and three entries for each other node. Nothing is learnt or flooded.
//!
//! ```text
//! route       its pod range        ─► its device's address
//! neighbour   its device's address ─► its device's MAC
//! forwarding  its device's MAC     ─► its InternalIP
//! ```

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Context;
use berth_api::names::digest;
use futures::{TryStreamExt, future};
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::AddressScope;
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage};
use rtnetlink::{LinkUnspec, LinkVxlan, RouteMessageBuilder};

use super::Member;
use crate::node::netlink::{Netlink, address_of};

pub const NAME: &str = "berth.vxlan";
const NETWORK_ID: u32 = 1;

/// The bytes that VXLAN adds to a packet between nodes.
pub fn overhead(node_address: IpAddr) -> u32 {
    if node_address.is_ipv4() { 50 } else { 70 }
}

pub struct Device<'a> {
    pub ranges: &'a [IpNet],
    /// The node's.
    pub address: IpAddr,
    /// False where the address is translated on the way to the node.
    pub holds_address: bool,
    pub port: u16,
    pub mtu: u32,
}

/// A MAC and an address: a neighbour's own, or in a forwarding entry that of its node.
type Pair = (Vec<u8>, IpAddr);

impl Device<'_> {
    /// Changes only what differs. An entry that fails does not hold back the others.
    pub async fn keep(&self, netlink: &Netlink, peers: impl Iterator<Item = &Member>) -> anyhow::Result<()> {
        let link = self.keep_link(netlink).await.with_context(|| format!("cannot set up {NAME}"))?;
        let (mut forwarding, mut neighbours, mut routes) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for peer in peers {
            let Some(address) = peer.addresses.iter().find(|it| it.is_ipv4() == self.address.is_ipv4()) else {
                continue;
            };
            let mac = mac(&peer.ranges);
            neighbours.extend(peer.ranges.iter().map(|range| (mac.clone(), range.network())));
            routes.extend(peer.ranges.iter().map(IpNet::trunc));
            forwarding.insert((mac, *address));
        }
        let results = [
            self.keep_addresses(netlink, link).await,
            keep_pairs(netlink, link, AddressFamily::Bridge, forwarding).await,
            keep_pairs(netlink, link, AddressFamily::Unspec, neighbours).await,
            keep_routes(netlink, link, routes).await,
        ];
        results.into_iter().collect()
    }

    async fn keep_link(&self, netlink: &Netlink) -> anyhow::Result<u32> {
        let (links, mac) = (netlink.handle.link(), mac(self.ranges));
        let local = match (self.address, self.holds_address) {
            (IpAddr::V4(address), true) => Some(InfoVxlan::Local(address)),
            (IpAddr::V4(_), false) => None,
            (IpAddr::V6(address), true) => Some(InfoVxlan::Local6(address)),
            (IpAddr::V6(_), false) => anyhow::bail!("no interface has the Node's InternalIP {}", self.address),
        };
        let settings: Vec<_> =
            [InfoVxlan::Id(NETWORK_ID), InfoVxlan::Port(self.port)].into_iter().chain(local).collect();
        if let Some(link) = netlink.link(NAME).await? {
            let index = link.header.index;
            if has_settings(&link, &settings) && link.attributes.contains(&LinkAttribute::Address(mac.clone())) {
                if !link.header.flags.contains(LinkFlags::Up)
                    || !link.attributes.contains(&LinkAttribute::Mtu(self.mtu))
                {
                    links.set(LinkUnspec::new_with_index(index).mtu(self.mtu).up().build()).execute().await?;
                }
                return Ok(index);
            }
            links.del(index).execute().await?;
        }
        let mut link = rtnetlink::LinkMessageBuilder::<LinkVxlan>::new(NAME).learning(false);
        for setting in settings {
            link = link.append_info_data(setting);
        }
        links.add(link.address(mac).mtu(self.mtu).up().build()).execute().await?;
        Ok(netlink.link(NAME).await?.context("it vanished")?.header.index)
    }

    /// The node uses these as its source towards other nodes' pods, so that the answers come back the same way.
    async fn keep_addresses(&self, netlink: &Netlink, link: u32) -> anyhow::Result<()> {
        for held in netlink.addresses().await? {
            let wanted = self.ranges.iter().any(|range| Some(range.network()) == address_of(&held));
            if held.header.index == link && held.header.scope == AddressScope::Universe && !wanted {
                netlink.handle.address().del(held).execute().await.context("cannot remove a stray address")?;
            }
        }
        for range in self.ranges {
            netlink.add_address(link, range.network(), AddressScope::Universe).await?;
        }
        Ok(())
    }
}

pub async fn remove(netlink: &Netlink) -> anyhow::Result<()> {
    if let Some(link) = netlink.link(NAME).await? {
        netlink
            .handle
            .link()
            .del(link.header.index)
            .execute()
            .await
            .with_context(|| format!("cannot remove {NAME}"))?;
    }
    Ok(())
}

/// Locally administered, and the same on every node that works it out.
fn mac(ranges: &[IpNet]) -> Vec<u8> {
    let digits = digest(&ranges.first().map(ToString::to_string).unwrap_or_default(), 10);
    let mut mac = u64::from_str_radix(&digits, 16).unwrap_or_default().to_be_bytes()[2..].to_vec();
    mac[0] = 0x02;
    mac
}

/// Whether the device has exactly `wanted` of the settings that need a new device to change.
fn has_settings(link: &LinkMessage, wanted: &[InfoVxlan]) -> bool {
    link.attributes.iter().any(|attribute| {
        let LinkAttribute::LinkInfo(infos) = attribute else { return false };
        infos.iter().any(|info| {
            let LinkInfo::Data(InfoData::Vxlan(settings)) = info else { return false };
            let fixed = settings.iter().filter(|setting| {
                matches!(setting, InfoVxlan::Id(_) | InfoVxlan::Port(_) | InfoVxlan::Local(_) | InfoVxlan::Local6(_))
            });
            fixed.count() == wanted.len() && wanted.iter().all(|setting| settings.contains(setting))
        })
    })
}

/// Keeps the forwarding entries if `family` is `Bridge`, and the neighbours otherwise.
async fn keep_pairs(
    netlink: &Netlink,
    link: u32,
    family: AddressFamily,
    mut missing: BTreeSet<Pair>,
) -> anyhow::Result<()> {
    let table = netlink.handle.neighbours();
    // Multicast neighbours are the kernel's own.
    let ours = |entry: &NeighbourMessage| {
        entry.header.ifindex == link
            && (family == AddressFamily::Bridge || entry.header.state == NeighbourState::Permanent)
    };
    let entries = table.get().set_address_family(family).execute().try_filter(|entry| future::ready(ours(entry)));
    let mut result = Ok(());
    for entry in entries.try_collect::<Vec<_>>().await.context("cannot list neighbours")? {
        if !pair_of(&entry).is_some_and(|pair| missing.remove(&pair)) {
            result = result.and(table.del(entry).execute().await.context("cannot remove a neighbour"));
        }
    }
    for (mac, address) in missing {
        let request = if family == AddressFamily::Bridge {
            table.add_bridge(link, &mac).destination(address).flags(NeighbourFlags::Own)
        } else {
            table.add(link, address).link_layer_address(&mac)
        };
        result =
            result.and(request.replace().execute().await.with_context(|| format!("cannot add neighbour {address}")));
    }
    result
}

fn pair_of(entry: &NeighbourMessage) -> Option<Pair> {
    let (mut mac, mut address) = (None, None);
    for attribute in &entry.attributes {
        match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = Some(bytes.clone()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => address = Some(IpAddr::from(*ip)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(IpAddr::from(*ip)),
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => {
                let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
                address = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok();
            }
            _ => {}
        }
    }
    mac.zip(address)
}

async fn keep_routes(netlink: &Netlink, link: u32, mut missing: BTreeSet<IpNet>) -> anyhow::Result<()> {
    let table = netlink.handle.route();
    let mut result = Ok(());
    for family in [RouteMessageBuilder::<Ipv4Addr>::new().build(), RouteMessageBuilder::<Ipv6Addr>::new().build()] {
        let family_wanted = family.header.address_family;
        // Where IPv6 is off, the kernel answers with the routes of every family.
        let routes = table.get(family).execute().try_filter(|route| {
            future::ready(
                route.header.address_family == family_wanted && route.attributes.contains(&RouteAttribute::Oif(link)),
            )
        });
        for route in routes.try_collect::<Vec<_>>().await.context("cannot list routes")? {
            // Routes with no gateway are the kernel's own.
            let Some((range, gateway)) = range_and_gateway(&route) else { continue };
            if gateway != range.network() || !missing.remove(&range) {
                result = result
                    .and(table.del(route).execute().await.with_context(|| format!("cannot remove route {range}")));
            }
        }
    }
    for range in missing {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(range.network(), range.prefix_len())?
            .gateway(range.network())?
            .output_interface(link)
            .onlink();
        let added = table.add(route.build()).replace().execute().await;
        result = result.and(added.with_context(|| format!("cannot add route {range}")));
    }
    result
}

fn range_and_gateway(route: &RouteMessage) -> Option<(IpNet, IpAddr)> {
    let ip = |address: &RouteAddress| match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let (mut destination, mut gateway) = (None, None);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address),
            RouteAttribute::Gateway(address) => gateway = ip(address),
            _ => {}
        }
    }
    IpNet::new(destination?, route.header.destination_prefix_length).ok().zip(gateway)
}
