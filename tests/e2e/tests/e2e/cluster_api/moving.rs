//! The real `clusterctl move`, to an API server that only stores the objects, and back.
//!
//! So the Cluster loses every status and uid, and its tenant's claim is there when it returns.

use anyhow::Result;
use berth_e2e::{Clusterctl, Kubectl, Run, Tenant, eventually};
use berth_plan::objects::{name, text};
use serde_json::{Value, json};

use super::wait_for_machines;

pub fn a_cluster_leaves_and_returns(tenant: &Tenant, clusterctl: &Clusterctl) -> Result<()> {
    let (space, home) = (tenant.space, &tenant.space.kubectl);
    let away = space.create("away", &json!({}), 0)?.kubectl.within(space.name());
    prepare(home, &away)?;
    tenant.kubectl.run("create secret generic heirloom --from-literal=word=kept")?;
    home.run("annotate bcp demo berth.dev/volumes-follow=true")?;
    home.patch("bcp demo", &json!({ "spec": { "deletion": { "protected": true } } }))?;
    home.wait_until("bcp demo", &["Movable", "UpToDate"])?;
    let host = wait_for_machines(space, 1, "v1.34.3")?.remove(0)["status"]["nodeRef"]["name"].take();
    let lasting = || {
        let binding = home.get(&format!("host {}", text(&host)))?["spec"]["binding"].take();
        let secret = tenant.kubectl.get("secret heirloom")?["data"].take();
        anyhow::Ok([
            binding,
            secret,
            tenant.kubectl.list("pods -l app=web")?.remove(0)["status"]["containerStatuses"].take(),
        ])
    };
    let (before, uid) = (lasting()?, home.get("tc demo")?["metadata"]["uid"].take());
    let relocate = |from: &Kubectl, to: &Kubectl| {
        let mut command = clusterctl.command(&format!("move --namespace {} --kubeconfig", space.name()));
        command.arg(&from.kubeconfig).arg("--to-kubeconfig").arg(&to.kubeconfig).run()
    };

    relocate(home, &away)?;
    home.wait_until_gone("clusters,machines,workerpools,berthmachines")?;
    home.wait_until_gone("secrets,configmaps,pods -l berth.dev/tenant=demo")?;
    assert_eq!(
        home.run(&format!("get hosts -l berth.dev/held-for={} -o name", space.name()))?,
        format!("host.berth.dev/{}", text(&host))
    );
    pass_for_provisioned(&away, &host)?;
    relocate(&away, home)?;

    home.wait_until("cluster demo", &["Available"])?;
    wait_for_machines(space, 1, "v1.34.3")?;
    assert_ne!(home.get("tc demo")?["metadata"]["uid"], uid);
    assert_eq!(eventually(lasting)?, before);
    home.wait_until_gone("hosts -l berth.dev/held-for")?;
    home.patch("bcp demo", &json!({ "spec": { "deletion": null } }))?;
    space.berth("delete away").run().map(drop)
}

/// Gives it the kinds, and the record of providers that clusterctl compares.
fn prepare(home: &Kubectl, away: &Kubectl) -> Result<()> {
    let copy = |mut object: Value| {
        let metadata = object["metadata"].take();
        object["metadata"] =
            json!({ "name": metadata["name"], "namespace": metadata["namespace"], "labels": metadata["labels"] });
        object.get_mut("spec").and_then(Value::as_object_mut).map(|spec| spec.remove("conversion"));
        away.within(metadata["namespace"].as_str().unwrap_or("default"))
            .command("apply --server-side --filename=-")
            .run_with(&object.to_string())
    };
    let inventory = home.get("crd providers.clusterctl.cluster.x-k8s.io")?;
    for definition in home.list("crds -l clusterctl.cluster.x-k8s.io")?.into_iter().chain([inventory]) {
        copy(definition)?;
    }
    away.run("wait crds --all --for=condition=Established --timeout=5m")?;
    for provider in home.list("providers --all-namespaces")? {
        let metadata = json!({ "name": provider["metadata"]["namespace"] });
        copy(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }))?;
        copy(provider)?;
    }
    Ok(())
}

/// No controller runs there, and clusterctl moves nothing that seems to be provisioning.
fn pass_for_provisioned(away: &Kubectl, node: &Value) -> Result<()> {
    let initialized = json!({ "type": "ControlPlaneInitialized", "status": "True", "reason": "Initialized", "message": "", "lastTransitionTime": "2000-01-01T00:00:00Z" });
    let initialization = json!({ "infrastructureProvisioned": true, "controlPlaneInitialized": true });
    let status = json!({ "initialization": initialization, "conditions": [initialized] });
    away.patch("cluster demo --subresource=status", &json!({ "status": status }))?;
    let machine = format!("machine {} --subresource=status", name(&away.list("machines")?[0]));
    away.patch(&machine, &json!({ "status": { "nodeRef": { "name": node } } }))
}
