//! Who may send to the VXLAN port: the tenant's nodes, and not their pods. The device would unwrap anybody's packets.
//!
//! ```text
//! table inet berth {
//!     chain senders-DIGEST {
//!         hook input; udp dport PORT: drop what comes from a pod's link or from VXLAN, or from no Node's InternalIP
//!     }
//!     chain forwarded { hook forward; udp dport PORT: drop a pod's new connection, unless it goes to a pod }
//!     chain leaving { hook postrouting; udp sport PORT: drop a new connection, unless it goes to a pod }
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
const LEAVING: &str = "leaving";

/// Replaces the table in one step, unless it is current.
pub fn allow_only(senders: &BTreeSet<IpAddr>, port: u16, pod_ranges: &[IpNet]) -> Result<()> {
    let chain = format!("senders-{}", digest(&format!("{port} {senders:?} {pod_ranges:?}"), 12));
    if Table::has_rules(TABLE, &chain) {
        return Ok(());
    }
    let (mut table, senders) = (Table::new(TABLE), Ranges::of_addresses(senders.iter().copied()));
    let pods: Ranges = pod_ranges.iter().map(|range| (range.network(), range.broadcast())).collect();
    let udp = || nft::of_protocol(nft::protocol_number(Some("UDP")));
    let (to_port, from_port) = ([udp(), nft::to_ports(port, port)].concat(), [udp(), nft::from_port(port)].concat());
    let (links_of_pods, drop) = ([nft::POD_INTERFACES, vxlan::NAME].map(nft::from_interface), Verdict::Drop.step());
    table.chain(&chain, Some(InetHookNumber::LocalIn));
    table.chain(FORWARDED, Some(InetHookNumber::Forward));
    table.chain_after_nat(LEAVING);
    for chain in [FORWARDED, LEAVING] {
        table.rule(chain, [nft::of_known_connection(), Verdict::Accept.step()]);
    }
    table.rule(LEAVING, [to_port.clone(), Verdict::Accept.step()]);
    for link in &links_of_pods {
        // A pod with NET_RAW can give itself a node's address.
        table.rule(&chain, [&to_port, link, &drop].map(Step::clone));
    }
    for family in Family::ALL {
        let mut outside = |address, ranges: &Ranges| {
            [nft::of_family(family), nft::not_among(family, address, &table.ranges(family, ranges.as_slice()))].concat()
        };
        let (from_strangers, to_no_pod) = (outside(Address::Source, &senders), outside(Address::Destination, &pods));
        table.rule(&chain, [&to_port, &from_strangers, &drop].map(Step::clone));
        for link in &links_of_pods {
            // NAT would give it this node's address, and it would pass for this node's VXLAN.
            table.rule(FORWARDED, [&to_port, link, &to_no_pod, &drop].map(Step::clone));
        }
        // NAT would take another node's VXLAN for the answer, and hand it to the pod.
        table.rule(LEAVING, [&from_port, &to_no_pod, &drop].map(Step::clone));
    }
    table.commit().context("cannot close the VXLAN port to strangers; does the kernel have nftables?")
}

pub fn remove() -> Result<()> {
    Table::remove(TABLE)
}
