//! Finds the pod that takes most of the worker's disk, and ends it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use berth_api::roles::WorkerConfig;
use k8s_openapi::api::core::v1::Pod;

use super::usage;
use crate::cri::{Container, Runtime};
use crate::mounts;
use crate::worker::evictor::Evictor;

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
    /// The largest of the pods that may be evicted. There is none where they are not what fills the disk,
    /// as during a large pull, with data in a hostPath, or beside a large pod that is spared.
    fn culprit(self, mut pods: BTreeMap<String, Candidate>) -> Option<Candidate> {
        pods.retain(|_, pod| !pod.is_spared());
        let are_to_blame = pods.values().map(|pod| pod.bytes).sum::<u64>() > self.used / 2;
        let largest = pods.into_values().max_by_key(|pod| pod.bytes);
        largest.filter(|pod| are_to_blame && pod.bytes >= self.room / 100 * LEAST_PERCENT)
    }
}

pub async fn evict_largest(config: &WorkerConfig, runtime: &Runtime, worker: &str, disk: Disk) -> Result<()> {
    let mut candidates = measure(config, runtime).await?;
    let evictor = Evictor::new(config, worker).await?;
    for (uid, candidate) in &mut candidates {
        candidate.pod = evictor.pod(uid).cloned();
    }
    let Candidate { bytes, containers, .. } =
        disk.culprit(candidates).context("no pod that may be evicted takes much of it")?;
    let message = format!(
        "{worker} is running out of its {} MiB of ephemeral storage, of which this pod takes most: {} MiB",
        disk.room >> 20,
        bytes >> 20
    );
    evictor.evict(runtime, &containers, &message).await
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

#[cfg(test)]
mod tests {
    use serde_json::json;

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
        Disk { used: 1700, room: 2000 }.culprit(pods).map(|pod| pod.bytes)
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
