//! Whether the control plane works.

use berth_api::condition::{self, ADDONS_APPLIED, CONTROL_PLANE_READY, Conditioned, STABLE};
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

use super::{Basics, Plan, common_inputs, is_managed, resting};
use crate::objects::{Key, Object, Typed, kind};
use crate::reconcile::{Api, Next};
use crate::tenant::health::{self, Workloads};
use crate::tenant::transfer::holds_the_api;
use crate::verdict::{Cause, Verdict};
use crate::{Result, inside as addons, kubelet, unless_overtaken};

pub struct Observed<'a> {
    pub basics: Basics<'a>,
    /// If it [`Basics::has_api`].
    pub inside: Option<Result<Inside>>,
}

pub struct Inside {
    /// Those of [`health::leases`] that exist.
    pub leases: Vec<Lease>,
    /// Whether [`addons::default_account`] exists.
    pub has_default_account: bool,
    /// Whether [`root_certificate`] exists.
    pub has_root_certificate: bool,
}

/// No pod can start before the controller manager has made it.
pub fn root_certificate() -> Key {
    Key::new(kind::CONFIG_MAP, "default", "kube-root-ca.crt")
}

pub fn inputs(resource: &TenantCluster) -> Value {
    common_inputs(resource)
}

pub fn plan(Observed { basics, inside }: &Observed, now: Timestamp) -> Plan {
    let resource = basics.resource;
    Plan::for_concern(resource, basics.pass, now, |plan| {
        let Some(record) = resource.record().filter(|_| is_managed(resource)) else { return Ok(Next::SETTLED) };
        let workloads = basics.workloads();
        kubelet::retry_refused(&mut plan.actions, workloads.storage.pods.iter().copied(), &basics.events);
        plan.status.replicas = workloads.control_plane.workload.as_ref().map(|it| it.replicas);
        plan.status.ready_replicas = Some(health::ready_pods(&workloads.control_plane));
        plan.conditions.set_if_relevant(STABLE, workloads.stable(now));
        if resource.is_asleep() || holds_the_api(record) {
            return Ok(resting(resource));
        }
        let verdict = match inside {
            None => Err(workloads.control_plane.cause()),
            Some(Ok(inside)) => workloads.api_server_lasts(now).and(controllers(resource, inside, &workloads, plan)),
            Some(Err(error)) => {
                // A Service takes a moment to learn of the first pod.
                let has_answered = condition::find(resource.conditions(), ADDONS_APPLIED).is_some();
                let reason = if has_answered { Reason::ApiNotAnswering } else { Reason::Starting };
                Err(Cause::new(reason, format!("the tenant's API does not answer: {error}")))
            }
        };
        let next = if verdict.is_err() && inside.is_some() { Next::POLLING } else { Next::SETTLED };
        plan.conditions.set(CONTROL_PLANE_READY, verdict);
        Ok(next)
    })
}

fn controllers(resource: &TenantCluster, inside: &Inside, workloads: &Workloads, plan: &mut Plan) -> Verdict {
    if !inside.has_default_account && condition::find(resource.conditions(), ADDONS_APPLIED).is_none() {
        open_to_users(plan);
    }
    for lease in inside.leases.iter().filter(|lease| health::is_abandoned(lease, &workloads.control_plane.pods)) {
        plan.actions.require_fresh_reads();
        let unchanged = json!({ "resourceVersion": lease.metadata.resource_version });
        let free = Api::Tenant.patch(lease.key(), json!({ "metadata": unchanged, "spec": { "holderIdentity": "" } }));
        unless_overtaken(plan.run(free)).map_err(|error| error.cause())?;
    }
    for key in health::leases(&resource.spec) {
        health::has_leader(&key, inside.leases.iter().find(|lease| lease.name() == key.name), plan.now)?;
    }
    let starting = || Cause::new(Reason::Starting, "the controller manager is starting its controllers");
    (inside.has_default_account && inside.has_root_certificate).then_some(()).ok_or_else(starting)
}

/// Writes what a new tenant's first user needs. The controller manager and the addons' planner would come to it later,
/// and do so if this fails.
fn open_to_users(plan: &mut Plan) {
    let account = Api::Tenant.create(Object::verbatim(addons::default_account(), json!({})));
    let bindings = addons::first_bindings().map(|binding| Api::Tenant.overwrite(binding));
    drop(plan.actions.run_all(bindings.chain([account])));
}
