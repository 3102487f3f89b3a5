//! Which objects of the management cluster are cached.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use berth_kube::cache::{Cache, Tag};
use berth_kube::watch::{Config, made_by_berth, named};
use berth_plan::objects::{Kind, Selection, kind};
use futures::future::join_all;
use tokio::time::timeout;

use crate::Operator;
use crate::runtime::triggers::Extent;

const TIME_TO_LIST: Duration = Duration::from_mins(10);
/// A cluster may define such a kind in another version only.
const TIME_TO_LIST_OPTIONAL: Duration = Duration::from_secs(30);

const MADE_BY_BERTH: [Kind; 13] = [
    kind::ADMISSION_BINDING,
    kind::ADMISSION_POLICY,
    kind::CLAIM,
    kind::CONFIG_MAP,
    kind::DEPLOYMENT,
    kind::DISRUPTION_BUDGET,
    kind::NETWORK_POLICY,
    kind::POD,
    kind::ROLE_BINDING,
    kind::SECRET,
    kind::SERVICE,
    kind::SERVICE_ACCOUNT,
    kind::STATEFUL_SET,
];
const MADE_BY_ANYONE: [Kind; 18] = [
    kind::ACCESS_REQUEST,
    kind::BACKUP,
    kind::DATA_STORE,
    kind::HOST,
    kind::INGRESS,
    kind::JOIN_TOKEN,
    kind::LIMIT_RANGE,
    kind::NAMESPACE,
    kind::NODE,
    kind::OPERATION,
    kind::RESOURCE_QUOTA,
    kind::RESTORE,
    kind::SERVICE_CIDR,
    kind::TENANT_CLAIM,
    kind::TENANT_CLUSTER,
    kind::TENANT_POLICY,
    kind::TENANT_POOL,
    kind::WORKER_POOL,
];
const OF_CLUSTER_API: [Kind; 5] =
    [kind::BERTH_CLUSTER, kind::BERTH_CONTROL_PLANE, kind::BERTH_MACHINE, kind::CLUSTER, kind::MACHINE];

pub async fn fill(cache: &Arc<Cache>) -> anyhow::Result<()> {
    let sources = (MADE_BY_BERTH.into_iter().map(|kind| (kind, made_by_berth())))
        .chain(MADE_BY_ANYONE.into_iter().map(|kind| (kind, Config::default())))
        .chain([(kind::EVENT, Config::default().fields("type=Warning")), (kind::ENDPOINT_SLICE, named("kubernetes"))]);
    // Otherwise a host of an HTTPRoute would look free at first.
    let keep_if_defined = async |(kind, config): (Kind, Config)| {
        if cache.is_defined(&kind).await {
            timeout(TIME_TO_LIST_OPTIONAL, cache.keep(kind, config)).await.ok();
        }
    };
    let lists = async {
        tokio::join!(
            join_all(optional().map(keep_if_defined)),
            join_all(sources.map(|(kind, config)| cache.keep(kind, config))),
            join_all([kind::CONFIG_MAP, kind::SECRET].map(|kind| cache.keep_named(kind))),
        )
    };
    timeout(TIME_TO_LIST, lists)
        .await
        .map(drop)
        .context("cannot list the management cluster's objects; the log says which")
}

/// Holds one idle watch until Cluster API is installed.
pub async fn fill_for_cluster_api(cache: &Arc<Cache>) {
    cache.await_definition(&kind::CLUSTER).await;
    tracing::info!("Cluster API is installed");
    join_all(OF_CLUSTER_API.map(|kind| cache.keep(kind, Config::default()))).await;
}

/// The other kinds that not every cluster has.
fn optional() -> impl Iterator<Item = (Kind, Config)> {
    let own = [kind::CLUSTER_PROFILE, kind::POD_MONITOR, kind::VOLUME_SNAPSHOT].map(|kind| (kind, made_by_berth()));
    own.into_iter().chain([(kind::HTTP_ROUTE, Config::default())])
}

/// Does not return.
pub async fn keep_once_defined(operator: Arc<Operator>) {
    let keep = async |(kind, config): (Kind, Config)| {
        operator.cache.await_definition(&kind).await;
        operator.cache.keep(kind.clone(), config).await;
        operator.triggers.changed(&[Tag::of(&Selection::all(kind.clone()))], &kind, &Extent::Whole);
    };
    join_all(optional().filter(|(kind, _)| !operator.cache.keeps(kind)).map(keep)).await;
    std::future::pending::<()>().await;
}
