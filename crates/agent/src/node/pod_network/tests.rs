//! Two nodes, joined by a veth pair.

use serde_json::{Value, json};

use super::*;
use crate::node::test_machine::Machine;

impl Machine {
    fn conflist(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.cni.path().join(cni::FILE)).unwrap()).unwrap()
    }

    fn apply(&self, members: &Members) {
        self.apply_with(members, None, 8473);
    }

    fn apply_with(&self, members: &Members, mtu: Option<u32>, port: u16) {
        let cidrs = ranges(["10.244.0.0/16", "fd00:10::/56"]);
        let config = PodNetworkConfig {
            cidrs,
            cni_directory: self.cni.path().into(),
            run_directory: self.cni.path().join("run"),
            mtu,
            port,
            enforces_policies: true,
        };
        let (name, members) = (self.name, members.clone());
        self.run(move |runtime| runtime.block_on(apply(&config, name, &members, true))).unwrap();
    }
}

fn ranges(ranges: [&str; 2]) -> Vec<IpNet> {
    ranges.iter().map(|range| range.parse().unwrap()).collect()
}

fn assert_connected(a: &Machine, b: &Machine, members: &Members) {
    for (from, to) in members["a"].ranges.iter().zip(&members["b"].ranges) {
        let (from, to) = (a.bind(from.network()), b.bind(to.network()));
        for (from, to) in [(&from, &to), (&to, &from)] {
            from.send_to(&[7; 1200], to.local_addr().unwrap()).unwrap();
            assert_eq!(to.recv_from(&mut [0; 1500]).unwrap(), (1200, from.local_addr().unwrap()));
        }
    }
}

/// `b` still sends to `a`, which no longer counts it among the nodes.
fn assert_shut_out(a: &Machine, b: &Machine, members: &Members) {
    let mut without = members.clone();
    without.get_mut("b").unwrap().addresses = vec![[192, 0, 2, 99].into(), "2001:db8::99".parse().unwrap()];
    let (to, from) = (a.bind(members["a"].ranges[0].network()), b.bind(members["b"].ranges[0].network()));
    let send = |byte| from.send_to(&[byte], to.local_addr().unwrap()).unwrap();
    a.apply(&without);
    send(1);
    // As a restart of the machine's firewall does.
    a.run(|_| senders::remove()).unwrap();
    a.apply(&without);
    send(2);
    a.apply(members);
    send(3);
    let mut first = [0];
    to.recv(&mut first).unwrap();
    assert_eq!(first, [3], "a stranger's packet came through");
}

fn two_nodes(addresses: [&str; 2], mtu: u32) {
    let (a, b) = (Machine::new("a"), Machine::new("b"));
    a.ip(&format!("link add eth0 type veth peer name eth0 netns {}", b.run(|_| nix::unistd::gettid())));
    let pod_ranges = [["10.244.0.0/24", "fd00:10::/64"], ["10.244.1.0/24", "fd00:10:0:1::/64"]];
    let mut members = Members::new();
    for ((machine, address), pods) in [&a, &b].into_iter().zip(addresses).zip(pod_ranges) {
        machine.ip(&format!("address add {address} dev eth0{}", if address.contains(':') { " nodad" } else { "" }));
        machine.ip("link set eth0 mtu 1400 up");
        let addresses = vec![address.parse::<IpNet>().unwrap().addr()];
        machine.wait_until_local(addresses[0]);
        members.insert(machine.name.into(), Member { ranges: ranges(pods), addresses });
    }
    a.apply(&members);
    b.apply(&members);
    assert_connected(&a, &b, &members);
    let conflist = b.conflist();
    assert_eq!(conflist["plugins"][0]["mtu"], mtu);
    assert_eq!(
        conflist["plugins"][0]["ipam"]["ranges"][0],
        json!([{"subnet": "10.244.0.0/16", "gateway": "10.244.1.1", "rangeStart": "10.244.1.2", "rangeEnd": "10.244.1.254"}])
    );

    let index = || a.ip("-oneline link show berth.vxlan").split(':').next().unwrap().to_owned();
    let first_index = index();
    for damage in ["route del 10.244.1.0/24", "address flush dev berth.vxlan", "link set berth.vxlan down"] {
        a.ip(damage);
        a.apply(&members);
        assert_connected(&a, &b, &members);
    }
    assert_eq!(index(), first_index, "the device is repaired in place");

    assert_shut_out(&a, &b, &members);
    assert_connected(&a, &b, &members);

    members.remove("b");
    a.apply(&members);
    let left = a.ip("route show table all") + &a.ip("neighbour show dev berth.vxlan");
    assert!(!left.contains("10.244.1.") && !left.contains("fd00:10:0:1:"), "{left}");

    let directory = a.cni.path().to_owned();
    a.run(move |runtime| runtime.block_on(remove_from(&directory))).unwrap();
    assert!(!a.ip("link").contains("berth") && !a.cni.path().join(cni::FILE).is_symlink());
}

