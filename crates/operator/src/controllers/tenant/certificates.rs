//! Observes who still depends on a tenant's old keys.

use berth_api::TenantCluster;
use berth_api::shared::KEYS_ANNOTATION;
use berth_kube::{Query, Result};
use berth_plan::inside::{SYSTEM, mover};
use berth_plan::objects::{annotation, kind, name};
use berth_plan::tenant::planners::certificates::{self as planner, Inside, Observed};
use berth_plan::tenant::planners::should_serve;
use berth_plan::tenant::{KINDS, authorities};
use jiff::Timestamp;
use serde_json::Value;

use super::basics;
use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Certificates;

impl Controller for Certificates {
    type Resource = TenantCluster;
    const NAME: &'static str = "certificates";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let basics = basics(resource, if should_serve(resource) { KINDS } else { &[] }, context).await?;
        let mut observed = Observed { basics, brought: authorities::Brought::new(), inside: None };
        for (purpose, key) in authorities::sources(resource) {
            observed.brought.extend(context.read.find(&key).await?.map(|secret| (purpose, secret)));
        }
        if observed.needs_the_tenant() {
            observed.inside = Some(inside(resource, context).await);
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn inside(resource: &TenantCluster, context: &Context<'_>) -> Result<Inside> {
    let (cluster, mut inside, movers) = (context.api_of(resource).await?, Inside::default(), mover::selector());
    let note = |node: Value| {
        inside.nodes.insert(name(&node).to_owned());
        inside.moved.extend(annotation(&node, KEYS_ANNOTATION).map(|it| (name(&node).to_owned(), format!("{it:.16}"))));
    };
    cluster.each(&kind::NODE, Query { only_metadata: true, ..Query::default() }, note).await?;
    cluster.each_as(Query::within(SYSTEM).labels(&movers), |pod| inside.moved.extend(mover::moved_node(&pod))).await?;
    cluster.each_as(Query::default(), |pod| inside.oldest_pods.add(&pod)).await?;
    Ok(inside)
}
