//! A MachineDeployment and a MachineHealthCheck on the inventory.

use anyhow::{Context, Result, ensure};
use berth_e2e::{Clusterctl, Machine, Run, Space, Tenant, eventually, step};
use berth_plan::objects::{condition, name, text};
use serde_json::{Value, json};

use super::{create, deleting_the_cluster_leaves_nothing, enrol, forget, moving, wait_for_machines};

const HOSTS: [&str; 2] = ["capi-1", "capi-2"];
const VERSION: &str = "v1.34.3";

#[test]
fn soak_a_machine_deployment_takes_hosts_and_gives_them_back() -> Result<()> {
    Space::test("capi-machines", |space| {
        let clusterctl = Clusterctl::init(space)?;
        let (hosts, tenant) = (enrol(space, HOSTS)?, create(space, &clusterctl, "--kubernetes-version v1.34.3")?);
        step("0 to 2", || each_machine_gets_a_host(&tenant))?;
        step("2 to 1", || a_host_is_drained_and_cleaned(&tenant, &hosts))?;
        step("clusterctl move", || moving::a_cluster_leaves_and_returns(&tenant, &clusterctl))?;
        step("a health check", || a_halted_host_is_replaced(space))?;
        deleting_the_cluster_leaves_nothing(space)?;
        hosts.iter().try_for_each(|host| wait_until_clean(space, host))?;
        forget(space, &HOSTS)
    })
}

fn node_of(machine: &Value) -> &str {
    text(&machine["status"]["nodeRef"]["name"])
}

fn wait_until_clean(space: &Space, host: &Machine) -> Result<()> {
    space.kubectl.run(&format!("wait host/{} --for=jsonpath={{.status.phase}}=Free --timeout=5m", host.name))?;
    assert_eq!(host.shell("find /etc/kubernetes /var/lib/kubelet -type f")?, "");
    Ok(())
}

fn each_machine_gets_a_host(tenant: &Tenant) -> Result<()> {
    tenant.space.kubectl.run("scale machinedeployment demo-hosts --replicas=2")?;
    for machine in wait_for_machines(tenant.space, 2, VERSION)? {
        let node = tenant.kubectl.get(&format!("node {}", node_of(&machine)))?;
        assert_eq!(machine["spec"]["providerID"], format!("berth://{}", name(&node)));
        assert_eq!(machine["status"]["addresses"], node["status"]["addresses"]);
    }
    tenant.space.kubectl.wait_until("cluster demo", &["Available"]).map(drop)
}

fn a_host_is_drained_and_cleaned(tenant: &Tenant, hosts: &[Machine]) -> Result<()> {
    let space = tenant.space;
    tenant.serve_web("web", 1)?;
    tenant.kubectl.run("create poddisruptionbudget web --selector=app=web --min-available=1")?;
    let node = tenant.kubectl.list("pods -l app=web")?.remove(0)["spec"]["nodeName"].take();
    let machines = space.kubectl.list("machines")?;
    let leaver = name(machines.iter().find(|it| node == node_of(it)).context("the pod is on no Machine")?);
    space.kubectl.run(&format!("annotate machine {leaver} cluster.x-k8s.io/delete-machine=yes"))?;
    space.kubectl.run("scale machinedeployment demo-hosts --replicas=1")?;
    eventually(|| {
        let deleting =
            condition(&space.kubectl.get(&format!("machine {leaver}"))?, "Deleting").cloned().unwrap_or_default();
        ensure!(deleting["reason"] == "DrainingNode" && text(&deleting["message"]).contains("web"), "{deleting}");
        Ok(())
    })?;
    assert_eq!(space.kubectl.get(&format!("host {}", text(&node)))?["status"]["phase"], "Joined");

    tenant.kubectl.run("delete poddisruptionbudget web")?;
    let stayer = wait_for_machines(space, 1, VERSION)?.remove(0);
    wait_until_clean(space, hosts.iter().find(|host| node == host.name).context("it is no host")?)?;
    tenant.kubectl.run("wait deploy/web --for=condition=Available --timeout=5m")?;
    assert_eq!(tenant.kubectl.run("get nodes --output=name")?, format!("node/{}", node_of(&stayer)));
    Ok(())
}

fn a_halted_host_is_replaced(space: &Space) -> Result<()> {
    let unhealthy = json!([{ "type": "Ready", "status": "Unknown", "timeoutSeconds": 5 }]);
    let selector = json!({ "matchLabels": { "cluster.x-k8s.io/deployment-name": "demo-hosts" } });
    let spec =
        json!({ "clusterName": "demo", "selector": selector, "checks": { "unhealthyNodeConditions": unhealthy } });
    let metadata = json!({ "name": "demo" });
    space.kubectl.apply(&json!({ "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": metadata, "spec": spec }))?;
    let broken = wait_for_machines(space, 1, VERSION)?.remove(0);
    space.lab.bare_berth("sandbox machine halt").arg(node_of(&broken)).run()?;
    space.kubectl.wait_until_gone(&format!("machine {}", name(&broken)))?;
    assert_ne!(node_of(&wait_for_machines(space, 1, VERSION)?[0]), node_of(&broken));
    space.lab.bare_berth("sandbox machine boot").arg(node_of(&broken)).run().map(drop)
}
