//! The memory of the agent on a host that is enrolled and free.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_e2e::{Machine, Run, Space, mebibytes};

use super::Options;
use super::figure::{Figure, Target};

const BUDGET_MIB: f64 = 10.0;

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    let mut readings = Vec::new();
    Space::test("bench-host", |space| {
        let machine = Machine::add(space.lab, "idle", "")?;
        machine.shell(&space.berth("host enroll-command --approve").run()?)?;
        space.kubectl.run("wait host/idle --for=create --timeout=2m")?;
        for _ in 0..options.samples {
            std::thread::sleep(Duration::from_secs(10));
            readings.push(machine.shell("cat /proc/$(systemctl show --value --property=MainPID berth-host)/status")?);
        }
        space.kubectl.run("delete host idle --timeout=2m").map(drop)
    })?;
    let figure = |(name, field)| {
        let berth = readings.iter().map(|status| mebibytes(status, field)).collect::<Option<_>>().context(field)?;
        let (baseline, target) = (vec![BUDGET_MIB], Target::AtMost(1.0));
        Ok(Figure { name, unit: "MiB", berth, baseline_name: "budget", baseline, target })
    };
    [("Idle host agent's resident memory", "VmRSS"), ("Idle host agent's anonymous memory", "RssAnon")]
        .into_iter()
        .map(figure)
        .collect()
}
