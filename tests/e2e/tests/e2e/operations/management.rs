//! A plain kubeadm cluster, with a control-plane node and a worker, under the Berth that runs on it.

use anyhow::{Result, ensure};
use berth_e2e::{Lab, Machine, Run, eventually, refusal, step};
use berth_plan::objects::text;
use berth_sandbox::Version;
use serde_json::json;

#[test]
fn soak_the_management_cluster_is_upgraded_renewed_and_rebooted() -> Result<()> {
    Lab::apart(Version::V1_33, |lab| {
        let _worker = join_worker(lab)?;
        let operate = |words: &str| {
            let outcome = lab
                .bare_berth(&format!("--sandbox --timeout=5m operation create {words} --management --no-wait"))
                .run();
            let name = words.split(' ').next().unwrap_or_default();
            outcome.and_then(|_| wait_for_end(lab, name))
        };
        let facts = |path: &str| lab.kubectl.run(&format!("get nodes --output=jsonpath={{..{path}}}"));

        step("refusals", || {
            refusal(operate("far --upgrade 1.35.0"), "skips a minor");
            refusal(
                operate("ahead --upgrade 1.34.3 --selector kubernetes.io/hostname=worker"),
                "newer than the control plane",
            );
            Ok(())
        })?;
        step("1.33 to 1.34", || {
            operate("spring --upgrade 1.34.3")?;
            assert_eq!(facts("kubeletVersion")?, "v1.34.3 v1.34.3");
            assert!(lab.kubectl.run("version")?.contains("Server Version: v1.34.3"));
            assert!(lab.shell("worker", "kubectl version --client")?.contains("v1.34.3"));
            Ok(())
        })?;
        step("renewal", || {
            let before = served(lab)?;
            operate("fresh --renew-certificates")?;
            ensure!(before.iter().zip(served(lab)?).all(|(old, new)| *old != new), "{before:?} is still served");
            Ok(())
        })?;
        step("a reboot", || {
            let before = facts("bootID")?;
            operate("again --reboot")?;
            let after = facts("bootID")?;
            assert!(before.split(' ').all(|old| !after.contains(old)), "{before} became {after}");
            assert_eq!(facts("unschedulable")?, "");
            Ok(())
        })?;
        lab.kubectl.within("berth-system").wait_until_gone("pods,roles --selector=berth.dev/set=task.again")?;
        // Volumes are made on the first machine.
        lab.kubectl.run("cordon worker")?;
        lab.berth("create demo").run().map(drop)
    })
}

/// The sandbox has a pod network only for its first machine, so this one gets its own, with routes between the two.
fn join_worker(lab: &'static Lab) -> Result<Machine> {
    let worker = Machine::add(lab, "worker", "--version 1.33")?;
    let addresses = json!({ "type": "host-local", "dataDir": "/run/cni-leases", "subnet": "10.244.1.0/24", "routes": [{ "dst": "0.0.0.0/0" }] });
    let network = json!({ "cniVersion": "1.0.0", "name": "worker", "plugins": [{ "type": "ptp", "ipam": addresses }] });
    worker.write("/etc/cni/net.d/10-worker.conflist", &network.to_string())?;
    worker.shell(&lab.shell("management", "kubeadm token create --print-join-command")?)?;
    lab.kubectl.run("wait node/worker --for=condition=Ready --timeout=5m")?;
    for (machine, range, other) in
        [("worker", "10.244.0.0/24", "management"), ("management", "10.244.1.0/24", "worker")]
    {
        let node = lab.kubectl.get(&format!("node {other}"))?;
        let route =
            format!("/usr/bin/ip route replace {range} via {}", text(&node["status"]["addresses"][0]["address"]));
        let unit = format!("[Service]\\nExecStartPre={route}\\n");
        let directory = "/etc/systemd/system/kubelet.service.d";
        lab.shell(
            machine,
            &format!("{route}; mkdir -p {directory}; printf '{unit}' >{directory}/route.conf; systemctl daemon-reload"),
        )?;
    }
    Ok(worker)
}

/// With kubectl, since the API and Berth itself are away in between.
fn wait_for_end(lab: &Lab, name: &str) -> Result<()> {
    let status = berth_e2e::eventually_within(berth_e2e::PATIENCE * 4, || {
        let status = lab.kubectl.within("berth-system").get(&format!("operation {name}"))?["status"].take();
        ensure!(["Succeeded", "Failed", "Refused"].contains(&text(&status["phase"])), "{status}");
        Ok(status)
    })?;
    ensure!(status["phase"] == "Succeeded", "{status}");
    Ok(())
}

/// The certificates of the API server and of etcd, as a client sees them.
fn served(lab: &Lab) -> Result<Vec<String>> {
    let own =
        "--cert /etc/kubernetes/pki/apiserver-etcd-client.crt --key /etc/kubernetes/pki/apiserver-etcd-client.key";
    let of = |port| {
        format!("curl -sk {own} -o /dev/null -w '%{{certs}}' https://127.0.0.1:{port}/version | grep -m1 '^Serial'")
    };
    [6443, 2379].into_iter().map(|port| eventually(|| lab.shell("management", &of(port)))).collect()
}
