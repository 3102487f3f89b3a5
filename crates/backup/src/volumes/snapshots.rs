//! A job's side of CSI snapshots, which the operator takes. It runs on a thread that may block.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berth_api::snapshot::{SnapshotOrders, SnapshotProgress, SnapshotStage};

const POLL: Duration = Duration::from_millis(20);
/// Pods may hold locks for their hooks meanwhile, and the store keeps a revision for five minutes.
const TIME_TO_TAKE: Duration = Duration::from_mins(2);
/// A cloud uploads a snapshot before it makes a disk of it.
const TIME_TO_SERVE: Duration = Duration::from_mins(30);

/// Returns once no later write can be in them. `pause` is for how long pods may stay frozen, if any are.
pub fn wait_until_taken(orders: &SnapshotOrders, pause: Option<Duration>) -> Result<()> {
    wait(orders, "taken", pause.unwrap_or(TIME_TO_TAKE), |progress| match (&progress.stage, &progress.why) {
        // The driver's error may pass, but frozen pods do not wait for that.
        (SnapshotStage::Taking, Some(why)) if pause.is_some() => bail!("{why}"),
        (stage, _) => Ok((*stage != SnapshotStage::Taking).then_some(())),
    })
}

/// The address of the pod that serves each worker's.
pub fn servers(orders: &SnapshotOrders) -> Result<BTreeMap<String, String>> {
    wait(orders, "mounted", TIME_TO_SERVE, |progress| match &progress.stage {
        SnapshotStage::Served(addresses) => Ok(Some(addresses.clone())),
        _ => Ok(None),
    })
}

fn wait<T>(
    orders: &SnapshotOrders,
    goal: &str,
    limit: Duration,
    reached: impl Fn(&SnapshotProgress) -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    loop {
        // The kubelet replaces the file as it changes.
        let text = std::fs::read_to_string(&orders.progress_file).unwrap_or_default();
        let progress: SnapshotProgress = if text.is_empty() {
            SnapshotProgress::default()
        } else {
            serde_json::from_str(&text).context("the operator's answer cannot be read")?
        };
        if progress.stage == SnapshotStage::Ended {
            bail!("{}", progress.why.unwrap_or_default());
        } else if let Some(value) = reached(&progress)? {
            return Ok(value);
        } else if Instant::now() > deadline {
            bail!(
                "they were not {goal} within {limit:?}{}",
                progress.why.map(|why| format!(": {why}")).unwrap_or_default()
            );
        }
        std::thread::sleep(POLL);
    }
}
