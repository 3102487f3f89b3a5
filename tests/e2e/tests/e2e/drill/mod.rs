//! Tenants are created, changed, put to sleep, upgraded and deleted under writers, while things break around them.
//!
//! `BERTH_SEED` chooses the order of changes and faults, and `BERTH_ROUNDS` how often each is drawn.

mod changes;
mod faults;
mod resident;

use anyhow::{Context, Result, bail, ensure};
use berth_api::names::digest;
use berth_e2e::{Lab, Space, eventually, step};
use berth_plan::objects::{is_ready, is_terminating, name, text};
use berth_sandbox::Version;
use serde_json::Value;

use self::changes::{Change, Fleet};
use self::faults::Fault;
use self::resident::Resident;

/// Clients keep a few idle connections for a while, each with a descriptor and a task.
const SLACK: u64 = 4;
/// In the order of [`holdings`]. The gateway also keeps eight pipes for splicing.
const ALLOWED: [u64; 4] = [SLACK, SLACK, SLACK, SLACK + 16];

#[test]
fn soak_nothing_is_lost_or_leaked_whatever_breaks() -> Result<()> {
    let setting = |name| std::env::var(name).map_or(Ok(1), |it| it.parse::<u16>()).context(name);
    let (seed, rounds) = (setting("BERTH_SEED")?, setting("BERTH_ROUNDS")?);
    eprintln!("BERTH_SEED={seed} BERTH_ROUNDS={rounds}");
    Lab::apart(Version::V1_34, |lab| {
        Space::test_in(lab, "drill", |space| {
            let (at_rest, mut fleet) = (holdings(lab)?, Fleet::found(space)?);
            let resident = Resident::found(space)?;
            let mut lasting = eventually(|| pods_at_rest(lab))?;
            for (number, (change, fault)) in script(seed, rounds).into_iter().enumerate() {
                step(&format!("{number}: {change:?} with {fault:?}"), || {
                    let subject = fleet.begin(change, number)?;
                    fault.strike(space, &subject)?;
                    fleet.converge().and_then(|()| resident.converge())
                })?;
                let pods = eventually(|| pods_at_rest(lab))?;
                if fault.ends_berth() {
                    lasting = pods;
                } else {
                    still_run(lab, &lasting, &pods)?;
                }
            }
            resident.dissolve()?;
            // So many that one task or descriptor for each would show.
            step("a crowd", || fleet.add(SLACK + 2))?;
            fleet.dissolve()?;
            space.kubectl.wait_until_gone("berth,all,secrets,pvc,pv,pdb,networkpolicies,endpointslices")?;
            space.kubectl.wait_until_gone("configmaps --field-selector=metadata.name!=kube-root-ca.crt")?;
            eventually(|| {
                let now = holdings(lab)?;
                ensure!(
                    (0..ALLOWED.len()).all(|it| now[it] <= at_rest[it] + ALLOWED[it]),
                    "{at_rest:?} grew to {now:?}"
                );
                eprintln!("tasks and descriptors of the operator and the gateway: {at_rest:?} before, {now:?} after");
                Ok(())
            })?;
            still_run(lab, &lasting, &pods_at_rest(lab)?)
        })
    })
}

/// Every round has each fault once. Those that end Berth's own processes come first, or they would hide any leak.
fn script(seed: u16, rounds: u16) -> Vec<(Change, Fault)> {
    fn shuffled<T: Copy>(all: &[T], count: usize, salt: &str) -> Vec<T> {
        let mut drawn: Vec<_> = all.iter().copied().cycle().take(count).enumerate().collect();
        drawn.sort_by_key(|(index, _)| digest(&format!("{salt} {index}"), 8));
        drawn.into_iter().map(|(_, it)| it).collect()
    }
    let count = Fault::ALL.len() * usize::from(rounds);
    let mut faults = shuffled(&Fault::ALL, count, &format!("faults {seed}"));
    faults.sort_by_key(|fault| !fault.ends_berth());
    shuffled(&Change::ALL, count, &format!("changes {seed}")).into_iter().zip(faults).collect()
}

/// Of the operator and the gateway.
fn pods_at_rest(lab: &Lab) -> Result<Vec<Value>> {
    let pods = lab.kubectl.within("berth-system").list("pods -l app.kubernetes.io/component!=probe")?;
    ensure!(pods.len() == 2 && pods.iter().all(is_ready), "Berth is not at rest");
    Ok(pods)
}

/// A restart would also hide any leak.
fn still_run(lab: &Lab, lasting: &[Value], pods: &[Value]) -> Result<()> {
    let container = |pod: &Value| pod["status"]["containerStatuses"][0].clone();
    for (before, now) in lasting.iter().zip(pods) {
        if container(before)["containerID"] != container(now)["containerID"] {
            let log = lab.kubectl.within("berth-system").run(&format!("logs --previous --tail=20 {}", name(now)));
            let log = log.unwrap_or_else(|error| error.to_string());
            bail!("{} has restarted for no reason: {} became {}\n{log}", name(now), container(before), container(now));
        }
    }
    Ok(())
}

fn holdings(lab: &Lab) -> Result<Vec<u64>> {
    // Until the operator has its watches.
    std::thread::sleep(std::time::Duration::from_secs(5));
    let mut counts = Vec::new();
    for role in ["operator", "gateway"] {
        let pods = lab.kubectl.within("berth-system").list(&format!("pods -l app.kubernetes.io/component={role}"))?;
        let pod = pods.iter().find(|pod| !is_terminating(pod)).context("it has no pod")?;
        let page = lab.fetch(&format!("http://{}:8080/metrics", text(&pod["status"]["podIP"])))?;
        ensure!(!page.contains("resource_namespace=\"drill\""), "a deleted resource still has metrics");
        for metric in ["berth_tasks ", "process_open_fds "] {
            counts.push(page.lines().find_map(|line| line.strip_prefix(metric)).context(metric)?.parse()?);
        }
    }
    Ok(counts)
}
