//! The planner of WorkerPools.

mod hosts;
mod moves;
mod nodes;
mod observed;
mod shared;
mod virtual_workers;
mod volumes;

use berth_api::Reason;
use berth_api::condition::{ALLOWED, PAUSED, READY};
use berth_api::pool::WorkerPoolStatus;
use jiff::{SignedDuration, Timestamp};

pub use self::moves::may_move_volumes;
pub use self::observed::{
    Hosts, HostsInside, Nodes, Observed, Shared, Virtual, VirtualInside, Workers, can_be_asked, inputs, only_host,
};
pub use self::virtual_workers::is_stopped;
use super::{Pool, confinement};
use crate::objects::{Key, Typed};
use crate::policy::effective::{self, Existing};
use crate::reconcile::Next;
use crate::verdict::Cause;
use crate::{drain, probes, tenant};

/// After a drain that ran to its deadline, for the workers to stop and their Nodes to be removed.
const TIME_TO_STOP: SignedDuration = SignedDuration::from_mins(3);

type Plan = crate::reconcile::Plan<WorkerPoolStatus>;

/// `left` is something of a deleted pool that has not gone yet.
fn wait_for_removal(left: Option<&Key>, plan: &mut Plan) -> Next {
    let Some(left) = left else { return Next::Released };
    plan.status.ready_replicas = Some(0);
    plan.conditions.set(READY, Err(drain::still_there(left)));
    Next::WATCHING
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let (asked, tenant) = (observed.resource, observed.tenant.as_ref());
    Plan::make(asked, observed.pass, now, |plan| {
        let is_paused = tenant.is_some_and(|tenant| tenant.spec.paused);
        plan.conditions.set_if_relevant(PAUSED, is_paused.then_some(Ok(())));
        plan.status.selector = Some(Pool::of(asked).selector());
        plan.status.cluster_version = tenant.and_then(|it| it.status.as_ref()?.version.clone());
        if is_paused {
            return Ok(Next::SETTLED);
        }
        let tenant = tenant.filter(|tenant| !tenant.is_deleted());
        if let Some(deleted) = asked.deleted_at() {
            let has_run = tenant.and_then(|it| it.status.as_ref()).is_some_and(|it| it.version.is_some());
            let is_moving = matches!(&observed.workers, Workers::Virtual(found) if moves::is_under_way(found, now));
            // Volumes first have their time to move, and the drain follows.
            let holds_volumes = plan.status.volumes > Some(0) || plan.status.volumes_moved_at.is_some();
            let drain_begins = if holds_volumes { moves::deadline(asked, deleted, &plan.status) } else { deleted };
            let is_overdue = now > drain_begins + asked.spec.drain_timeout.duration() + TIME_TO_STOP;
            if !has_run || (is_overdue && !is_moving) {
                return match &observed.workers {
                    Workers::Virtual(found) => virtual_workers::remove(&Pool::of(asked), found, plan),
                    Workers::Shared(found) => shared::remove(&Pool::of(asked), found, plan),
                    Workers::Hosts(found) => hosts::release_all(asked, found, plan),
                };
            }
        }
        let Some(tenant) = tenant else {
            let cause = match &observed.tenant {
                Some(_) => Cause::new(Reason::WaitingForTenant, "its tenant is being deleted"),
                None => tenant::missing(asked, &asked.spec.cluster),
            };
            plan.conditions.set(READY, Err(cause));
            return Ok(Next::SETTLED);
        };

        if let Some(other) =
            observed.shared_pool.as_ref().filter(|_| plan.status.replicas.is_none() && !asked.is_deleted())
        {
            plan.conditions.set(READY, Err(crate::shared::not_alone(other)));
            return Ok(Next::SETTLED);
        }

        let existing = match &observed.workers {
            Workers::Virtual(found) => virtual_workers::existing(&Pool::of(asked), found, tenant, plan)?,
            Workers::Shared(_) => Existing { workers: plan.status.replicas.unwrap_or_default(), pods: None },
            Workers::Hosts(found) => {
                Existing { workers: i32::try_from(found.own(asked).len()).unwrap_or(i32::MAX), pods: None }
            }
        };
        let rules = (observed.settings, observed.policy.as_ref());
        let nodes = observed.confinement_probe.as_ref().map(probes::confinement::verdict);
        let effective =
            effective::pool(asked, &existing, rules, nodes.as_ref(), &observed.namespace, &observed.neighbours);
        plan.status.policy = effective.effect;
        plan.conditions.set_if_relevant(ALLOWED, effective.allowed.clone());
        let pool = Pool::of(&effective.resource);
        let mut run: Vec<_> = existing.pods.iter().collect();
        if let Workers::Virtual(found) = &observed.workers {
            run.extend(virtual_workers::running(&pool, found));
        }
        plan.status.confinement = Some(confinement::in_effect(&effective.resource.spec, run.into_iter()));
        let next = match &observed.workers {
            // Even an empty StatefulSet would count as a pool that runs privileged.
            Workers::Virtual(found) if effective.is_irreplaceable && existing.pods.is_none() => {
                if asked.is_deleted() {
                    return virtual_workers::remove(&pool, found, plan);
                }
                plan.status.confinement = None;
                plan.conditions.set(READY, effective.allowed.unwrap_or(Ok(())));
                return Ok(Next::SETTLED);
            }
            Workers::Shared(found) => shared::keep(observed, (&pool, tenant), found, plan)?,
            Workers::Virtual(found) => {
                virtual_workers::keep(observed, (&pool, tenant), found, !effective.is_irreplaceable, plan)?
            }
            Workers::Hosts(found) => hosts::keep((&pool, tenant), found, plan)?,
        };
        if let Some(Err(cause)) = effective.allowed
            && effective.resource.spec.replicas < asked.spec.replicas
            && !asked.is_deleted()
        {
            plan.conditions.set(READY, Err(cause));
            // Room can come from the status of a neighbour, which wakes no other pool.
            return Ok(Next::WATCHING);
        }
        Ok(next)
    })
}
