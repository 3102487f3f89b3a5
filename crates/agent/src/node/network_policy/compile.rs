//! From selectors to addresses and ports. Only the policies that select a pod of this node are looked into.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use super::local::Owners;
use crate::node::addresses::Ranges;
use crate::node::nftables::protocol_number;
use crate::node::watch::Name;

/// On the mirror of a static pod: the uid by which its node knows it.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

type Labels = BTreeMap<String, String>;

pub struct Cluster {
    pub policies: BTreeMap<Name, Arc<NetworkPolicySpec>>,
    pub pods: BTreeMap<Name, Arc<PodFacts>>,
    pub namespaces: BTreeMap<Name, Arc<Labels>>,
}

#[derive(Debug, PartialEq)]
pub struct PodFacts {
    uid: String,
    labels: Labels,
    addresses: Vec<IpAddr>,
    /// The name, the protocol and the number of each that has a name.
    ports: Vec<(String, u8, u16)>,
}

/// What the table is written from.
#[derive(Debug, Hash)]
pub struct Rules {
    pub own_ranges: Ranges,
    pub ingress: Direction,
    pub egress: Direction,
}

#[derive(Debug, Default, Hash)]
pub struct Direction {
    /// What each policy allows.
    pub policies: Vec<Vec<Allowed>>,
    /// For each address of a pod of this node, the policies that select it. With none, all is allowed.
    pub pods: BTreeMap<IpAddr, Vec<usize>>,
}

/// Each `None` stands for any.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Allowed {
    pub sources: Option<Ranges>,
    pub destinations: Option<Ranges>,
    /// A protocol, and its first and last port.
    pub ports: Option<(u8, u16, u16)>,
}

impl PodFacts {
    /// `None` for a pod that is not on the pod network.
    pub fn of(pod: Pod) -> Option<Self> {
        let (spec, status) = (pod.spec?, pod.status.unwrap_or_default());
        if spec.host_network == Some(true) || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let containers = spec.containers.into_iter().chain(spec.init_containers.into_iter().flatten());
        let ports = containers.filter_map(|container| container.ports).flatten();
        Some(Self {
            uid: pod.metadata.annotations.and_then(|mut all| all.remove(MIRROR_ANNOTATION)).or(pod.metadata.uid)?,
            labels: pod.metadata.labels.unwrap_or_default(),
            addresses: status.pod_ips.into_iter().flatten().filter_map(|it| it.ip.parse().ok()).collect(),
            ports: ports
                .filter_map(|it| {
                    Some((it.name?, protocol_number(it.protocol.as_deref()), it.container_port.try_into().ok()?))
                })
                .collect(),
        })
    }
}

/// A pod with the addresses that it is known to have.
struct Placed<'a> {
    facts: &'a PodFacts,
    addresses: Vec<IpAddr>,
    is_local: bool,
}

/// The pods, by namespace.
struct View<'a> {
    pods: BTreeMap<&'a str, Vec<Placed<'a>>>,
    namespaces: &'a BTreeMap<Name, Arc<Labels>>,
}

impl Cluster {
    pub fn compile(&self, own_ranges: &[IpNet], owners: &Owners) -> Rules {
        let own_ranges: Ranges = own_ranges.iter().map(|range| (range.network(), range.broadcast())).collect();
        let view = self.view(&own_ranges, owners);
        let local = view.pods.values().flatten().filter(|pod| pod.is_local).flat_map(|pod| &pod.addresses);
        let open =
            || Direction { policies: Vec::new(), pods: local.clone().map(|address| (*address, Vec::new())).collect() };
        let mut rules = Rules { ingress: open(), egress: open(), own_ranges };
        for ((namespace, _), policy) in &self.policies {
            // What cannot be read selects every pod, and allows no peer.
            let selector = selector(policy.pod_selector.as_ref()).unwrap_or_default();
            let local = view.pods.get(namespace.as_str()).into_iter().flatten().filter(|pod| pod.is_local);
            let selected: Vec<_> = local.filter(|pod| selector.matches(&pod.facts.labels)).collect();
            let has_type =
                |name: &str| !selected.is_empty() && policy.policy_types.iter().flatten().any(|it| it == name);
            if has_type("Ingress") {
                let allowed = policy.ingress.iter().flatten().flat_map(|rule| {
                    let sources = view.peers(namespace, rule.from.as_deref());
                    allowed(
                        rule.ports.as_deref(),
                        &Allowed { sources, destinations: None, ports: None },
                        &selected.iter().copied(),
                    )
                });
                rules.ingress.add(allowed.collect(), &selected);
            }
            if has_type("Egress") {
                let allowed = policy.egress.iter().flatten().flat_map(|rule| {
                    let destinations = view.peers(namespace, rule.to.as_deref());
                    allowed(
                        rule.ports.as_deref(),
                        &Allowed { sources: None, destinations, ports: None },
                        &view.pods.values().flatten(),
                    )
                });
                rules.egress.add(allowed.collect(), &selected);
            }
        }
        rules
    }

