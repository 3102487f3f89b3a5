//! The switch, the NAT router, and the cable of each machine.
//!
//! The switch and the router are network namespaces with a bridge, kept alive by a mount in the sandbox's run
//! directory. No interface, route or rule is ever made in the computer's own namespace.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{NSFS_MAGIC, statfs};

use super::process;
use crate::addresses::{
    FIRST_MACHINE, GATEWAY_PORT, PUBLIC, REGISTRY_PORT, RELEASES_PORT, ROUTER, SWITCH, behind_nat, ordinary_v6,
    pod_ranges,
};
use crate::paths::Paths;
use crate::state::State;
use crate::{MachineName, files, system};

/// The switch's interface to the world, while there is an uplink.
pub const UPLINK_INTERFACE: &str = "uplink";
const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub fn switch(paths: &Paths) -> PathBuf {
    paths.run.join("switch.net")
}

fn router(paths: &Paths) -> PathBuf {
    paths.run.join("router.net")
}

/// The router is published last, so it stands for the whole.
pub fn exists(paths: &Paths) -> bool {
    statfs(&router(paths)).is_ok_and(|it| it.filesystem_type() == NSFS_MAGIC)
}

pub fn create(paths: &Paths, ipv6: bool) -> Result<()> {
    destroy(paths)?;
    process::isolated(|| {
        new_namespace(ipv6)?;
        bridge(&format!("{SWITCH}/24"))?;
        ip(&format!("address add {PUBLIC}/32 dev lan"))?;
        ip(&format!("route add {}/24 via {FIRST_MACHINE}", crate::addresses::balancer(0)))?;
        if ipv6 {
            ip(&format!("address add {}/64 dev lan", ordinary_v6(1)))?;
        }
        nft(&switch_rules())?;
        publish(&switch(paths))
    })?;
    process::isolated(|| {
        new_namespace(ipv6)?;
        bridge(&format!("{}/24", behind_nat(1)))?;
        cable(&switch(paths), "router")?;
        ip(&format!("address add {ROUTER}/24 dev eth0\nroute add default via {SWITCH}"))?;
        nft(&router_rules())?;
        publish(&router(paths))
    })
}

pub fn destroy(paths: &Paths) -> Result<()> {
    for path in [router(paths), switch(paths)] {
        while umount2(&path, MntFlags::MNT_DETACH).is_ok() {}
        files::remove(&path)?;
    }
    Ok(())
}

/// Moves this thread into a new namespace that is wired as the machine.
pub fn plug_in(paths: &Paths, state: &State, name: &MachineName) -> Result<()> {
    let (machine, ipv6) = (state.machine(name)?, state.ipv6);
    new_namespace(ipv6)?;
    let (hub, gateway) = if machine.nat { (router(paths), behind_nat(1)) } else { (switch(paths), SWITCH) };
    cable(&hub, &format!("port{}", machine.number))?;
    for address in machine.addresses(ipv6) {
        let (length, via) =
            if address.is_ipv4() { (24, gateway.to_string()) } else { (64, ordinary_v6(1).to_string()) };
        ip(&format!("address add {address}/{length} dev eth0\nroute add default via {via}"))?;
    }
    if !state.is_management_node(name) {
        return Ok(());
    }
    // As in a cloud's network, machines and pods see each other's own addresses.
    let mut routes = pod_ranges(machine.number).into_iter().zip(machine.addresses(ipv6));
    process::isolated(|| {
        enter(&hub).and_then(|()| routes.try_for_each(|(pods, via)| ip(&format!("route replace {pods} via {via}"))))
    })
}

/// Moves this thread, and all that it starts from now on, into a namespace.
pub fn enter(namespace: &Path) -> Result<()> {
    let file = File::open(namespace).with_context(|| format!("cannot open {}", namespace.display()))?;
    setns(file, CloneFlags::CLONE_NEWNET).context("the sandbox's network is gone; run `berth sandbox up`")
}

