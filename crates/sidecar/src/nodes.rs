//! What routing needs to know of the tenant's Nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use berth_api::address::is_dns_name;
use berth_api::shared::NODE_DOMAIN;
use berth_net::tunnel::Route;
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use crate::retry::Retry;

struct Machine {
    hostname: Option<String>,
    /// Internal ones first.
    addresses: Vec<IpAddr>,
    pod_ranges: Vec<IpNet>,
    expects_agent: bool,
}

impl From<Node> for Machine {
    fn from(node: Node) -> Self {
        let linux = node.labels().get("kubernetes.io/os").is_none_or(|os| os == "linux");
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let ready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        let addresses = status.addresses.unwrap_or_default();
        let of = |kind| addresses.iter().filter(move |it| it.type_ == kind).map(|it| &it.address);
        Self {
            hostname: of("Hostname").next().map(|name| name.to_ascii_lowercase()),
            addresses: of("InternalIP").chain(of("ExternalIP")).filter_map(|address| address.parse().ok()).collect(),
            pod_ranges: spec.pod_cidrs.iter().flatten().filter_map(|range| range.parse().ok()).collect(),
            expects_agent: linux && ready,
        }
    }
}

#[derive(Default)]
pub struct Nodes {
    by_name: BTreeMap<String, Machine>,
    /// Known before the listing in progress, and not yet in it.
    unseen: BTreeSet<String>,
    pub synced: bool,
}

impl Nodes {
    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// The Ready Linux nodes.
    pub fn expecting_agents(&self) -> impl Iterator<Item = &str> {
        self.matching(|machine| machine.expects_agent).map(|(name, _)| name.as_str())
    }

    /// A kubelet chooses its own host name, so one that could be a name in the world counts only if it is the Node's.
    pub fn host_names(&self) -> impl Iterator<Item = &str> {
        self.by_name.iter().filter_map(|(name, machine)| {
            let is_harmless = |host: &str| host == name || !host.contains('.') || host.ends_with(NODE_DOMAIN);
            machine.hostname.as_deref().filter(|host| is_dns_name(host) && is_harmless(host))
        })
    }

    fn matching(&self, test: impl Fn(&Machine) -> bool) -> impl Iterator<Item = (&String, &Machine)> {
        self.by_name.iter().filter(move |(_, machine)| test(machine))
    }

    pub fn route(&self, host: &str) -> Result<Route, String> {
        // A kubelet chooses its own addresses but not its name, so names come first.
        let mut named: Vec<_> = self.by_name.get_key_value(host).into_iter().collect();
        if named.is_empty() {
            named.extend(self.matching(|machine| machine.hostname.as_deref() == Some(host)));
        }
        match named[..] {
            [] => {}
            [(node, machine)] => {
                return Ok(Route::Machine { node: node.clone(), address: machine.addresses.first().copied() });
            }
            [(one, _), (other, _), ..] => return Err(format!("nodes {one} and {other} share the host name {host}")),
        }
        let Ok(address) = host.parse::<IpAddr>() else { return Ok(Route::Any) };
        if let Some((node, _)) = self.matching(|it| it.pod_ranges.iter().any(|range| range.contains(&address))).next() {
            return Ok(Route::Prefer(node.clone()));
        }
        let mut holders = self.matching(|machine| machine.addresses.contains(&address));
        Ok(match (holders.next(), holders.next()) {
            (Some((node, _)), None) => Route::Through(node.clone()),
            _ => Route::Any,
        })
    }

    /// Returns the names of the nodes that are gone.
    fn apply(&mut self, event: Event<Node>) -> BTreeSet<String> {
        let mut gone = BTreeSet::new();
        match event {
            Event::Init => self.unseen = self.by_name.keys().cloned().collect(),
            Event::InitApply(node) | Event::Apply(node) => {
                self.unseen.remove(&node.name_any());
                self.by_name.insert(node.name_any(), node.into());
            }
            Event::Delete(node) => gone.extend([node.name_any()]),
            Event::InitDone => {
                self.synced = true;
                gone = std::mem::take(&mut self.unseen);
            }
        }
        for name in &gone {
            self.by_name.remove(name);
        }
        gone
    }
}

/// Keeps `nodes` true, and calls `deleted` for each that goes.
pub async fn follow(client: Client, nodes: &watch::Sender<Nodes>, deleted: impl Fn(&str)) {
    let mut events = watcher(Api::<Node>::all(client), watcher::Config::default().page_size(50)).boxed();
    let mut retry = Retry::new(Duration::from_millis(250));
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => {
                // Each attempt begins with `Init`, whether or not it will succeed.
                if !matches!(event, Event::Init) {
                    retry.succeeded();
                }
                let mut gone = BTreeSet::new();
                nodes.send_modify(|nodes| gone = nodes.apply(event));
                for name in &gone {
                    deleted(name);
                }
            }
            Err(error) => retry.after("watch Nodes", &error).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn node(name: &str, hostname: &str, address: &str, range: &str) -> Node {
        let addresses = json!([{"type": "Hostname", "address": hostname}, {"type": "InternalIP", "address": address}]);
        from_value(
            json!({"metadata": {"name": name}, "spec": {"podCIDRs": [range]}, "status": {"addresses": addresses}}),
        )
        .unwrap()
    }

    #[test]
    fn routes_by_name_then_by_range_then_by_address() {
        let mut nodes = Nodes::default();
        nodes.apply(Event::Apply(node("a", "Alpha", "192.168.0.2", "10.1.0.0/24")));
        nodes.apply(Event::Apply(node("b", "a", "192.168.0.2", "10.1.1.0/24")));
        nodes.apply(Event::Apply(node("c", "clone", "192.168.0.3", "10.1.2.0/24")));
        nodes.apply(Event::Apply(node("d", "clone", "10.1.1.7", "10.1.3.0/24")));
        let a = Ok(Route::Machine { node: "a".into(), address: Some([192, 168, 0, 2].into()) });
        assert_eq!(nodes.route("a"), a);
        assert_eq!(nodes.route("alpha"), a);
        assert_eq!(nodes.route("clone"), Err("nodes c and d share the host name clone".into()));
        assert_eq!(nodes.route("10.1.1.7"), Ok(Route::Prefer("b".into())));
        assert_eq!(nodes.route("192.168.0.3"), Ok(Route::Through("c".into())));
        assert_eq!(nodes.route("192.168.0.2"), Ok(Route::Any));
        assert_eq!(nodes.route("hook.example.com"), Ok(Route::Any));
    }

    #[test]
    fn only_harmless_host_names_are_listed() {
        let mut nodes = Nodes::default();
        for (name, hostname) in [("a", "Alpha"), ("b.example", "b.example"), ("c", "issuer.example"), ("d", "d\n::1 x")]
        {
            nodes.apply(Event::Apply(node(name, hostname, "192.168.0.2", "10.1.0.0/24")));
        }
        assert_eq!(nodes.host_names().collect::<Vec<_>>(), ["alpha", "b.example"]);
    }

    #[test]
    fn a_new_listing_reveals_deletions() {
        let mut nodes = Nodes::default();
        let [a, b] = ["a", "b"].map(|name| node(name, name, "192.168.0.2", "10.1.0.0/24"));
        for event in [Event::Apply(a.clone()), Event::Apply(b), Event::Init, Event::InitApply(a)] {
            assert!(nodes.apply(event).is_empty());
        }
        assert_eq!(nodes.apply(Event::InitDone), ["b".to_owned()].into());
        assert!(nodes.contains("a") && !nodes.contains("b"));
    }
}