    fn view<'a>(&'a self, own_ranges: &Ranges, owners: &Owners) -> View<'a> {
        let mut local = BTreeMap::<_, Vec<IpAddr>>::new();
        for (address, (name, uid)) in owners {
            local.entry((name, uid)).or_default().push(*address);
        }
        let mut pods = BTreeMap::<_, Vec<_>>::new();
        for (name, facts) in &self.pods {
            let here = local.remove(&(name, &facts.uid));
            let elsewhere =
                || facts.addresses.iter().copied().filter(|address| !own_ranges.contains(*address)).collect();
            pods.entry(name.0.as_str()).or_default().push(Placed {
                facts,
                is_local: here.is_some(),
                addresses: here.unwrap_or_else(elsewhere),
            });
        }
        View { pods, namespaces: &self.namespaces }
    }
}

impl Direction {
    fn add(&mut self, allowed: Vec<Allowed>, selected: &[&Placed]) {
        for address in selected.iter().flat_map(|pod| &pod.addresses) {
            self.pods.entry(*address).or_default().push(self.policies.len());
        }
        self.policies.push(allowed);
    }
}

impl View<'_> {
    fn peers(&self, own_namespace: &str, peers: Option<&[NetworkPolicyPeer]>) -> Option<Ranges> {
        let mut ranges = Vec::new();
        for peer in peers.filter(|peers| !peers.is_empty())? {
            ranges.extend_from_slice(self.peer(own_namespace, peer).unwrap_or_default().as_slice());
        }
        Some(ranges.into_iter().collect())
    }

    fn peer(&self, own_namespace: &str, peer: &NetworkPolicyPeer) -> Option<Ranges> {
        if let Some(block) = &peer.ip_block {
            let except = block.except.iter().flatten().map(|hole| hole.parse().ok()).collect::<Option<Vec<_>>>()?;
            return Some(Ranges::of_block(block.cidr.parse().ok()?, &except));
        }
        let (of_pods, of_namespaces) =
            (selector(peer.pod_selector.as_ref())?, selector(peer.namespace_selector.as_ref())?);
        let namespaces: Vec<_> = match peer.namespace_selector {
            Some(_) => self
                .namespaces
                .iter()
                .filter(|(_, labels)| of_namespaces.matches(labels))
                .map(|((_, name), _)| name.as_str())
                .collect(),
            None => vec![own_namespace],
        };
        let pods = namespaces.into_iter().filter_map(|name| self.pods.get(name)).flatten();
        Some(Ranges::of_addresses(
            pods.filter(|pod| of_pods.matches(&pod.facts.labels)).flat_map(|pod| pod.addresses.iter().copied()),
        ))
    }
}

/// One that is not there selects all.
fn selector(written: Option<&LabelSelector>) -> Option<Selector> {
    written.cloned().unwrap_or_default().try_into().ok()
}

/// `peers`, once for each of `ports`. A name is that of a port of the `receivers`, and may differ among them.
fn allowed<'a>(
    ports: Option<&[NetworkPolicyPort]>,
    peers: &Allowed,
    receivers: &(impl Iterator<Item = &'a Placed<'a>> + Clone),
) -> Vec<Allowed> {
    let Some(ports) = ports.filter(|ports| !ports.is_empty()) else { return vec![peers.clone()] };
    let of_port = |port: &NetworkPolicyPort| {
        let protocol = protocol_number(port.protocol.as_deref());
        let range = |first, last| Allowed { ports: Some((protocol, first, last)), ..peers.clone() };
        match &port.port {
            None => vec![range(0, u16::MAX)],
            Some(IntOrString::Int(first)) => {
                let bounds = u16::try_from(*first).ok().zip(port.end_port.unwrap_or(*first).try_into().ok());
                bounds.map(|(first, last)| range(first, last)).into_iter().collect()
            }
            Some(IntOrString::String(name)) => {
                let mut by_number = BTreeMap::<u16, Vec<IpAddr>>::new();
                for pod in receivers.clone() {
                    let peer = pod
                        .addresses
                        .iter()
                        .filter(|it| peers.destinations.as_ref().is_none_or(|all| all.contains(**it)));
                    for (.., number) in pod.facts.ports.iter().filter(|(own, kind, _)| own == name && *kind == protocol)
                    {
                        by_number.entry(*number).or_default().extend(peer.clone());
                    }
                }
                let to = |(number, all): (u16, Vec<_>)| Allowed {
                    destinations: Some(Ranges::of_addresses(all.into_iter())),
                    ..range(number, number)
                };
                by_number.into_iter().map(to).collect()
            }
        }
    };
    ports.iter().flat_map(of_port).collect()
}
