//! A tenant's NetworkPolicy. Policies add up, so each rule is narrowed to what the platform allows anyway.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use berth_api::names::COMPONENT_LABEL;
use berth_api::roles::{LOCAL_API_V4, LOCAL_API_V6};
use berth_plan::objects::{items, name, text};
use berth_plan::tenant::CONTROL_PLANE;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::labels;
use crate::item::namespace;

/// A policy's type, the field that has its rules, and the field of a rule that has its peers.
pub const DIRECTIONS: [(&str, &str, &str); 2] = [("Ingress", "ingress", "from"), ("Egress", "egress", "to")];

/// Whether `policy`, of the pod's namespace, closes it in the direction of this type.
pub fn isolates(policy: &Value, pod: &Value, direction: &str) -> bool {
    items(&policy["spec"]["policyTypes"]).iter().any(|it| it == direction)
        && labels::selects(&policy["spec"]["podSelector"], pod)
}

/// `open` has the platform's policy for each direction, and `namespaces` are the tenant's.
pub fn translate(policy: &Value, open: &[Value; 2], namespaces: &[Value], api: IpAddr) -> Value {
    let (asked, own) = (&policy["spec"], namespace(policy));
    let mut spec =
        json!({ "podSelector": labels::selector(&asked["podSelector"], &[own]), "policyTypes": asked["policyTypes"] });
    for ((_, list, side), open) in DIRECTIONS.into_iter().zip(open) {
        let mut rules = Vec::new();
        for rule in items(&asked[list]) {
            let pods: Vec<_> = items(&rule[side]).iter().filter_map(|peer| pods(peer, own, namespaces)).collect();
            rules.extend((!pods.is_empty()).then(|| json!({ side: pods, "ports": rule["ports"] })));
            for allowed in items(&open["spec"][list]) {
                let peers = common_peers(items(&rule[side]), items(&allowed[side]), api);
                let ports = common_ports(items(&rule["ports"]), items(&allowed["ports"]));
                rules.extend(peers.zip(ports).map(|(peers, ports)| json!({ side: peers, "ports": ports })));
            }
        }
        spec[list] = rules.into();
    }
    json!({ "spec": spec })
}

/// Whether the platform's policy for egress lets pods dial this TCP port, by its address alone.
pub fn is_open(open: &Value, address: IpAddr, port: u16) -> bool {
    let (peer, port) =
        ([json!({ "ipBlock": { "cidr": IpNet::from(address) } })], [json!({ "protocol": "TCP", "port": port })]);
    items(&open["spec"]["egress"]).iter().any(|rule| {
        common_blocks(&peer, items(&rule["to"])).is_some() && common_ports(&port, items(&rule["ports"])).is_some()
    })
}

/// `None` for a block of addresses, and for a peer that selects no namespace.
fn pods(peer: &Value, own: &str, namespaces: &[Value]) -> Option<Value> {
    let selected = match (peer.get("namespaceSelector"), peer.get("podSelector")) {
        (Some(selector), _) => namespaces.iter().filter(|it| labels::selects(selector, it)).map(name).collect(),
        (None, selector) => vec![selector.map(|_| own)?],
    };
    (!selected.is_empty()).then(|| json!({ "podSelector": labels::selector(&peer["podSelector"], &selected) }))
}

struct Block {
    range: IpNet,
    except: Vec<IpNet>,
}

impl Block {
    fn read(peer: &Value) -> Option<Self> {
        let (block, range) = (&peer["ipBlock"], |it: &Value| text(it).parse().ok().map(|it: IpNet| it.trunc()));
        Some(Self {
            range: range(&block["cidr"])?,
            except: items(&block["except"]).iter().map(range).collect::<Option<_>>()?,
        })
    }

    fn has(&self, address: IpAddr) -> bool {
        self.range.contains(&address) && !self.except.iter().any(|it| it.contains(&address))
    }

    fn within(&self, other: &Self) -> Option<Value> {
        let ranges = [(self.range, other.range), (other.range, self.range)];
        let (range, _) = ranges.into_iter().find(|(inner, outer)| outer.contains(inner))?;
        let except = self.except.iter().chain(&other.except);
        let inside: Vec<_> = except.clone().filter(|it| range.contains(*it)).collect();
        (!except.into_iter().any(|it| it.contains(&range)))
            .then(|| json!({ "ipBlock": { "cidr": range, "except": inside } }))
    }
}

/// Besides the tenant's own pods. An empty list stands for all, as in a rule, and `None` for none.
fn common_peers(asked: &[Value], allowed: &[Value], api: IpAddr) -> Option<Vec<Value>> {
    let blocks = || asked.iter().filter_map(Block::read);
    let is_all =
        asked.is_empty() || blocks().any(|it| it.range.prefix_len() == 0 && it.except.is_empty() && it.has(api));
    let is_api = |peer: &Value| peer["podSelector"]["matchLabels"][COMPONENT_LABEL] == CONTROL_PLANE;
    // The tenant's Endpoints give the other two as the API's.
    let wants_api =
        blocks().any(|it| [api, LOCAL_API_V4.into(), LOCAL_API_V6.into()].into_iter().any(|api| it.has(api)));
    if is_all || (wants_api && allowed.first().is_some_and(is_api)) {
        Some(allowed.into())
    } else {
        common_blocks(asked, allowed)
    }
}

fn common_blocks(asked: &[Value], allowed: &[Value]) -> Option<Vec<Value>> {
    let mut common = Vec::new();
    for block in asked.iter().filter_map(Block::read) {
        common.extend(
            allowed.is_empty().then(|| block.within(&Block { range: block.range, except: Vec::new() })).flatten(),
        );
        common.extend(allowed.iter().filter_map(Block::read).filter_map(|other| block.within(&other)));
    }
    (!common.is_empty()).then_some(common)
}

/// The same for ports.
fn common_ports(asked: &[Value], allowed: &[Value]) -> Option<Vec<Value>> {
    if asked.is_empty() || allowed.is_empty() {
        return Some([asked, allowed].concat());
    }
    let span = |it: &Value| -> Option<RangeInclusive<u64>> {
        let first = it.get("port").map_or(Some(1), Value::as_u64)?;
        Some(first..=it["endPort"].as_u64().unwrap_or(if it["port"].is_null() { 65535 } else { first }))
    };
    let common = |(one, other): (&Value, &Value)| {
        let (own, theirs) = (span(one)?, span(other)?);
        let (first, last) = (*own.start().max(theirs.start()), *own.end().min(theirs.end()));
        let port = json!({ "protocol": one["protocol"], "port": first, "endPort": (last > first).then_some(last) });
        (one["protocol"] == other["protocol"] && first <= last).then_some(port)
    };
    let pairs = asked.iter().flat_map(|one| allowed.iter().map(move |other| (one, other)));
    Some(pairs.filter_map(common).collect::<Vec<_>>()).filter(|ports| !ports.is_empty())
}
