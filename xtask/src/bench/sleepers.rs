//! Twenty tenants that run, first alone and then among a thousand that sleep.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Kubectl, Processes, Run, Space, Tenant, eventually, step};
use berth_plan::objects::merged;
use serde_json::{Value, json};

use super::Options;
use super::create::{tenant, time_tenant};
use super::figure::Figure;
use super::wait::time_wake;

const AWAKE: usize = 20;
/// The sandbox claims more cores than it has, so the scheduler does not hold back what would swamp it.
const AT_ONCE: usize = 4;
const NAMESPACES: usize = 50;
const ASLEEP_IN_EACH: usize = 20;
const REST: Duration = Duration::from_secs(75);

/// What it leaves goes with the sandbox, so it comes last.
pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-sleepers", |space| {
        let (others, sleeper) = (space.kubectl.within("default"), space.create("demo", &json!({}), 0)?);
        space.berth("sleep demo").run()?;
        step("twenty awake", || {
            (0..AWAKE).step_by(AT_ONCE).try_for_each(|first| {
                send(&others, "create", (first..first + AT_ONCE).map(|number| tenant(&format!("awake-{number}"))))?;
                others.run("wait tc --all --for=condition=UpToDate --for=condition=Ready --timeout=5m").map(drop)
            })
        })?;
        let alone = times(options, &sleeper)?;
        step("a thousand asleep", || {
            (0..NAMESPACES).try_for_each(|number| add_sleepers(&others.within(&format!("asleep-{number}"))))
        })?;
        let ([writes, renewals], among) = (writes_at_rest(space)?, times(options, &sleeper)?);

        let ([create, wake], [create_alone, wake_alone]) = (among, alone);
        Ok(vec![
            Figure::at_most(
                ("Management API writes at rest", "writes", 0.0),
                vec![writes],
                "Leases renewed",
                vec![renewals],
            ),
            Figure::at_most(("Create with 1,000 asleep", "s", 1.2), create, "with none", create_alone),
            Figure::at_most(("Wake with 1,000 asleep", "s", 1.2), wake, "with none", wake_alone),
        ])
    })
}

fn send(kubectl: &Kubectl, verb: &str, objects: impl Iterator<Item = Value>) -> Result<()> {
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects.collect::<Value>() });
    kubectl.command(&format!("{verb} --validate=false --filename=-")).run_with(&list.to_string()).map(drop)
}

/// They have every object of a tenant that sleeps. A status says that they have run, so that none has to.
fn add_sleepers(kubectl: &Kubectl) -> Result<()> {
    let all =
        |part: Value| (0..ASLEEP_IN_EACH).map(move |number| merged(tenant(&format!("asleep-{number}")), part.clone()));
    let spec = |paused| json!({ "spec": { "paused": paused, "sleep": { "asleep": true } } });
    kubectl.run(&format!("create namespace {}", kubectl.namespace))?;
    send(kubectl, "apply --server-side", all(spec(true)))?;
    send(
        kubectl,
        "apply --server-side --subresource=status",
        all(json!({ "status": { "version": berth_sandbox::Version::default().to_string() } })),
    )?;
    send(kubectl, "apply --server-side", all(spec(false)))?;
    eventually(|| {
        let table = kubectl.run("get tc --no-headers")?;
        ensure!(table.lines().all(|row| row.contains(" Asleep ")), "{table}");
        Ok(())
    })
}

/// Kills the operator, so that it must reconcile everything anew. Returns how many other writes and renewals of Leases the
/// management API has taken until a while after that.
fn writes_at_rest(space: &Space) -> Result<[f64; 2]> {
    sleep(REST / 5);
    let (before, old) = (writes(space)?, Processes::of_role(space.lab, "operator")?);
    space.lab.kill_operator()?;
    let operator = eventually(|| {
        Some(Processes::of_role(space.lab, "operator")?).filter(|new| new.0 != old.0).context("it is old")
    })?;
    step("its first reconciles", || {
        eventually(|| {
            let spent = operator.cpu_seconds();
            sleep(Duration::from_secs(2));
            ensure!(operator.cpu_seconds() - spent < 0.05, "the operator is busy");
            Ok(())
        })
    })?;
    sleep(REST);
    let mut sums = [0.0; 2];
    for (series, count) in writes(space)? {
        let (news, is_lease) = (count - before.get(&series).unwrap_or(&0.0), series.contains(r#",resource="leases""#));
        sums[usize::from(is_lease)] += news;
        if news > 0.0 && !is_lease {
            eprintln!("written at rest: {news} of {series}");
        }
    }
    Ok(sums)
}

/// By anybody, but for requests that store nothing and what Kubernetes itself notes of the operator's restart.
fn writes(space: &Space) -> Result<BTreeMap<String, f64>> {
    let has =
        |line: &str, label: &str, values: &[&str]| values.iter().any(|it| line.contains(&format!(",{label}=\"{it}\"")));
    let mut counts = BTreeMap::new();
    for line in
        space.kubectl.run("get --raw /metrics")?.lines().filter(|line| line.starts_with("apiserver_request_total"))
    {
        let is_ignored =
            has(line, "resource", &["tokenreviews", "subjectaccessreviews", "endpoints", "endpointslices"])
                || (has(line, "subresource", &["token", "status"]) && !has(line, "group", &[berth_api::GROUP]))
                || (has(line, "resource", &["events"]) && has(line, "group", &[""]));
        if has(line, "verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"]) && !is_ignored {
            let (series, count) = line.rsplit_once(' ').context("a metric has no value")?;
            counts.insert(series.to_owned(), count.parse()?);
        }
    }
    Ok(counts)
}

/// Of creating a tenant, and of waking one.
fn times(options: &Options, sleeper: &Tenant) -> Result<[Vec<f64>; 2]> {
    let samples = |time: &dyn Fn() -> Result<f64>| (0..options.samples).map(|_| time()).collect::<Result<Vec<_>>>();
    Ok([samples(&|| time_tenant(sleeper.space))?, samples(&|| time_wake(sleeper))?])
}
