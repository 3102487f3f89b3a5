//! Finds the pod that takes most of the worker's disk, and ends it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::roles::WorkerConfig;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::timeout;

use super::usage;
use crate::mounts;
use crate::worker::cri::{Container, Runtime};
use crate::worker::membership;
use crate::worker::pods::MOST_PODS;

const API_DEADLINE: Duration = Duration::from_secs(10);
/// A smaller pod is not why the disk is full.
const LEAST_PERCENT: u64 = 2;
/// From here on, the kubelet would not evict a pod either.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

#[derive(Default)]
struct Candidate {
    bytes: u64,
    containers: Vec<Container>,
    /// `None` if the API is away, or no longer has it.
    pod: Option<Pod>,
}

impl Candidate {
    fn is_spared(&self) -> bool {
        self.pod.as_ref().and_then(|pod| pod.spec.as_ref()?.priority) >= Some(CRITICAL_PRIORITY)
    }
}

/// The worker's, in bytes.
#[derive(Clone, Copy)]
pub struct Disk {
    pub used: u64,
    pub room: u64,
}

impl Disk {
    /// The largest of the pods that may be evicted, with its uid. There is none where they are not what fills the disk,
    /// as during a large pull, with data in a hostPath, or beside a large pod that is spared.
    fn culprit(self, mut pods: BTreeMap<String, Candidate>) -> Option<(String, Candidate)> {
        pods.retain(|_, pod| !pod.is_spared());
        let are_to_blame = pods.values().map(|pod| pod.bytes).sum::<u64>() > self.used / 2;
        let largest = pods.into_iter().max_by_key(|(_, pod)| pod.bytes);
        largest.filter(|(_, pod)| are_to_blame && pod.bytes >= self.room / 100 * LEAST_PERCENT)
    }
}

pub async fn evict_largest(config: &WorkerConfig, runtime: &Runtime, worker: &str, disk: Disk) -> Result<()> {
    let client = membership::client(config, membership::kubelet_identity())?;
    let mut candidates = measure(config, runtime).await?;
    // If the API is away, the writing must still stop.
    for pod in pods_on(client.clone(), worker).await.unwrap_or_default() {
        if let Some(candidate) = candidates.get_mut(&pod.uid().unwrap_or_default()) {
            candidate.pod = Some(pod);
        }
    }
    let (uid, Candidate { bytes, containers, pod }) =
        disk.culprit(candidates).context("no pod that may be evicted takes much of it")?;
    let first = containers.first().context("the pod has no container")?;
    let (namespace, name) = (first.pod("namespace"), first.pod("name"));
    let message = format!(
        "{worker} is running out of its {} MiB of ephemeral storage, of which this pod takes most: {} MiB",
        disk.room >> 20,
        bytes >> 20
    );
    tracing::warn!("evicting {namespace}/{name}: {message}");
    for killed in futures::future::join_all(containers.iter().map(|it| runtime.kill(it))).await {
        drop(killed.inspect_err(|error| tracing::warn!("{error:#}")));
    }
    // Only a deletion makes the kubelet remove the pod's files.
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
    let same = Preconditions { uid: Some(uid), resource_version: None };
    let options = DeleteParams::default().grace_period(1).preconditions(same);
    timeout(API_DEADLINE, pods.delete(&name, &options)).await.context("the API does not answer")??;
    if let Some(pod) = pod {
        timeout(API_DEADLINE, report(client, &pod, worker, &message)).await??;
    }
    Ok(())
}

async fn pods_on(client: Client, worker: &str) -> Result<Vec<Pod>> {
    let pods = Api::<Pod>::all(client);
    let own = ListParams::default().fields(&format!("spec.nodeName={worker}")).limit(MOST_PODS);
    Ok(timeout(API_DEADLINE / 5, pods.list(&own)).await??.items)
}

/// By the pods' uids.
async fn measure(config: &WorkerConfig, runtime: &Runtime) -> Result<BTreeMap<String, Candidate>> {
    let mut pods = BTreeMap::<_, Candidate>::new();
    for container in runtime.containers().await? {
        pods.entry(container.pod("uid")).or_default().containers.push(container);
    }
    let (images, measured, mounts) = (runtime.images().await?, runtime.layer_sizes().await?, mounts::all()?);
    let shares: Vec<_> = images
        .iter()
        .map(|image| {
            let users = pods.values().filter(|pod| pod.containers.iter().any(|it| it.uses(image)));
            (image, image.size / users.count().max(1) as u64)
        })
        .collect();
    for (uid, Candidate { bytes, containers, .. }) in &mut pods {
        let logs = containers.iter().take(1).map(|it| format!("{}_{}_{uid}", it.pod("namespace"), it.pod("name")));
        let mut directories: Vec<_> = logs.map(|name| Path::new("/var/log/pods").join(name)).collect();
        directories.push(Path::new("/var/lib/kubelet/pods").join(uid));
        // Otherwise images and layers are on their own claim.
        if !config.collects_images {
            let used = shares.iter().filter(|(image, _)| containers.iter().any(|it| it.uses(image)));
            *bytes += used.map(|(_, share)| share).sum::<u64>();
            for container in containers.iter() {
                let root = Path::new(&container.id).join("rootfs");
                match mounts.iter().find(|it| it.point.ends_with(&root)).and_then(mounts::Mount::upper_directory) {
                    Some(layer) => directories.push(layer),
                    None => *bytes += measured.get(&container.id).unwrap_or(&0),
                }
            }
        }
        *bytes += usage::of(directories).await?;
    }
    Ok(pods)
}

async fn report(client: Client, pod: &Pod, worker: &str, message: &str) -> Result<()> {
    let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
    let event: Event = serde_json::from_value(json!({
        "metadata": {"generateName": "berth."},
        "involvedObject": pod.object_ref(&()),
        "type": "Warning",
        "reason": "Evicted",
        "message": message,
        "source": {"component": "berth-worker", "host": worker},
        "firstTimestamp": now,
        "lastTimestamp": now,
    }))?;
    Api::namespaced(client, &pod.namespace().unwrap_or_default()).create(&PostParams::default(), &event).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size of the pod that is evicted.
    fn culprit(ordinary: &[u64], spared: &[u64]) -> Option<u64> {
        let critical: Pod =
            serde_json::from_value(json!({"metadata": {}, "spec": {"containers": [], "priority": CRITICAL_PRIORITY}}))
                .unwrap();
        let candidate = |bytes: u64, pod: Option<Pod>| Candidate { bytes, containers: Vec::new(), pod };
        let ordinary = ordinary.iter().map(|bytes| candidate(*bytes, None));
        let all = ordinary.chain(spared.iter().map(|bytes| candidate(*bytes, Some(critical.clone()))));
        let pods = all.enumerate().map(|(uid, pod)| (uid.to_string(), pod)).collect();
        Disk { used: 1700, room: 2000 }.culprit(pods).map(|(_, pod)| pod.bytes)
    }

    #[test]
    fn no_pod_is_evicted_for_what_is_not_the_pods() {
        assert_eq!(culprit(&[50, 1400, 10], &[]), Some(1400));
        assert_eq!(culprit(&[50; 30], &[]), Some(50));
        assert_eq!(culprit(&[30; 50], &[]), None);
        assert_eq!(culprit(&[50, 50, 10], &[]), None);
    }

    #[test]
    fn no_pod_is_evicted_for_those_that_are_spared() {
        assert_eq!(culprit(&[50, 50], &[1400]), None);
        assert_eq!(culprit(&[400], &[300; 4]), None);
        assert_eq!(culprit(&[500, 400], &[700]), Some(500));
    }
}
