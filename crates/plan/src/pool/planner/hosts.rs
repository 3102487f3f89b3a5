//! A pool whose workers are Hosts.

use berth_api::condition::{self, Conditioned, READY, SETTLED, UP_TO_DATE};
use berth_api::host::BindingState;
use berth_api::pool::HostWorkers;
use berth_api::roles::WorkerOrders;
use berth_api::{Host, Reason, TenantCluster, WorkerPool};

use super::{Hosts, Nodes, Plan};
use crate::host::claims::{self, Member, NodeHealth, Offer, Step};
use crate::host::upgrade;
use crate::objects::Typed;
use crate::pool::{Pool, health};
use crate::reconcile::{Action, Api, Members, Next};
use crate::tenant::upgrade::kubelet_of;
use crate::verdict::Cause;
use crate::{Result, host};

impl Hosts {
    pub fn own(&self, pool: &WorkerPool) -> Vec<&Host> {
        self.all.iter().filter(|host| claims::is_member(host, pool)).collect()
    }
}

/// With no drain, for a pool whose tenant is gone or out of reach.
pub fn release_all(pool: &WorkerPool, found: &Hosts, plan: &mut Plan) -> Result<Next> {
    let (free, now) = (found.own(pool).into_iter().filter(|it| !host::is_held(it)), plan.now);
    plan.actions
        .run_all(free.map(|it| Api::Management.patch(it.key(), host::advance(it, BindingState::Cleaning, now))))?;
    Ok(Next::Released)
}

pub fn keep((pool, tenant): (&Pool, &TenantCluster), found: &Hosts, plan: &mut Plan) -> Result<Next> {
    let (resource, own, now) = (pool.resource, found.own(pool.resource), plan.now);
    plan.status.replicas = i32::try_from(own.len()).ok();
    if resource.is_deleted() && own.is_empty() {
        return Ok(Next::Released);
    }
    let (Some(inside), Some(settings)) = (&found.inside, &resource.spec.hosts) else {
        plan.actions.run_all(resource.is_deleted().then(|| Action::wake(tenant.key())))?;
        plan.conditions.set(READY, Err(health::waiting_for(tenant)));
        return Ok(Next::WATCHING);
    };
    let inside = inside.as_ref().map_err(Clone::clone)?;
    let nodes = &inside.nodes;
    let prepared = nodes.prepare(pool, |_| WorkerOrders::default(), plan);
    let member = |host: &&Host| {
        let node = nodes.all.iter().find(|node| node.name() == host.name());
        Member::read(host, resource, node, nodes.evictable.get(host.name()).is_some_and(Vec::is_empty), now)
    };
    let unfit = |inventory: &_| host::health::obstacle(inventory, &tenant.spec, upgrade::version(settings, tenant)?);
    let (members, offer) =
        (own.iter().filter_map(member).collect::<Vec<_>>(), Offer::read(&found.all, resource, settings, unfit)?);
    let wanted = if resource.is_deleted() { 0 } else { usize::try_from(resource.spec.replicas).unwrap_or_default() };

    let mut blocker = None;
    for step in claims::next(wanted, &members, &offer.spares, settings.repair.as_ref()) {
        let Some(host) = found.all.iter().find(|host| host.name() == step.host()) else { continue };
        let change = match &step {
            Step::Claim(_) => host::claim(host, resource, now),
            Step::BeginDrain(_) => host::advance(host, BindingState::Draining, now),
            Step::Evict(name) => {
                blocker = blocker.or(nodes.drain(name, plan)?);
                continue;
            }
            Step::Release(name) => {
                inside.traces.get(name).inspect(|traces| traces.remove(name, pool.name.as_str(), &mut plan.actions));
                host::advance(host, BindingState::Cleaning, now)
            }
        };
        plan.run(Api::Management.patch(host.key(), change))?;
    }

    let ready = members.iter().filter(|member| member.node == NodeHealth::Ready && member.drained.is_none());
    plan.status.ready_replicas = i32::try_from(ready.count()).ok();
    let verdict = claims::readiness(wanted, &members, &offer, settings.repair.as_ref()).map_err(|cause| {
        let held =
            blocker.map(|it| Cause::new(Reason::DrainBlocked, format!("a host waits until drainTimeout for {it}")));
        held.or_else(|| own.iter().copied().find_map(failed_join)).unwrap_or(cause)
    });
    let next = if verdict.is_ok() { Next::SETTLED } else { Next::WATCHING };
    plan.conditions.set(READY, verdict);
    if !resource.is_deleted() {
        follow_version((pool, tenant), settings, found, nodes, plan)?;
    }
    prepared.map(|()| next)
}

fn follow_version(
    (pool, tenant): (&Pool, &TenantCluster),
    settings: &HostWorkers,
    found: &Hosts,
    nodes: &Nodes,
    plan: &mut Plan,
) -> Result<()> {
    let Some(version) = upgrade::version(settings, tenant) else { return Ok(()) };
    let behind = nodes.all.iter().filter(|node| kubelet_of(node).is_some_and(|(_, kubelet)| kubelet != version));
    let members = Members::new(Api::Management, upgrade::set(pool), &found.operations);
    let (wanted, newest_behind) = (upgrade::operation(pool, settings, version), behind.map(Typed::created_at).max());
    let upgraded = upgrade::follow(&mut plan.actions, members, wanted, newest_behind)?;
    if upgraded.is_ok() {
        plan.status.version = Some(version.to_string());
    }
    let held = upgrade::asked(settings).filter(|asked| *asked != version).map(|asked| {
        let message = format!("hosts.version is {asked}, and the control plane must get there first");
        Cause::new(Reason::WaitingForTenant, message)
    });
    plan.conditions.set(UP_TO_DATE, upgraded.and(held.map_or(Ok(()), Err)));
    Ok(())
}

/// The pool's owner may not be allowed to read Hosts.
fn failed_join(host: &Host) -> Option<Cause> {
    let failure = condition::find(host.conditions(), SETTLED).filter(|it| it.reason == Reason::JoinFailed)?;
    Some(Cause::new(Reason::JoinFailed, format!("host {}: {}", host.name(), failure.message)))
}
