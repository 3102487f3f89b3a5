//! Runs the pods of `berth_plan::probes` now and then.

mod confinement;
pub mod network;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::settings::SETTINGS_CONFIG_MAP;
use berth_plan::objects::{Key, Object, Set, kind};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use tokio::time::sleep;

use crate::Operator;

const INTERVAL: Duration = Duration::from_hours(1);
const RETRY_PAUSE: Duration = Duration::from_mins(5);
/// How many runs in a row must come to no end before the last result is given up.
const FAILURES_UNTIL_UNKNOWN: u32 = 3;
const POLL: Duration = Duration::from_secs(2);

pub(crate) async fn keep_probing(operator: &Operator) -> Infallible {
    tokio::select! {
        never = network::keep_probing(operator) => never,
        never = confinement::keep_probing(operator) => never,
    }
}

async fn set(Operator { settings, management, .. }: &Operator) -> Result<Set> {
    let owner = Key::new(kind::CONFIG_MAP, &settings.namespace, SETTINGS_CONFIG_MAP);
    Ok(berth_plan::probes::set(&management.find::<ConfigMap>(&owner).await?.context("Berth's settings are gone")?))
}

/// Makes `pod` anew, and waits for its `outcome`. The caller sets the deadline.
async fn run<T>(operator: &Operator, pod: &Object, outcome: impl Fn(&Pod) -> Option<T>) -> Result<T> {
    remove(operator, &pod.key).await?;
    operator.management.create(pod).await?;
    loop {
        sleep(POLL).await;
        if let Some(outcome) = outcome(&operator.management.find(&pod.key).await?.context("its pod is gone")?) {
            return Ok(outcome);
        }
    }
}

async fn remove(Operator { management, .. }: &Operator, key: &Key) -> Result<()> {
    while let Some(found) = management.get(key).await? {
        management.delete(key, &found).await?;
        sleep(POLL).await;
    }
    Ok(())
}