#[test]
fn nodes_on_ipv4_carry_both_families() {
    two_nodes(["192.0.2.1/24", "192.0.2.2/24"], 1350);
}

#[test]
fn nodes_on_ipv6_carry_both_families() {
    two_nodes(["2001:db8::1/64", "2001:db8::2/64"], 1330);
}

/// A VXLAN packet with a datagram of one byte for `to`, the device with that MAC.
fn wrapped(mac: &str, to: SocketAddr, byte: u8) -> Vec<u8> {
    let IpAddr::V4(address) = to.ip() else { panic!("{to} is not IPv4") };
    let mut ip = [&[0x45, 0, 0, 29, 0, 0, 0, 0, 64, 17, 0, 0, 10, 244, 0, 77][..], &address.octets()].concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    ip.splice(10..12, (!u16::try_from(sum % 0xffff).unwrap()).to_be_bytes());
    let mac: Vec<_> = mac.split(':').map(|it| u8::from_str_radix(it, 16).unwrap()).collect();
    let (vxlan, ethernet) = ([8, 0, 0, 0, 0, 0, 1, 0], [2, 0, 0, 0, 0, 9, 8, 0]);
    [&vxlan[..], &mac, &ethernet, &ip, &[0, 1], &to.port().to_be_bytes(), &[0, 9, 0, 0, byte]].concat()
}

#[test]
fn a_pod_cannot_pass_its_packets_off_as_a_nodes() {
    let (a, b, pod) = (Machine::new("a"), Machine::new("b"), Machine::new("pod"));
    let mut members = Members::new();
    for (link, other) in [("eth0", &b), ("veth0", &pod)] {
        a.ip(&format!("link add {link} type veth peer name eth0 netns {}", other.run(|_| nix::unistd::gettid())));
    }
    for (machine, number) in [(&a, 0), (&b, 1)] {
        machine.ip(&format!("address add 192.0.2.{}/24 dev eth0", number + 1));
        machine.ip("link set eth0 up");
        let settings = [("all/forwarding", "1"), ("all/rp_filter", "0"), ("all/accept_local", "1")];
        for (name, value) in settings {
            machine.run(move |_| std::fs::write(format!("/proc/sys/net/ipv4/conf/{name}"), value)).unwrap();
        }
        let ranges = vec![format!("10.244.{number}.0/24").parse().unwrap()];
        members.insert(machine.name.into(), Member { ranges, addresses: vec![[192, 0, 2, number + 1].into()] });
    }
    for words in ["link set veth0 up", "address add 10.244.0.1 peer 10.244.0.2 dev veth0"] {
        a.ip(words);
    }
    a.program("iptables-nft", "-t nat -A POSTROUTING -s 10.244.0.2 ! -d 10.244.0.0/16 -j MASQUERADE");
    for words in [
        "link set eth0 up",
        "address add 10.244.0.2 peer 10.244.0.1 dev eth0",
        "address add 192.0.2.3/32 dev lo",
        "route add default via 10.244.0.1",
    ] {
        pod.ip(words);
    }
    members.insert("c".into(), Member { ranges: Vec::new(), addresses: vec![[192, 0, 2, 3].into()] });

    // With its node's address by way of NAT, and with a forged one to its own node and to another.
    let ways = [("10.244.0.2", "192.0.2.2", &b), ("192.0.2.3", "192.0.2.1", &a), ("192.0.2.3", "10.244.1.0", &b)];
    for (source, destination, victim) in ways {
        for machine in [&a, &b] {
            machine.apply(&members);
        }
        let to = victim.bind(members[victim.name].ranges[0].network());
        let mac = victim.ip("-brief link show berth.vxlan").split_whitespace().nth(2).unwrap().to_owned();
        let from = pod.bind(source.parse().unwrap());
        let send = |byte| from.send_to(&wrapped(&mac, to.local_addr().unwrap(), byte), (destination, 8473)).unwrap();
        // It waits for the neighbours' addresses, so that the next packet is judged at once.
        let honest = pod.bind([10, 244, 0, 2].into());
        honest.send_to(&[0], to.local_addr().unwrap()).unwrap();
        to.recv(&mut [0]).unwrap();
        send(1);
        for machine in [&a, &b] {
            machine.run(|_| senders::remove()).unwrap();
        }
        send(2);
        let mut first = [0];
        to.recv(&mut first).unwrap();
        assert_eq!(first, [2], "a packet from {source} to {destination} was unwrapped");
    }

    // Nor can it open a way back from another node's VXLAN.
    a.apply(&members);
    let (to, from) =
        (b.bind([192, 0, 2, 2].into()), pod.run(|_| std::net::UdpSocket::bind("10.244.0.2:8473")).unwrap());
    from.send_to(&[1], to.local_addr().unwrap()).unwrap();
    a.run(|_| senders::remove()).unwrap();
    from.send_to(&[2], to.local_addr().unwrap()).unwrap();
    let mut first = [0];
    assert_eq!((to.recv_from(&mut first).unwrap().1, first), ("192.0.2.1:8473".parse().unwrap(), [2]));
}

