//! Takes the joined machines to the control plane's version, through an Operation.

use berth_api::TenantCluster;
use berth_api::condition::MACHINES_UP_TO_DATE;
use berth_api::names::{Name, POOL_LABEL};
use berth_api::version::Version;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Plan, common_inputs, is_managed};
use crate::Result;
use crate::host::upgrade::{self, operation_name};
use crate::objects::{Inventory, Object, Set, Typed, kind};
use crate::reconcile::{Api, Members, Next, Pass};

const ROLE: &str = "nodes";

pub struct Observed<'a> {
    pub resource: &'a TenantCluster,
    pub pass: &'a Pass,
    /// Of [`set`].
    pub inventory: Inventory,
    /// When each Node of no pool was made, and its kubelet's version. Only with `upgradeMachines`, while the API answers.
    pub machines: Option<Result<Vec<(Timestamp, Version)>>>,
}

pub fn set(resource: &TenantCluster) -> Set {
    Set::new(ROLE, &Name::new(resource.name()), upgrade::KINDS).owned_by(resource)
}

pub fn inputs(resource: &TenantCluster) -> Value {
    json!([common_inputs(resource), resource.api_answers()])
}

/// The Operation that upgrades them. `whose` is one word that keeps Berth's apart from the command's.
pub fn operation(tenant: &TenantCluster, whose: &str, version: Version) -> Object {
    let selector = json!({ "matchExpressions": [{ "key": POOL_LABEL, "operator": "DoesNotExist" }] });
    let spec = json!({ "cluster": tenant.name(), "upgrade": { "version": version.to_string(), "selector": selector } });
    let key = tenant.key_beside(kind::OPERATION, &operation_name(&Name::new(tenant.name()), whose, version));
    Object::verbatim(key, json!({ "spec": spec }))
}

pub fn plan(Observed { resource, pass, inventory, machines }: &Observed, now: Timestamp) -> Plan {
    Plan::for_concern(*resource, pass, now, |plan| {
        let members = Members::new(Api::Management, set(resource), inventory);
        if !resource.spec.upgrade_machines && is_managed(resource) {
            plan.conditions.remove(MACHINES_UP_TO_DATE);
            return members.prune_all(&mut plan.actions).map(|()| Next::DORMANT);
        }
        let reached = resource.status.as_ref().and_then(|status| status.version.as_ref()?.parse::<Version>().ok());
        let Some((machines, version)) = machines.clone().zip(reached) else { return Ok(Next::DORMANT) };
        let followed = machines.and_then(|machines| {
            let newest_behind =
                machines.into_iter().filter(|(_, kubelet)| *kubelet != version).map(|(made, _)| made).max();
            upgrade::follow(&mut plan.actions, members, operation(resource, ROLE, version), newest_behind)
        });
        plan.conditions.set(MACHINES_UP_TO_DATE, followed.clone().unwrap_or_else(|error| Err(error.cause())));
        followed.map(|_| Next::SETTLED)
    })
}
