//! Pools that grow, shrink and are replaced under a running app.

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Run, Space, Tenant, eventually, refusal};
use berth_plan::objects::{items, name, text};
use serde_json::json;

const POOL: &str = "workerpool demo";

#[test]
fn soak_pools_scale_and_roll_without_a_failed_request() -> Result<()> {
    Space::test("pools", |space| {
        let tenant = space.create("demo", &json!({}), 1)?;
        tenant.serve_web("web", 2)?;
        tenant.kubectl.run("create pdb web --selector=app=web --min-available=1")?;
        tenant.kubectl.patch("service web", &json!({ "spec": { "type": "LoadBalancer" } }))?;
        let address = tenant.load_balancer("web")?;
        eventually(|| space.lab.fetch(&address))?;

        let changes = || grows(&tenant).and_then(|()| rolls(&tenant)).and_then(|()| shrinks(&tenant));
        space.lab.visit_during("management", &address, changes)?;

        no_worker_is_drained_for_an_image_that_is_missing(&tenant)?;
        a_second_pool_has_its_own_settings(&tenant)?;
        a_blocked_drain_ends_at_its_deadline(&tenant)?;
        a_worker_that_is_too_small_says_so(space)
    })
}

fn nodes(tenant: &Tenant) -> Result<Vec<String>> {
    Ok(tenant.kubectl.list("nodes")?.iter().map(|node| name(node).to_owned()).collect())
}

fn grows(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.kubectl;
    tenant.space.berth("scale demo --workers 3").run()?;
    assert_eq!(nodes(tenant)?, ["demo-worker-0", "demo-worker-1", "demo-worker-2"]);

    assert_eq!(tenant.space.kubectl.get("pdb demo-worker")?["spec"]["maxUnavailable"], 1);

    // Onto the new workers, so that shrinking has to move every pod.
    kubectl.run("cordon demo-worker-0")?;
    kubectl.run("rollout restart deploy/web")?;
    kubectl.run("rollout status deploy/web --timeout=5m")?;
    kubectl.run("uncordon demo-worker-0")?;
    let placed = json!({ "spec": { "nodeName": "demo-worker-0", "terminationGracePeriodSeconds": 0 } });
    kubectl
        .command(&format!("run near --image={BUSYBOX}"))
        .arg(format!("--overrides={placed}"))
        .args(["--", "sleep", "1h"])
        .run()?;
    kubectl.run("wait pod/near --for=condition=Ready --timeout=5m")?;
    let pods = kubectl.list("pods -l app=web")?;
    for pod in pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
        assert_ne!(pod["spec"]["nodeName"], "demo-worker-0");
        let answer = kubectl.shell("near", &format!("wget -qO- -T20 http://{}:8080", text(&pod["status"]["podIP"])))?;
        assert_eq!(answer, name(pod));
    }
    kubectl.run("delete pod near").map(drop)
}

fn rolls(tenant: &Tenant) -> Result<()> {
    let management = &tenant.space.kubectl;
    management.run("scale workerpool demo --replicas=2")?;
    let kubelet = json!({ "extraArgs": ["--max-pods=40"] });
    management.patch(POOL, &json!({ "spec": { "virtual": { "kubelet": kubelet } } }))?;
    management.wait_until(POOL, &["Ready", "UpToDate"])?;
    let nodes = tenant.kubectl.list("nodes")?;
    assert_eq!(nodes.iter().map(|node| &node["status"]["capacity"]["pods"]).collect::<Vec<_>>(), ["40", "40"]);
    assert!(nodes.iter().all(|node| node["spec"]["unschedulable"].is_null()));
    Ok(())
}

fn shrinks(tenant: &Tenant) -> Result<()> {
    tenant.space.berth("scale demo --workers 1").run()?;
    assert_eq!(nodes(tenant)?, ["demo-worker-0"]);
    tenant.space.kubectl.wait_until_gone("pvc volumes-demo-worker-1 volumes-demo-worker-2")
}

fn no_worker_is_drained_for_an_image_that_is_missing(tenant: &Tenant) -> Result<()> {
    let (management, uid) = (&tenant.space.kubectl, || anyhow::Ok(tenant.pods("worker")?[0]["metadata"]["uid"].take()));
    let (before, image) = (uid()?, |name: Option<&str>| json!({ "spec": { "virtual": { "image": name } } }));
    management.patch(POOL, &image(Some("sandbox.local/berth-node:missing")))?;
    assert!(management.wait_for_fault(POOL, "UpToDate", "ImageNotPulled")?.contains("berth-node:missing"));
    management.wait_until(POOL, &["Ready"])?;
    management.patch(POOL, &image(None))?;
    management.wait_until(POOL, &["Ready", "UpToDate"])?;
    assert_eq!(uid()?, before);
    eventually(|| {
        let left = management.run("get pods,pdb --output=name")?;
        anyhow::ensure!(
            !left.contains("demo-image") && !left.contains("poddisruptionbudget.policy/demo-worker"),
            "{left}"
        );
        Ok(())
    })
}

