//! The planner of BerthMachines.

use berth_api::cluster_api::{BerthMachine, BerthMachineStatus, Provisioning};
use berth_api::condition::{self, BOOTSTRAP_APPLIED, Conditioned, PAUSED, READY, UP_TO_DATE};
use berth_api::{Host, Reason, TenantCluster, WorkerPool};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use crate::cluster_api::core::{Cluster, Machine};
use crate::cluster_api::{self, bootstrap, machine as rules};
use crate::host::claims;
use crate::objects::{Typed, is_terminating, kind};
use crate::reconcile::{Api, Next, Pass};
use crate::verdict::Cause;
use crate::{Result, host};

type Plan = crate::reconcile::Plan<BerthMachineStatus>;

pub struct Observed<'a> {
    pub resource: &'a BerthMachine,
    pub pass: &'a Pass,
    pub machine: Option<Machine>,
    /// The one of [`bootstrap::kubeadm_config`].
    pub kubeadm_config: Option<Value>,
    pub cluster: Option<Cluster>,
    pub tenant: Option<TenantCluster>,
    /// The WorkerPool of its name, whoever has made it.
    pub pool: Option<Value>,
    /// The one of its provider id, or else those that have the names of `nodes`.
    pub hosts: Vec<Host>,
    /// The tenant's that have the pool's label, while the tenant can be asked.
    pub nodes: Result<Vec<Node>>,
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let (resource, key) = (observed.resource, rules::pool_key(observed.resource));
    Plan::make(resource, observed.pass, now, |plan| {
        plan.conditions.remove(UP_TO_DATE);
        let is_paused = cluster_api::is_paused(resource, observed.cluster.as_ref());
        plan.conditions.flag(PAUSED, is_paused);
        let found = super::own(resource, &key, observed.pool.as_ref())?;
        let pool = found.and_then(WorkerPool::from_json);
        // Anybody in the tenant can label a Node, so the Host decides.
        let host = observed.hosts.iter().find(|host| pool.as_ref().is_some_and(|pool| claims::is_member(host, pool)));
        let settled = host.filter(|_| rules::host_name(resource).is_some());
        plan.actions
            .run_all(settled.and_then(|it| Some(Api::Management.patch(it.key(), host::hold(it, is_paused)?))))?;
        let keep = |machine, plan: &mut Plan| {
            let wanted = rules::pool(resource, machine, rules::host_name(resource), is_paused);
            super::keep(rules::set(resource), wanted, found, &mut plan.actions)
        };
        if is_paused {
            // In a move the pool goes first and comes last, and must not be made in between.
            return observed
                .machine
                .iter()
                .filter(|_| found.is_some())
                .try_for_each(|it| keep(it, plan))
                .map(|()| Next::SETTLED);
        }
        if resource.is_deleted() {
            let Some(found) = found else { return Ok(Next::Released) };
            if !is_terminating(found) {
                // Cluster API has drained the Node, after rules of its own.
                plan.run(Api::Management.patch(key.clone(), json!({ "spec": { "drainTimeout": "1s" } })))?;
                plan.run(Api::Management.delete_at(&key, found))?;
            }
            plan.conditions.set(READY, Err(Cause::new(Reason::Deleting, "its host is being given back")));
            return Ok(Next::WATCHING);
        }
        let ignored = observed
            .machine
            .as_ref()
            .and_then(|it| bootstrap::check(&it.spec.bootstrap, observed.kubeadm_config.as_ref()).err());
        plan.conditions.set_if_relevant(BOOTSTRAP_APPLIED, ignored.clone().map(Err));
        // One that has a host keeps it.
        match ignored.filter(|_| found.is_none()).map_or_else(|| ready_machine(observed), Err) {
            Ok(machine) => keep(machine, plan)?,
            Err(cause) => {
                plan.conditions.set(READY, Err(cause));
                return Ok(Next::WATCHING);
            }
        }
        plan.conditions.mirror(READY, pool.as_ref().and_then(|pool| condition::find(pool.conditions(), READY)));
        let nodes = observed.nodes.as_ref().map_err(Clone::clone)?;
        if let Some((host, node)) =
            host.and_then(|host| Some((host, nodes.iter().find(|node| node.name() == host.name())?)))
        {
            identify(resource, host, node, plan)?;
        }
        let is_done = plan.conditions.is_true(READY) && plan.status.initialization.is_some();
        Ok(if is_done { Next::SETTLED } else { Next::WATCHING })
    })
}

/// Or what it waits for.
fn ready_machine<'a>(observed: &'a Observed) -> Result<&'a Machine, Cause> {
    let unnamed = || Cause::new(Reason::WaitingForMachine, "no Machine names it in infrastructureRef");
    let machine = observed.machine.as_ref().ok_or_else(unnamed)?;
    if machine.spec.bootstrap.data_secret_name.is_none() {
        return Err(Cause::new(Reason::WaitingForBootstrap, "its Machine has no bootstrap.dataSecretName yet"));
    } else if observed.tenant.as_ref().is_none_or(Typed::is_deleted) {
        let key = observed.resource.key_beside(kind::TENANT_CLUSTER, &machine.spec.cluster_name);
        return Err(Cause::new(
            Reason::WaitingForTenant,
            format!("there is no {key}, which the Cluster's BerthControlPlane makes"),
        ));
    }
    Ok(machine)
}

/// Takes the host for good once it has joined, and gives its Node the provider id by which Cluster API finds it.
fn identify(resource: &BerthMachine, host: &Host, node: &Node, plan: &mut Plan) -> Result<()> {
    let id = rules::provider_id(host.name());
    let change = json!({ "spec": { "providerID": id } });
    if resource.spec.provider_id.is_none() {
        return plan.run(Api::Management.patch(resource.key(), change));
    }
    if node.spec.as_ref().and_then(|spec| spec.provider_id.as_ref()) != Some(&id) {
        plan.run(Api::Tenant.patch(node.key(), change))?;
    }
    plan.status.addresses = rules::addresses(node);
    plan.status.failure_domain = host.label(rules::ZONE_LABEL).map(Into::into);
    plan.status.initialization = Some(Provisioning { provisioned: true });
    Ok(())
}
