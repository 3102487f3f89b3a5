//! Who may send to the VXLAN port: the tenant's nodes, and not their pods. The device would unwrap anybody's packets.
//!
//! ```text
//! table inet berth {
//!     chain senders-DIGEST {
//!         hook input; udp dport PORT: drop what comes from a pod's link or from VXLAN, or from no Node's InternalIP
//!     }
//!     chain forwarded { hook forward; udp dport PORT: drop what begins a connection, unless it goes to a pod }
//! }
//! ```
//!
//! The digest tells whether the table is current.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_api::names::digest;
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::InetHookNumber;

use super::vxlan;
use crate::node::addresses::Ranges;
use crate::node::nftables::{self as nft, Address, Family, Step, Table, Verdict};

const TABLE: &str = "berth";
const FORWARDED: &str = "forwarded";

/// Replaces the table in one step, unless it is current.
pub fn allow_only(senders: &BTreeSet<IpAddr>, port: u16, pod_ranges: &[IpNet]) -> Result<()> {
    let chain = format!("senders-{}", digest(&format!("{port} {senders:?} {pod_ranges:?}"), 12));
    if Table::has_rules(TABLE, &chain) {
        return Ok(());
    }
    let (mut table, senders) = (Table::new(TABLE), Ranges::of_addresses(senders.iter().copied()));
    let pods: Ranges = pod_ranges.iter().map(|range| (range.network(), range.broadcast())).collect();
    let drop_if = |tests: Vec<Step>| {
        let to_port = [nft::of_protocol(nft::protocol_number(Some("UDP"))), nft::to_ports(port, port)];
        to_port.into_iter().chain(tests).chain([Verdict::Drop.step()])
    };
    table.chain(&chain, Some(InetHookNumber::LocalIn));
    // A pod with NET_RAW can give itself a node's address.
    for link in [nft::POD_INTERFACES, vxlan::NAME] {
        table.rule(&chain, drop_if(vec![nft::from_interface(link)]));
    }
    // Whatever leaves the pods' ranges gets this node's address, and so would pass for its VXLAN.
    table.chain(FORWARDED, Some(InetHookNumber::Forward));
    table.rule(FORWARDED, [nft::of_known_connection(), Verdict::Accept.step()]);
    for family in Family::ALL {
        for (chain, address, allowed) in
            [(&*chain, Address::Source, &senders), (FORWARDED, Address::Destination, &pods)]
        {
            let others = nft::not_among(family, address, &table.ranges(family, allowed.as_slice()));
            table.rule(chain, drop_if(vec![nft::of_family(family), others]));
        }
    }
    table.commit().context("cannot close the VXLAN port to strangers; does the kernel have nftables?")
}

pub fn remove() -> Result<()> {
    Table::remove(TABLE)
}
