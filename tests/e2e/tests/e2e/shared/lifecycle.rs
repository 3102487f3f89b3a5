//! What becomes of a tenant's pods and volumes when the syncer, or the tenant, goes away.

use anyhow::{Context, Result, ensure};
use berth_e2e::{Run, Space, Tenant, eventually, refusal, step};
use berth_plan::objects::name;
use serde_json::json;

use super::workloads::{self, DB};
use super::{outside, prints};

pub fn syncer_is_killed(tenant: &Tenant) -> Result<()> {
    let (space, kubectl, outside) = (tenant.space, &tenant.kubectl, outside(tenant)?);
    let containers = || outside.run("get pods --output=jsonpath={.items[*].status.containerStatuses[*].containerID}");
    let (before, syncer) = (containers()?, name(&tenant.pods("worker")?[0]).to_owned());
    space.lab.signal(space.name(), &syncer, "syncer", "STOP")?;
    kubectl.run("scale deployment web --replicas=2")?;
    kubectl.patch("secret login", &json!({ "stringData": { "password": "changed" } }))?;
    space.lab.kill(space.name(), &syncer, "syncer")?;
    kubectl.run("rollout status deployment/web --timeout=5m")?;
    // It has the kubelet read the pod's files at once.
    kubectl.run(&format!("label pod {DB} role-"))?;
    prints(kubectl, DB, "cat /files/password", "changed")?;
    let after = containers()?;
    ensure!(before.split(' ').all(|container| after.contains(container)), "a container has started again");
    kubectl.run("scale deployment web --replicas=1").map(drop)
}

pub fn sleep_and_fork(tenant: &Tenant) -> Result<()> {
    let (space, kubectl) = (tenant.space, &tenant.kubectl);
    kubectl.shell(DB, "echo kept >/data/note")?;
    space.berth("sleep demo").run()?;
    outside(tenant)?.wait_until_gone("pods")?;
    space.berth("fork demo copy").run()?;
    let copy = space.tenant("copy")?;
    space.berth("wake demo").run()?;
    for tenant in [tenant, &copy] {
        prints(&tenant.kubectl, DB, "echo $(cat /data/note) $(stat -c %u /data/note)", "kept 1000")?;
        workloads::reach_each_other(tenant)?;
    }
    let addresses =
        [kubectl, &copy.kubectl].map(|it| it.run("get service web --output=jsonpath={.spec.clusterIP}").ok());
    assert_ne!(addresses[0], addresses[1]);
    Ok(())
}

pub fn deletion_leaves_nothing(tenant: &Tenant) -> Result<()> {
    let (space, outside) = (tenant.space, outside(tenant)?);
    tenant.kubectl.run("delete statefulset/db pvc/data-db-0 deployment/web service/web job/once")?;
    eventually(|| {
        let left = outside.run("get pods,services,secrets,configmaps,pvc --output=name")?;
        ensure!(!left.contains("-default-") && !left.contains("pvc-"), "{left}");
        Ok(())
    })?;
    tenant.kubectl.wait_until_gone("pv")?;
    space.kubectl.run("delete tc demo copy --timeout=4m")?;
    let left = space.kubectl.run("get namespaces,pv")?;
    ensure!(!left.contains(&format!("namespace/berth-{}-", space.name())), "{left}");
    assert_eq!(
        space
            .kubectl
            .run("get deployments,services,secrets,networkpolicies,serviceaccounts -l berth.dev/pool -o name")?,
        ""
    );
    Ok(())
}

#[test]
fn soak_shared_workers_are_restored_rotated_upgraded_and_replaced() -> Result<()> {
    Space::test("shared-life", |space| {
        space.berth("create demo --shared --workers 2 --version 1.33.4").run()?;
        let tenant = space.tenant("demo")?;
        let kubectl = &tenant.kubectl;
        workloads::start(&tenant)?;
        let back_up = |file| space.berth("backup demo --no-encrypt --to").arg(space.path(file)).run();
        step("a volume that is never quiet needs hooks", || {
            // Passes that are long, and a writer that a busy computer does not starve for so long.
            kubectl.shell(DB, "mkdir /data/.many && cd /data/.many && seq 3000 | xargs touch")?;
            workloads::request_cpu(&tenant, "300m")?;
            kubectl.shell(
                DB,
                "(until test -e /tmp/hold; do echo more >>/data/log; usleep 5000; done) >/dev/null 2>&1 &",
            )?;
            // A busy disk can still stall the writer for a whole pass, and a backup then rightly succeeds.
            let refused = (0..3).map(|_| back_up("torn")).find(Result::is_err);
            refusal(refused.context("three backups found no change")?, "default/data-db-0");
            let hooks = json!({ "berth.dev/backup-hook-before": r#"["touch", "/tmp/hold"]"#, "berth.dev/backup-hook-after": r#"["touch", "/data/after"]"# });
            kubectl.patch(&format!("pod {DB}"), &json!({ "metadata": { "annotations": hooks } }))?;
            back_up("backup").and_then(|_| prints(kubectl, DB, "echo $(ls /data)", "after log prepared"))
        })?;
        step("a restore in place", || {
            space.berth("restore demo --yes --from").arg(space.path("backup")).run()?;
            prints(kubectl, DB, "echo $(ls /data)", "log prepared")?;
            eventually(|| {
                ensure!(outside(&tenant)?.list("pvc")?.len() == 1, "the old claim stays");
                Ok(())
            })
        })?;
        step("an upgrade and a new CA", || {
            space.berth("upgrade demo --version 1.34.3").run()?;
            space.berth("rotate demo ca").run()?;
            let tenant = space.tenant("demo")?;
            assert_eq!(tenant.kubectl.run("get nodes --output=jsonpath={..kubeletVersion}")?, "v1.34.3 v1.34.3");
            workloads::reach_each_other(&tenant)
        })?;
        let tenant = space.tenant("demo")?;
        step("fewer workers", || {
            space.berth("scale demo --workers 1").run()?;
            assert_eq!(tenant.kubectl.run("get nodes --output=name")?, "node/demo-worker-0");
            workloads::reach_each_other(&tenant)
        })?;
        step("virtual workers in their place", || {
            space.kubectl.run("delete workerpool demo --timeout=8m")?;
            space.berth("scale demo --workers 1").run()?;
            space.berth("restore demo --yes --from").arg(space.path("backup")).run()?;
            prints(&tenant.kubectl, DB, "echo $(ls /data)", "log prepared")?;
            workloads::reach_each_other(&tenant)
        })
    })
}
