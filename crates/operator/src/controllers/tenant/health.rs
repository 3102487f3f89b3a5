//! Observes a tenant's pods, and the leases of its controllers.

use berth_api::TenantCluster;
use berth_kube::Result;
use berth_plan::objects::kind;
use berth_plan::tenant::health;
use berth_plan::tenant::planners::health::{self as planner, Inside, Observed};
use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::Value;

use super::{basics, until_routed, with_warnings};
use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Health;

impl Controller for Health {
    type Resource = TenantCluster;
    const NAME: &'static str = "health";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let basics = basics(resource, &[kind::CLAIM, kind::DEPLOYMENT, kind::STATEFUL_SET], context).await?;
        let basics = with_warnings(basics, context).await?;
        until_routed(&basics, context).await?;
        let inside = if basics.has_api() { Some(inside(resource, context).await) } else { None };
        Ok(planner::plan(&Observed { basics, inside }, Timestamp::now()))
    }
}

async fn inside(resource: &TenantCluster, context: &Context<'_>) -> Result<Inside> {
    let (cluster, keys) = (context.api_of(resource).await?, health::leases(&resource.spec));
    let (account, certificate) = (berth_plan::inside::default_account(), planner::root_certificate());
    let leases = try_join_all(keys.iter().map(|key| cluster.find(key)));
    let (leases, account, certificate) = tokio::try_join!(leases, cluster.get(&account), cluster.get(&certificate))?;
    let leases = leases.into_iter().flatten().collect();
    Ok(Inside { leases, has_default_account: account.is_some(), has_root_certificate: certificate.is_some() })
}
