//! Whether the pods that were on this Node before the worker started are back.
//!
//! Until the kubelet has reported on them, the API still says that they run, and `kubectl exec` fails.

use std::time::Duration;

use anyhow::Result;
use berth_api::roles::WorkerConfig;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::time::{sleep, timeout};

use super::membership;
use crate::repeated_errors::RepeatedErrors;

const POLL: Duration = Duration::from_millis(500);
/// More than a kubelet runs.
pub const MOST_PODS: u32 = 500;

/// `boot` is when the worker started.
pub async fn restarted(config: &WorkerConfig, name: &str, boot: Timestamp, deadline: Duration) {
    let mut errors = RepeatedErrors::default();
    let wait = async {
        while !are_back(config, name, boot).await.inspect_err(|it| errors.note("list pods", it)).unwrap_or(false) {
            sleep(POLL).await;
        }
    };
    if timeout(deadline, wait).await.is_err() {
        tracing::warn!("no longer waiting for this Node's pods to start again");
    }
}

async fn are_back(config: &WorkerConfig, name: &str, boot: Timestamp) -> Result<bool> {
    let pods = Api::<Pod>::all(membership::client(config, membership::kubelet_identity())?);
    let own = format!("spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed");
    let found = pods.list(&ListParams::default().fields(&own).limit(MOST_PODS)).await?;
    Ok(found.iter().all(|pod| is_back(pod, boot)))
}

/// Also true of a pod that cannot start, for which it is no use to wait.
fn is_back(pod: &Pod, boot: Timestamp) -> bool {
    let is_old = pod.creation_timestamp().is_some_and(|time| time.0 < boot);
    let Some(status) = pod.status.as_ref().filter(|_| is_old && pod.metadata.deletion_timestamp.is_none()) else {
        return true;
    };
    let has_started = |container: &ContainerStatus| {
        let state = container.state.clone().unwrap_or_default();
        let since = state.running.and_then(|it| it.started_at).or(state.terminated.and_then(|it| it.started_at));
        since.is_some_and(|time| time.0.as_second() >= boot.as_second())
    };
    let is_stuck = |container: &ContainerStatus| {
        let reason = container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
        reason.is_some_and(|reason| !["ContainerCreating", "PodInitializing"].contains(&reason))
    };
    let containers = || status.container_statuses.iter().flatten();
    containers().all(has_started) || containers().chain(status.init_container_statuses.iter().flatten()).any(is_stuck)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_from_before_the_start_is_not_believed() {
        let [before, boot, after] = ["01", "02", "03"].map(|day| format!("2030-01-{day}T00:00:00Z"));
        for (state, expected) in [
            (json!({"running": {"startedAt": before}}), false),
            (json!({"waiting": {"reason": "ContainerCreating"}}), false),
            (json!({"waiting": {"reason": "ImagePullBackOff"}}), true),
            (json!({"running": {"startedAt": after}}), true),
        ] {
            let status = json!({"containerStatuses": [{"state": state}]});
            let pod = serde_json::from_value(json!({"metadata": {"creationTimestamp": before}, "status": status}));
            assert_eq!(is_back(&pod.unwrap(), boot.parse().unwrap()), expected, "{state}");
        }
    }
}
