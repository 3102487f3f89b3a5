//! What a new tenant begins with, one with a mistyped storage class, and one that must not fall asleep.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use berth_api::minors::Minor;
use berth_e2e::{BUSYBOX, Run, Space, eventually, refusal, step};
use berth_plan::objects::text;
use berth_plan::tenant::etcd::first_objects::DEFAULTS;
use serde_json::{Value, json};

/// A flag, even one that changes nothing, has the API server write its defaults itself.
fn first_objects_are_upstreams(space: &Space, (version, stored): (berth_api::version::Version, &str)) -> Result<()> {
    space.lab.add_kubernetes(Minor::of(version))?;
    let defaults = |name, flags: &[&str]| {
        let spec = json!({ "version": version.to_string(), "controlPlane": { "apiServer": { "extraArgs": flags } } });
        let kubectl = space.create(name, &spec, 0)?.kubectl;
        let roles = "clusterroles,clusterrolebindings,roles,rolebindings -A -l kubernetes.io/bootstrapping";
        anyhow::Ok([kubectl.list(roles)?, kubectl.list("priorityclasses")?].concat())
    };
    let (of_upstream, of_berth) = (defaults("upstream", &["--v=0"])?, defaults("filled", &[])?);
    let expected: String = of_upstream.iter().map(as_first_written).collect();
    if std::env::var("INSTA_UPDATE").is_ok_and(|it| it == "always") {
        let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../crates/plan/src/tenant/etcd/defaults");
        return Ok(std::fs::write(format!("{directory}/{version}.jsonl"), expected)?);
    }
    ensure!(expected == stored, "the defaults of {version} differ from those in the repository");
    assert_eq!(of_berth.iter().map(as_first_written).collect::<String>(), expected);
    let distinct = |field| of_berth.iter().map(|it| text(&it["metadata"][field])).collect::<BTreeSet<_>>().len();
    assert_eq!(distinct("uid"), of_berth.len());
    // Only the three roles that the controller manager aggregates have been written since.
    assert_eq!(distinct("resourceVersion"), 4);
    Ok(())
}

fn as_first_written(object: &Value) -> String {
    let mut object = object.clone();
    for pointer in ["/metadata/uid", "/metadata/resourceVersion", "/metadata/creationTimestamp"] {
        object.pointer_mut(pointer).map(Value::take);
    }
    if !object["aggregationRule"].is_null() {
        object["rules"].take();
    }
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object["metadata"].as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    format!("{object}\n")
}

#[test]
fn a_new_etcd_is_filled_with_what_the_api_server_would_write() -> Result<()> {
    Space::test("first-objects", |space| first_objects_are_upstreams(space, DEFAULTS[0]))
}

#[test]
fn soak_a_new_etcd_of_the_default_minor_is_filled_likewise() -> Result<()> {
    Space::test("newest-objects", |space| first_objects_are_upstreams(space, DEFAULTS[1]))
}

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
