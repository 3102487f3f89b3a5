//! Follows the worker's own Node, on which the operator says which volumes to make and to erase.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use berth_api::roles::{
    ERASED_ANNOTATION, INOTIFY_ANNOTATION, ORDERS_ANNOTATION, SEND_BUFFER_ANNOTATION, WorkerConfig, WorkerOrders,
};
use berth_api::volume::{WORKER_VOLUME_DIRECTORY, split_directory};
use berth_volume::quota;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::membership::{self, JoinState};
use super::user_namespace;
use super::volumes::claim;
use crate::repeated_errors::RepeatedErrors;

/// The client is then made anew, with the kubelet's newest certificate. This is also the deadline of all that it does.
const SESSION: Duration = Duration::from_mins(5);
const PAUSE: Duration = Duration::from_secs(2);

/// The parts of the orders that others carry out.
#[derive(Default)]
pub struct Told {
    pub awaits_kube_proxy: watch::Sender<Option<bool>>,
    pub mebibytes: watch::Sender<BTreeMap<String, u64>>,
}

/// Does not return.
pub async fn follow(
    config: &WorkerConfig,
    name: &str,
    mut join_state: watch::Receiver<JoinState>,
    told: &Told,
    restart_kubelet: &Notify,
) {
    let (mut errors, mut is_registered) = (RepeatedErrors::default(), false);
    while join_state.wait_for(|now| *now == JoinState::Joined).await.is_ok() {
        let session = async {
            let nodes = Api::<Node>::all(membership::client(config, membership::kubelet_identity())?);
            let mut states = watcher::watch_object(nodes.clone(), name).boxed();
            while let Some(node) = states.try_next().await? {
                // A kubelet registers only as it starts.
                if std::mem::replace(&mut is_registered, node.is_some()) && node.is_none() {
                    restart_kubelet.notify_one();
                }
                if let Some(node) = node {
                    obey(&nodes, &node, told).await?;
                }
            }
            anyhow::Ok(())
        };
        if let Ok(Err(error)) = timeout(SESSION, session).await {
            errors.note("follow the orders on this Node", &error);
            sleep(PAUSE).await;
        }
    }
}

async fn obey(nodes: &Api<Node>, node: &Node, told: &Told) -> anyhow::Result<()> {
    let Some(orders) = node.annotations().get(ORDERS_ANNOTATION) else { return Ok(()) };
    let orders: WorkerOrders = serde_json::from_str(orders).context("the orders cannot be read")?;
    told.awaits_kube_proxy.send_replace(Some(orders.awaits_kube_proxy));
    told.mebibytes.send_replace(orders.mebibytes.clone());
    let erased = orders.erase.join(",");
    tokio::task::spawn_blocking(move || carry_out(Path::new(WORKER_VOLUME_DIRECTORY), &orders)).await??;
    let inotify = fs::read_to_string("/proc/sys/fs/inotify/max_user_instances").unwrap_or_default();
    let buffer = if user_namespace::is_entered()? { user_namespace::send_buffer()?.to_string() } else { String::new() };
    let reports = BTreeMap::from([
        (ERASED_ANNOTATION, &*erased),
        (INOTIFY_ANNOTATION, inotify.trim()),
        (SEND_BUFFER_ANNOTATION, &buffer),
    ]);
    if reports.iter().any(|(name, value)| node.annotations().get(*name).map_or("", String::as_str) != *value) {
        let patch = json!({"metadata": {"annotations": reports}});
        nodes.patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(())
}

fn carry_out(root: &Path, orders: &WorkerOrders) -> anyhow::Result<()> {
    let path = |name: &String| split_directory(name).map(|_| root.join(name));
    let is_new = |name: &&String| claim::find(root, name).is_none() && !claim::is_retired(root, name);
    for (name, volume) in orders.make.iter().filter(is_new).filter_map(|name| Some((name, path(name)?))) {
        make(&volume, orders.mebibytes.get(name).copied())
            .with_context(|| format!("cannot make {}", volume.display()))?;
    }
    for volume in orders.erase.iter().filter_map(path) {
        match fs::remove_dir_all(&volume) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => outcome.with_context(|| format!("cannot erase {}", volume.display()))?,
        }
    }
    for (name, mebibytes) in &orders.mebibytes {
        // It is measured too, so this need hold up nothing.
        if let Some(Err(error)) = claim::find(root, name).map(|volume| quota::limit(&volume, *mebibytes)) {
            tracing::warn!("{error:#}");
        }
    }
    Ok(())
}

/// Under another name, until it is fit for the kubelet to find.
fn make(volume: &Path, mebibytes: Option<u64>) -> anyhow::Result<()> {
    let draft = volume.with_extension("draft");
    fs::create_dir_all(&draft)?;
    // Open to any user, as a pod with no fsGroup needs.
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o777))?;
    quota::enclose(&draft)?;
    mebibytes.map(|size| quota::limit(&draft, size)).transpose()?;
    Ok(fs::rename(&draft, volume)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_volumes_are_made_and_erased() {
        let root = tempfile::tempdir().unwrap();
        let names = vec![format!("pvc-{:036}", 1), "other".to_owned(), ".".to_owned()];
        let make = WorkerOrders { make: names.clone(), ..WorkerOrders::default() };
        carry_out(root.path(), &make).unwrap();
        let file = root.path().join(&names[0]).join("file");
        fs::write(&file, "kept").unwrap();
        carry_out(root.path(), &make).unwrap();
        assert!(file.exists());

        fs::create_dir(root.path().join("other")).unwrap();
        for _ in 0..2 {
            carry_out(root.path(), &WorkerOrders { erase: names.clone(), ..WorkerOrders::default() }).unwrap();
        }
        let left: Vec<_> = fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(left, ["other"]);
    }
}