fn new_namespace(ipv6: bool) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)
        .context("cannot make a network namespace; is this a container without privileges?")?;
    // Under /proc/sys/net a thread sees its own namespace, so none of this reaches the computer.
    let set = |name: &str, value| files::write(Path::new("/proc/sys/net").join(name), value);
    set("ipv4/ip_forward", "1")?;
    // A new namespace copies these from the computer, and they should not differ from one computer to the next.
    set("ipv4/conf/all/rp_filter", "0")?;
    set("ipv4/conf/default/rp_filter", "0")?;
    if ipv6 {
        set("ipv6/conf/all/disable_ipv6", "0")?;
        set("ipv6/conf/all/forwarding", "1")?;
        // Looking for duplicates makes every new address unusable for a second or two.
        set("ipv6/conf/default/accept_dad", "0")?;
    }
    ip("link set lo up")
}

fn bridge(address: &str) -> Result<()> {
    ip(&format!("link add lan type bridge mcast_snooping 0\naddress add {address} dev lan"))?;
    // Without an address of its own, a bridge takes that of a port, and changes it as ports come and go.
    ip("link set lan address 02:77:00:00:00:01 up")?;
    // Where the kernel can, it shows bridged frames to the firewall, which is meant for routed ones only.
    for family in ["iptables", "ip6tables"] {
        let setting = PathBuf::from(format!("/proc/sys/net/bridge/bridge-nf-call-{family}"));
        if setting.exists() {
            files::write(setting, "0")?;
        }
    }
    Ok(())
}

/// Connects this thread's namespace, as `eth0`, to the bridge in `hub`.
fn cable(hub: &Path, port: &str) -> Result<()> {
    let this = format!("/proc/{}/task/{}/ns/net", std::process::id(), nix::unistd::gettid());
    // The same on every boot, as on real hardware, so that what neighbours remember stays true.
    let hardware = port.strip_prefix("port").and_then(|number| number.parse::<u8>().ok()).unwrap_or(2);
    process::isolated(|| {
        enter(hub)?;
        // The kernel clears away the cable of an earlier boot in its own time.
        let _ = ip(&format!("link delete {port}"));
        ip(&format!(
            "link add {port} type veth peer name eth0 address 02:77:00:00:00:{hardware:02x} netns {this}\n\
             link set {port} master lan up"
        ))
    })?;
    ip("link set eth0 up")
}

fn publish(path: &Path) -> Result<()> {
    files::write(path, "")?;
    mount(Some(OWN_NAMESPACE), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("cannot mount a network namespace on {}", path.display()))
}

fn ip(commands: &str) -> Result<()> {
    process::run("ip", system::command("/usr/bin/ip").args(["-batch", "-"]), commands, process::SHORT)
        .context("cannot wire the sandbox's network, which needs the kernel's bridge and veth drivers")
}

fn nft(rules: &str) -> Result<()> {
    process::run("nft", system::command("/usr/sbin/nft").args(["--file", "-"]), rules, process::SHORT)
        .context("cannot set the rules of the sandbox's network, which needs nftables in the kernel")
}

/// These matter only while there is an uplink. Link-local addresses are where clouds serve a computer's credentials.
fn switch_rules() -> String {
    format!(
        r#"table ip switch {{
            chain forward {{
                type filter hook forward priority filter
                ip daddr 169.254.0.0/16 reject
            }}
            chain outbound {{
                type nat hook postrouting priority srcnat
                oifname "{UPLINK_INTERFACE}" masquerade
            }}
        }}
        "#
    )
}

fn router_rules() -> String {
    format!(
        r#"table ip router {{
            chain forward {{
                type filter hook forward priority filter; policy drop
                ct state established,related accept
                iifname "lan" ip daddr {FIRST_MACHINE} tcp dport {GATEWAY_PORT} accept
                iifname "lan" ip daddr {{ {SWITCH}, {PUBLIC} }} tcp dport {{ 53, {REGISTRY_PORT}, {RELEASES_PORT} }} accept
                iifname "lan" ip daddr {SWITCH} udp dport 53 accept
                ip protocol tcp reject with tcp reset
                reject
            }}
            chain outbound {{
                type nat hook postrouting priority srcnat
                oifname "eth0" masquerade
            }}
        }}
        "#
    )
}
