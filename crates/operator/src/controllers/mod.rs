//! One controller for each planner. It gathers the planner's `Observed`, and decides nothing.

mod access;
mod backup;
mod cluster_api;
pub mod data_store;
pub mod host;
mod join_token;
mod operation;
mod policy;
mod pool;
mod restore;
mod snapshots;
pub mod tenant;
mod tenant_pool;

use std::sync::Arc;

use berth_api::Reason;
use berth_kube::Result;
use berth_plan::objects::Typed;
use berth_plan::verdict::Cause;
use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::start;
use crate::{Operator, caches};

pub fn own(operator: &Arc<Operator>) -> Vec<BoxFuture<'static, ()>> {
    vec![
        start::<tenant::Addons>(operator),
        start::<tenant::Certificates>(operator),
        start::<tenant::Charts>(operator),
        start::<tenant::ControlPlane>(operator),
        start::<tenant::Etcd>(operator),
        start::<tenant::Health>(operator),
        start::<tenant::Ingress>(operator),
        start::<tenant::LoadBalancers>(operator),
        start::<tenant::Machines>(operator),
        start::<tenant::Registration>(operator),
        start::<tenant::Schedule>(operator),
        start::<tenant::Sleep>(operator),
        start::<access::AccessRequests>(operator),
        start::<backup::Backups>(operator),
        start::<data_store::DataStores>(operator),
        start::<host::Hosts>(operator),
        start::<join_token::JoinTokens>(operator),
        start::<operation::Operations>(operator),
        start::<policy::Policies>(operator),
        start::<pool::Pools>(operator),
        start::<restore::Restores>(operator),
        start::<tenant_pool::TenantClaims>(operator),
        start::<tenant_pool::TenantPools>(operator),
    ]
}

/// They begin once Cluster API is installed.
pub fn of_cluster_api(operator: &Arc<Operator>) -> BoxFuture<'static, ()> {
    let (cache, controllers) = (
        operator.cache.clone(),
        [
            start::<cluster_api::Clusters>(operator),
            start::<cluster_api::ControlPlanes>(operator),
            start::<cluster_api::Machines>(operator),
        ],
    );
    async move {
        caches::fill_for_cluster_api(&cache).await;
        select_all(controllers).await;
    }
    .boxed()
}

/// The resource as the API has it, without the empty parts that Berth's own types would add.
async fn stored(resource: &(impl Typed + Sync), context: &Context<'_>) -> Result<Value> {
    let stored = context.read.get(&resource.key()).await?;
    Ok(stored.ok_or_else(|| Cause::new(Reason::Deleting, format!("{} is gone", resource.key())))?)
}
