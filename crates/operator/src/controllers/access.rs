//! Observes what it takes to sign for a tenant.

use berth_api::{AccessRequest, TenantCluster};
use berth_kube::Result;
use berth_plan::access::planner::{self, Observed};
use berth_plan::access::{Issuer, guard};
use berth_plan::objects::Typed;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct AccessRequests;

impl Controller for AccessRequests {
    type Resource = AccessRequest;
    const NAME: &'static str = "access";
    /// It makes nothing that a finalizer would have to remove.
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = |tenant| json!(tenant.status.as_ref().map(|status| &status.endpoint));

    async fn plan(resource: &AccessRequest, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let tenant = context.tenant_of(resource, &resource.spec.cluster).await?;
        let mut observed = Observed { resource, pass: context.pass, has_tenant: tenant.is_some(), issuer: None };
        if let Some(tenant) = tenant.filter(|_| resource.status.as_ref().is_none_or(|status| status.access.is_none())) {
            observed.issuer = Some(issuer(&tenant, context).await?);
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

pub(super) async fn issuer(tenant: &TenantCluster, context: &Context<'_>) -> Result<Issuer> {
    let [rules, binding] = guard::keys();
    let (access, (_, policy), rules, binding) = tokio::try_join!(
        context.access(tenant),
        context.policy(tenant.namespace_name()),
        context.read.get(&rules),
        context.read.get(&binding),
    )?;
    Ok(Issuer { tenant: access.map(|(access, _)| access), policy, is_guarded: rules.and(binding).is_some() })
}
