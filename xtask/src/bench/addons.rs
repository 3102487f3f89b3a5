//! The memory of the addons that a tenant with one worker has by default.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_e2e::{Processes, Run, Space, eventually};
use serde_json::json;

use super::Options;
use super::figure::{Figure, Target};

const BUDGET_MIB: f64 = 60.0;
/// Go collects garbage every two minutes at rest, and then gives memory back.
const SETTLING: Duration = Duration::from_secs(150);
const INTERVAL: Duration = Duration::from_secs(15);

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-addons", |space| {
        let tenant = space.create(
            "demo",
            &json!({ "addons": { "metrics": { "image": space.lab.push_metrics_server()? } } }),
            0,
        )?;
        let pods = [tenant.kubectl.list("pods -A")?.len(), space.kubectl.list("pods")?.len()];
        ensure!(pods == [0, 2], "with no worker, there are more pods than the API's and etcd's");
        space.berth("scale demo --workers 1").run()?;
        eventually(|| tenant.kubectl.run("top node demo-worker-0"))?;
        sleep(SETTLING);
        let of = |selector: &str| Processes::of(&tenant.kubectl.list(&format!("pods -A {selector}"))?);
        let mut figures = [
            ("Memory of CoreDNS, kube-proxy, the agent and metrics-server", of("")?),
            ("Memory of metrics-server alone", of("-l k8s-app=berth-metrics-server")?),
        ]
        .map(|(name, processes)| (Figure::new("budget", (name, "MiB", Target::AtMost(1.0))), processes));
        for _ in 0..options.samples {
            sleep(INTERVAL);
            for (figure, processes) in &mut figures {
                figure.add(processes.memory("RssAnon")?, BUDGET_MIB);
            }
        }
        Ok(figures.map(|(figure, _)| figure).into())
    })
}
