//! Ends the worker's own pods, and tells their users why.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::roles::WorkerConfig;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::timeout;

use super::membership;
use super::pods::MOST_PODS;
use crate::cri::{Container, Runtime};

const API_DEADLINE: Duration = Duration::from_secs(10);

pub struct Evictor<'a> {
    client: Client,
    worker: &'a str,
    /// None if the API is away. The writing must then still stop.
    pods: Vec<Pod>,
}

impl<'a> Evictor<'a> {
    pub async fn new(config: &WorkerConfig, worker: &'a str) -> Result<Self> {
        let client = membership::client(config, membership::kubelet_identity())?;
        let own = ListParams::default().fields(&format!("spec.nodeName={worker}")).limit(MOST_PODS);
        let listed = timeout(API_DEADLINE / 5, Api::<Pod>::all(client.clone()).list(&own)).await;
        let pods = listed.ok().and_then(Result::ok).map(|list| list.items).unwrap_or_default();
        Ok(Self { client, worker, pods })
    }

    pub fn pod(&self, uid: &str) -> Option<&Pod> {
        self.pods.iter().find(|pod| pod.metadata.uid.as_deref() == Some(uid))
    }

    /// `containers` are those of one pod.
    pub async fn evict(&self, runtime: &Runtime, containers: &[Container], message: &str) -> Result<()> {
        let first = containers.first().context("the pod has no container")?;
        let (namespace, name, uid) = (first.pod("namespace"), first.pod("name"), first.pod("uid"));
        tracing::warn!("evicting {namespace}/{name}: {message}");
        for killed in futures::future::join_all(containers.iter().map(|it| runtime.kill(it))).await {
            drop(killed.inspect_err(|error| tracing::warn!("{error:#}")));
        }
        // Only a deletion makes the kubelet remove the pod's files.
        let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);
        let same = Preconditions { uid: Some(uid.clone()), resource_version: None };
        let options = DeleteParams::default().grace_period(1).preconditions(same);
        timeout(API_DEADLINE, pods.delete(&name, &options)).await.context("the API does not answer")??;
        self.warn(&uid, "Evicted", message).await
    }

    pub async fn warn(&self, uid: &str, reason: &str, message: &str) -> Result<()> {
        let Some(pod) = self.pod(uid) else { return Ok(()) };
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let event: Event = serde_json::from_value(json!({
            "metadata": {"generateName": "berth."},
            "involvedObject": pod.object_ref(&()),
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "berth-worker", "host": self.worker},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }))?;
        let events = Api::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        timeout(API_DEADLINE, events.create(&PostParams::default(), &event)).await??;
        Ok(())
    }
}
