//! Holding, pausing, retrying, skipping and cancelling, with steps that leave a line in a file.

use anyhow::{Result, ensure};
use berth_e2e::{Machine, Run, Tenant, eventually, refusal};
use berth_plan::objects::{name, text};
use serde_json::{Value, json};

use super::wait_for_phase;

pub fn run(tenant: &Tenant, machines: &[Machine; 2]) -> Result<()> {
    a_controlled_operation_holds(tenant, &machines[0])?;
    no_step_is_repeated_and_failures_are_answered(tenant, machines)?;
    a_blocked_drain_is_named_and_cleaned_up(tenant)
}

fn script(script: &str) -> Value {
    json!({ "action": "Run", "command": ["sh", "-c", script] })
}

fn diary(machine: &Machine) -> Result<String> {
    machine.shell("cat /root/diary 2>/dev/null | xargs")
}

pub fn nothing_is_left(tenant: &Tenant) -> Result<()> {
    let nodes = tenant.kubectl.run("get nodes --output=jsonpath={..annotations}{..unschedulable}")?;
    ensure!(!nodes.contains("operation") && !nodes.ends_with("true"), "{nodes}");
    eventually(|| {
        let left = tenant.kubectl.run("get pods,configmaps,serviceaccounts,roles,rolebindings -A --show-labels")?;
        ensure!(!left.contains("berth.dev/set=task."), "{left}");
        Ok(())
    })
}

