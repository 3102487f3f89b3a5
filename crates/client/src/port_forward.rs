//! Port-forwards to pods of the management cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::minors::Minor;
use berth_api::version::Version;
use berth_kube::Cluster;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::Portforwarder;
use kube::client::UpgradeConnectionError::ProtocolSwitch;
use serde_json::json;

const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error(
    "the management cluster refuses a port-forward: you need the verbs get and create on pods/portforward in namespace {0}"
)]
pub struct Forbidden(String);

/// For a command to fail before it has changed anything.
pub async fn require_right(cluster: &Cluster, namespace: &str) -> Result<()> {
    // A WebSocket begins with a GET, so the `create` that is enough for kubectl is not enough here.
    let needs_both =
        Version::reported(&cluster.version().await?).is_some_and(|version| Minor::of(version).forwards_need_create);
    for verb in ["get"].into_iter().chain(needs_both.then_some("create")) {
        let attributes =
            json!({ "namespace": namespace, "verb": verb, "resource": "pods", "subresource": "portforward" });
        ensure!(cluster.may(&attributes).await?, Forbidden(namespace.to_owned()));
    }
    Ok(())
}

pub async fn open(cluster: &Cluster, namespace: &str, pod: &str, port: u16) -> Result<Portforwarder> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
    match tokio::time::timeout(DEADLINE, pods.portforward(pod, &[port]))
        .await
        .context("a port-forward was not answered")?
    {
        Err(kube::Error::UpgradeConnection(ProtocolSwitch(code))) if code == 403 => {
            Err(Forbidden(namespace.to_owned()).into())
        }
        Err(kube::Error::UpgradeConnection(ProtocolSwitch(code))) => {
            anyhow::bail!("a port-forward to pod {pod} was answered with {code}")
        }
        opened => opened.with_context(|| format!("cannot forward a port to pod {pod}")),
    }
}
