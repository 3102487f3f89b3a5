//! Removing pods.

use berth_api::Reason;
use k8s_openapi::api::core::v1::Pod;

use crate::Result;
use crate::objects::{Key, PodExt, Typed};
use crate::reconcile::{Actions, Api, Deletion, Verb};
use crate::verdict::Cause;

/// Returns why one of them could not be evicted, if one could not.
pub fn evict(actions: &mut Actions, api: Api, pods: &[Pod]) -> Result<Option<String>> {
    let keys: Vec<_> = pods.iter().filter(|pod| !pod.is_deleted()).map(Typed::key).collect();
    let outcomes = actions.run_each(keys.iter().map(|key| api.action(key.clone(), Verb::Evict)));
    let mut blocker = None;
    for (key, error) in keys.iter().zip(outcomes).filter_map(|(key, outcome)| Some((key, outcome.err()?))) {
        match error.status() {
            Some(status) if status.code == 404 => {}
            Some(status) => {
                // The cause names the budget.
                let cause = status.details.as_ref().and_then(|details| details.causes.first());
                blocker.get_or_insert(format!("{key}: {}", cause.map_or(&status.message, |cause| &cause.message)));
            }
            None => return Err(error),
        }
    }
    Ok(blocker)
}

/// Ends pods that have nobody to hand over to, such as those of a deleted resource, and returns those that were there.
pub fn hurry<'a>(actions: &mut Actions, pods: impl IntoIterator<Item = &'a Pod>) -> Result<Vec<Key>> {
    let pods: Vec<_> = pods.into_iter().collect();
    let slow = pods.iter().filter(|pod| pod.metadata.deletion_grace_period_seconds.is_none_or(|seconds| seconds > 1));
    actions.run_all(slow.map(|pod| {
        let deletion = Deletion { uid: pod.metadata.uid.clone(), grace_seconds: Some(1), ..Deletion::default() };
        Api::Management.action(pod.key(), Verb::Delete(deletion))
    }))?;
    Ok(pods.into_iter().map(Typed::key).collect())
}

/// For a deleted resource that waits for this object to go.
pub fn still_there(key: &Key) -> Cause {
    Cause::new(Reason::Deleting, format!("{key} is still there"))
}

/// Whether a drain must move this pod.
pub fn is_evictable(pod: &Pod) -> bool {
    let from_daemon_set = pod.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "DaemonSet");
    !from_daemon_set && !pod.has_ended() && !is_static(pod)
}

pub fn is_static(pod: &Pod) -> bool {
    pod.annotation("kubernetes.io/config.mirror").is_some()
}
