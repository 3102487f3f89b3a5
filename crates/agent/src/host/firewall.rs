//! Tries what every pod must do, before the machine has any: dial the API's address on the machine itself.
//!
//! A trial judges any firewall, whichever program keeps its rules.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_api::roles::{LOCAL_API_V4, port};
use nix::sched::{CloneFlags, unshare};

/// Named as pods' links are, which a firewall may trust.
const LINK: &str = "veth-berth";
const POD: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 253);
const PATIENCE: Duration = Duration::from_secs(2);

/// Blocks the thread. The link goes with the trial's network namespace, however this ends.
pub fn blocks_pods() -> Result<bool> {
    let (machine, api) = (nix::unistd::gettid(), SocketAddr::from((LOCAL_API_V4, port::LOCAL_API[0])));
    let ((linked, is_linked), (listening, is_listening)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    let pod = std::thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        ip(&format!("link add eth0 up type veth peer name {LINK} netns {machine}"))?;
        ip(&format!("address add {POD} peer {LOCAL_API_V4} dev eth0"))?;
        linked.send(())?;
        is_listening.recv()?;
        let answer = TcpStream::connect_timeout(&api, PATIENCE);
        ip("link delete eth0").map(|()| answer.is_err())
    });
    let listener = is_linked.recv().map_err(Into::into).and_then(|()| {
        ip(&format!("address add {LOCAL_API_V4} peer {POD} dev {LINK}"))?;
        ip(&format!("link set {LINK} up"))?;
        let listener = TcpListener::bind(api)?;
        listening.send(())?;
        anyhow::Ok(listener)
    });
    drop(listening);
    let outcome = pod.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    listener.and(outcome)
}

fn ip(words: &str) -> Result<()> {
    let output = Command::new("ip").args(words.split(' ')).output()?;
    ensure!(output.status.success(), "ip {words}: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::test_machine::Machine;

    #[test]
    fn a_firewall_that_drops_by_default_is_found_until_it_has_the_rule() {
        let machine = Machine::new("a");
        let blocks = || machine.run(|_| blocks_pods()).unwrap();
        assert!(!blocks());
        machine.program("iptables-nft", "-P INPUT DROP");
        assert!(blocks());
        machine.program("iptables-nft", "-A INPUT -p tcp -d 198.19.255.254 --dport 6443 -j ACCEPT");
        assert!(!blocks());
        assert!(!machine.ip("address").contains(LINK));
    }
}