fn a_controlled_operation_holds(tenant: &Tenant, machine: &Machine) -> Result<()> {
    let (space, system) = (tenant.space, tenant.kubectl.within("kube-system"));
    let steps = [
        script("echo one >>/root/diary"),
        script("echo two >>/root/diary; until [ -e /root/go ]; do sleep 0.2; done"),
        script("echo three >>/root/diary; [ -e /root/mended ] || { echo 'it is $(broken)'; exit 3; }"),
        json!({ "action": "Wait", "duration": "1s" }),
    ];
    let groups = [("head", "Head", &steps[..]), ("tail", "Tail", &steps[2..])];
    let groups = groups.map(|(name, filter, steps)| json!({ "name": name, "filter": filter, "steps": steps }));
    let spec = json!({ "cluster": "demo", "mode": "Controlled", "custom": { "groups": groups } });
    let metadata = json!({ "name": "chores", "labels": { "ticket": "spring" } });
    space.kubectl.apply(
        &json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "Operation", "metadata": metadata, "spec": spec }),
    )?;

    wait_for_phase(space, "chores", "Held")?;
    eventually(|| system.run("wait pod --selector=ticket=spring --for=condition=Ready"))?;
    let pod = system.list("pods --selector=ticket=spring")?.remove(0);
    let may = |what: &str| {
        system.run(&format!("auth can-i {what} --as=system:serviceaccount:kube-system:{}", name(&pod))).is_ok()
    };
    assert!(may(&format!("patch configmap/{}", name(&pod))) && !may("get configmap/kube-proxy") && !may("get nodes"));
    assert_eq!(diary(machine)?, "");
    refusal(space.berth("operation retry chores").run(), "is Held");
    space.berth("operation resume chores").run()?;
    assert_eq!(
        (&wait_for_phase(space, "chores", "Held")?["tasks"][0]["stepNumber"], &*diary(machine)?),
        (&json!(2), "one")
    );

    let (url, token) = (
        format!("http://{}:10269/metrics", text(&pod["status"]["podIP"])),
        tenant.kubectl.run("create token default")?,
    );
    refusal(space.lab.fetch(&url), "401");
    refusal(space.lab.fetch_with(&url, "guess"), "401");
    refusal(space.lab.fetch_with(&url, &token), "403");
    tenant
        .kubectl
        .run("create clusterrolebinding scraper --clusterrole=system:monitoring --serviceaccount=default:default")?;
    let page = eventually(|| space.lab.fetch_with(&url, &token))?;
    assert!(page.contains(r#"berth_operation_steps_total{action="Run",outcome="done"} 1"#), "{page}");
    Ok(())
}

fn no_step_is_repeated_and_failures_are_answered(tenant: &Tenant, [first, second]: &[Machine; 2]) -> Result<()> {
    let space = tenant.space;
    space.kubectl.patch("operation chores", &json!({ "spec": { "mode": "Auto" } }))?;
    eventually(|| first.shell("grep two /root/diary"))?;
    let pausing = space.berth("operation pause chores").start()?;
    space.kubectl.run("wait operation/chores --for=jsonpath={.spec.paused}=true")?;
    space.lab.kill_operator()?;
    first.shell("touch /root/go")?;
    pausing.finish()?;
    assert_eq!(diary(first)?, "one two");

    space.berth("operation resume chores").run()?;
    assert_eq!(
        wait_for_phase(space, "chores", "Failed")?["tasks"][0]["message"],
        "sh ended with exit status: 3: it is $(broken)"
    );
    assert!(
        space
            .berth("operation describe chores")
            .run()?
            .ends_with("rack-1:\n  sh ended with exit status: 3: it is $(broken)")
    );
    space.apply("Operation", "rival", &json!({ "cluster": "demo", "reboot": {} }))?;
    assert_eq!(
        wait_for_phase(space, "rival", "Waiting")?["tasks"][0]["message"],
        "Operation chores is at work on rack-1"
    );
    space.berth("operation cancel rival").run()?;
    assert_eq!(diary(second)?, "");

    first.shell("touch /root/mended")?;
    space.berth("operation retry chores").run()?;
    assert_eq!(wait_for_phase(space, "chores", "Failed")?["tasks"][0]["node"], "rack-2");
    space.berth("operation skip chores").run()?;
    assert_eq!(wait_for_phase(space, "chores", "Succeeded")?["tasks"][0]["skippedSteps"], json!(["Run"]));
    assert_eq!([diary(first)?, diary(second)?], ["one two three three", "three"]);
    let events =
        space.kubectl.run("get events --field-selector=involvedObject.name=chores --output=jsonpath={..reason}")?;
    assert!(["Paused", "Resumed", "StepFailed", "Retried", "Skipped"].iter().all(|it| events.contains(it)), "{events}");
    nothing_is_left(tenant)
}

fn a_blocked_drain_is_named_and_cleaned_up(tenant: &Tenant) -> Result<()> {
    let (space, budget) =
        (tenant.space, |least: u8| tenant.kubectl.patch("pdb web", &json!({ "spec": { "minAvailable": least } })));
    budget(2)?;
    tenant.kubectl.run("wait pdb/web --for=jsonpath={.status.disruptionsAllowed}=0")?;
    tenant.kubectl.run("cordon rack-2")?;
    let steps = [
        json!({ "action": "Drain", "timeout": "3s" }),
        json!({ "action": "Run", "command": ["sleep", "60"], "timeout": "1s" }),
    ];
    let groups = [json!({ "name": "all", "concurrency": 2, "steps": steps })];
    space.apply("Operation", "stuck", &json!({ "cluster": "demo", "custom": { "groups": groups } }))?;
    let fails_with = |words: &str| {
        eventually(|| {
            let tasks = wait_for_phase(space, "stuck", "Failed")?["tasks"].to_string();
            ensure!(tasks.contains(words) && !tasks.contains("Running"), "{tasks}");
            Ok(())
        })
    };
    fails_with("disruption budget web")?;
    space.berth("operation skip stuck").run()?;
    fails_with("sleep did not end in time")?;

    let cordoned = || tenant.kubectl.run("get nodes --field-selector=spec.unschedulable=true --output=name");
    assert_eq!(cordoned()?, "node/rack-1\nnode/rack-2");
    space.kubectl.run("delete operation stuck --timeout=5m")?;
    assert_eq!(cordoned()?, "node/rack-2");
    tenant.kubectl.run("uncordon rack-2")?;
    budget(1)?;
    nothing_is_left(tenant)
}
