//! Who may send to the VXLAN port: the tenant's nodes. The device itself would unwrap anybody's packets.
//!
//! ```text
//! table inet berth {
//!     chain senders-DIGEST { type filter hook input priority 0; udp dport PORT ip saddr != { the nodes' InternalIPs } drop }
//! }
//! ```
//!
//! IPv6 has a rule of its own. The digest tells whether the table is current.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_api::names::digest;
use netlink_packet_netfilter::nftables::InetHookNumber;

use crate::node::addresses::Ranges;
use crate::node::nftables::{Address, Family, Table, Verdict, not_among, of_family, of_protocol, to_ports};

const TABLE: &str = "berth";
const UDP: u8 = 17;

/// Replaces the table in one step, unless it is current.
pub fn allow_only(senders: &BTreeSet<IpAddr>, port: u16) -> Result<()> {
    let chain = format!("senders-{}", digest(&format!("{port} {senders:?}"), 12));
    if Table::has_rules(TABLE, &chain) {
        return Ok(());
    }
    let (mut table, senders) = (Table::new(TABLE), Ranges::of_addresses(senders.iter().copied()));
    table.chain(&chain, Some(InetHookNumber::LocalIn));
    for family in Family::ALL {
        let strangers = not_among(family, Address::Source, &table.ranges(family, senders.as_slice()));
        table
            .rule(&chain, [of_family(family), of_protocol(UDP), to_ports(port, port), strangers, Verdict::Drop.step()]);
    }
    table.commit().context("cannot close the VXLAN port to strangers; does the kernel have nftables?")
}

pub fn remove() -> Result<()> {
    Table::remove(TABLE)
}
