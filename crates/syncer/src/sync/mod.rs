//! Brings one item in step. Each reads the caches, and writes only what differs.

pub mod certificates;
pub mod events;
pub mod files;
pub mod nodes;
mod own_files;
mod pods;
pub mod services;
pub mod setup;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::shared::workloads::open_policies;
use berth_plan::objects::kind;
use berth_plan::reconcile::Event;
use serde_json::Value;

use crate::queue::Outcome;
use crate::room::Full;
use crate::translate::{self, Refusal};
use crate::{Item, Syncer, What};

/// When to look again, if no watch calls for it sooner.
type Next = Option<Duration>;

pub async fn reconcile(syncer: &Arc<Syncer>, item: Item) -> Outcome {
    let source = syncer.source(&item);
    let error = match dispatch(syncer, &item, source.as_ref()).await {
        Ok(next) => return next.map_or(Outcome::Done, Outcome::Again),
        Err(error) => error,
    };
    let of_an_api = error.downcast_ref::<berth_kube::Error>();
    if error.is::<Refusal>() || error.is::<Full>() || of_an_api.is_some_and(|it| it.has_code(403) || it.has_code(422)) {
        tracing::info!("{item}: {error:#}");
        if let Some(source) = &source {
            events::record(syncer, &item, source, &Event::warning("NotSynced", format!("{error:#}"))).await;
        }
    } else if of_an_api.is_some_and(|it| !it.is_overtaken()) {
        tracing::warn!("{item}: {error:#}");
    } else {
        tracing::debug!("{item}: {error:#}");
    }
    if error.is::<Refusal>() { Outcome::Done } else { Outcome::Failed }
}

async fn dispatch(syncer: &Arc<Syncer>, item: &Item, source: Option<&Value>) -> Result<Next> {
    let (kind, wanted) = match item.what {
        What::Setup => return Box::pin(setup::keep(syncer)).await,
        What::Node => return Box::pin(nodes::keep(syncer, item, source)).await,
        What::Pod => return Box::pin(pods::keep(syncer, item, source)).await,
        What::Service => return Box::pin(services::keep(syncer, item, source)).await,
        What::ServiceLinks | What::ConfigMap | What::Secret => {
            return Box::pin(files::keep(syncer, item)).await.map(|()| None);
        }
        What::PodCertificate => return Box::pin(certificates::keep(syncer, item)).await,
        What::Volume => return Box::pin(volumes::keep(syncer, item, source)).await.map(|()| None),
        What::Claim => return Box::pin(volumes::answer(syncer, source)).await.map(|()| None),
        What::DisruptionBudget => (kind::DISRUPTION_BUDGET, source.and_then(translate::disruption_budget)),
        What::EndpointSlice => (kind::ENDPOINT_SLICE, source.and_then(|slice| services::slice(syncer, slice))),
        What::NetworkPolicy => {
            let source = source.filter(|_| syncer.config.enforces_policies);
            (kind::NETWORK_POLICY, source.map(|policy| network_policy(syncer, policy)).transpose()?)
        }
    };
    syncer.mirror(item, kind, wanted).await.map(|_| None)
}

fn network_policy(syncer: &Syncer, policy: &Value) -> Result<Value> {
    let [ingress, egress] = open_policies()
        .map(|name| syncer.find(&kind::NETWORK_POLICY, &name).context("the platform's policy is missing"));
    let namespaces: Vec<_> = syncer.inside.all(&kind::NAMESPACE, None).collect();
    Ok(translate::network_policy::translate(policy, &[ingress?, egress?], &namespaces, syncer.config.api))
}

/// As objects hold it.
fn now() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}
