//! The planner of BerthControlPlanes.

use berth_api::cluster_api::{BerthControlPlane, BerthControlPlaneStatus, ControlPlaneInitialization};
use berth_api::condition::{self, AVAILABLE, Conditioned, MOVABLE, PAUSED, READY, UP_TO_DATE};
use berth_api::tenant::Exposure;
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::Result;
use crate::cluster_api::core::Cluster;
use crate::cluster_api::{self, control_plane as rules};
use crate::objects::{Inventory, Key, Typed, is_terminating, kind};
use crate::reconcile::{Api, Members, Next, Pass};
use crate::tenant::{CONTROL_PLANE, Home};
use crate::verdict::Cause;

type Plan = crate::reconcile::Plan<BerthControlPlaneStatus>;

pub struct Observed<'a> {
    pub resource: &'a BerthControlPlane,
    pub pass: &'a Pass,
    /// Its spec as the API has it, without the empty parts that Berth's own types would add.
    pub spec: Value,
    /// See [`rules::default_exposure`].
    pub exposure: Exposure,
    pub inventory: Inventory,
    pub cluster: Option<Cluster>,
    /// The TenantCluster of the Cluster's name, whoever has made it.
    pub tenant: Option<Value>,
    pub has_record: bool,
    /// Of the tenant's control plane.
    pub pods: Vec<Pod>,
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let resource = observed.resource;
    Plan::make(resource, observed.pass, now, |plan| {
        plan.status.external_managed_control_plane = Some(true);
        plan.conditions.flag("Deleting", resource.is_deleted());
        let Some((cluster_key, cluster)) = cluster_api::owner(resource, kind::CLUSTER).zip(observed.cluster.as_ref())
        else {
            return orphaned(observed, plan);
        };
        let (key, is_paused) = (
            Key { kind: kind::TENANT_CLUSTER, ..cluster_key.clone() },
            cluster_api::is_paused(resource, Some(cluster)),
        );
        plan.conditions.flag(PAUSED, is_paused);
        let found = super::own(resource, &key, observed.tenant.as_ref())?;
        let tenant = found.and_then(TenantCluster::from_json);
        let movable = rules::movable(resource, tenant.as_ref());
        plan.conditions.set(MOVABLE, movable.clone());
        match found {
            None if is_paused => return Ok(Next::SETTLED),
            None if resource.is_deleted() => return Ok(Next::Released),
            // An empty tenant with new keys must not stand in for one that somebody has deleted.
            None if plan.status.initialization.is_some() && !observed.has_record => {
                let cause = Cause::new(
                    Reason::TenantDeleted,
                    format!("{key} was deleted with its data: delete the Cluster too"),
                );
                for kind in [READY, AVAILABLE] {
                    plan.conditions.set(kind, Err(cause.clone()));
                }
                return Err(cause.into());
            }
            _ => {}
        }

        let wanted = rules::tenant(
            resource,
            rules::exposed(observed.spec.clone(), observed.exposure, found),
            cluster,
            found,
            movable.is_ok(),
        );
        let written = super::keep(rules::set(resource), wanted, found, &mut plan.actions);
        let ending = found.filter(|found| resource.is_deleted() && !is_paused && !is_terminating(found));
        plan.actions.run_all(ending.map(|found| Api::Management.delete_at(&key, found)))?;
        written?;
        let Some(tenant) = tenant.filter(|_| !is_paused) else { return Ok(Next::SETTLED) };
        describe(observed, &tenant, plan);
        if tenant.is(READY) {
            publish_endpoint(resource, &tenant, (cluster_key, cluster), plan)?;
            plan.status.initialization = Some(ControlPlaneInitialization { control_plane_initialized: true });
        }
        Ok(Next::SETTLED)
    })
}

/// No Cluster has it yet, or its Cluster is gone.
fn orphaned(Observed { resource, inventory, .. }: &Observed, plan: &mut Plan) -> Result<Next> {
    plan.conditions.set(READY, Err(Cause::new(Reason::WaitingForCluster, "no Cluster names it in controlPlaneRef")));
    if !resource.is_deleted() {
        return Ok(Next::SETTLED);
    }
    Members::new(Api::Management, rules::set(resource), inventory).prune_all(&mut plan.actions)?;
    Ok(if inventory.0.is_empty() { Next::Released } else { Next::WATCHING })
}

fn describe(observed: &Observed, tenant: &TenantCluster, plan: &mut Plan) {
    rules::count(tenant, &observed.pods, &mut plan.status);
    rules::describe_change(observed.resource, &plan.status, &mut plan.conditions);
    plan.status.selector = Some(Home::of(tenant).selector(CONTROL_PLANE));
    plan.status.hosts_line = tenant.status.as_ref().and_then(|status| status.nodes.as_ref()?.hosts_line.clone());
    for kind in [READY, AVAILABLE] {
        plan.conditions.mirror(kind, condition::find(tenant.conditions(), READY));
    }
    plan.conditions.mirror(UP_TO_DATE, tenant.current(UP_TO_DATE));
}

/// Cluster API copies the endpoint only once, so a later one is written to the Cluster too, unless that has its own.
fn publish_endpoint(
    resource: &BerthControlPlane,
    tenant: &TenantCluster,
    (cluster_key, cluster): (Key, &Cluster),
    plan: &mut Plan,
) -> Result<()> {
    let earlier = &resource.spec.control_plane_endpoint;
    let Some(endpoint) = rules::endpoint(tenant).filter(|it| Some(it) != earlier.as_ref()) else { return Ok(()) };
    let change = json!({ "spec": { "controlPlaneEndpoint": endpoint } });
    if earlier.is_some() && cluster.spec.control_plane_endpoint == json!(earlier) {
        plan.run(Api::Management.patch(cluster_key, change.clone()))?;
    }
    plan.run(Api::Management.patch(resource.key(), change))
}
