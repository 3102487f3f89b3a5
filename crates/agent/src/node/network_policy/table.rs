//! The rules as a table of nftables.
//!
//! ```text
//! table inet berth-policy {
//!     chain sources-DIGEST { hook prerouting; drop what a pod sends from another's address }
//!     chain egress {                                        and the same for ingress, by destination
//!         hook forward; ct state established,related accept; a pod to itself accept
//!         ip saddr vmap { OPEN POD: accept, OTHER POD: jump to each of its policies, which accept }
//!         ip saddr { this node's range } drop
//!     }
//! }
//! ```
//!
//! Forwarding comes after a Service's address is translated and before a source is, so both ends are pods' own. Only the
//! first packet of a connection gets past the first rule. What passes between a pod and its node is not forwarded, and so
//! is always allowed, as Kubernetes defines it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv6Addr;

use anyhow::{Context, Result};
use netlink_packet_netfilter::nftables::InetHookNumber;

use super::compile::{Allowed, Direction, Rules};
use crate::node::addresses::Ranges;
use crate::node::nftables::{self as nft, Address, Family, Step, Table, Verdict};

const TABLE: &str = "berth-policy";
const ICMP_V6: u8 = 58;
/// No address, and the link-local ones. The kernel forwards neither.
const ON_LINK: [(Ipv6Addr, Ipv6Addr); 2] = [
    (Ipv6Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
    (Ipv6Addr::from_bits(0xfe80 << 112), Ipv6Addr::from_bits((0xfec0 << 112) - 1)),
];

/// Unless it is current.
pub fn write(rules: &Rules) -> Result<()> {
    let mut digest = DefaultHasher::new();
    rules.hash(&mut digest);
    let sources = format!("sources-{:x}", digest.finish());
    if Table::has_rules(TABLE, &sources) {
        return Ok(());
    }
    let on_link: Ranges = ON_LINK.map(|(first, last)| (first.into(), last.into())).into_iter().collect();
    let mut writer = Writer { table: Table::new(TABLE), sets: HashMap::new() };
    writer.table.chain(&sources, Some(InetHookNumber::PreRouting));
    // Neighbour discovery has sources that no route leads to.
    let on_link = writer.among(Family::V6, Address::Source, &on_link);
    writer
        .table
        .rule(&sources, [nft::of_family(Family::V6), nft::of_protocol(ICMP_V6), on_link, Verdict::Accept.step()]);
    writer
        .table
        .rule(&sources, [nft::from_interface(nft::POD_INTERFACES), nft::with_forged_source(), Verdict::Drop.step()]);
    writer.direction("egress", Address::Source, &rules.egress, &rules.own_ranges);
    writer.direction("ingress", Address::Destination, &rules.ingress, &rules.own_ranges);
    writer.table.commit().context("cannot write the table; does the kernel have nftables, with conntrack and fib?")
}

pub fn remove() -> Result<()> {
    Table::remove(TABLE)
}

struct Writer<'a> {
    table: Table,
    /// Many policies have the same peers.
    sets: HashMap<(Family, &'a Ranges), String>,
}

impl<'a> Writer<'a> {
    fn direction(&mut self, name: &str, pod: Address, direction: &'a Direction, own_ranges: &'a Ranges) {
        let of_policy = |index: usize| format!("{name}-policy{index}");
        for (index, policy) in direction.policies.iter().enumerate() {
            self.table.chain(&of_policy(index), None);
            for allowed in policy {
                self.allow(&of_policy(index), allowed);
            }
        }
        // Pods that the same policies select share a chain.
        let (mut chains, mut verdicts) = (HashMap::new(), Vec::new());
        for (address, policies) in &direction.pods {
            let chain = format!("{name}-pods{}", chains.len());
            let verdict = chains.entry(policies).or_insert_with(|| {
                self.table.chain(&chain, None);
                for index in policies {
                    self.table.rule(&chain, [Verdict::Jump(of_policy(*index)).step()]);
                }
                if policies.is_empty() { Verdict::Accept } else { Verdict::Jump(chain) }
            });
            verdicts.push((*address, verdict.clone()));
        }
        self.table.chain(name, Some(InetHookNumber::Forward));
        self.table.rule(name, [nft::of_known_connection(), Verdict::Accept.step()]);
        for family in Family::ALL.into_iter().filter(|family| own_ranges.has(*family)) {
            let to_itself =
                nft::among(family, Address::Both, &self.table.pairs(family, direction.pods.keys().copied()));
            let by_pod = nft::verdict_by(family, pod, &self.table.verdicts(family, &verdicts));
            let rest = self.among(family, pod, own_ranges);
            for steps in [vec![to_itself, Verdict::Accept.step()], vec![by_pod], vec![rest, Verdict::Drop.step()]] {
                self.table.rule(name, [nft::of_family(family)].into_iter().chain(steps));
            }
        }
    }

    fn allow(&mut self, chain: &str, allowed: &'a Allowed) {
        let ends = [(Address::Source, &allowed.sources), (Address::Destination, &allowed.destinations)];
        let ends: Vec<_> = ends.into_iter().filter_map(|(end, ranges)| Some((end, ranges.as_ref()?))).collect();
        for family in Family::ALL.into_iter().filter(|family| ends.iter().all(|(_, ranges)| ranges.has(*family))) {
            let mut steps = vec![nft::of_family(family)];
            steps.extend(
                allowed
                    .ports
                    .into_iter()
                    .flat_map(|(kind, first, last)| [nft::of_protocol(kind), nft::to_ports(first, last)]),
            );
            steps.extend(ends.iter().map(|(end, ranges)| self.among(family, *end, ranges)));
            self.table.rule(chain, steps.into_iter().chain([Verdict::Accept.step()]));
        }
    }

    fn among(&mut self, family: Family, address: Address, ranges: &'a Ranges) -> Step {
        let set = self.sets.entry((family, ranges)).or_insert_with(|| self.table.ranges(family, ranges.as_slice()));
        nft::among(family, address, set)
    }
}
