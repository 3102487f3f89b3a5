//! Addons as they come, configured, and turned off.

use anyhow::{Result, ensure};
use berth_api::roles::POD_ADDRESS_DIRECTORY;
use berth_e2e::{BUSYBOX, Run, Space, Tenant, eventually};
use serde_json::json;

use super::put;
use super::{manifests, step};

const COREFILE: &str = ".:53 {\n health\n ready\n hosts /dev/null {\n  10.77.0.123 chosen.test\n }\n}\n";
/// The agents carry the tunnel, so exec fails while new settings replace them.
const AGENTS_REPLACED: &str = "rollout status daemonset/berth-agent --timeout=3m";

#[test]
fn addons_are_configured_and_turned_off() -> Result<()> {
    Space::test("addons", |space| {
        space.berth("create demo --workers 1 --no-wait").run()?;
        let tenant = space.tenant("demo")?;
        let provider = tenant.kubectl.within("kube-system").get("configmap berth-provider")?["data"].take();
        assert_eq!(provider, json!({ "provider": "berth", "name": "demo", "namespace": "addons" }));
        step("manifests are applied", || manifests::are_applied(&tenant))?;
        step("bad documents are named", || manifests::faults_are_named(&tenant))?;
        step("dropped objects are pruned", || manifests::are_pruned(&tenant))?;
        space.kubectl.wait_until("workerpool demo", &["Ready"])?;
        step("addons are configured", || configure(&tenant))?;
        step("addons are turned off", || turn_off(&tenant))
    })
}

fn configure(tenant: &Tenant) -> Result<()> {
    let (kubectl, system) = (&tenant.kubectl, tenant.kubectl.within("kube-system"));
    tenant.change(&json!({ "addons": {
        "coreDNS": { "replicas": 1, "corefile": COREFILE },
        "kubeProxy": { "extraArgs": ["--metrics-bind-address=127.0.0.1:10999"] },
        "podNetwork": { "mtu": 1300, "port": 8475 },
    } }))?;
    run_on_the_node(tenant)?;
    system.wait_until_gone("daemonset coredns")?;
    system.run(AGENTS_REPLACED)?;
    let on_node = |script| eventually(|| kubectl.shell("node", script));
    assert_eq!(on_node("wget -qO- -T5 http://127.0.0.1:10999/proxyMode")?, "iptables");
    on_node("grep 1300 /cni/10-berth.conflist && netstat -uln | grep :8475")?;
    run_pod(tenant, "configured")?;
    assert_eq!(kubectl.shell("configured", "cat /sys/class/net/eth0/mtu")?, "1300");
    eventually(|| kubectl.shell("configured", "nslookup -type=a chosen.test. | grep 10.77.0.123")).map(drop)
}

fn turn_off(tenant: &Tenant) -> Result<()> {
    let (kubectl, system) = (&tenant.kubectl, tenant.kubectl.within("kube-system"));
    let off = json!({ "enabled": false });
    tenant.change(&json!({ "addons": { "coreDNS": off, "kubeProxy": off, "podNetwork": off } }))?;
    system.wait_until_gone("deployment/coredns service/kube-dns configmap/coredns daemonset/kube-proxy")?;
    // The agent keeps only the rights that it needs to close Berth's node ports.
    let readable = kubectl.run("get clusterrole/berth:agent --output=jsonpath={.rules[*].resources[*]}")?;
    assert_eq!(readable, "nodes services");
    system.run(AGENTS_REPLACED)?;
    eventually(|| {
        let left = kubectl.shell("node", "ls /cni; ip -o link | grep -o berth.vxlan || true")?;
        ensure!(left.is_empty(), "the node still has {left}");
        Ok(())
    })?;

    // The user's own, with the names that Berth used.
    system.run("create configmap coredns --from-literal=Corefile=mine")?;
    let plugin = json!({ "type": "ptp", "ipam": { "type": "host-local", "subnet": "10.222.0.0/24" } });
    let network = json!({ "cniVersion": "1.0.0", "name": "own", "plugins": [plugin] });
    kubectl.command("exec -i node -- tee /cni/20-own.conflist").run_with(&network.to_string())?;
    run_pod(tenant, "own-network")?;
    assert!(kubectl.shell("own-network", "hostname -i")?.starts_with("10.222.0."));
    tenant.change(&json!({ "addons": { "coreDNS": { "replicas": 2 } } }))?;
    assert_eq!(system.get("configmap coredns")?["data"]["Corefile"], "mine");

    tenant.edit(&json!({ "addons": { "coreDNS": null } }))?;
    assert!(tenant.wait_for_fault("AddonsApplied", "NameInUse")?.contains("coredns"));
    assert_eq!(system.get("configmap coredns")?["data"]["Corefile"], "mine");
    Ok(())
}

fn run_pod(tenant: &Tenant, name: &str) -> Result<()> {
    tenant.kubectl.run(&format!("run {name} --image={BUSYBOX} -- sleep 1d"))?;
    eventually(|| tenant.kubectl.shell(name, "true")).map(drop)
}

/// A pod named `node`, on the node's network and with its CNI settings at `/cni`.
fn run_on_the_node(tenant: &Tenant) -> Result<()> {
    let mounts =
        json!([{ "name": "cni", "mountPath": "/cni" }, { "name": "linked", "mountPath": POD_ADDRESS_DIRECTORY }]);
    let spec = json!({
        "hostNetwork": true,
        "containers": [{ "name": "node", "image": BUSYBOX, "command": ["sleep", "1d"], "volumeMounts": mounts }],
        "volumes": [{ "name": "cni", "hostPath": { "path": "/etc/cni/net.d" } }, { "name": "linked", "hostPath": { "path": POD_ADDRESS_DIRECTORY } }],
    });
    put(&tenant.kubectl, &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "node" }, "spec": spec }))
}
