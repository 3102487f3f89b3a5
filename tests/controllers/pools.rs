//! Pools that are refused, or that cannot start.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_plan::objects::merged;
use berth_testkit::{Run, eventually, refusal};
use serde_json::{Value, json};

use crate::test;

const CONFINED_POOLS: &str = "crates/plan/src/tests/snapshots/berth_plan__tests__pools__confined_pools.snap";

#[test]
fn pools_that_cannot_work_say_why() -> Result<()> {
    test("pool-faults", |space| {
        let pool = |spec: Value| {
            space.apply("WorkerPool", "bad", &berth_plan::objects::merged(json!({ "cluster": "none" }), spec))
        };
        let workers = |settings: Value| json!({ "virtual": settings });
        let mirror = json!([{ "host": "docker.io", "mirrors": ["https://me:secret@mirror.test"] }]);
        for (spec, cause) in [
            (json!({ "node": { "labels": { "a b": "c" } } }), "must have keys such as"),
            (json!({ "node": { "labels": { "berth.dev/pool": "c" } } }), "which Berth relies on"),
            (
                json!({ "node": { "taints": [{ "key": "a", "value": "b c", "effect": "NoSchedule" }] } }),
                "letters and digits",
            ),
            (workers(json!({ "kubelet": { "extraArgs": ["--hostname-override=x"] } })), "the kubelet's name"),
            (workers(json!({ "containerd": { "registries": mirror } })), "credentials go in a Secret"),
            (
                workers(json!({ "containerd": { "registries": [{ "host": "https://r.test" }] } })),
                "with no scheme or path",
            ),
        ] {
            refusal(pool(spec), cause);
        }
        pool(json!({}))?;
        refusal(pool(workers(json!({ "imageClaim": {} }))), "create another pool");
        refusal(pool(workers(json!({ "volumes": { "enabled": false } }))), "create another pool");
        refusal(pool(workers(json!({ "volumes": { "size": "1Gi" } }))), "can grow but not shrink");
        space.kubectl.run("delete workerpool bad")?;

        // What needs a runtime that the sandbox lacks is at least accepted by a real API server.
        let snapshot = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(CONFINED_POOLS))?;
        let manifests = snapshot.splitn(3, "---\n").nth(2).context("an empty snapshot")?;
        let manifests = manifests.replace("namespace: team", "namespace: pool-faults");
        let accepted = space
            .kubectl
            .command("create --dry-run=server --validate=strict --output=yaml --filename=-")
            .run_with(&manifests)?;
        assert!(
            accepted.contains("runtimeClassName: kata-qemu") && accepted.contains("hostUsers: false"),
            "{accepted}"
        );

        space.apply("TenantCluster", "clash", &json!({ "network": { "serviceCIDRs": ["10.96.0.0/12"] } }))?;
        space.apply("WorkerPool", "clash", &json!({ "cluster": "clash" }))?;
        let message = space.kubectl.wait_for_fault("workerpool clash", "Ready", "NetworkOverlap")?;
        assert!(message.starts_with("10.96.0.0/12 in network.serviceCIDRs overlaps 10.96.0.0/16"), "{message}");
        assert_eq!(space.kubectl.run("get statefulsets -l berth.dev/pool --output=name")?, "");
        Ok(())
    })
}

#[test]
fn privilege_takes_a_grant_and_a_pool_that_has_it_keeps_it() -> Result<()> {
    test("grant", |space| {
        let (kubectl, name) = (&space.kubectl, space.name());
        let grant = |value: &str| {
            kubectl.run(&format!("label namespace {name} berth.dev/privileged-workers={value} --overwrite"))
        };
        let workers = |pool: &str| {
            kubectl.run(&format!("get statefulset {pool}-worker --output=jsonpath={{.spec.replicas}},{{..hostUsers}}"))
        };
        let shows = |pool: &str, expected: &str, confinement: &str| {
            eventually(|| {
                let (found, row) = (workers(pool)?, kubectl.run(&format!("get workerpool {pool}"))?);
                ensure!(found == expected && row.contains(confinement), "{found} {row}");
                Ok(())
            })
        };
        grant("false")?;
        refusal(crate::berth(kubectl, "create other --workers 1").run(), "--shared");
        assert_eq!(kubectl.run("get tc --output=name")?, "");

        space.apply("TenantCluster", "demo", &json!({}))?;
        space.apply("WorkerPool", "plain", &json!({ "cluster": "demo" }))?;
        space.apply("WorkerPool", "confined", &json!({ "cluster": "demo", "virtual": { "hostUsers": false } }))?;
        let message = kubectl.wait_for_fault("workerpool plain", "Ready", "Forbidden")?;
        assert!(
            message.contains(&format!("kubectl label namespace {name} berth.dev/privileged-workers=true")),
            "{message}"
        );
        refusal(workers("plain"), "not found");
        shows("confined", "1,false", "UserNamespace")?;
        kubectl.patch("workerpool confined", &json!({ "spec": { "virtual": { "hostUsers": true } } }))?;
        kubectl.wait_for_fault("workerpool confined", "Allowed", "Forbidden")?;
        shows("confined", "1,false", "UserNamespace")?;

        grant("true")?;
        shows("plain", "1,", "Privileged")?;
        grant("false")?;
        kubectl.run("scale workerpool plain --replicas=2")?;
        shows("plain", "2,", "Privileged")?;
        assert!(crate::berth(kubectl, "describe demo").run()?.contains("Privileged"));
        Ok(())
    })
}

#[test]
fn the_runtime_of_confined_workers_is_only_for_pods_in_a_user_namespace() -> Result<()> {
    test("class", |space| {
        let create = |metadata: Value, spec: Value| {
            let common =
                json!({ "metadata": { "name": "a" }, "spec": { "containers": [{ "name": "a", "image": "a" }] } });
            let pod = merged(common, json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }));
            space.kubectl.command("create --dry-run=server --filename=-").run_with(&pod.to_string())
        };
        eventually(|| create(json!({}), json!({ "runtimeClassName": "berth-confined", "hostUsers": false })))?;
        refusal(create(json!({}), json!({ "runtimeClassName": "berth-confined" })), "only in a user namespace");
        let marked = json!({ "annotations": { "berth.dev/needs-user-namespace": "true" } });
        refusal(create(marked, json!({ "hostUsers": true })), "only in a user namespace");
        create(json!({}), json!({})).map(drop)
    })
}
