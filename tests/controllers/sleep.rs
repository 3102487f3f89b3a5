//! Tenants that start nothing.

use anyhow::Result;
use berth_testkit::{Run, refusal};
use serde_json::json;

use crate::{berth, test};

#[test]
fn a_tenant_that_is_created_asleep_has_no_pod_until_it_is_woken() -> Result<()> {
    test("asleep", |space| {
        let kubectl = &space.kubectl;
        space.apply("TenantCluster", "demo", &json!({ "sleep": { "asleep": true } }))?;
        space.apply("WorkerPool", "demo", &json!({ "cluster": "demo" }))?;
        kubectl.wait_for_fault("tc demo", "Ready", "Asleep")?;
        kubectl.wait_for_fault("workerpool demo", "Ready", "Asleep")?;
        assert_eq!(kubectl.run("get events --field-selector=involvedObject.kind=Pod --output=name")?, "");
        assert_eq!(kubectl.run("get pods --output=name")?, "");

        kubectl.patch("tc demo", &json!({ "spec": { "sleep": null } }))?;
        kubectl.run("wait --for=create pod/demo-etcd-0 --timeout=5m").map(drop)
    })
}

#[test]
fn connect_waits_for_a_tenant_that_somebody_else_has_woken() -> Result<()> {
    test("waking", |space| {
        let kubectl = &space.kubectl;
        space.apply("TenantCluster", "demo", &json!({ "sleep": { "asleep": true } }))?;
        kubectl.wait_for_fault("tc demo", "Ready", "Asleep")?;
        kubectl.patch("tc demo", &json!({ "spec": { "sleep": null } }))?;
        kubectl.run("wait tc demo --for=jsonpath={.status.sleep.state}=Waking --timeout=5m")?;
        // No pod runs here, so it never gets further.
        refusal(berth(kubectl, "connect demo --timeout 20s -- true").run(), "gave up waiting for TenantCluster");
        Ok(())
    })
}
