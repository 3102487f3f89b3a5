//! Virtual workers in a user namespace. They are asked for by name, since the probe turns down cgroup v1.

use anyhow::{Result, ensure};
use berth_api::names::CONFINED_RUNTIME;
use berth_e2e::ways_out::{self, WAYS};
use berth_e2e::{BUSYBOX, Run, Space, Tenant, eventually, step};
use berth_plan::objects::text;
use serde_json::json;

use crate::real_clusters::in_a_realistic_cluster;
use crate::shared::prints;
use crate::shared::workloads::{self, DB};

const WORKER: &str = "demo-worker-0";

fn create<'a>(space: &'a Space, name: &str) -> Result<Tenant<'a>> {
    space.apply(
        "WorkerPool",
        name,
        &json!({ "cluster": name, "virtual": { "runtimeClassName": CONFINED_RUNTIME } }),
    )?;
    let tenant = space.create(name, &json!({}), 0)?;
    let pool = space.kubectl.wait_until(&format!("workerpool {name}"), &["Ready"])?;
    assert_eq!(pool["status"]["confinement"], "UserNamespace");
    Ok(tenant)
}

fn enter(tenant: &Tenant, node: &str) -> Result<()> {
    tenant.kubectl.run("delete pod admin --ignore-not-found")?;
    tenant.kubectl.apply(&ways_out::pod(node))?;
    tenant.kubectl.run("wait pod/admin --for=condition=Ready --timeout=5m").map(drop)
}

fn open_ways(tenant: &Tenant, node: &str) -> Result<String> {
    enter(tenant, node)?;
    eventually(|| tenant.kubectl.shell("admin", &ways_out::script()))
}

#[test]
fn a_confined_worker_runs_pods_and_its_root_is_nobody_outside() -> Result<()> {
    Space::test("confined", |space| {
        let tenant = create(space, "demo")?;
        let kubectl = &tenant.kubectl;
        step("Services, DNS, a volume and a Job", || {
            workloads::start(&tenant)?;
            workloads::reach_each_other(&tenant)?;
            prints(kubectl, DB, "stat -c %u /data/prepared", "1000")
        })?;
        space.apply("WorkerPool", "open", &json!({ "cluster": "demo", "virtual": { "hostUsers": true } }))?;
        step("a pod's own limit", || {
            let command = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"];
            let hog = json!({ "name": "main", "image": BUSYBOX, "command": command, "resources": { "limits": { "memory": "64Mi" } } });
            let spec = json!({ "nodeName": WORKER, "restartPolicy": "Never", "containers": [hog] });
            kubectl
                .apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "hog" }, "spec": spec }))?;
            kubectl.run("wait pod/hog --for=jsonpath={..terminated.exitCode}=137 --timeout=3m").map(drop)
        })?;
        assert_eq!(open_ways(&tenant, WORKER)?, "");

        space.kubectl.wait_until("workerpool open", &["Ready"])?;
        assert_eq!(open_ways(&tenant, "open-worker-0")?, WAYS.map(|(name, _)| name).join("\n"));
        let db = kubectl.get(&format!("pod {DB}"))?;
        prints(kubectl, "admin", &format!("wget -qO- -T 2 {}:8080", text(&db["status"]["podIP"])), DB)
    })
}

#[test]
fn soak_confined_workers_are_forked_rotated_and_made_from_privileged_ones() -> Result<()> {
    Space::test("confined-life", |space| {
        let tenant = space.create("demo", &json!({}), 1)?;
        workloads::start(&tenant)?;
        tenant.kubectl.shell(DB, "echo kept >/data/note")?;
        let has_its_data = |name| {
            let tenant = space.tenant(name)?;
            prints(&tenant.kubectl, DB, "echo $(cat /data/note) $(stat -c %u /data/note)", "kept 1000")?;
            workloads::reach_each_other(&tenant)?;
            ensure!(open_ways(&tenant, &format!("{name}-worker-0"))?.is_empty(), "its worker is not confined");
            Ok(())
        };
        step("from privileged to confined", || {
            let change = json!({ "spec": { "virtual": { "runtimeClassName": CONFINED_RUNTIME } } });
            space.kubectl.patch("workerpool demo", &change)?;
            space.kubectl.wait_until("workerpool demo", &["Ready", "UpToDate"])?;
            has_its_data("demo")
        })?;
        step("a fork", || space.berth("fork demo copy").run().and_then(|_| has_its_data("copy")))?;
        step("a new CA", || space.berth("rotate demo ca").run().and_then(|_| has_its_data("demo")))?;
        step("its root cannot lift the limit on processes", || {
            space.kubectl.patch("workerpool demo", &json!({ "spec": { "virtual": { "maxProcesses": 512 } } }))?;
            space.kubectl.wait_until("workerpool demo", &["Ready", "UpToDate"])?;
            // With a kubeconfig of the new CA.
            let tenant = space.tenant("demo")?;
            enter(&tenant, WORKER)?;
            let count: u32 = eventually(|| tenant.kubectl.shell("admin", &ways_out::count_processes(1500)))?.parse()?;
            ensure!((513..1024).contains(&count), "it has started {count} processes");
            Ok(())
        })
    })
}

#[test]
fn soak_a_confined_worker_gets_no_neighbours_traffic_by_taking_its_address() -> Result<()> {
    in_a_realistic_cluster("confined-apart", |space| {
        let (tenant, neighbour) = (create(space, "demo")?, create(space, "neighbour")?);
        let address = |tenant: &Tenant| anyhow::Ok(text(&tenant.pods("worker")?[0]["status"]["podIP"]).to_owned());
        let theirs = address(&neighbour)?;
        enter(&tenant, WORKER)?;
        let dial = format!("nc -w 2 {theirs} 10250 -e true && echo yes || echo no");
        prints(&tenant.kubectl, "admin", &dial, "no")?;

        let take = format!(
            "ip address add {theirs}/32 dev eth0 && arping -q -U -c 3 -I eth0 {theirs}; \
             echo taken >/tmp/index.html && httpd -p {theirs}:8099 -h /tmp && wget -qO- {theirs}:8099"
        );
        assert_eq!(tenant.kubectl.shell("admin", &take)?, "taken");
        enter(&neighbour, "neighbour-worker-0")?;
        neighbour.kubectl.shell("admin", "echo theirs >/tmp/index.html && httpd -p 8099 -h /tmp")?;
        // No NetworkPolicy stands between a pod and its own node, so from there the thief would be heard.
        let node = text(&neighbour.pods("worker")?[0]["spec"]["nodeName"]).to_owned();
        assert_eq!(space.lab.shell(&node, &format!("curl -fsS -m 5 http://{theirs}:8099/"))?, "theirs");
        Ok(())
    })
}