/// Its runtime class has Kata's name and runc's handler, which runs all that Berth does for Kata but Kata itself.
fn a_second_pool_has_its_own_settings(tenant: &Tenant) -> Result<()> {
    let (space, kubectl) = (tenant.space, &tenant.kubectl);
    let class = json!({ "name": "not-kata" });
    space.kubectl.apply(
        &json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": class, "handler": "runc" }),
    )?;
    let node = json!({
        "labels": { "node-role.kubernetes.io/batch": "", "shift": "night" },
        "taints": [{ "key": "batch", "value": "yes", "effect": "NoSchedule" }],
    });
    let workers = json!({
        "runtimeClassName": "not-kata",
        "podResources": { "requests": { "cpu": "50m", "memory": "64Mi" }, "limits": { "cpu": "1", "memory": "768Mi" } },
        "volumes": { "enabled": false },
    });
    space.apply(
        "WorkerPool",
        "batch",
        &json!({ "cluster": "demo", "drainTimeout": "15s", "node": node, "virtual": workers }),
    )?;
    let pod = |space: &Space| anyhow::Ok(space.kubectl.get("pod batch-worker-0")?["metadata"]["uid"].take());
    space.kubectl.wait_until("workerpool batch", &["Ready"])?;
    refusal(space.berth("scale demo --workers 2").run(), "add --pool with one of batch, demo");
    let (found, first_pod) = (kubectl.get("node batch-worker-0")?, pod(space)?);
    assert_eq!(found["metadata"]["labels"]["node-role.kubernetes.io/batch"], "");
    assert!(items(&found["spec"]["taints"]).contains(&node["taints"][0]), "{found}");
    assert_eq!([&found["status"]["capacity"]["memory"], &found["status"]["capacity"]["cpu"]], ["768Mi", "1"]);

    kubectl.run("label node batch-worker-0 own=yes")?;
    kubectl.run("taint node batch-worker-0 own:PreferNoSchedule")?;
    let change =
        json!({ "labels": { "shift": null, "tier": "2" }, "taints": [{ "key": "slow", "effect": "NoSchedule" }] });
    space.kubectl.patch("workerpool batch", &json!({ "spec": { "node": change } }))?;
    eventually(|| {
        let found = kubectl.get("node batch-worker-0")?;
        let labels = ["shift", "tier", "own"].map(|key| found["metadata"]["labels"][key].as_str());
        let taints: Vec<_> = items(&found["spec"]["taints"]).iter().map(|taint| text(&taint["key"])).collect();
        ensure!(labels == [None, Some("2"), Some("yes")] && taints == ["own", "slow"], "{labels:?} {taints:?}");
        Ok(())
    })?;
    assert_eq!(pod(space)?, first_pod);
    Ok(())
}

fn a_blocked_drain_ends_at_its_deadline(tenant: &Tenant) -> Result<()> {
    let (space, kubectl) = (tenant.space, &tenant.kubectl);
    let placed = json!({ "spec": { "nodeName": "batch-worker-0" } });
    kubectl
        .command(&format!("run stubborn --image={BUSYBOX}"))
        .arg(format!("--overrides={placed}"))
        .args(["--", "sleep", "1h"])
        .run()?;
    kubectl.run("create pdb never --selector=run=stubborn --min-available=1")?;
    kubectl.run("wait pod/stubborn --for=condition=Ready --timeout=5m")?;

    let began = std::time::Instant::now();
    space.berth("scale demo --pool batch --workers 0").run()?;
    assert!(began.elapsed().as_secs() >= 15);
    assert_eq!(nodes(tenant)?, ["demo-worker-0"]);
    let events = space.kubectl.list("events --field-selector=reason=DrainBlocked,involvedObject.name=batch")?;
    let message = text(&events.first().context("no Event tells of the blocked drain")?["message"]);
    assert!(message.contains("Pod default/stubborn") && message.contains("disruption budget never"), "{message}");
    space.kubectl.run("delete workerpool batch --timeout=5m")?;
    space.kubectl.run("delete runtimeclass not-kata").map(drop)
}

fn a_worker_that_is_too_small_says_so(space: &Space) -> Result<()> {
    let workers = json!({ "resources": { "limits": { "memory": "32Mi" } }, "volumes": { "enabled": false } });
    space.apply("WorkerPool", "tiny", &json!({ "cluster": "demo", "virtual": workers }))?;
    let message = space.kubectl.wait_for_fault("workerpool tiny", "Ready", "ContainerFailed")?;
    assert!(message.contains("memory") && message.contains("raise"), "{message}");
    refusal(space.berth("doctor demo").run(), "limit with `kubectl edit workerpool tiny -n pools`");
    Ok(())
}
