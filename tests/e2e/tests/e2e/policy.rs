//! A TenantPolicy bound, changed and unbound.

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, Tenant, eventually};
use berth_plan::objects::{is_ready, name};
use serde_json::{Value, json};

const LEVEL: &str = "pod-security.kubernetes.io/enforce";

#[test]
fn a_policy_limits_and_overrides_and_leaves_the_spec_alone() -> Result<()> {
    Space::test_with_policies("policy", "strict lax", bind_change_and_unbind)
}

fn bind_change_and_unbind(space: &Space) -> Result<()> {
    let kubectl = &space.kubectl;
    kubectl.run(&format!("label namespace policy rules=yes {LEVEL}=privileged"))?;
    let selector = json!({ "matchLabels": { "rules": "yes" } });
    space.apply("TenantPolicy", "lax", &json!({ "namespaceSelector": selector }))?;
    let strict = json!({
        "namespaceSelector": selector,
        "priority": 1,
        "podSecurity": "Restricted",
        "allowed": { "versions": ["v1.34"], "exposures": ["Gateway"] },
        "limits": { "tenants": 1, "loadBalancers": 0 },
        "resourceQuota": { "hard": { "requests.memory": "100Mi" } },
        "limitRange": { "limits": [{ "type": "Container", "defaultRequest": { "ephemeral-storage": "1Mi" } }] },
        "overrides": { "controlPlane": { "nodeSelector": { "kubernetes.io/hostname": "management" } } },
    });
    space.apply("TenantPolicy", "strict", &strict)?;
    assert_eq!(kubectl.wait_until("tenantpolicy strict", &["Ready"])?["status"]["namespaces"], json!(["policy"]));
    assert_eq!(kubectl.get("namespace policy")?["metadata"]["labels"][LEVEL], "restricted");
    berth_e2e::refusal(kubectl.run("create service loadbalancer web --tcp=80"), "quota");

    space.apply(
        "TenantCluster",
        "demo",
        &json!({ "controlPlane": { "pod": { "nodeSelector": { "disk": "none" } } } }),
    )?;
    let written = kubectl.get("tc demo")?;
    described(space, "demo", "the namespace refuses a pod of the control plane: exceeded quota: strict-policy")?;
    kubectl.patch("tenantpolicy strict", &json!({ "spec": { "resourceQuota": null } }))?;
    let tenant = space.tenant("demo")?;
    described(space, "demo", "spec.controlPlane.pod.nodeSelector the tenant strict")?;
    assert_eq!(tenant.pods("etcd")?[0]["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"], "1Mi");
    assert_eq!(
        kubectl.list("networkpolicies")?.iter().map(name).collect::<Vec<_>>(),
        ["demo-api", "demo-couriers", "demo-etcd", "demo-workers"]
    );

    what_is_forbidden_does_not_start(space)?;
    what_runs_is_reported_and_runs_on(&tenant)?;

    kubectl.run("delete tenantpolicy strict")?;
    assert_eq!(kubectl.get("namespace policy")?["metadata"]["labels"][LEVEL], "privileged");
    kubectl.wait_until_gone("resourcequotas,limitranges")?;
    // The tenant's own selector now holds, and matches no node.
    assert!(tenant.wait_for_fault("UpToDate", "Unschedulable")?.contains("selector"));
    assert_eq!(kubectl.get("tc demo")?["status"]["policy"], json!({ "name": "lax" }));
    kubectl.run("label namespace policy rules-")?;
    eventually(|| {
        ensure!(kubectl.get("tc demo")?["status"]["policy"].is_null());
        Ok(())
    })?;
    let last = kubectl.get("tc demo")?;
    assert_eq!((&last["spec"], &last["metadata"]["generation"]), (&written["spec"], &json!(1)));
    Ok(())
}

fn described(space: &Space, name: &str, words: &str) -> Result<()> {
    eventually(|| {
        let description = space.berth("describe").arg(name).run()?;
        ensure!(description.split_whitespace().collect::<Vec<_>>().join(" ").contains(words), "{description}");
        Ok(())
    })
}

fn what_is_forbidden_does_not_start(space: &Space) -> Result<()> {
    berth_e2e::refusal(
        space.apply("TenantCluster", "second", &json!({ "endpoint": { "type": "NodePort" } })),
        "use Gateway",
    );
    space.apply("TenantCluster", "second", &json!({}))?;
    let message = space.kubectl.wait_for_fault("tc second", "Ready", "Forbidden")?;
    assert!(message.contains("the namespace may have at most 1"), "{message}");
    assert_eq!(space.kubectl.list("secrets,services -l berth.dev/tenant=second")?, [Value::Null; 0]);

    space.apply("WorkerPool", "demo", &json!({ "cluster": "demo" }))?;
    described(space, "demo", "Pod Security level is restricted, and virtual workers need privileged")?;
    space.kubectl.run("delete tc/second workerpool/demo").map(drop)
}

fn what_runs_is_reported_and_runs_on(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.space.kubectl;
    tenant.kubectl.run("create configmap kept")?;
    kubectl.patch(
        "tenantpolicy strict",
        &json!({ "spec": { "allowed": { "versions": ["1.33"] }, "isolation": { "enabled": false } } }),
    )?;
    assert!(tenant.wait_for_fault("Allowed", "Forbidden")?.contains("version v1.34.3 is not allowed"));
    kubectl.wait_until_gone("networkpolicies")?;
    assert!(tenant.pods("control-plane")?.iter().all(is_ready));
    tenant.kubectl.get("configmap kept").map(drop)
}
