//! Observes Helm's pods, and its releases in a tenant.

use std::collections::BTreeMap;

use berth_api::TenantCluster;
use berth_api::tenant::Chart;
use berth_kube::{Query, Result};
use berth_plan::charts::{self, Release};
use berth_plan::objects::{Typed, kind, text};
use berth_plan::tenant::planners::Basics;
use berth_plan::tenant::planners::charts::{self as planner, Observed};
use jiff::Timestamp;
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Charts;

impl Controller for Charts {
    type Resource = TenantCluster;
    const NAME: &'static str = "charts";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (inventory, has_charts) =
            (context.read.inventory(&charts::set(resource)).await?, !resource.spec.addons.charts.is_empty());
        let uids = inventory.of_kind(&kind::POD).map(|pod| text(&pod["metadata"]["uid"]).to_owned()).collect();
        let events = context.warnings(resource.namespace_name(), uids).await?;
        let basics = if has_charts {
            super::basics(resource, &[kind::CONFIG_MAP], context).await?
        } else {
            Basics::bare(resource, context.settings, context.pass)
        };
        let mut observed = Observed { basics, inventory, events, secrets: BTreeMap::new(), releases: None };
        if has_charts && planner::can_run(resource) {
            let charts = observed.charts();
            for key in charts::secret_keys(resource, &charts) {
                observed.secrets.extend(context.read.find(&key).await?.map(|found| (key, found)));
            }
            observed.releases = Some(releases(resource, &charts, context).await);
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn releases(resource: &TenantCluster, charts: &[Chart], context: &Context<'_>) -> Result<Vec<Release>> {
    let (cluster, mut releases) = (context.api_of(resource).await?, Vec::new());
    for chart in charts {
        let (labels, query) =
            (charts::release_selector(chart), Query { only_metadata: true, ..Query::within(&chart.namespace) });
        releases.push(Release(cluster.list(&kind::SECRET, query.labels(&labels)).await?));
    }
    Ok(releases)
}
