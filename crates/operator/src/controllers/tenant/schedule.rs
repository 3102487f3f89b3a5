//! Observes the Backups of a tenant's schedule.

use berth_api::TenantCluster;
use berth_kube::Result;
use berth_plan::backup;
use berth_plan::objects::Typed;
use berth_plan::policy::lifecycle;
use berth_plan::tenant::Home;
use berth_plan::tenant::planners::backups::{self as planner, Observed};
use jiff::Timestamp;
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Schedule;

impl Controller for Schedule {
    type Resource = TenantCluster;
    const NAME: &'static str = "schedule";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (mut effective, (_, policy)) = (resource.clone(), context.policy(resource.namespace_name()).await?);
        effective.spec.backup = lifecycle::backup(resource, policy.as_ref());
        let (resource, policy) = (&effective, effective.spec.backup.as_ref());
        let secret = policy.and_then(|it| backup::secret_key(&Home::of(resource), it.target.as_ref()?));
        let mut observed = Observed {
            resource,
            pass: context.pass,
            secret: context.read.find_any(secret).await?,
            backups: Vec::new(),
            restores: context.naming(resource.namespace_name(), &backup::drill::throwaway_name(resource)).await?,
        };
        if policy.is_some_and(|it| it.schedule.is_some()) {
            observed.backups = context.naming(resource.namespace_name(), resource.name()).await?;
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}
