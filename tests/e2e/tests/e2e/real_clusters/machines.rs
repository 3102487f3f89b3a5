//! A host with a firewall, Docker's rules and Docker's containerd, which a tenant gives another pod network.

use anyhow::{Result, ensure};
use berth_e2e::{Machine, Run, Space, eventually, step};
use berth_plan::objects::{name, text};
use serde_json::json;

const HOST: &str = "guarded-host";

#[test]
fn soak_a_host_is_checked_before_it_joins_and_rebooted_after_another_pod_network() -> Result<()> {
    Space::test("host-checks", |space| {
        space.kubectl.run(&format!("delete host {HOST} --ignore-not-found --timeout=5m"))?;
        let (tenant, machine) = (space.create("demo", &json!({}), 1)?, Machine::add(space.lab, HOST, "")?);
        let fails_with = |words: &str| {
            eventually(|| {
                let message = space.kubectl.wait_for_fault(&format!("host {HOST}"), "Healthy", "CheckFailed")?;
                ensure!(message.contains(words), "{message}");
                Ok(())
            })
        };
        machine.shell(
            "iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
             iptables -P INPUT DROP; iptables -P FORWARD DROP
             cp /etc/containerd/config.toml /root; mv /opt/cni/bin/ptp /root
             printf 'version = 2\\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]' >/etc/containerd/config.toml; systemctl restart containerd",
        )?;
        machine.shell(&space.berth("host enroll-command --approve").run()?)?;
        step("the checks", || {
            fails_with("with its CRI plugin on")?;
            fails_with("drops TCP to 198.19.255.254")?;
            machine.shell(
                "cp /root/config.toml /etc/containerd; systemctl restart containerd
                 iptables -A INPUT -p tcp -d 198.19.255.254 -j ACCEPT
                 iptables -A INPUT -p udp --dport 8473 -j ACCEPT; iptables -A INPUT -p tcp --dport 10250 -j ACCEPT",
            )?;
            space.kubectl.wait_until(&format!("host {HOST}"), &["Healthy"])?;
            space.apply("WorkerPool", "metal", &json!({ "cluster": "demo", "hosts": {} }))?;
            eventually(|| {
                let message = space.kubectl.wait_for_fault("workerpool metal", "Ready", "TooFewHosts")?;
                ensure!(message.contains("1 without the CNI plugins ptp"), "{message}");
                Ok(())
            })?;
            machine.shell("mv /root/ptp /opt/cni/bin")?;
            space.kubectl.wait_until("workerpool metal", &["Ready"]).map(drop)
        })?;
        step("pods behind the firewall", || {
            tenant.serve_web("web", 2)?;
            let pods = tenant.kubectl.list("pods -l app=web")?;
            assert_ne!(pods[0]["spec"]["nodeName"], pods[1]["spec"]["nodeName"]);
            for (pod, other) in pods.iter().zip(pods.iter().rev()) {
                let script = format!(
                    "nslookup web.default.svc.cluster.local >/dev/null && wget -qO- -T 3 {}:8080",
                    text(&other["status"]["podIP"])
                );
                assert_eq!(eventually(|| tenant.kubectl.shell(name(pod), &script))?, name(other));
            }
            Ok(())
        })?;
        step("a release", || {
            let boot = || machine.shell("cat /proc/sys/kernel/random/boot_id");
            let before = boot()?;
            machine.shell("echo {} >/etc/cni/net.d/99-other.conflist")?;
            space.kubectl.run("delete workerpool metal --timeout=5m")?;
            space.kubectl.run(&format!("wait host/{HOST} --for=jsonpath={{.status.phase}}=Free --timeout=5m"))?;
            ensure!(boot()? != before, "it was not rebooted");
            Ok(())
        })?;
        space.kubectl.run(&format!("delete host {HOST} --timeout=5m")).map(drop)
    })
}
