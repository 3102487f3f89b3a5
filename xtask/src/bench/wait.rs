//! How long a user waits for a tenant that sleeps, and for one from a pool.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, Tenant};
use serde_json::json;

use super::Options;
use super::create::{USABLE, time_bare_pod};
use super::figure::{Figure, Target};

/// So that most of its timers are due when it wakes.
const LIGHT_SLEEP: Duration = Duration::from_secs(20);

/// Takes turns with the bare pod, after a reconcile that is not counted.
pub fn compare(
    options: &Options,
    space: &Space,
    path: &str,
    own: impl Fn() -> Result<f64>,
) -> Result<(Vec<f64>, Vec<f64>)> {
    let (mut berth, mut baseline) = (Vec::new(), Vec::new());
    for round in 0..=u16::from(options.samples) * 3 {
        let sample = berth.len().try_into()?;
        options.spread(sample);
        let of_bare = time_bare_pod(space, path)?;
        options.spread(sample);
        if let (Some(of_bare), of_berth, 1..) = (of_bare, own()?, round) {
            baseline.push(of_bare);
            berth.push(of_berth);
        }
        if berth.len() == usize::from(options.samples) {
            break;
        }
    }
    ensure!(berth.len() == usize::from(options.samples), "the bare pod restarted in most rounds");
    Ok((berth, baseline))
}

fn seconds(work: impl FnOnce() -> Result<String>) -> Result<f64> {
    let began = Instant::now();
    work().map(|_| began.elapsed().as_secs_f64())
}

/// Of a tenant that sleeps, and does so again afterwards.
pub fn time_wake(tenant: &Tenant) -> Result<f64> {
    let took = seconds(|| tenant.kubectl.run("get pods"))?;
    tenant.wait_until(&["Ready"])?;
    tenant.space.berth("sleep").arg(&tenant.name).run().map(|_| took)
}

pub fn wake(options: &Options) -> Result<Vec<Figure>> {
    let depths = [("Deep", "Deep wake to first answer", 1.15), ("Light", "Light wake to first answer", 0.2)];
    let measure = |(depth, name, target)| {
        Space::measure("bench-wake", |space| {
            let tenant = space.create("demo", &json!({ "sleep": { "depth": depth } }), 0)?;
            space.berth("sleep demo").run()?;
            let (berth, baseline) = compare(options, space, "/readyz", || {
                if depth == "Light" {
                    tenant.wait_until_suspended()?;
                    sleep(LIGHT_SLEEP);
                }
                time_wake(&tenant)
            })?;
            let target = Target::AtMost(target);
            Ok(Figure { name, unit: "s", berth, baseline_name: "bare pod's /readyz", baseline, target })
        })
    };
    depths.into_iter().map(measure).collect()
}

pub fn claim(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-claim", |space| {
        let (berth, baseline) = compare(options, space, USABLE, || {
            space.apply("TenantPool", "ci", &json!({}))?;
            space.kubectl.wait_until("tenantpool ci", &["Ready"])?;
            let took = seconds(|| {
                space.berth("claim ci --save-kubeconfig").arg(space.path("config")).run()?;
                space.kubectl.with_kubeconfig(space.path("config")).run(&format!("get --raw {USABLE}"))
            })?;
            space.kubectl.run("delete tenantpools,tc --all --timeout=4m").map(|_| took)
        })?;
        let (name, target) = ("Claim to first answer", Target::AtMost(0.1));
        Ok(vec![Figure { name, unit: "s", berth, baseline_name: "bare pod, usable", baseline, target }])
    })
}
