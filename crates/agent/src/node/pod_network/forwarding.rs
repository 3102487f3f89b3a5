//! Lets pods' packets through an iptables chain FORWARD whose policy is to drop, as Docker and ufw set it.
//!
//! ```text
//! -A FORWARD -s PODS -j ACCEPT
//! -A FORWARD -d PODS -j ACCEPT
//! ```
//!
//! A drop in one table cannot be overruled from another, so these go into that very chain. They go last, so that its
//! own rules win, and they test nothing but addresses, which every version of iptables can read back.

use anyhow::{Context, Result};
use ipnet::IpNet;

use crate::node::nftables::{Address, Family, ForeignChain, Verdict, within};

const COMMENT: &str = "berth: pods of";

/// Removes the rules of other ranges.
pub fn allow(ranges: &[IpNet]) -> Result<()> {
    for family in Family::ALL {
        let Some(chain) = ForeignChain::find(family, "filter", "FORWARD") else { continue };
        let own = ranges.iter().filter(|range| chain.drops && Family::of(range.addr()) == family);
        let rules = own.flat_map(|range| {
            let rule =
                |address| (format!("{COMMENT} {range}"), [within(address, *range), Verdict::Accept.step()].concat());
            [rule(Address::Source), rule(Address::Destination)]
        });
        chain
            .keep(COMMENT, &rules.collect::<Vec<_>>())
            .context("cannot let pods' packets through the chain FORWARD")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_machine::Machine;

    #[test]
    fn a_dropping_chain_gets_its_rules_once_and_keeps_its_own() {
        let (machine, pods) = (Machine::new("a"), ["10.112.0.0/12", "fd00:10::/56"]);
        let rules_with = |tool, ranges: &[&str]| {
            let ranges: Vec<_> = ranges.iter().map(|range| range.parse().unwrap()).collect();
            machine.run(move |_| allow(&ranges)).unwrap();
            machine.program(tool, "-S FORWARD")
        };
        for (tool, range) in ["iptables-nft", "ip6tables-nft"].into_iter().zip(pods) {
            machine.program(tool, "-A FORWARD -i docker0 -j ACCEPT");
            assert!(!rules_with(tool, &pods).contains("berth"));

            machine.program(tool, "-P FORWARD DROP");
            let docker = "-P FORWARD DROP\n-A FORWARD -i docker0 -j ACCEPT\n";
            let own = ["-s", "-d"].map(|flag| {
                format!("-A FORWARD {flag} {range} -m comment --comment \"berth: pods of {range}\" -j ACCEPT\n")
            });
            for _ in 0..2 {
                assert_eq!(rules_with(tool, &pods), format!("{docker}{}", own.concat()));
                let round_trip = format!("{tool}-save | {tool}-restore");
                assert!(
                    machine
                        .run(move |_| std::process::Command::new("sh").args(["-c", &round_trip]).status())
                        .unwrap()
                        .success()
                );
            }
            assert_eq!(rules_with(tool, &[]), docker);
        }
    }
}
