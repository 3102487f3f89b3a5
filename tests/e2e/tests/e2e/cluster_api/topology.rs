//! A Cluster from a ClusterClass, and a worker from the kubeadm bootstrap provider.

use anyhow::Result;
use berth_e2e::{Clusterctl, Machine, Space, Tenant, eventually, step};
use berth_plan::objects::{items, text};
use berth_plan::render::secret;
use serde_json::{Value, json};

use super::{create, deleting_the_cluster_leaves_nothing, enrol, forget, wait_for_machines};

const HOST: &str = "capi-3";

#[test]
fn soak_a_cluster_class_is_upgraded_and_kubeadm_joins_it() -> Result<()> {
    Space::test("capi-topology", |space| {
        let (clusterctl, _host) = (Clusterctl::init(space)?, enrol(space, [HOST])?);
        let tenant =
            create(space, &clusterctl, "--flavor topology --kubernetes-version v1.33.4 --worker-machine-count 1")?;
        wait_for_machines(space, 1, "v1.33.4")?;
        step("an upgrade", || {
            space.kubectl.patch("cluster demo", &json!({ "spec": { "topology": { "version": "v1.34.3" } } }))?;
            tenant.wait_for_status("/version", "v1.34.3")?;
            wait_for_machines(space, 1, "v1.34.3")?;
            space.kubectl.wait_until("cluster demo", &["Available", "TopologyReconciled"]).map(drop)
        })?;
        step("kubeadm", || the_bootstrap_providers_configuration_joins_a_plain_machine(&tenant))?;
        deleting_the_cluster_leaves_nothing(space)?;
        forget(space, &[HOST])
    })
}

/// The test is the infrastructure provider and cloud-init. The Machine's BerthMachine takes no host, on which Berth would
/// leave its command out.
fn the_bootstrap_providers_configuration_joins_a_plain_machine(tenant: &Tenant) -> Result<()> {
    let (space, metadata) = (tenant.space, json!({ "name": "plain" }));
    let config = json!({ "preKubeadmCommands": ["touch /root/prepared"] });
    let reference = |group, kind| json!({ "apiGroup": group, "kind": kind, "name": "plain" });
    let machine = json!({
        "clusterName": "demo",
        "version": "v1.34.3",
        "bootstrap": { "configRef": reference("bootstrap.cluster.x-k8s.io", "KubeadmConfig") },
        "infrastructureRef": reference("berth.dev", "BerthMachine"),
    });
    space.apply("BerthMachine", "plain", &json!({}))?;
    for (group, kind, spec) in [("bootstrap.cluster", "KubeadmConfig", config), ("cluster", "Machine", machine)] {
        space.kubectl.apply(&json!({ "apiVersion": format!("{group}.x-k8s.io/v1beta2"), "kind": kind, "metadata": metadata, "spec": spec }))?;
    }
    let (plain, data) = (Machine::add(space.lab, "capi-plain", "")?, eventually(|| space.kubectl.get("secret plain"))?);
    let user_data: Value = serde_saphyr::from_str(&secret::read(&data, "value").unwrap_or_default())?;
    plain.shell("mkdir -p /run/kubeadm /run/cluster-api")?;
    for file in items(&user_data["write_files"]) {
        plain.write(text(&file["path"]), text(&file["content"]))?;
    }
    for command in items(&user_data["runcmd"]) {
        plain.shell(text(command))?;
    }
    tenant.kubectl.wait_until("node capi-plain", &["Ready"])?;
    assert!(
        space
            .kubectl
            .wait_for_fault("berthmachine plain", "Ready", "BootstrapUnsupported")?
            .contains("preKubeadmCommands")
    );
    assert_eq!(space.kubectl.run("get workerpool plain --ignore-not-found")?, "");
    Ok(())
}
