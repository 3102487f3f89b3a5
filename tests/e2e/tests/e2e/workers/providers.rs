//! Changing the tunnel's provider under running nodes.

use anyhow::{Result, ensure};
use berth_e2e::{Tenant, eventually, refusal};
use berth_plan::objects::{is_terminating, items, name};
use berth_plan::render::images::KONNECTIVITY_VERSION;
use serde_json::{Value, json};

use super::probes::Probe;
use super::{streams, webhooks};

pub fn wait_for_agents(tenant: &Tenant, count: u32) -> Result<()> {
    eventually(|| {
        let status = tenant.wait_until(&["TunnelReady"])?["status"]["tunnel"].take();
        ensure!(status == json!({ "agents": count, "readyAgents": count }), "the status is {status}");
        Ok(())
    })
}

pub fn konnectivity(tenant: &Tenant, pods: &[Probe]) -> Result<()> {
    is_critical_and_repaired(tenant, "berth-agent")?;
    tenant.space.lab.push_konnectivity()?;
    let settings = json!({ "version": KONNECTIVITY_VERSION, "agent": { "extraArgs": ["--v=2"] } });
    tenant.change(&json!({ "replicas": 2, "tunnel": { "provider": "Konnectivity", "konnectivity": settings } }))?;
    let system = tenant.kubectl.within("kube-system");
    system.run("rollout status daemonset/konnectivity-agent --timeout=5m")?;
    wait_for_agents(tenant, 3)?;
    eventually(|| every_replica_reaches(tenant, pods))?;
    streams::all_kinds(tenant, &pods[0])?;
    pods[0].reach_the_api(&tenant.kubectl)?;
    assert!(system.run("logs daemonset/konnectivity-agent")?.contains("Start serving"));
    webhooks::management_is_out_of_reach(tenant, "no such host")?;
    is_critical_and_repaired(tenant, "konnectivity-agent")?;
    system.wait_until_gone("clusterrole/berth:tunnel clusterrolebinding/berth:tunnel namespace/berth-tunnel")
}

/// Konnectivity's replicas are ready before they have their agents. Through the gateway, all checks might meet the same one.
fn every_replica_reaches(tenant: &Tenant, pods: &[Probe]) -> Result<()> {
    for replica in tenant.pods("control-plane")?.iter().filter(|pod| !is_terminating(pod)) {
        let (_forward, address) = tenant.space.kubectl.forward(name(replica), 6443)?;
        pods.iter().try_for_each(|pod| pod.exec(&tenant.kubectl.through(&address)))?;
    }
    Ok(())
}

/// `pods[0]` is behind NAT, and `pods[2]` on the virtual worker.
pub fn none(tenant: &Tenant, pods: &[Probe]) -> Result<()> {
    let status =
        tenant.change(&json!({ "replicas": 1, "tunnel": { "provider": "None", "konnectivity": null } }))?["status"]
            .take();
    assert!(status["tunnel"].is_null() && items(&status["conditions"]).iter().all(|it| it["type"] != "TunnelReady"));
    let made = "daemonset/konnectivity-agent serviceaccount/konnectivity-agent clusterrolebinding/berth:konnectivity";
    tenant.kubectl.within("kube-system").wait_until_gone(made)?;
    eventually(|| pods[2].exec(&tenant.kubectl))?;
    pods[2].reach_the_api(&tenant.kubectl)?;
    refusal(pods[0].exec(&tenant.kubectl), "dial tcp 192.168.77.");
    webhooks::management_is_reached(tenant)
}

fn is_critical_and_repaired(tenant: &Tenant, name: &str) -> Result<()> {
    let (system, agents) = (tenant.kubectl.within("kube-system"), format!("daemonset/{name}"));
    let spec = || Ok::<Value, anyhow::Error>(system.get(&agents)?["spec"].take());
    let original = spec()?;
    let pod = &original["template"]["spec"];
    assert_eq!(pod["priorityClassName"], "system-node-critical");
    assert_eq!(pod["nodeSelector"], json!({ "kubernetes.io/os": "linux" }));
    assert_eq!(pod["tolerations"], json!([{ "operator": "Exists" }]));
    assert!(pod["containers"][0]["readinessProbe"].is_object() && pod["containers"][0]["livenessProbe"].is_object());

    // With this strategy the edit replaces no pod.
    let strategy = json!({ "type": "OnDelete", "rollingUpdate": null });
    let template = json!({ "spec": { "priorityClassName": null, "hostPID": true } });
    system.patch(
        &format!("{agents} --field-manager=terraform"),
        &json!({ "spec": { "updateStrategy": strategy, "template": template } }),
    )?;
    eventually(|| {
        ensure!(spec()? == original, "{agents} is not repaired");
        Ok(())
    })
}
