//! Observes the tenants that a TenantPool keeps ready, and those that TenantClaims have taken.

use berth_api::names::Name;
use berth_api::{TenantClaim, TenantCluster, TenantPool};
use berth_kube::Result;
use berth_plan::access::Issuer;
use berth_plan::objects::{Filter, Selection, Typed, kind};
use berth_plan::tenant_claim;
use berth_plan::tenant_pool::planner::{self, Observed};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct TenantPools;

impl Controller for TenantPools {
    type Resource = TenantPool;
    const NAME: &'static str = "tenant-pool";
    const INPUTS: fn(&TenantCluster) -> Value = |tenant| json!(tenant.status.as_ref().map(|status| &status.conditions));

    async fn plan(resource: &TenantPool, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (read, namespace, name) = (context.read, resource.namespace_name(), Name::new(resource.name()).short());
        let mut spares = Vec::new();
        for tenant in read.all::<TenantCluster>(Some(namespace), Filter::SpareOf(name.clone())).await? {
            let pool = read.find(&tenant.key_beside(kind::WORKER_POOL, tenant.name())).await?;
            spares.push((tenant, pool));
        }
        let claimed = Selection {
            kind: kind::TENANT_CLUSTER,
            namespace: Some(namespace.into()),
            filter: Filter::ClaimedFrom(name),
        };
        let (claimed, mut stored) = (read.select(claimed).await?.len(), super::stored(resource, context).await?);
        let template = stored["spec"]["template"].take();
        Ok(planner::plan(&Observed { resource, pass: context.pass, template, spares, claimed }, Timestamp::now()))
    }
}

pub struct TenantClaims;

impl Controller for TenantClaims {
    type Resource = TenantClaim;
    const NAME: &'static str = "tenant-claim";
    const INPUTS: fn(&TenantCluster) -> Value = |tenant| json!(tenant.status.as_ref().map(|status| status.expires_at));

    async fn plan(resource: &TenantClaim, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let mut observed = tenant_claim::Observed {
            resource,
            pass: context.pass,
            claimed: Vec::new(),
            pool: None,
            spares: Vec::new(),
            issuer: Issuer::default(),
        };
        if let Some(name) = resource.status.as_ref().and_then(|status| status.cluster.as_ref()) {
            observed.claimed.extend(context.tenant_of(resource, name).await?);
        } else {
            let (read, namespace, pool) =
                (context.read, Some(resource.namespace_name()), Name::new(&*resource.spec.pool).short());
            observed.claimed = read.all(namespace, Filter::ClaimedFrom(pool.clone())).await?;
            observed.spares = read.all(namespace, Filter::SpareOf(pool)).await?;
            observed.pool = read.find(&resource.key_beside(kind::TENANT_POOL, &resource.spec.pool)).await?;
        }
        let awaits_access =
            resource.spec.holder.is_some() && resource.status.as_ref().is_none_or(|it| it.access.is_none());
        if let Some(tenant) = observed.own().filter(|_| awaits_access) {
            observed.issuer = super::access::issuer(tenant, context).await?;
        }
        Ok(tenant_claim::plan(&observed, Timestamp::now()))
    }
}
