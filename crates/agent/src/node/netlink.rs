//! The node's interfaces and addresses.

use std::net::IpAddr;

use anyhow::Context;
use futures::TryStreamExt;
use nix::errno::Errno;
use rtnetlink::Handle;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteMetric};
use tokio::task::JoinHandle;

/// The same in every network namespace.
const LOOPBACK: u32 = 1;

/// Opened for each round of work, so that a broken socket does not last.
pub struct Netlink {
    pub handle: Handle,
    connection: JoinHandle<()>,
}

impl Netlink {
    pub fn open() -> anyhow::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self { handle, connection: tokio::spawn(connection) })
    }

    pub async fn link(&self, name: &str) -> anyhow::Result<Option<LinkMessage>> {
        match self.handle.link().get().match_name(name).execute().try_next().await {
            Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -(Errno::ENODEV as i32) => Ok(None),
            result => result.with_context(|| format!("cannot read the interface {name}")),
        }
    }

    /// The smallest MTU of the interface that has `address`, if one has, and of the routes over it. Cilium lowers only
    /// a pod's routes.
    pub async fn mtu_at(&self, address: IpAddr) -> anyhow::Result<Option<u32>> {
        let addresses = self.addresses().await?;
        let Some(held) = addresses.iter().find(|held| address_of(held) == Some(address)) else { return Ok(None) };
        let link = self.handle.link().get().match_index(held.header.index).execute().try_next().await?;
        let of_link = link.into_iter().flat_map(|link| link.attributes).filter_map(|attribute| match attribute {
            LinkAttribute::Mtu(mtu) => Some(mtu),
            _ => None,
        });
        let mut query = RouteMessage::default();
        query.header.address_family = held.header.family;
        let routes: Vec<_> = self.handle.route().get(query).execute().try_collect().await?;
        // Not what the kernel has learnt of single paths.
        let configured = routes.into_iter().filter(|route| !route.header.flags.contains(RouteFlags::Cloned));
        let over_it = configured.filter(|it| it.attributes.contains(&RouteAttribute::Oif(held.header.index)));
        let metrics = over_it.flat_map(|route| route.attributes).flat_map(|attribute| match attribute {
            RouteAttribute::Metrics(metrics) => metrics,
            _ => Vec::new(),
        });
        let of_routes = metrics.filter_map(|metric| match metric {
            RouteMetric::Mtu(mtu @ 1..) => Some(mtu),
            _ => None,
        });
        Ok(of_link.chain(of_routes).min())
    }

    pub async fn addresses(&self) -> anyhow::Result<Vec<AddressMessage>> {
        self.handle.address().get().execute().try_collect().await.context("cannot list the node's addresses")
    }

    pub async fn add_to_loopback(&self, address: IpAddr) -> anyhow::Result<()> {
        // The scope keeps it from becoming the source of packets that leave the node.
        self.add_address(LOOPBACK, address, AddressScope::Host).await
    }

    /// Adds the single address, unless the interface has it.
    pub async fn add_address(&self, link: u32, address: IpAddr, scope: AddressScope) -> anyhow::Result<()> {
        if self.addresses().await?.iter().any(|held| held.header.index == link && address_of(held) == Some(address)) {
            return Ok(());
        }
        let mut request = self.handle.address().add(link, address, if address.is_ipv4() { 32 } else { 128 }).replace();
        request.message_mut().header.scope = scope;
        request.message_mut().header.flags = AddressHeaderFlags::Nodad;
        request.execute().await.with_context(|| format!("cannot add the address {address}"))
    }
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

pub fn address_of(message: &AddressMessage) -> Option<IpAddr> {
    // On a point-to-point link, `Address` is the peer's and `Local` follows it.
    message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(*address),
        _ => None,
    })
}
