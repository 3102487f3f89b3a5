//! Shared workers: the tenant's pods run in the management cluster.

mod lifecycle;
mod platform;
mod published;
mod ways_out;
pub mod workloads;

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Kubectl, Run, Space, Tenant, eventually, step};
use berth_plan::objects::{merged, text};
use serde_json::{Value, json};

#[test]
fn shared_workers_run_what_charts_use_through_a_sleep_and_a_fork() -> Result<()> {
    Space::test("shared", |space| {
        space.berth("create demo --shared").run()?;
        let tenant = space.tenant("demo")?;
        workloads::start(&tenant)?;
        step("files and variables", || workloads::read_their_own(&tenant))?;
        step("streams", || workloads::stream(&tenant))?;
        step("changes of a running pod", || workloads::change(&tenant))?;
        step("refusals", || ways_out::are_refused(&tenant))?;
        step("a killed syncer", || lifecycle::syncer_is_killed(&tenant))?;
        step("sleep and a fork", || lifecycle::sleep_and_fork(&tenant))?;
        step("deletion", || lifecycle::deletion_leaves_nothing(&tenant))
    })
}

/// The namespace of the tenant's pods in the management cluster.
fn outside(tenant: &Tenant) -> Result<Kubectl> {
    let pool = tenant.space.kubectl.get(&format!("workerpool {}", tenant.name))?;
    Ok(tenant.space.kubectl.within(text(&pool["status"]["workloadNamespace"])))
}

fn object(version: &str, kind: &str, name: &str, body: Value) -> Value {
    merged(json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name } }), body)
}

/// It serves its name on port 8080 until it is told to stop.
fn container(more: Value) -> Value {
    let script = "echo started; mkdir -p /tmp/www; hostname >/tmp/www/index.html; httpd -p 8080 -h /tmp/www; trap exit TERM; sleep 1d & wait";
    merged(json!({ "name": "main", "image": BUSYBOX, "command": ["sh", "-c", script] }), more)
}

/// Waits until `script` prints `expected` in the pod.
pub fn prints(kubectl: &Kubectl, pod: &str, script: &str, expected: &str) -> Result<()> {
    eventually(|| {
        let output = kubectl.shell(pod, script)?;
        ensure!(output == expected, "`{script}` prints {output:?}, and not {expected:?}");
        Ok(())
    })
}
