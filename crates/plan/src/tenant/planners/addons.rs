//! What Berth keeps in the tenant's own API. What goes wrong here is the tenant's state, and no error of Berth's.

use berth_api::condition::{ADDONS_APPLIED, ADDONS_UP_TO_DATE, Conditioned, MANIFESTS_APPLIED, READY, TUNNEL_READY};
use berth_api::shared::READDRESSED_ANNOTATION;
use berth_api::version::Version;
use berth_api::{TenantCluster, WorkerPool};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use super::{Admission, Basics, Plan, common_inputs, manifests, resting};
use crate::inside::{self, Inside};
use crate::objects::{Inventory, Key, Typed};
use crate::reconcile::{Action, Api, Members, Next, Verb};
use crate::rollout::Rollout;
use crate::tenant::address::Address;
use crate::tenant::authorities::Authorities;
use crate::tenant::credentials;
use crate::{Error, Result, unless_overtaken};

pub struct Observed<'a> {
    pub basics: Basics<'a>,
    /// If it [`Basics::has_api`].
    pub found: Option<Result<Found>>,
}

pub struct Found {
    /// Of [`inside::set`].
    pub inventory: Inventory,
    /// Whether the API at [`inside::metrics::api_key`] is registered by somebody else.
    pub has_other_metrics: bool,
    /// As [`crate::shared::accepted`] finds it.
    pub shared_pool: Option<WorkerPool>,
    /// The Service at [`inside::api_service_key`].
    pub api_service: Option<Service>,
    /// The admission rules that could block nodes, each with the patch that exempts those.
    pub exemptions: Vec<(Key, Value)>,
    /// Why not all of them could be read.
    pub unlisted: Result<()>,
    /// Kubelets' requests for serving certificates, each with its answer.
    pub answers: Result<Vec<(Key, Value)>>,
    pub manifests: Result<manifests::Observed>,
}

pub fn inputs(resource: &TenantCluster) -> Value {
    json!([common_inputs(resource), resource.api_answers()])
}

impl Observed<'_> {
    /// What every API server has reached.
    pub fn version(&self) -> Option<Version> {
        self.basics.resource.status.as_ref()?.version.as_ref()?.parse().ok()
    }

    /// The names that no node may have a certificate for.
    pub fn reserved_names(&self) -> Option<Vec<String>> {
        let admission = self.admission()?;
        let tenant = admission.tenant(self.basics.settings, self.basics.ids)?;
        Some(credentials::reserved_names(&tenant, &Address::last_found(&tenant.home, &self.basics.inventory)?))
    }

    fn admission(&self) -> Option<Admission> {
        Admission::as_running(self.basics.resource, self.basics.policy.as_ref(), &self.basics.inventory)
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Basics { resource, pass, .. } = observed.basics;
    Plan::for_concern(resource, pass, now, |plan| {
        let found = match &observed.found {
            None => return Ok(resting(resource)),
            Some(Ok(found)) => found,
            Some(Err(error)) => {
                // An API that does not answer at all is for `ControlPlaneReady` to report.
                if resource.api_answers() || !error.is_unanswered() {
                    plan.conditions.set(ADDONS_APPLIED, Err(error.cause()));
                }
                return Ok(Next::POLLING);
            }
        };
        // First, since the tenant's rules could refuse every other write.
        let exempted = run_all(plan, &found.exemptions, Verb::Patch).and(found.unlisted.clone());
        let Some(applied) = apply_addons(observed, found, plan) else { return Ok(Next::SETTLED) };
        let is_queued = matches!(applied, Err(Error::Queued));
        plan.conditions.set_if_relevant(ADDONS_UP_TO_DATE, is_queued.then(|| Err(Error::Queued.cause())));
        let answered = found.answers.clone().and_then(|answers| run_all(plan, &answers, Verb::Approve));
        let outcome = exempted.and(if is_queued { Ok(()) } else { applied }).and(answered);
        plan.conditions.set(ADDONS_APPLIED, outcome.as_ref().map_err(Error::cause).copied());
        manifests::plan(found.manifests.as_ref(), plan);

        let has_manifests_to_apply =
            !resource.spec.addons.manifests.is_empty() && !plan.conditions.is_true(MANIFESTS_APPLIED);
        Ok(match outcome {
            Err(_) => Next::RETRYING,
            Ok(()) if is_queued || has_manifests_to_apply || !found.exemptions.is_empty() => Next::WATCHING,
            Ok(()) => Next::SETTLED,
        })
    })
}

/// One that is refused holds up no other.
fn run_all(plan: &mut Plan, writes: &[(Key, Value)], verb: fn(Value) -> Verb) -> Result<()> {
    let action = |(key, body): &(Key, Value)| -> Action { Api::Tenant.action(key.clone(), verb(body.clone())) };
    // By kind, since a policy can refuse a change to a webhook.
    let kinds = writes.chunk_by(|(one, _), (other, _)| one.kind == other.kind);
    let outcomes: Vec<_> = kinds.flat_map(|of_kind| plan.actions.run_each(of_kind.iter().map(action))).collect();
    outcomes.into_iter().try_for_each(unless_overtaken)
}

/// `None` if the tenant's own objects are not all there, which the control plane's planner reports.
fn apply_addons(observed: &Observed, found: &Found, plan: &mut Plan) -> Option<Result<()>> {
    let Basics { resource, settings, inventory, .. } = &observed.basics;
    let admission = observed.admission()?;
    let tenant = &admission.tenant(settings, observed.basics.ids)?;
    let address = &Address::last_found(&tenant.home, inventory)?;
    let authorities = &Authorities::stored(&tenant.home, inventory, plan.now).ok()?;
    let (version, has_other_metrics) = (observed.version()?, found.has_other_metrics);
    let (inventory, shared) = (&found.inventory, found.shared_pool.as_ref());
    let is_shared = shared.is_some();
    let objects = Inside { tenant, address, authorities, version, inventory, has_other_metrics, is_shared }.objects();
    let (status, verdict) = inside::tunnel_health(tenant.spec.tunnel.provider, inventory, shared).unzip();
    (plan.status.tunnel, plan.status.agent_image) = (status, inside::agent_image(&objects));
    plan.conditions.set_if_relevant(TUNNEL_READY, verdict);

    let mut members = Members::new(Api::Tenant, inside::set(), &found.inventory);
    let rollout = Rollout {
        resource: resource.key(),
        settings,
        surroundings: Value::Null,
        is_serving: resource.current(ADDONS_APPLIED).is_some() && resource.api_answers(),
        is_ready: resource.is(READY),
    };
    let applied = rollout.apply(&mut plan.actions, &mut members, objects);
    // Shared workers have given it another address. The API server makes it again.
    let is_moved = |service: &&Service| service.annotation(READDRESSED_ANNOTATION).is_some() && !is_shared;
    let moved = found.api_service.as_ref().filter(is_moved).map(|service| Api::Tenant.delete(service));
    Some(members.prune_all(&mut plan.actions).and(plan.actions.run_all(moved)).and(applied))
}
