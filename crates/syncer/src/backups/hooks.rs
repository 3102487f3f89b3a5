//! Runs the commands that pods ask for around a backup, through the management cluster's API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_plan::objects::{annotation, items, kind, name};
use berth_volume::hooks::Executor;
use berth_volume::protocol::Hook;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::AttachParams;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::runtime::Handle;

use crate::translate::pod::UID_ANNOTATION;
use crate::{Syncer, What};

/// Of what a command that fails has said.
const MOST_QUOTED: u64 = 500;

/// The one that runs for the hook's.
pub fn pod(syncer: &Syncer, hook: &Hook) -> Option<Value> {
    let (namespace, name) = hook.pod.split_once('/')?;
    let found = syncer.find(&kind::POD, &What::Pod.at(namespace, name).management_name());
    found.filter(|pod| annotation(pod, UID_ANNOTATION) == Some(&hook.uid))
}

pub struct Exec(pub Arc<Syncer>);

impl Executor for Exec {
    fn execute(&self, hook: &Hook, command: &[String]) -> Result<()> {
        let runs = |pod: &Value| {
            let mut statuses =
                ["containerStatuses", "initContainerStatuses"].into_iter().flat_map(|list| items(&pod["status"][list]));
            statuses.any(|it| it["name"] == hook.container && it["state"]["running"].is_object())
        };
        let Some(pod) = pod(&self.0, hook).filter(runs) else { return Ok(()) };
        let run = async {
            let pods = Api::<Pod>::namespaced(self.0.streams.clone(), &self.0.config.namespace);
            let mut process = pods
                .exec(name(&pod), command, &AttachParams::default().container(&hook.container).stdout(false))
                .await?;
            let (status, mut errors) = process.take_status().zip(process.stderr()).context("it has no status")?;
            let mut said = Vec::new();
            (&mut errors).take(MOST_QUOTED).read_to_end(&mut said).await?;
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await?;
            let status = status.await.context("the connection broke")?;
            let why = status.message.unwrap_or_default();
            ensure!(status.status.as_deref() == Some("Success"), "{why}: {}", String::from_utf8_lossy(&said).trim());
            Ok(())
        };
        let limit = Duration::from_secs(hook.seconds.into());
        Handle::current().block_on(async {
            tokio::time::timeout(limit, run).await.with_context(|| format!("it took over {limit:?}"))?
        })
    }
}
