//! Addresses for the management cluster's LoadBalancer Services.
//!
//! The switch routes their range to the first machine, where kube-proxy answers for every address that is in a status.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Service;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::timeout;

use crate::addresses::balancer;
use crate::paths::Paths;

const OF_TYPE: &str = "spec.type=LoadBalancer";
const REQUEST_TIMEOUT: Duration = Duration::from_mins(1);

pub async fn provide(paths: Paths) {
    super::keep_watching("load balancers", &paths, watch).await;
}

async fn watch(client: Client) -> Result<()> {
    let settings = watcher::Config::default().fields(OF_TYPE).timeout(10);
    let mut services = watcher(Api::all(client.clone()), settings).applied_objects().boxed();
    while let Some(service) = services.try_next().await? {
        if is_waiting(&service) {
            timeout(REQUEST_TIMEOUT, assign(&client, &service)).await??;
        }
    }
    Ok(())
}

async fn assign(client: &Client, service: &Service) -> Result<()> {
    let all = Api::<Service>::all(client.clone()).list(&ListParams::default().fields(OF_TYPE)).await?;
    let taken: Vec<_> = all.iter().flat_map(addresses).collect();
    let free = (1..u8::MAX).map(balancer).find(|address| !taken.contains(address)).context("no address is free")?;
    let patch = json!({
        "metadata": {"resourceVersion": service.resource_version()},
        "status": {"loadBalancer": {"ingress": [{"ip": free}]}},
    });
    let api = Api::<Service>::namespaced(client.clone(), &service.namespace().unwrap_or_default());
    match api.patch_status(&service.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await {
        Err(kube::Error::Api(status)) if status.code == 404 || status.code == 409 => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

/// A Service that names a class is another implementation's.
fn is_waiting(service: &Service) -> bool {
    let ingress = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    service.spec.as_ref().is_some_and(|spec| spec.load_balancer_class.is_none()) && ingress.is_none_or(Vec::is_empty)
}

fn addresses(service: &Service) -> impl Iterator<Item = Ipv4Addr> {
    let ingress = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    ingress.into_iter().flatten().filter_map(|entry| entry.ip.as_ref()?.parse().ok())
}
