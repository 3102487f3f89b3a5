//! The planner of TenantClaims. The tenant says whose it is, so a claim that has lost its status takes no second one.

use berth_api::access::Role;
use berth_api::condition::{self, Conditioned, READY, UP_TO_DATE};
use berth_api::names::digest;
use berth_api::tenant_claim::{CLAIM_ANNOTATION, TenantClaimStatus};
use berth_api::tenant_pool::EXPIRY_ANNOTATION;
use berth_api::{Reason, TenantClaim, TenantCluster, TenantPool};
use jiff::{SignedDuration, Timestamp};

use crate::access::{Issuer, person};
use crate::calendar::after;
use crate::objects::{Typed, kind};
use crate::reconcile::{Api, Next, Pass, Plan};
use crate::tenant::Home;
use crate::tenant::credentials::kubeconfig_key;
use crate::verdict::Cause;
use crate::{Result, tenant_pool};

pub struct Observed<'a> {
    pub resource: &'a TenantClaim,
    pub pass: &'a Pass,
    /// The tenant that its status names. Until it names one, all that its pool has handed out.
    pub claimed: Vec<TenantCluster>,
    /// Both only until then.
    pub pool: Option<TenantPool>,
    pub spares: Vec<TenantCluster>,
    /// For its own tenant, until its holder has a certificate.
    pub issuer: Issuer,
}

impl Observed<'_> {
    pub fn own(&self) -> Option<&TenantCluster> {
        self.claimed.iter().find(|tenant| tenant.annotation(CLAIM_ANNOTATION) == self.resource.metadata.uid.as_deref())
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan<TenantClaimStatus> {
    let claim = observed.resource;
    Plan::make(claim, observed.pass, now, |plan| {
        plan.conditions.remove(UP_TO_DATE);
        match observed.own() {
            None if claim.is_deleted() => Ok(Next::Released),
            None if plan.status.cluster.is_none() => take(observed, plan),
            None => {
                let cause =
                    Cause::new(Reason::TenantDeleted, "its tenant has expired or was deleted: create another claim");
                plan.conditions.set(READY, Err(cause));
                plan.actions.run_all(claim.spec.delete_with_tenant.then(|| Api::Management.delete(claim)))?;
                Ok(Next::DORMANT)
            }
            Some(tenant) if claim.is_deleted() || tenant.is_deleted() => {
                plan.conditions.set(READY, Err(Cause::new(Reason::Deleting, "its tenant is being deleted")));
                plan.actions.run_all((!tenant.is_deleted()).then(|| Api::Management.delete(tenant)))?;
                Ok(Next::SETTLED)
            }
            Some(tenant) => {
                report(observed, tenant, plan);
                Ok(Next::DORMANT)
            }
        }
    })
}

fn take(Observed { resource, pool, spares, .. }: &Observed, plan: &mut Plan<TenantClaimStatus>) -> Result<Next> {
    // Claims that come at once then seldom want the same one.
    let luck = |spare: &&TenantCluster| digest(&format!("{} {}", resource.name(), spare.name()), 8);
    if let Some(spare) = spares.iter().filter(|spare| tenant_pool::is_offered(spare)).min_by_key(luck) {
        let until = after(plan.this_second() + SignedDuration::from_secs(1), resource.spec.ttl.duration());
        plan.run(Api::Management.patch(spare.key(), tenant_pool::hand_out(spare, resource, until)))?;
        plan.actions.plan_again();
        return Ok(Next::SETTLED);
    }
    let cause =
        match pool.as_ref().map(|pool| condition::find(pool.conditions(), READY).filter(|it| it.status != "True")) {
            None => Cause::new(
                Reason::PoolMissing,
                format!("there is no {}", resource.key_beside(kind::TENANT_POOL, &resource.spec.pool)),
            ),
            Some(fault) => Cause::new(Reason::Waiting, fault.map_or("its pool has none to give", |it| &it.message)),
        };
    plan.conditions.set(READY, Err(cause));
    Ok(Next::SETTLED)
}

fn report(observed: &Observed, tenant: &TenantCluster, plan: &mut Plan<TenantClaimStatus>) {
    let (spec, status) = (&observed.resource.spec, &mut plan.status);
    status.cluster = Some(tenant.name().to_owned());
    status.kubeconfig_secret = Some(kubeconfig_key(&Home::of(tenant)).name);
    let asked = tenant.annotation(EXPIRY_ANNOTATION).and_then(|time| time.parse().ok());
    status.expires_at = asked.into_iter().chain(tenant.status.as_ref().and_then(|status| status.expires_at)).min();
    let mut verdict = Ok(());
    if let Some(holder) = spec.holder.as_ref().filter(|_| status.access.is_none()) {
        let signed =
            observed.issuer.sign(&holder.request, &person(&holder.user, Role::Admin), spec.ttl.duration(), plan.now);
        verdict = signed.map(|access| status.access = Some(access));
    }
    plan.conditions.set(READY, verdict);
}
