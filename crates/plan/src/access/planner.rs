//! The planner of AccessRequests.

use berth_api::AccessRequest;
use berth_api::access::AccessRequestStatus;
use berth_api::condition::READY;
use berth_api::span::Span;
use berth_pki::Leaf;
use jiff::{SignedDuration, Timestamp};

use super::{Issuer, person};
use crate::objects::Typed;
use crate::reconcile::{Api, Next, Pass, Plan};
use crate::tenant;

const DEFAULT_TTL: SignedDuration = SignedDuration::from_hours(24);
/// Also how long the check of its writer's rights is trusted.
const KEPT_FOR: SignedDuration = SignedDuration::from_mins(10);

pub struct Observed<'a> {
    pub resource: &'a AccessRequest,
    pub pass: &'a Pass,
    pub has_tenant: bool,
    /// If the tenant exists, and until the request is signed.
    pub issuer: Option<Issuer>,
}

pub fn plan(Observed { resource, pass, has_tenant, issuer }: &Observed, now: Timestamp) -> Plan<AccessRequestStatus> {
    Plan::for_concern(*resource, pass, now, |plan| {
        let (spec, end) = (&resource.spec, resource.created_at() + KEPT_FOR);
        if end <= now || (plan.status.access.is_some() && !has_tenant) {
            return plan.run(Api::Management.delete(*resource)).map(|()| Next::DORMANT);
        }
        if plan.status.access.is_none() {
            let leaf = match &spec.identity {
                Some(other) => Leaf::client(&other.user, other.groups.iter().map(|group| &**group)),
                None => person(&spec.user, spec.role),
            };
            let ttl = spec.ttl.as_ref().map_or(DEFAULT_TTL, Span::duration);
            let issuer = issuer.as_ref().ok_or_else(|| tenant::missing(*resource, &spec.cluster));
            let signed = issuer.and_then(|issuer| issuer.sign(&spec.request, &leaf, ttl, now));
            plan.conditions.set(READY, signed.clone().map(drop));
            plan.status.access = signed.ok();
        }
        Ok(Next::Dormant(end))
    })
}
