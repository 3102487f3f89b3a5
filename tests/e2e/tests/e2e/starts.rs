//! A tenant with a mistyped storage class, and one that must not fall asleep.

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Run, Space, eventually, refusal, step};
use serde_json::json;

#[test]
fn a_tenant_starts_when_its_storage_class_is_corrected() -> Result<()> {
    Space::test("starts", |space| {
        let kubectl = &space.kubectl;
        let class = |name: Option<&str>| json!({ "storage": { "etcd": { "volume": { "claim": { "storageClassName": name } } } } });
        let volumes =
            |name: Option<&str>| json!({ "spec": { "virtual": { "volumes": { "storageClassName": name } } } });
        space.apply("TenantCluster", "demo", &class(Some("mistyped")))?;
        space.apply(
            "WorkerPool",
            "demo",
            &json!({ "cluster": "demo", "virtual": volumes(Some("mistyped"))["spec"]["virtual"] }),
        )?;
        step("its programs wait for etcd", || {
            eventually(|| {
                let log = kubectl.run("logs deployment/demo-api --container=kube-scheduler")?;
                ensure!(log.contains("kube-scheduler has not started yet"), "{log}");
                Ok(())
            })
        })?;
        step("the classes are corrected", || {
            eventually(|| kubectl.get("pod/demo-etcd-0 pvc/volumes-demo-worker-0"))?;
            kubectl.patch("tc demo", &json!({ "spec": class(None) }))?;
            kubectl.patch("workerpool demo", &volumes(None))?;
            kubectl.wait_until("workerpool demo", &["Ready", "UpToDate"])?;
            let tenant = space.tenant("demo")?;
            tenant.wait_until(&["Ready", "UpToDate"])?;
            let restarts = "get pods -l app.kubernetes.io/component=control-plane -o=jsonpath={..restartCount}";
            assert_eq!(kubectl.run(restarts)?, "0 0 0 0 0");
            refusal(tenant.edit(&class(Some("other"))), "cannot be changed once the claim is bound");
            refusal(kubectl.patch("workerpool demo", &volumes(Some("other"))), "once a worker's claim is bound");
            Ok(())
        })?;
        step("an upgrade that is stuck shows in lists", || {
            kubectl.patch("tc demo", &json!({ "spec": { "version": "v1.34.999" } }))?;
            kubectl.wait_for_fault("tc demo", "UpToDate", "ImageNotPulled")?;
            for table in [space.berth("list").run()?, kubectl.run("get tc")?] {
                assert!(table.contains("ImageNotPulled"), "{table}");
            }
            Ok(())
        })
    })
}

#[test]
fn soak_no_tenant_falls_asleep_while_a_gateway_is_silent() -> Result<()> {
    Space::test_alone("silence", |space| {
        let own = space.kubectl.within("berth-system");
        let tenant = space.create("demo", &json!({}), 0)?;
        // It is never ready, so it is sent no connection.
        let container = json!({ "name": "silent", "image": BUSYBOX, "command": ["sleep", "1h"], "readinessProbe": { "exec": { "command": ["false"] } } });
        let metadata = json!({ "name": "silent", "labels": { "app.kubernetes.io/name": "berth", "app.kubernetes.io/component": "gateway" } });
        own.apply(
            &json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": { "containers": [container] } }),
        )?;
        tenant.edit(&json!({ "sleep": { "afterIdle": "15s" } }))?;
        let outcome = tenant.wait_for_status("/sleep/keptAwake", "pod silent does not report");
        outcome.and(own.run("delete pod silent --grace-period=1"))?;
        tenant.wait_for_status("/sleep/state", "Asleep")
    })
}
