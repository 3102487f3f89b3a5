//! Shared workers: what the syncer adds to a pod's start, and what it takes itself.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Kubectl, Processes, Run, Space, Tenant, eventually};
use berth_plan::objects::text;
use serde_json::{Value, json};

use super::Options;
use super::figure::{Figure, Target};

const SETTLING: Duration = Duration::from_secs(20);
const MANY: u32 = 1000;

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-shared", |space| {
        let mut first =
            Figure::new("a virtual worker", ("From create to a first running pod", "s", Target::AtMost(0.7)));
        for _ in 0..options.samples {
            first.add(first_pod(space, "--shared")?, first_pod(space, "--workers=1")?);
        }
        space.berth("create demo --shared").run()?;
        let (tenant, mut figures) = (space.tenant("demo")?, vec![first]);
        figures.push(memory(&tenant, "Memory of an idle syncer", 15.0)?);
        for (name, count) in [("One pod, until it is ready", 1), ("A hundred pods, until the last is ready", 100)] {
            let mut figure = Figure::new("directly", (name, "s", Target::AtMost(1.15)));
            for sample in 0..options.samples {
                let time = |kubectl| {
                    options.spread(sample);
                    start_and_remove(kubectl, count)
                };
                figure.add(time(&tenant.kubectl)?, time(&space.kubectl)?);
            }
            figures.push(figure);
        }
        fill(&tenant)?;
        figures.push(memory(&tenant, "Memory of a syncer with 1,000 pods that wait for a node", 40.0)?);
        Ok(figures)
    })
}

/// The syncer has every image pulled, so the baseline does too.
fn create(kubectl: &Kubectl, count: u32) -> Result<()> {
    let container =
        json!({ "name": "main", "image": BUSYBOX, "imagePullPolicy": "Always", "command": ["sleep", "1d"] });
    let pod = |number: u32| {
        let metadata = json!({ "name": format!("timed-{number}"), "labels": { "timed": "true" } });
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": { "terminationGracePeriodSeconds": 1, "containers": [container] } })
    };
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": (0..count).map(pod).collect::<Value>() });
    kubectl.command("create --validate=false --filename=-").run_with(&list.to_string()).map(drop)
}

/// `kubectl wait` would take many pods one at a time.
fn start(kubectl: &Kubectl, count: u32) -> Result<()> {
    create(kubectl, count)?;
    kubectl.run(&format!("wait pod/timed-{} --for=condition=Ready --timeout=5m", count - 1))?;
    if count > 1 {
        eventually(|| {
            let ready = kubectl.run("get pods -l timed --no-headers")?.matches(" 1/1 ").count();
            ensure!(u32::try_from(ready)? == count, "{ready} pods are ready");
            Ok(())
        })?;
    }
    Ok(())
}

fn start_and_remove(kubectl: &Kubectl, count: u32) -> Result<f64> {
    let began = Instant::now();
    let seconds = start(kubectl, count).map(|()| began.elapsed().as_secs_f64())?;
    kubectl.run("delete pods -l timed --wait=false")?;
    kubectl.wait_until_gone("pods -l timed").map(|()| seconds)
}

fn first_pod(space: &Space, workers: &str) -> Result<f64> {
    let began = Instant::now();
    space.berth("create first").arg(workers).run()?;
    let seconds = start(&space.tenant("first")?.kubectl, 1).map(|()| began.elapsed().as_secs_f64())?;
    space.berth("delete first").run().map(|_| seconds)
}

/// No node of the sandbox has room for so many, so none is to take them.
fn fill(tenant: &Tenant) -> Result<()> {
    let (kubectl, workers) =
        (&tenant.space.kubectl, json!({ "capacity": { "pods": 2 * MANY }, "nodeSelector": { "no": "node" } }));
    kubectl.patch("workerpool demo", &json!({ "spec": { "shared": workers } }))?;
    let pool = kubectl.wait_until("workerpool demo", &["Ready", "UpToDate"])?;
    create(&tenant.kubectl, MANY)?;
    eventually(|| {
        let made = kubectl.within(text(&pool["status"]["workloadNamespace"])).run("get pods --output=name")?;
        ensure!(u32::try_from(made.matches("timed-").count())? == MANY, "not all pods are made");
        Ok(())
    })
}

fn memory(tenant: &Tenant, name: &'static str, budget: f64) -> Result<Figure> {
    sleep(SETTLING);
    let syncer = Processes::of(&tenant.pods("worker")?)?.only("cmdline", |words| words.contains("\0serve\0"))?;
    Ok(Figure::at_most((name, "MiB", 1.0), vec![syncer.memory("RssAnon")?], "budget", vec![budget]))
}
