//! Takes each rotation to its next stage, once the tenant is ready for that.

use std::collections::BTreeSet;

use berth_api::TenantCluster;
use berth_api::condition::{self, ADDONS_UP_TO_DATE, APPLIED, CREDENTIALS_CURRENT, Conditioned};
use berth_api::tenant::Rotatable;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Admission, Basics, Plan, common_inputs, resting};
use crate::inside::{SYSTEM, mover};
use crate::objects::{Key, Typed, drift, kind};
use crate::reconcile::{Api, Deletion, Members, Next, Verb};
use crate::tenant::Tenant;
use crate::tenant::address::Address;
use crate::tenant::authorities::{self, Authorities, Brought, Purpose};
use crate::tenant::credentials::Credentials;
use crate::tenant::rotation::{self, Gate, OldestPods, Step, listed};
use crate::{Result, unless_overtaken};

pub struct Observed<'a> {
    pub basics: Basics<'a>,
    pub brought: Brought,
    /// If it [`Observed::needs_the_tenant`].
    pub inside: Option<Result<Inside>>,
}

#[derive(Default)]
pub struct Inside {
    pub nodes: BTreeSet<String>,
    /// As [`mover::moved_node`] tells, or a shared worker of itself.
    pub moved: BTreeSet<(String, String)>,
    pub oldest_pods: OldestPods,
}

pub fn inputs(resource: &TenantCluster) -> Value {
    json!([common_inputs(resource), may_advance(resource)])
}

fn may_advance(resource: &TenantCluster) -> bool {
    let is_queued = condition::find(resource.conditions(), ADDONS_UP_TO_DATE).is_some();
    // Data that is on its way is under the keys of now.
    resource.is(APPLIED) && !is_queued && resource.record().is_some_and(|record| !record.is_in_transit())
}

impl Observed<'_> {
    pub fn needs_the_tenant(&self) -> bool {
        let Basics { resource, inventory, .. } = &self.basics;
        let names_pods = resource.status.iter().flat_map(|it| &it.credentials).any(|it| it.older_pods.is_some());
        self.basics.has_api()
            && (names_pods || authorities::is_rotating(&self.basics.home(), inventory))
            && self.is_quiet()
    }

    /// A pod that is stopping still signs and encrypts with the keys that it was started with.
    fn is_quiet(&self) -> bool {
        let workloads = self.basics.workloads();
        workloads.up_to_date().is_ok() && !workloads.control_plane.pods.iter().any(|pod| pod.is_deleted())
    }

    /// Whether the control plane's planner has stored these keys, and has rendered the workloads for them.
    fn is_rendered(&self, tenant: &Tenant, authorities: &Authorities, now: Timestamp) -> bool {
        let (home, inventory) = (&tenant.home, &self.basics.inventory);
        let Some(address) = Address::last_found(home, inventory) else { return false };
        let Ok(credentials) = Credentials::ensure(tenant, &address, authorities, inventory, now) else { return false };
        let mut secrets =
            authorities.objects(home).into_iter().chain(credentials.objects(home)).map(|it| home.set.stamp(it));
        secrets.all(|it| inventory.0.get(&it.key).is_some_and(|found| drift::was_applied(&it.body, found)))
            && credentials.are_in_templates(home, inventory)
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Basics { resource, settings, pass, policy, inventory, .. } = &observed.basics;
    Plan::for_concern(*resource, pass, now, |plan| {
        let is_due = observed.basics.has_api() && may_advance(resource);
        let admission = Admission::as_running(resource, policy.as_ref(), inventory).filter(|_| is_due);
        let Some((admission, tenant)) =
            admission.as_ref().and_then(|it| Some((it, it.tenant(settings, observed.basics.ids)?)))
        else {
            return Ok(resting(resource));
        };
        let authorities = Authorities::ensure(&admission.resource, inventory, &observed.brought, false, now)?;
        let steps = rotation::steps(&authorities, now);
        let status = plan.status.credentials.get_or_insert_default();
        let is_open = |what: &Rotatable| {
            resource
                .annotation(&what.annotation())
                .is_some_and(|it| status.rotated.get(what.name()).is_none_or(|done| done != it))
        };
        let has_work = !steps.is_empty() || Rotatable::ALL.iter().any(is_open);
        let is_rolled_out = has_work
            && observed.basics.workloads().up_to_date().is_ok()
            && observed.is_rendered(&tenant, &authorities, now);
        if is_rolled_out {
            rotation::note_finished(resource, &authorities, &mut status.rotated);
        }
        if let (Some(Ok(inside)), Some(since)) =
            (&observed.inside, authorities.ring(Purpose::Cluster).progress.moved_at)
        {
            status.older_pods = inside.oldest_pods.made_before(since);
        }

        let (mut done, mut verdict) = (Vec::new(), authorities.accepted.clone());
        for step in &steps {
            let waiting = match observed.inside.as_ref().filter(|_| is_rolled_out) {
                // What holds up one key must not hold up the others.
                Some(inside) => (inside.as_ref().map_err(Clone::clone))
                    .and_then(|inside| pass_gate(step, inside, (resource, &authorities), plan))
                    .unwrap_or_else(|error| Some(format!("the tenant: {error}"))),
                None => Some("the tenant's pods to roll".to_owned()),
            };
            done.extend(waiting.is_none().then_some(step.purpose));
            verdict = verdict.and(Err(step.waiting_for(waiting.as_deref().unwrap_or("its next step"))));
        }
        plan.conditions.set(CREDENTIALS_CURRENT, verdict);
        if !done.is_empty() {
            // No pod with the old keys may be left, whatever a cache says.
            plan.actions.require_fresh_reads();
            let mut members = Members::new(Api::Management, tenant.home.set.clone(), inventory);
            members.apply(&mut plan.actions, authorities.advanced(&done, now)?.objects(&tenant.home))?;
        }
        Ok(if steps.is_empty() { Next::SETTLED } else { Next::WATCHING })
    })
}

/// Returns what is still waited for.
fn pass_gate(
    step: &Step,
    inside: &Inside,
    (resource, authorities): (&TenantCluster, &Authorities),
    plan: &mut Plan,
) -> Result<Option<String>> {
    let waiting = match step.gate {
        Gate::Open => None,
        Gate::SecretsRewritten => plan.run(Api::Tenant.action(resource.key(), Verb::RewriteSecrets)).map(|()| None)?,
        Gate::PodsRestarted(since) => inside
            .oldest_pods
            .made_before(since)
            .map(|pods| format!("an hour to pass or these pods to be restarted: {pods}")),
        Gate::NodesMoved => mover::config(authorities).and_then(|config| {
            let marks = [mover::mark(&config), crate::shared::keys_mark(&authorities.cluster)];
            let has_moved =
                |node: &String| marks.iter().any(|mark| inside.moved.contains(&(node.clone(), mark.clone())));
            let unmoved = inside.nodes.iter().filter(|node| !has_moved(node));
            listed(&unmoved.cloned().collect::<Vec<_>>()).map(|nodes| format!("these nodes: {nodes}"))
        }),
    };
    if waiting.is_none() && step.drops_a_published_authority() {
        // The API server only ever adds CAs to this ConfigMap, and makes it again when it is gone.
        let key = Key::new(kind::CONFIG_MAP, SYSTEM, "extension-apiserver-authentication");
        unless_overtaken(plan.run(Api::Tenant.action(key, Verb::Delete(Deletion::default()))))?;
    }
    Ok(waiting)
}