#[test]
fn the_largest_cluster_fits_in_the_list_of_senders() {
    let families = |number: u16| {
        [IpAddr::from((0x0a00_0000 + u32::from(number)).to_be_bytes()), [0xfd00, 0, 0, 0, 0, 0, 0, number].into()]
    };
    Machine::new("a").run(move |_| senders::allow_only(&(0..5000).flat_map(families).collect(), 8473, &[])).unwrap();
}

#[test]
fn the_local_api_address_can_be_claimed_twice() {
    let machine = Machine::new("a");
    for address in [berth_api::roles::LOCAL_API_V4.into(), berth_api::roles::LOCAL_API_V6.into()] {
        for _ in 0..2 {
            machine
                .run(move |runtime| runtime.block_on(async { Netlink::open()?.add_to_loopback(address).await }))
                .unwrap();
        }
        assert_eq!(machine.bind(address).local_addr().unwrap().ip(), address);
    }
}

#[test]
fn a_lone_node_follows_its_settings_and_the_mtu_of_its_interface_and_routes() {
    let machine = Machine::new("a");
    machine.ip("link add eth0 mtu 9000 type veth peer name eth1");
    let own = Member { ranges: vec!["10.244.0.0/24".parse().unwrap()], addresses: vec![[192, 0, 2, 1].into()] };
    let members = Members::from([("a".into(), own)]);
    let expect = |mtu: Option<u32>, port: u16, expected_mtu: u32| {
        machine.apply_with(&members, mtu, port);
        let device = machine.ip("-details link show berth.vxlan");
        let shows = |setting: String| device.contains(&setting);
        assert!(shows(format!(" mtu {expected_mtu} ")) && shows(format!(" dstport {port} ")), "{device}");
        assert_eq!(machine.conflist()["plugins"][0]["mtu"], expected_mtu);
    };
    // No interface has the node's address yet, as behind one-to-one NAT.
    expect(None, 8473, 1450);
    machine.ip("address add 192.0.2.1/24 dev eth0");
    expect(None, 8473, 8950);
    machine.ip("link set eth0 up");
    machine.ip("route add default via 192.0.2.2 mtu 1420");
    expect(None, 8473, 1370);
    expect(Some(1200), 8473, 1200);
    expect(Some(1200), 4789, 1200);
}

#[test]
fn a_node_cannot_draw_routes_for_ranges_outside_the_cluster() {
    let member = |ranges: Value| {
        let node = serde_json::from_value(json!({"metadata": {}, "spec": {"podCIDRs": ranges}})).unwrap();
        Member::of(&node, &["10.244.0.0/16".parse().unwrap()]).map(|member| member.ranges)
    };
    assert_eq!(member(json!(["0.0.0.0/0", "nonsense"])), None);
    assert_eq!(member(json!(["10.0.0.0/8", "10.244.7.0/24"])), Some(vec!["10.244.7.0/24".parse().unwrap()]));
}
