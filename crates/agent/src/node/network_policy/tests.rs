//! A node and its pods, with real packets of both families.

use std::collections::BTreeMap;
use std::net::{IpAddr, UdpSocket};

use serde_json::{Value, json};

use super::local::Owners;
use super::*;
use crate::node::test_machine::Machine;

/// The namespace, the name and the last part of the addresses of each pod. The last is on another node.
const PODS: [(&str, &str, u16); 4] =
    [("shop", "web", 2), ("shop", "db", 3), ("tools", "web", 4), ("shop", "far", 0x102)];
const WEB: usize = 0;
const DB: usize = 1;
const TOOL: usize = 2;
const FAR: usize = 3;
const ALL: [usize; 4] = [WEB, DB, TOOL, FAR];

struct Node {
    machine: Machine,
    pods: Vec<Machine>,
    owners: Owners,
}

fn addresses(pod: usize) -> [IpAddr; 2] {
    let [node, last] = PODS[pod].2.to_be_bytes();
    [[10, 244, node, last].into(), [0xfd00, 0, 0, node.into(), 0, 0, 0, last.into()].into()]
}

fn name(pod: usize) -> (String, String) {
    (PODS[pod].0.into(), PODS[pod].1.into())
}

impl Node {
    fn new() -> Self {
        let machine = Machine::new("node");
        for family in ["ipv4", "ipv6"] {
            machine.run(move |_| std::fs::write(format!("/proc/sys/net/{family}/conf/all/forwarding"), "1")).unwrap();
        }
        let attach = |pod: usize| {
            let (inside, link) = (Machine::new(PODS[pod].1), format!("veth{pod}"));
            let thread = inside.run(|_| nix::unistd::gettid());
            machine.ip(&format!("link add {link} address 02:00:00:00:00:01 type veth peer name eth0 address 02:00:00:00:00:02 netns {thread}"));
            machine.ip(&format!("link set {link} up"));
            inside.ip("link set eth0 up");
            // With fixed neighbours, a packet that passes arrives at once.
            for (address, gateway) in addresses(pod).into_iter().zip(["10.244.0.1", "fd00::1"]) {
                inside.ip(&format!("address add {address} dev eth0 nodad"));
                inside.ip(&format!("neighbour add {gateway} lladdr 02:00:00:00:00:01 dev eth0"));
                inside.ip(&format!("route add default via {gateway} dev eth0 onlink"));
                machine.ip(&format!("neighbour add {address} lladdr 02:00:00:00:00:02 dev {link}"));
                machine.ip(&format!("route add {address} dev {link}"));
            }
            inside
        };
        let pods = ALL.map(attach).into();
        let owners =
            ALL[..FAR].iter().flat_map(|pod| addresses(*pod).map(|it| (it, (name(*pod), format!("uid{pod}")))));
        Self { machine, pods, owners: owners.collect() }
    }

    /// All are in the namespace `shop`.
    fn enforce(&self, policies: &[Value]) {
        let facts = |pod: usize| {
            let ports = json!([{ "name": "data", "protocol": "UDP", "containerPort": 7000 + pod }]);
            let pod = json!({
                "metadata": { "uid": format!("uid{pod}"), "labels": { "app": PODS[pod].1 } },
                "spec": { "containers": [{ "name": "main", "ports": ports }] },
                "status": { "podIPs": addresses(pod).map(|ip| json!({ "ip": ip })) },
            });
            Arc::new(PodFacts::of(serde_json::from_value(pod).unwrap()).unwrap())
        };
        let policy = |(index, spec): (usize, &Value)| {
            (("shop".into(), index.to_string()), Arc::new(serde_json::from_value(spec.clone()).unwrap()))
        };
        let namespace =
            |name: &str| ((String::new(), name.to_owned()), Arc::new(BTreeMap::from([("team".into(), name.into())])));
        let cluster = Cluster {
            policies: policies.iter().enumerate().map(policy).collect(),
            pods: ALL.map(|pod| (name(pod), facts(pod))).into(),
            namespaces: ["shop", "tools"].map(namespace).into(),
        };
        let rules = cluster.compile(&["10.244.0.0/24", "fd00::/64"].map(|it| it.parse().unwrap()), &self.owners);
        self.machine.run(move |_| table::write(&rules)).unwrap();
    }

    /// Whether a datagram from `source` arrives, and then also its answer.
    fn passes(&self, (from, source): (usize, IpAddr), (to, destination): (usize, IpAddr), port: u16) -> bool {
        let client = self.pods[from].bind(source);
        self.pods[to].wait_until_local(destination);
        let server = self.pods[to].run(move |_| UdpSocket::bind((destination, port))).unwrap();
        server.set_read_timeout(Some(Duration::from_millis(60))).unwrap();
        client.send_to(&[1], (destination, port)).unwrap();
        let Ok((_, sender)) = server.recv_from(&mut [0]) else { return false };
        server.send_to(&[2], sender).unwrap();
        assert!(source != addresses(from)[0] || client.recv(&mut [0]).is_ok(), "the answer was dropped");
        true
    }

