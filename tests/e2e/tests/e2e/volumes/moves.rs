//! Volumes leave a worker that is to go, and keep to their sizes.

use anyhow::{Context, Result, ensure};
use berth_api::volume::FOLLOWS_ANNOTATION;
use berth_e2e::{Space, Tenant, eventually, step};
use berth_plan::objects::text;
use serde_json::json;

use super::{LOOK, count, directories, furnished, in_app};

fn worker(tenant: &Tenant) -> Result<String> {
    Ok(text(&tenant.kubectl.get("pod app-0")?["spec"]["nodeName"]).to_owned())
}

/// Fails unless the app has started on `expected`, with all that it had written.
fn has_moved_to(tenant: &Tenant, expected: &str, kept: &str, seen: u64) -> Result<()> {
    eventually(|| (worker(tenant)? == expected).then_some(()).context("the app has not moved"))?;
    let found = in_app(tenant, "cut -d' ' -f1 /tmp/found")?.parse::<u64>()?;
    ensure!(found >= seen, "it had counted to {seen}, and has found {found}");
    assert_eq!((&*in_app(tenant, LOOK)?, &*in_app(tenant, "cat /cache/note")?), (kept, "warm"));
    Ok(())
}

#[test]
fn soak_volumes_leave_a_worker_that_goes_and_keep_to_their_sizes() -> Result<()> {
    Space::test("volume-moves", |space| {
        let (tenant, scale) = (furnished(space, 1)?, |pool: &str, replicas: u32| {
            space.kubectl.patch(&format!("workerpool {pool}"), &json!({ "spec": { "replicas": replicas } }))
        });
        let kept = in_app(&tenant, LOOK)?;
        step("scaling down, with a disruption budget and a job that is killed", || {
            tenant.kubectl.run("create poddisruptionbudget app --selector=app=app --min-available=1")?;
            scale("demo", 0)?;
            ensure!(space.kubectl.wait_for_fault("workerpool demo", "Ready", "VolumesBound")?.contains("no other"));
            space.apply("WorkerPool", "other", &json!({ "cluster": "demo" }))?;
            ensure!(space.kubectl.wait_for_fault("workerpool demo", "UpToDate", "DrainBlocked")?.contains("app-0"));
            space.lab.kill(space.name(), "demo-move0", "courier")?;
            space.kubectl.wait_for_fault("workerpool demo", "Ready", "VolumesBound")?;
            space.kubectl.wait_for_fault("workerpool demo", "Ready", "Moving")?;
            space.kubectl.wait_for_fault("workerpool demo", "UpToDate", "DrainBlocked")?;
            // After the live passes.
            let seen = count(&tenant)?;
            tenant.kubectl.run("delete poddisruptionbudget app")?;
            has_moved_to(&tenant, "other-worker-0", &kept, seen)?;
            space.kubectl.wait_until_gone("pod/demo-worker-0 pod/demo-move0 pvc/volumes-demo-worker-0")
        })?;
        step("a deleted pool", || {
            scale("demo", 1)?;
            let seen = count(&tenant)?;
            space.kubectl.run("delete workerpool other --timeout=5m")?;
            has_moved_to(&tenant, "demo-worker-0", &kept, seen)?;
            assert_eq!(directories(&tenant)?, 3);
            space.kubectl.wait_until_gone("pvc/volumes-other-worker-0")
        })?;
        step("a move that was cut short between two volumes", || {
            scale("demo", 2)?;
            let (volume, seen) = (tenant.kubectl.get("pvc first-app-0")?["spec"]["volumeName"].take(), count(&tenant)?);
            tenant.kubectl.run(&format!("annotate pv {} {FOLLOWS_ANNOTATION}=demo-worker-1", text(&volume)))?;
            has_moved_to(&tenant, "demo-worker-1", &kept, seen)?;
            ensure!(!tenant.kubectl.run("get pv --output=json")?.contains(&format!("\"{FOLLOWS_ANNOTATION}")));
            space.kubectl.wait_until("workerpool demo", &["Ready", "UpToDate"]).map(drop)
        })?;
        step("a volume that is too full", || {
            let events = |reason: &str| {
                let found = tenant.kubectl.list(&format!("events --field-selector=reason={reason}"))?;
                Ok::<_, anyhow::Error>(found.iter().map(|it| text(&it["message"]).to_owned()).collect::<Vec<_>>())
            };
            let wait_for = |reason: &str| eventually(|| events(reason)?.pop().context("there is no such Event"));
            in_app(&tenant, "fallocate -l 1100M /cache/large")?;
            ensure!(wait_for("Evicted")?.contains("holds 1101 MiB, and its size is 1024 MiB"));
            wait_for("VolumeTooFull")?;

            let larger = json!({ "spec": { "resources": { "requests": { "storage": "2Gi" } } } });
            tenant.kubectl.patch("pvc cache-app-0", &larger)?;
            tenant.kubectl.run("wait pvc/cache-app-0 --for=jsonpath={.status.capacity.storage}=2Gi --timeout=2m")?;
            eventually(|| {
                let orders = tenant.kubectl.get("node demo-worker-1")?["metadata"]["annotations"].to_string();
                orders.contains(":2048").then_some(()).context("the worker has not been told")
            })?;
            in_app(&tenant, "fallocate -l 2100M /cache/large")?;
            eventually(|| {
                let is_said = events("Evicted")?.iter().any(|it| it.contains("its size is 2048 MiB"));
                is_said.then_some(()).context("the new size does not hold")
            })
        })
    })
}
