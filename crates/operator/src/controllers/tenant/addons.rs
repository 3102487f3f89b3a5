//! Observes what Berth keeps in a tenant's own API, and holds the watches on that.

use berth_api::TenantCluster;
use berth_kube::{Cluster, Query, Result};
use berth_plan::inside::serving_requests::{Answers, SIGNER, ServingRequest};
use berth_plan::inside::{self, admission, manifests};
use berth_plan::objects::{Filter, Key, Kind, Typed, kind, name};
use berth_plan::tenant::planners::addons::{self as planner, Found, Observed};
use berth_plan::tenant::planners::{self, should_serve};
use futures::future::join_all;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::Value;
use std::collections::BTreeSet;

use super::{basics, until_routed};
use crate::connections;
use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

const READS_AT_ONCE: usize = 8;
/// Of one kind in one reconcile, since each can be large.
const MOST_EXEMPTIONS: usize = 16;

pub struct Addons;

impl Controller for Addons {
    type Resource = TenantCluster;
    const NAME: &'static str = "addons";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let kinds = [kind::CONFIG_MAP, kind::SECRET];
        let basics = basics(resource, if should_serve(resource) { &kinds } else { &[] }, context).await?;
        until_routed(&basics, context).await?;
        let mut observed = Observed { basics, found: None };
        if observed.basics.has_api() {
            observed.found = Some(find(&observed, context).await);
        } else {
            context.operator.connections.close(&resource.key());
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn find(observed: &Observed<'_>, context: &Context<'_>) -> Result<Found> {
    let (resource, key) = (observed.basics.resource, observed.basics.resource.key());
    for kind in [kind::CONFIG_MAP, kind::DAEMON_SET, kind::DEPLOYMENT, kind::SIGNING_REQUEST]
        .into_iter()
        .chain(connections::ADMISSION_RULES)
    {
        context.read.follow(&connections::inside(&key, kind));
    }
    let cluster = context.api_of(resource).await?;
    let inventory = cluster.inventory(&inside::set()).await?;
    context.tenant.get().inspect(|connection| context.operator.connections.watch(&key, connection));

    let metrics = inside::metrics::api_key();
    let has_other_metrics =
        !inventory.has(&metrics) && cluster.get(&metrics).await?.is_some_and(|it| !inside::set().recognises(&it));
    let kinds: Vec<_> = observed.version().into_iter().flat_map(admission::kinds).collect();
    let lists: Vec<_> = kinds.iter().map(|kind| exemptions(cluster, kind)).collect();
    let of_tenant = Filter::SharedPoolOf(resource.name().into());
    let (pools, api_service) =
        (context.read.all(Some(resource.namespace_name()), of_tenant).await?, inside::api_service_key());
    let (api_service, lists, answers, manifests) = tokio::join!(
        cluster.find(&api_service),
        join_all(lists),
        answers(cluster, observed.reserved_names()),
        find_manifests(resource, cluster, context)
    );
    let unlisted = lists.iter().find_map(|list| list.as_ref().err().cloned()).map_or(Ok(()), Err);
    Ok(Found {
        inventory,
        has_other_metrics,
        shared_pool: berth_plan::shared::accepted(&pools).cloned(),
        api_service: api_service?,
        exemptions: lists.into_iter().flatten().flatten().collect(),
        unlisted,
        answers,
        manifests,
    })
}

async fn exemptions(cluster: &Cluster, kind: &Kind) -> Result<Vec<(Key, Value)>> {
    let mut patches = Vec::new();
    let keep = |found| {
        let patch = admission::exemption(&found).filter(|_| patches.len() < MOST_EXEMPTIONS);
        patches.extend(patch.map(|patch| (Key::new(kind.clone(), "", name(&found)), patch)));
    };
    match cluster.each(kind, Query::default(), keep).await {
        // A kind whose feature is off.
        Err(error) if !error.has_code(404) => Err(error),
        _ => Ok(patches),
    }
}

/// `reserved` are the names that no node may have.
async fn answers(cluster: &Cluster, reserved: Option<Vec<String>>) -> Result<Vec<(Key, Value)>> {
    let (fields, mut waiting) = (format!("spec.signerName={SIGNER}"), BTreeSet::new());
    let requests = Query::default().fields(&fields);
    // Only requests from before the Nodes are read are answered, so that none is judged by an older address.
    cluster.each_as(requests, |it| waiting.extend(ServingRequest::pending(&it).map(|it| (it.node, it.uid)))).await?;
    let Some(reserved) = reserved.filter(|_| !waiting.is_empty()) else { return Ok(Vec::new()) };
    let mut answers = Answers::new(waiting, &reserved);
    cluster.each_as(Query::default(), |node| answers.add_node(&node)).await?;
    cluster.each_as(requests, |request| answers.add_request(&request)).await?;
    Ok(answers.into_answered().map(|(name, answered)| (Key::new(kind::SIGNING_REQUEST, "", name), answered)).collect())
}

async fn find_manifests(
    resource: &TenantCluster,
    cluster: &Cluster,
    context: &Context<'_>,
) -> Result<planners::manifests::Observed> {
    let (sources, mut observed) = (planners::manifests::sources(resource), planners::manifests::Observed::default());
    (observed.has_sources, observed.applied_list) =
        (!sources.is_empty(), cluster.find(&manifests::applied_list_key()).await?);
    for source in &sources {
        observed.manifests.read(source, context.read.get(source).await?.as_ref());
    }
    let versions: BTreeSet<_> = observed.manifests.documents.iter().map(|it| it.api_version().to_owned()).collect();
    for version in versions {
        let kinds = cluster.kinds(&version).await;
        observed.kinds.insert(version, kinds);
    }
    let (keys, set) = (observed.keys(), manifests::set());
    let reads: Vec<_> = keys.iter().map(|key| cluster.get(key)).collect();
    let mut reads = stream::iter(reads).buffered(READS_AT_ONCE);
    for key in &keys {
        match reads.next().await.unwrap_or(Ok(None)) {
            Ok(found) => observed.inventory.0.extend(found.filter(|it| set.recognises(it)).map(|it| (key.clone(), it))),
            Err(error) if error.is_unanswered() => return Err(error),
            Err(error) => drop(observed.unread.insert(key.clone(), error)),
        }
    }
    Ok(observed)
}