    /// The same in both families.
    fn connects(&self, from: usize, to: usize, port: u16) -> bool {
        let [v4, v6] = [0, 1].map(|it| self.passes((from, addresses(from)[it]), (to, addresses(to)[it]), port));
        assert_eq!(v4, v6, "from {from} to {to}:{port}");
        v4
    }

    fn callers_of(&self, to: usize, port: u16) -> Vec<usize> {
        ALL.into_iter().filter(|from| *from != to && self.connects(*from, to, port)).collect()
    }
}

fn to_db(rule: &Value) -> Value {
    json!({ "podSelector": { "matchLabels": { "app": "db" } }, "policyTypes": ["Ingress"], "ingress": [rule] })
}

#[test]
fn ingress_is_by_selectors_blocks_and_ports_and_policies_add_up() {
    let (node, web) = (Node::new(), json!({ "matchLabels": { "app": "web" } }));
    let tools = json!({ "matchLabels": { "team": "tools" } });
    let blocks = json!([
        { "ipBlock": { "cidr": "0.0.0.0/0", "except": ["10.244.0.2/32"] } },
        { "ipBlock": { "cidr": "::/0", "except": ["fd00::2/128"] } },
    ]);
    for (from, expected) in [
        (json!([]), vec![WEB, TOOL, FAR]),
        (json!([{ "podSelector": web }]), vec![WEB]),
        (json!([{ "podSelector": {} }]), vec![WEB, FAR]),
        (json!([{ "namespaceSelector": tools }]), vec![TOOL]),
        (json!([{ "namespaceSelector": {}, "podSelector": web }]), vec![WEB, TOOL]),
        (json!([{ "podSelector": { "matchLabels": { "app": "none" } } }]), vec![]),
        (blocks, vec![TOOL, FAR]),
    ] {
        node.enforce(&[to_db(&json!({ "from": from }))]);
        assert_eq!(node.callers_of(DB, 80), expected, "{from}");
    }
    let ports = [
        json!({ "protocol": "UDP", "port": 80, "endPort": 300 }),
        json!({ "protocol": "UDP", "port": "data" }),
        json!({ "protocol": "TCP" }),
    ];
    node.enforce(&ports.map(|port| to_db(&json!({ "ports": [port] }))));
    assert_eq!(
        [79, 80, 257, 300, 301, 7000, 7001].map(|port| node.connects(WEB, DB, port)),
        [false, true, true, true, false, false, true]
    );
    assert!(node.connects(DB, WEB, 79), "no policy selects it");
}

#[test]
fn egress_finds_named_ports_on_its_peers_and_cannot_be_escaped_with_a_forged_source() {
    let node = Node::new();
    let rule = json!({ "to": [{ "podSelector": {} }], "ports": [{ "protocol": "UDP", "port": "data" }] });
    let policy =
        json!({ "podSelector": { "matchLabels": { "app": "web" } }, "policyTypes": ["Egress"], "egress": [rule] });
    for address in addresses(TOOL) {
        node.pods[WEB].ip(&format!("address add {address} dev lo"));
    }
    let forged = || [0, 1].map(|it| node.passes((WEB, addresses(TOOL)[it]), (DB, addresses(DB)[it]), 80));
    assert_eq!(forged(), [true; 2]);
    node.enforce(&[policy]);
    assert_eq!(forged(), [false; 2]);
    let tries = [(DB, 7001), (DB, 7003), (FAR, 7003), (FAR, 80)];
    assert_eq!(tries.map(|(to, port)| node.connects(WEB, to, port)), [true, false, true, false]);
}

#[test]
fn an_address_is_closed_until_the_node_knows_whose_it_is() {
    let (mut node, open) = (Node::new(), [to_db(&json!({}))]);
    // As after a boot: the status says that the address is one pod's, and the node has given it to a newer one.
    for address in addresses(WEB) {
        node.owners.get_mut(&address).unwrap().1 = "newer".into();
    }
    node.enforce(&open);
    assert_eq!((node.callers_of(WEB, 80), node.callers_of(DB, 80)), (vec![], vec![TOOL, FAR]));
    node.machine.run(|_| remove()).unwrap();
    assert!(node.connects(DB, WEB, 80));
    // As after a restart of the machine's firewall.
    node.enforce(&open);
    assert!(!node.connects(DB, WEB, 80));
}

#[test]
fn a_thousand_policies_fit_in_one_change() {
    let node = Node::new();
    let policy = |port: u16| {
        let block = json!({ "ipBlock": { "cidr": format!("10.{}.{}.0/24", port / 256, port % 256) } });
        to_db(&json!({ "from": [block, { "podSelector": {} }], "ports": [{ "protocol": "UDP", "port": port }] }))
    };
    node.enforce(&(1..=1000).map(policy).collect::<Vec<_>>());
    assert_eq!([1, 1000, 1001].map(|port| node.connects(WEB, DB, port)), [true, true, false]);
}
