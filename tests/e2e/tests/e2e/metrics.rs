//! Upstream's metrics-server in a tenant.

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Kubectl, Run, Space, eventually, step};
use serde_json::json;

fn has_replicas(kubectl: &Kubectl, count: i32) -> Result<()> {
    eventually(|| {
        let found = kubectl.get("deployment busy")?["status"].take();
        ensure!(found["replicas"] == count && found["readyReplicas"] == count, "{found}");
        Ok(())
    })
}

#[test]
fn soak_an_autoscaler_scales_up_and_down() -> Result<()> {
    Space::test("metrics", |space| {
        let tenant = space.create(
            "demo",
            &json!({ "addons": { "metrics": { "image": space.lab.push_metrics_server()? } } }),
            0,
        )?;
        let kubectl = &tenant.kubectl;
        assert!(kubectl.list("deployments,pods -A -l k8s-app=berth-metrics-server")?.is_empty());
        space.berth("scale demo --workers 1").run()?;
        let script = "trap exit TERM; while :; do test -e /tmp/load && dd if=/dev/zero of=/dev/null count=500000; sleep 0.5; done";
        let container = json!({ "name": "main", "image": BUSYBOX, "command": ["sh", "-c", script], "resources": { "requests": { "cpu": "20m" } } });
        let labels = json!({ "app": "busy" });
        let spec = json!({ "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": { "containers": [container] } } });
        kubectl.apply(
            &json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": "busy" }, "spec": spec }),
        )?;
        has_replicas(kubectl, 1)?;
        let pod = kubectl.run("get pods --output=name")?;
        kubectl.run("autoscale deployment busy --max=2 --cpu=100%")?;
        kubectl.patch(
            "hpa busy",
            &json!({ "spec": { "behavior": { "scaleDown": { "stabilizationWindowSeconds": 0 } } } }),
        )?;
        step("up", || {
            kubectl.shell(&pod, "touch /tmp/load")?;
            assert!(eventually(|| kubectl.run("top nodes"))?.contains("demo-worker-0"));
            has_replicas(kubectl, 2)
        })?;
        step("down", || kubectl.shell(&pod, "rm /tmp/load").and_then(|_| has_replicas(kubectl, 1)))?;
        step("after sleep", || {
            space.berth("sleep demo").run().and_then(|_| space.berth("connect demo -- kubectl get nodes").run())?;
            eventually(|| kubectl.run("top node demo-worker-0")).map(drop)
        })?;
        step("with no node, no namespace waits for it", || {
            space.berth("scale demo --workers 0").run()?;
            kubectl.wait_until_gone("apiservice v1beta1.metrics.k8s.io")?;
            kubectl
                .run("create namespace brief")
                .and_then(|_| kubectl.run("delete namespace brief --timeout=2m"))
                .map(drop)
        })
    })
}
