//! Whether NetworkPolicies are enforced: the operator's part, and the program in the pod.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::roles::{POD_IP_VARIABLE, ProbeConfig};
use berth_plan::probes::network as probe;
use tokio::time::{sleep, timeout};

use super::{FAILURES_UNTIL_UNKNOWN, INTERVAL, POLL, RETRY_PAUSE, remove};
use crate::Operator;

const POD_DEADLINE: Duration = Duration::from_mins(5);
/// Some networks let a new pod dial anything until they have caught up with it.
const TRIES: u32 = 15;

pub(super) async fn keep_probing(operator: &Operator) -> Infallible {
    // Outside a pod, no pod could dial it.
    let Some(address) = std::env::var(POD_IP_VARIABLE).ok().and_then(|it| it.parse().ok()) else {
        return std::future::pending().await;
    };
    let mut failures = 0;
    loop {
        let outcome = timeout(POD_DEADLINE, Box::pin(run(operator, address))).await;
        let outcome = outcome.context("its pod has not ended in time").flatten();
        if let Err(error) = &outcome {
            tracing::warn!("cannot tell whether NetworkPolicies are enforced: {error:#}");
        }
        failures = if outcome.is_ok() { 0 } else { failures + 1 };
        let result = probe::result_key(&operator.settings);
        if failures >= FAILURES_UNTIL_UNKNOWN
            && let Ok(Some(found)) = operator.management.get(&result).await
        {
            // The next failure tries again.
            let _ = operator.management.delete(&result, &found).await;
        }
        sleep(if outcome.is_ok() { INTERVAL } else { RETRY_PAUSE }).await;
    }
}

async fn run(operator: &Operator, address: std::net::IpAddr) -> Result<()> {
    let (Operator { settings, management, .. }, set) = (operator, super::set(operator).await?);
    let [policy, pod] = probe::objects(settings, address).map(|object| set.stamp(object));
    management.apply(&policy).await?;
    let outcome = super::run(operator, &pod, probe::outcome).await?;
    if let Ok(is_enforced) = outcome {
        management.apply(&set.stamp(probe::result(settings, is_enforced))).await?;
    }
    remove(operator, &pod.key).await.and(remove(operator, &policy.key).await)?;
    outcome.map(drop).map_err(|why| anyhow!(why))
}

/// Whether the one address answers while the other does not.
pub fn is_enforced(config: &ProbeConfig) -> Result<bool> {
    let answers = |address: &SocketAddr| std::net::TcpStream::connect_timeout(address, 2 * POLL).is_ok();
    let mut has_reached_both = false;
    for _ in 0..TRIES {
        if answers(&config.allowed) {
            // One lost packet proves nothing.
            if !answers(&config.forbidden) && answers(&config.allowed) && !answers(&config.forbidden) {
                return Ok(true);
            }
            has_reached_both = true;
        }
        std::thread::sleep(POLL);
    }
    ensure!(has_reached_both, "the operator does not answer at {}", config.allowed);
    Ok(false)
}
