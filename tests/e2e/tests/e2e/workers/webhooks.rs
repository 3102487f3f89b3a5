//! What the API server dials besides kubelets.

use anyhow::{Result, ensure};
use berth_e2e::{Run, Tenant, eventually, refusal};
use berth_plan::objects::merged;
use berth_plan::render::secret::encode;
use serde_json::{Value, json};

use super::probes::{Probe, Probes};
use super::put;

pub fn served_from_pods(tenant: &Tenant, probes: &Probes) -> Result<()> {
    let (kubectl, service) = (&tenant.kubectl, json!({ "namespace": "default", "name": "probe" }));
    register(tenant, "pods", probes, json!({ "service": service }))?;
    // The API server picks a pod at random, and only the agent of that pod's node reaches them all.
    let mut silent: Vec<_> =
        kubectl.run("get pods -l app=probe -o name")?.lines().map(|it| it.replace("pod/", "")).collect();
    eventually(|| {
        let answer = format!("{:#}", call(tenant, "pods").expect_err("the webhook denies everything"));
        assert!(answer.contains("denied by probe-"), "{answer}");
        silent.retain(|pod| !answer.contains(pod));
        ensure!(silent.is_empty(), "{silent:?} have not been called");
        Ok(())
    })?;

    put(
        kubectl,
        &json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": { "name": "v1.probe.test" },
            "spec": {
                "group": "probe.test",
                "version": "v1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": service,
                "caBundle": encode(&probes.ca),
            },
        }),
    )?;
    let answer = eventually(|| kubectl.run("get --raw /apis/probe.test/v1"))?;
    assert!(answer.contains(r#""servedBy":"probe-"#), "{answer}");
    kubectl.run("delete apiservice v1.probe.test").map(drop)
}

/// By a name that only pods of the management cluster resolve, the control plane's among them.
pub fn aim_at_management(tenant: &Tenant, probes: &Probes) -> Result<()> {
    Probe::on(&tenant.space.kubectl, "management")?;
    register(tenant, "management", probes, json!({ "url": format!("https://probe.{}.svc/", tenant.space.name()) }))
}

pub fn management_is_out_of_reach(tenant: &Tenant, cause: &str) -> Result<()> {
    // Agents take turns, so each is asked.
    for _ in 0..6 {
        refusal(call(tenant, "management"), cause);
    }
    assert_eq!(tenant.space.kubectl.run("logs daemonset/probe")?, "started on management");
    Ok(())
}

/// Shows that the check above can fail.
pub fn management_is_reached(tenant: &Tenant) -> Result<()> {
    refusal(call(tenant, "management"), "denied by probe-");
    assert!(tenant.space.kubectl.run("logs daemonset/probe")?.contains("a connection from"));
    Ok(())
}

/// Makes a request that only this webhook is asked about.
pub fn call(tenant: &Tenant, hook: &str) -> Result<String> {
    let object = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "judged", "labels": { "hook": hook } } });
    tenant.kubectl.command("create --dry-run=server --validate=false --filename=-").run_with(&object.to_string())
}

/// Returns once the webhook is in force.
fn register(tenant: &Tenant, hook: &str, probes: &Probes, target: Value) -> Result<()> {
    put(
        &tenant.kubectl,
        &json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": { "name": hook },
            "webhooks": [{
                "name": format!("{hook}.probe.test"),
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": 30,
                "objectSelector": { "matchLabels": { "hook": hook } },
                "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"] }],
                "clientConfig": merged(target, json!({ "caBundle": encode(&probes.ca) })),
            }],
        }),
    )?;
    eventually(|| {
        ensure!(call(tenant, hook).is_err(), "the webhook is not in force");
        Ok(())
    })
}
