//! Observes a Host, what its agent has reported, and its traces in its tenant.

use berth_api::{Host, TenantCluster};
use berth_kube::{Cluster, Result};
use berth_plan::host::membership::{Traces, token_set};
use berth_plan::host::planner::{self, Observed};
use berth_plan::objects::{Key, Typed, kind};
use berth_plan::pool;
use jiff::Timestamp;
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Hosts;

impl Controller for Hosts {
    type Resource = Host;
    const NAME: &'static str = "host";
    const INPUTS: fn(&TenantCluster) -> Value = pool::planner::inputs;

    async fn plan(resource: &Host, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (heartbeats, binding) = (&context.operator.heartbeats, resource.spec.binding.as_ref());
        let mut observed = Observed {
            resource,
            settings: context.settings,
            pass: context.pass,
            last_seen: heartbeats.admit(resource.name(), &resource.spec.key),
            is_operator_new: heartbeats.is_new(),
            pool: context.read.find_any(binding.map(|it| Key::new(kind::WORKER_POOL, &it.namespace, &it.pool))).await?,
            tenant: context
                .read
                .find_any(binding.map(|it| Key::new(kind::TENANT_CLUSTER, &it.namespace, &it.cluster)))
                .await?,
            inside: None,
        };
        if let Some(tenant) = observed.tenant.as_ref().filter(|_| observed.needs_the_tenant())
            && let Some((access, cluster)) = context.connect(tenant).await?
        {
            observed.inside = Some((access, traces(resource.name(), cluster).await));
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

pub(super) async fn traces(host: &str, tenant: &Cluster) -> Result<Traces> {
    let (set, key) = (token_set(host), Key::new(kind::NODE, "", host));
    let (tokens, node) = tokio::try_join!(tenant.inventory(&set), tenant.find(&key))?;
    Ok(Traces { tokens, node })
}
