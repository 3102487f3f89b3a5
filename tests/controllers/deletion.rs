//! What the status says while a deletion is held up.

use anyhow::Result;
use serde_json::json;

use crate::test;

#[test]
fn a_deletion_names_the_pod_that_holds_it_up_and_reports_no_part_as_ready() -> Result<()> {
    test("deletion", |space| {
        let kubectl = &space.kubectl;
        space.apply("TenantCluster", "demo", &json!({}))?;
        space.apply("WorkerPool", "demo", &json!({ "cluster": "demo" }))?;
        kubectl.wait_until("tc demo", &["EndpointReady"])?;
        kubectl.run("wait --for=create pod/demo-worker-0 --timeout=5m")?;
        kubectl.patch("pod demo-worker-0", &json!({ "metadata": { "finalizers": ["test.berth.dev/held"] } }))?;

        kubectl.run("delete tc demo --wait=false")?;
        let message = kubectl.wait_for_fault("workerpool demo", "Ready", "Deleting")?;
        assert_eq!(message, "Pod deletion/demo-worker-0 is still there");
        for part in ["EndpointReady", "ControlPlaneReady", "StorageReady"] {
            kubectl.wait_for_fault("tc demo", part, "Deleting")?;
        }

        kubectl.patch("pod demo-worker-0", &json!({ "metadata": { "finalizers": null } }))?;
        kubectl.wait_until_gone("tc/demo workerpool/demo")
    })
}
