//! What a tenant with no workers costs at rest, and how fast it answers, beside a bare pod that runs at the same time.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_e2e::{Processes, Space};

use super::create::{USABLE, ask, tenant, time};
use super::figure::{Figure, Target};
use super::{Options, bare_pod};

/// Go collects garbage every two minutes at rest, and then gives memory back.
const SETTLING: Duration = Duration::from_secs(150);
/// Each has one such collection, and two of the operator's visits.
const INTERVAL: Duration = Duration::from_secs(130);
const REQUESTS: usize = 500;
/// Each of the two runs of curl keeps one connection.
const LOAD: &str = r#"url=https://kubernetes:6443/api/v1/namespaces/default/configmaps
    timed() { api --output /dev/null --write-out '%{time_total}\n' "$@"; }
    timed --json '{"metadata": {"generateName": "load-"}, "data": {"a": "b"}}' "$url?n=[1-$1]"
    timed "$url/kube-root-ca.crt?n=[1-$1]""#;
const WRITES: u32 = 4000;
/// Prints each answer's status, and then the milliseconds that all took.
const CROWD: &str = r#"url=https://kubernetes:6443/api/v1/namespaces/default/configmaps; began=$(date +%s%3N)
    api --parallel --parallel-max 32 --no-progress-meter --output /dev/null --write-out '%{http_code}\n' \
        --json '{"metadata": {"generateName": "load-"}, "data": {"a": "b"}}' "$url?n=[1-$1]"
    echo $(($(date +%s%3N) - began))"#;

const FIGURES: [(&str, &str, Target); 4] = [
    ("Idle tenant's memory", "MiB", Target::AtMost(0.9)),
    ("Idle tenant's CPU", "ms/s", Target::AtMost(1.0)),
    ("API latency, 99th percentile", "ms", Target::AtMost(1.05)),
    ("Writes by 32 clients at once", "/s", Target::AtLeast(0.95)),
];

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-idle", |space| {
        time(space, &[bare_pod::prepare(space, "bare")?], USABLE)?;
        time(space, &[tenant("demo")], USABLE)?;
        sleep(SETTLING);
        let of = |selector: &str| Processes::of(&space.kubectl.list(&format!("pods -l {selector}"))?);
        let both = [of("berth.dev/tenant")?, of("bare")?];
        let [mut memory, mut cpu, mut latency, mut writes] = FIGURES.map(|it| Figure::new("bare pod", it));
        for _ in 0..options.samples {
            let before = both.each_ref().map(Processes::cpu_seconds);
            sleep(INTERVAL);
            let [own, bare] = [0, 1].map(|it| 1000.0 * (both[it].cpu_seconds() - before[it]) / INTERVAL.as_secs_f64());
            cpu.add(own, bare);
            memory.add(both[0].memory("RssAnon")?, both[1].memory("RssAnon")?);
        }
        for _ in 0..options.samples {
            latency.add(slowest_percent(space, "demo")?, slowest_percent(space, "bare")?);
        }
        for _ in 0..options.samples {
            writes.add(writes_a_second(space, "demo")?, writes_a_second(space, "bare")?);
        }
        space.kubectl.run("delete pod bare").map(|_| vec![memory, cpu, latency, writes])
    })
}

fn slowest_percent(space: &Space, name: &str) -> Result<f64> {
    let lines = ask(space, name, &format!("set -e\n{LOAD}"), &REQUESTS.to_string())?;
    let mut seconds = lines.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(seconds.len() == 2 * REQUESTS, "only {} requests were answered", seconds.len());
    seconds.sort_by(f64::total_cmp);
    Ok(1000.0 * seconds[seconds.len() * 99 / 100])
}

fn writes_a_second(space: &Space, name: &str) -> Result<f64> {
    let output = ask(space, name, CROWD, &WRITES.to_string())?;
    let (statuses, milliseconds) = output.trim().rsplit_once('\n').context("curl has printed nothing")?;
    let stored = u32::try_from(statuses.lines().filter(|status| *status == "201").count())?;
    ensure!(stored == WRITES, "only {stored} writes were taken");
    Ok(1000.0 * f64::from(WRITES) / milliseconds.parse::<f64>()?)
}
