//! The planner of TenantPolicies.

use berth_api::TenantPolicy;
use berth_api::condition::{READY, UP_TO_DATE};
use berth_api::policy::TenantPolicyStatus;
use berth_api::settings::Settings;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;

use super::namespaces;
use crate::objects::{Inventory, Typed};
use crate::reconcile::{Api, Members, Next, Pass, Plan};

pub struct Observed<'a> {
    pub resource: &'a TenantPolicy,
    pub settings: &'a Settings,
    pub pass: &'a Pass,
    pub inventory: Inventory,
    pub policies: Vec<TenantPolicy>,
    pub namespaces: Vec<Namespace>,
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan<TenantPolicyStatus> {
    let Observed { resource, settings, .. } = *observed;
    Plan::make(resource, observed.pass, now, |plan| {
        plan.conditions.remove(UP_TO_DATE);
        plan.conditions.remove(READY);
        let (mut objects, mut patches, status) = (Vec::new(), Vec::new(), &mut plan.status);
        (status.namespaces, status.outranked_in) = (Vec::new(), Vec::new());
        for namespace in &observed.namespaces {
            let holding = super::holding(&observed.policies, namespace, settings);
            // Every policy mends every namespace, since the one that set a level may no longer select it.
            let patch = namespaces::pod_security_patch(namespace, holding);
            patches.extend(patch.map(|patch| Api::Management.patch(namespace.key(), patch)));
            if namespace.is_deleted() || !super::selects(resource, namespace, settings) {
                continue;
            }
            if holding.is_some_and(|holding| holding.metadata.uid == resource.metadata.uid) {
                objects.extend(namespaces::objects(resource, namespace.name()));
                status.namespaces.push(namespace.name().to_owned());
            } else {
                status.outranked_in.push(namespace.name().to_owned());
            }
        }
        objects.extend(super::admission::objects(resource, &status.namespaces));
        plan.actions.run_all(patches)?;
        let mut members = Members::new(Api::Management, namespaces::set(resource), &observed.inventory);
        members.apply(&mut plan.actions, objects)?;
        members.prune_all(&mut plan.actions)?;
        plan.conditions.set(READY, super::selector(resource).map(drop));
        Ok(if resource.is_deleted() { Next::Released } else { Next::DORMANT })
    })
}
