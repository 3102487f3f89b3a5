//! Berth under the real controllers of Cluster API.

mod machines;
mod moving;
mod topology;

use anyhow::{Result, ensure};
use berth_e2e::{Clusterctl, Machine, Run, Space, Tenant, eventually, refusal, step};
use berth_plan::objects::{merge, text};
use serde_json::{Value, json};

#[test]
fn soak_a_cluster_becomes_available_and_leaves_nothing() -> Result<()> {
    Space::test("capi", |space| {
        let tenant = create(space, &Clusterctl::init(space)?, "--kubernetes-version v1.34.3")?;
        step("the contract", || the_contract_is_kept(&tenant))?;
        step("a pause", || pausing_the_cluster_pauses_the_tenant(&tenant))?;
        step("a new address", || the_cluster_follows_a_new_endpoint(&tenant))?;
        refusal(space.berth("delete demo").run(), "through BerthControlPlane capi/demo");
        deleting_the_cluster_leaves_nothing(space)
    })
}

/// Makes the Cluster `demo` from one of Berth's templates, and waits until it is available.
fn create<'a>(space: &'a Space, clusterctl: &Clusterctl, flags: &str) -> Result<Tenant<'a>> {
    let generate = format!("generate cluster demo --infrastructure berth --target-namespace {} {flags}", space.name());
    // The plain template gets the gateway, at an address that pods reach. The class keeps its default.
    let gateway = space.lab.access.gateway_for_machines;
    let own = json!({ "endpoint": { "address": gateway.ip(), "port": gateway.port() } });
    for mut object in serde_saphyr::from_multiple::<Value>(&clusterctl.command(&generate).run()?)? {
        match text(&object["kind"]) {
            "BerthControlPlane" => merge(&mut object["spec"], own.clone()),
            "Cluster" => object["spec"]["clusterNetwork"] = json!({ "pods": { "cidrBlocks": ["10.220.0.0/16"] } }),
            _ => {}
        }
        // A webhook's Service takes a moment to learn of its pod.
        eventually(|| space.kubectl.apply(&object))?;
    }
    space.kubectl.wait_until("cluster demo", &["Available"])?;
    // Cluster API writes a Cluster's conditions before its spec.
    space.kubectl.run("wait cluster/demo --for=jsonpath={.spec.controlPlaneEndpoint.host} --timeout=5m")?;
    space.tenant("demo")?.seen_from_the_lab()
}

/// Enrols new machines for this namespace alone.
fn enrol<const N: usize>(space: &Space, names: [&str; N]) -> Result<Vec<Machine>> {
    forget(space, &names)?;
    let enrol = |name| {
        let machine = Machine::add(space.lab, name, "")?;
        machine.shell(&space.berth("host enroll-command --approve").run()?).map(|_| machine)
    };
    names.into_iter().map(enrol).collect()
}

fn forget(space: &Space, hosts: &[&str]) -> Result<()> {
    space.kubectl.command("delete hosts --ignore-not-found --timeout=5m").args(hosts).run().map(drop)
}

/// Waits until there are just so many Machines, all ready and of that version.
fn wait_for_machines(space: &Space, count: usize, version: &str) -> Result<Vec<Value>> {
    eventually(|| {
        let machines = space.kubectl.list("machines -l cluster.x-k8s.io/deployment-name")?;
        let is_done =
            |it: &Value| berth_plan::objects::is_ready(it) && it["status"]["nodeInfo"]["kubeletVersion"] == version;
        ensure!(
            machines.len() == count && machines.iter().all(is_done),
            "{}",
            space.kubectl.run("get machines,berthmachines")?
        );
        Ok(machines)
    })
}

fn the_contract_is_kept(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.space.kubectl;
    let (own, cluster) = (tenant.wait_until(&["UpToDate"])?["status"].take(), kubectl.get("cluster demo")?);
    let endpoint = &cluster["spec"]["controlPlaneEndpoint"];
    assert_eq!(own["nodes"]["address"], format!("{}:{}", text(&endpoint["host"]), endpoint["port"]));
    assert_eq!(own["record"]["podCIDRs"], json!(["10.220.0.0/16"]));

    kubectl.run("scale bcp demo --replicas=2")?;
    eventually(|| {
        let counters = kubectl.get("cluster demo")?["status"]["controlPlane"].take();
        let names = ["desiredReplicas", "replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"];
        ensure!(names.iter().all(|name| counters[name] == 2), "{counters}");
        Ok(())
    })?;
    let status = kubectl.wait_until("bcp demo", &["Available", "UpToDate"])?["status"].take();
    assert_eq!(status["versions"], json!([{ "version": "v1.34.3", "replicas": 2 }]));
    assert_eq!([&status["version"], &status["externalManagedControlPlane"]], [&json!("v1.34.3"), &json!(true)]);
    assert_eq!(kubectl.list(&format!("pods -l {}", text(&status["selector"])))?.len(), 2);
    refusal(kubectl.patch("bcp demo", &json!({ "spec": { "version": "v1.36.0" } })), "cannot skip a minor");
    refusal(kubectl.patch("bcp demo", &json!({ "spec": { "network": { "domain": "other" } } })), "cannot be changed");
    Ok(())
}

fn pausing_the_cluster_pauses_the_tenant(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.space.kubectl;
    kubectl.patch("cluster demo", &json!({ "spec": { "paused": true } }))?;
    kubectl.wait_until("bcp demo", &["Paused"])?;
    kubectl.run("scale bcp demo --replicas=1")?;
    kubectl.wait_until("bcp demo", &["Paused"])?;
    let held = tenant.wait_until(&["Paused"])?;
    assert_eq!(kubectl.get("deploy demo-api")?["spec"]["replicas"], 2);
    assert_eq!(held["metadata"]["annotations"]["clusterctl.cluster.x-k8s.io/block-move"], "true");
    kubectl.wait_for_fault("bcp demo", "Movable", "DataOnVolumes")?;
    kubectl.patch("cluster demo", &json!({ "spec": { "paused": false } }))?;
    kubectl.run("wait deploy/demo-api --for=jsonpath={.spec.replicas}=1 --timeout=5m").map(drop)
}

fn the_cluster_follows_a_new_endpoint(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.space.kubectl;
    kubectl.patch("bcp demo", &json!({ "spec": { "endpoint": { "type": "NodePort", "port": 31977 } } }))?;
    kubectl.run("wait cluster/demo --for=jsonpath={.spec.controlPlaneEndpoint.port}=31977 --timeout=5m").map(drop)
}

fn deleting_the_cluster_leaves_nothing(space: &Space) -> Result<()> {
    space.kubectl.run("delete cluster demo --timeout=5m")?;
    let made = "machines,berthmachines,berthcontrolplanes,berthclusters,tc,workerpools,all,pvc,secrets,networkpolicies";
    space.kubectl.wait_until_gone(made)?;
    space.kubectl.wait_until_gone("configmaps --field-selector=metadata.name!=kube-root-ca.crt")
}
