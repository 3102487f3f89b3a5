//! Observes a Backup, and the tenant that it copies.

use berth_api::{Backup, TenantCluster};
use berth_kube::Result;
use berth_plan::backup::planner::{self, Observed, Original};
use berth_plan::objects::{Filter, Key, Selection, Typed, kind};
use berth_plan::render::ids::PodIds;
use berth_plan::tenant::Home;
use berth_plan::{backup, pool};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Backups;

impl Controller for Backups {
    type Resource = Backup;
    const NAME: &'static str = "backup";
    const INPUTS: fn(&TenantCluster) -> Value = pool::planner::inputs;

    async fn plan(resource: &Backup, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (settings, pass, inventory) =
            (context.settings, context.pass, context.read.inventory(&backup::set(resource)).await?);
        let (secret, others, snapshots) = Default::default();
        let mut observed = Observed { resource, settings, pass, inventory, original: None, secret, others, snapshots };
        if !resource.has_ended() {
            let tenant = resource.key_beside(kind::TENANT_CLUSTER, &resource.spec.cluster);
            let job = observed.inventory.get::<Pod>(&backup::pod_key(resource));
            if job.is_some() {
                observed.others = context.naming(resource.namespace_name(), &resource.spec.cluster).await?;
            } else {
                observed.original = Box::pin(original(&tenant, context)).await?;
                observed.secret = context.read.find_any(observed.secret_key()).await?;
            }
            observed.snapshots = Box::pin(super::snapshots::observe(job.as_ref(), &tenant, context)).await?;
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

pub(super) async fn original(tenant: &Key, context: &Context<'_>) -> Result<Option<Original>> {
    let stored = context.read.get(tenant).await?;
    let Some((resource, stored)) = stored.as_ref().and_then(TenantCluster::from_json).zip(stored) else {
        return Ok(None);
    };
    let home = Home::of(&resource);
    let pools = Selection {
        kind: kind::WORKER_POOL,
        namespace: tenant.namespace.clone(),
        filter: Filter::Tenant(tenant.name.clone()),
    };
    let (pools, (namespace, policy), inventory) = tokio::try_join!(
        context.read.select(pools),
        context.policy(&home.namespace),
        context.read.inventory(&home.set)
    )?;
    let volume_servers = Box::pin(super::pool::volume_servers(tenant, context)).await?;
    Ok(Some(Original { resource, stored, pools, policy, ids: PodIds::of(&namespace), inventory, volume_servers }))
}
