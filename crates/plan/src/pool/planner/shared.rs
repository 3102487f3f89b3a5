//! A pool whose workers stand for the management cluster.

use std::time::Duration;

use berth_api::condition::{Conditioned, READY, UP_TO_DATE};
use berth_api::roles::WorkerOrders;
use berth_api::shared::SharedWorkers;
use berth_api::tenant::TunnelProvider;
use berth_api::{Reason, TenantCluster};
use k8s_openapi::api::core::v1::Node;

use super::virtual_workers::{is_stopped, service_ip, why_stopped};
use super::{Nodes, Observed, Plan, Shared};
use crate::diagnosis::Evidence;
use crate::objects::{NodeExt, Typed, kind};
use crate::policy::effective;
use crate::pool::{Pool, health, node, steps, volume_servers};
use crate::reconcile::{Action, Api, Members, Next};
use crate::render::ids::PodIds;
use crate::rollout::Rollout;
use crate::shared::namespace::{self, Workloads};
use crate::shared::syncer::{self, Syncer};
use crate::tenant::{Home, Tenant};
use crate::verdict::{Cause, Verdict};
use crate::{Error, Result, drain, shared, unless_overtaken};

/// The namespace stays while it has claims, which go with the tenant.
pub fn remove(pool: &Pool, found: &Shared, plan: &mut Plan) -> Result<Next> {
    Members::new(Api::Management, pool.set(), &found.inventory).prune_all(&mut plan.actions)?;
    let pods = drain::hurry(&mut plan.actions, &found.pods)?;
    let left = pods.first().or(found.inventory.0.keys().next());
    if left.is_some() || shared::rival(pool.resource, &found.pools).is_some() {
        return Ok(super::wait_for_removal(left, plan));
    }
    let set = namespace::set(&Home::named(&pool.namespace, &pool.resource.spec.cluster));
    // Pods that are still stopping stay behind the policy that closes the network.
    let is_kept = |key: &crate::objects::Key| {
        if key.kind == kind::NAMESPACE {
            found.has_claims
        } else {
            ![kind::CONFIG_MAP, kind::ROLE_BINDING].contains(&key.kind)
        }
    };
    Members::new(Api::Management, set, &found.workloads).prune(&mut plan.actions, is_kept)?;
    Ok(super::wait_for_removal(found.workloads.0.keys().find(|key| !is_kept(key)), plan))
}

pub fn keep(
    observed: &Observed,
    (pool, resource): (&Pool, &TenantCluster),
    found: &Shared,
    plan: &mut Plan,
) -> Result<Next> {
    let (workers, is_deleted) = (&pool.resource.spec.shared.clone().unwrap_or_default(), pool.resource.is_deleted());
    if let Err(cause) = fitness(pool, resource, found) {
        plan.status.confinement = None;
        plan.conditions.set(READY, Err(cause));
        return if is_deleted { remove(pool, found, plan) } else { Ok(Next::SETTLED) };
    } else if is_deleted && resource.is_asleep() {
        return plan.run(Action::wake(resource.key())).map(|()| Next::WATCHING);
    }
    plan.status.workload_namespace = Some(namespace::key(&Home::of(resource)).name);
    let has_no_nodes = found.nodes.as_ref().is_some_and(|nodes| nodes.as_ref().is_ok_and(|it| it.all.is_empty()));
    if is_deleted && (has_no_nodes || is_stopped(resource)) {
        return remove(pool, found, plan);
    }
    let Some(applied) = apply(observed, (pool, workers, resource), found, plan)? else {
        plan.conditions.set(READY, Err(health::waiting_for(resource)));
        return Ok(Next::SETTLED);
    };
    if is_stopped(resource) {
        plan.status.ready_replicas = Some(0);
        let stopping = || Cause::new(Reason::Draining, "the tenant's pods are stopping");
        plan.conditions.set(READY, Err(if found.has_pods { stopping() } else { why_stopped(resource) }));
        return Ok(if found.has_pods { Next::WATCHING } else { Next::DORMANT });
    }
    let Some(nodes) = &found.nodes else {
        plan.conditions.set(READY, Err(health::waiting_for(resource)));
        return Ok(Next::WATCHING);
    };
    let nodes = nodes.as_ref().map_err(Clone::clone)?;
    let (wanted, drained) = (pool.asked_replicas(), resize(pool, workers, nodes, plan)?);

    let is_ready = |node: &&Node| {
        let is_served = found.pods.iter().any(|pod| !pod.is_deleted() && node::has_address_of(node, pod));
        node.is_ready() && is_served && pool.ordinal(node.name()) < Some(wanted)
    };
    let ready = i32::try_from(nodes.all.iter().filter(is_ready).count()).unwrap_or(i32::MAX);
    (plan.status.replicas, plan.status.ready_replicas) = (Some(wanted), Some(ready));
    let workload = found.inventory.workload(&syncer::key(pool));
    let is_current = workload.as_ref().is_some_and(|it| it.is_observed && it.updated == 1 && it.ready == 1);
    let evidence = Evidence {
        what: "the syncer",
        workload,
        pods: found.pods.iter().collect(),
        claims: Vec::new(),
        events: &found.events,
    };
    let joining = || {
        Cause::new(
            Reason::Joining,
            format!("{ready} of {wanted} workers are ready; the syncer has not reported on all"),
        )
    };
    let verdict = if ready < wanted { Err(evidence.fault().unwrap_or_else(joining)) } else { drained };
    let rolling = || Cause::new(Reason::RollingOut, "the syncer is being brought up to date");
    let up_to_date = applied.and(is_current.then_some(()).ok_or_else(rolling));
    let is_settled = verdict.is_ok() && up_to_date.is_ok();
    if is_settled {
        plan.status.version = plan.status.cluster_version.clone();
    }
    plan.conditions.set(READY, verdict);
    plan.conditions.set(UP_TO_DATE, up_to_date);
    Ok(if is_settled { Next::SETTLED } else { Next::Waiting(Duration::from_secs(1)) })
}

fn fitness(pool: &Pool, tenant: &TenantCluster, found: &Shared) -> Verdict {
    let is_ipv6 = |ranges: &[ipnet::IpNet]| ranges.first().map(|range| range.addr().is_ipv6());
    let families =
        tenant.record().and_then(|it| is_ipv6(&it.service_cidrs)).zip(is_ipv6(&found.management.service_ranges));
    let is_running = !found.inventory.0.is_empty();
    let why = if let Some(other) = shared::rival(pool.resource, &found.pools) {
        return Err(shared::not_alone(other.name()));
    } else if tenant.spec.tunnel.provider != TunnelProvider::Builtin && !is_running {
        "shared workers need tunnel.provider Builtin"
    } else if families.is_some_and(|(own, theirs)| own != theirs) && !is_running {
        "shared workers need a tenant whose first Service range is of the same IP family as the management cluster's"
    } else {
        return Ok(());
    };
    Err(Cause::new(Reason::Forbidden, why))
}

/// Returns why the syncer stays as it was, if it does. `None` until the tenant has its keys and an address.
fn apply(
    observed: &Observed,
    (pool, workers, resource): (&Pool, &SharedWorkers, &TenantCluster),
    found: &Shared,
    plan: &mut Plan,
) -> Result<Option<Verdict>> {
    let (Some(access), Some(record)) = (&observed.access, resource.record()) else { return Ok(None) };
    let (policy, management) = (observed.policy.as_ref(), &*found.management);
    let effective = effective::tenant(resource, policy, None, &[]).resource;
    let tenant = &Tenant::new(&effective, observed.settings, record.clone(), PodIds::of(&observed.namespace))?;
    let is_read = volume_servers::are_being_read(resource, &found.backups, &found.restores);
    let (home, runs_pods) = (&tenant.home, !is_stopped(resource));
    let runs_syncer = runs_pods || (is_read && resource.is_asleep());
    let carries_volumes = is_read || volume_servers::are_being_filled(record) || (record.is_departing() && runs_pods);
    let (quotas, limit_ranges) = (&found.quotas, &found.limit_ranges);
    let workloads = Workloads {
        pool,
        workers,
        home,
        policy,
        quotas,
        limit_ranges,
        management,
        runs_pods,
        runs_syncer,
        carries_volumes,
    };
    let mut members = Members::new(Api::Management, namespace::set(home), &found.workloads);
    for stage in [vec![workloads.namespace()], workloads.limits(), workloads.permissions()] {
        members.apply(&mut plan.actions, stage)?;
    }
    members.prune_all(&mut plan.actions)?;

    let service_ip = service_ip(found.entrance.as_ref(), &access.address);
    let syncer = Syncer { pool, workers, tenant, access, management, service_ip, inventory: &found.inventory };
    let mut own = Members::new(Api::Management, pool.set().with_common(&tenant.spec.common_metadata), &found.inventory);
    let is_isolated = policy.is_none_or(|policy| policy.spec.isolation.enabled.0);
    let policies = syncer.network_policies().into_iter().filter(|_| is_isolated);
    own.apply(&mut plan.actions, policies.chain([syncer.service()]))?;
    own.plan_again_if_changed(&mut plan.actions);
    let rollout = Rollout {
        resource: pool.resource.key(),
        settings: observed.settings,
        surroundings: syncer.surroundings(),
        is_serving: pool.resource.current(READY).is_some() && plan.status.ready_replicas > Some(0),
        is_ready: pool.resource.is(READY),
    };
    let objects = syncer.objects(runs_syncer, plan.now)?;
    let verdict = match rollout.apply(&mut plan.actions, &mut own, objects.into()) {
        Err(error @ Error::Queued) => Err(error.cause()),
        applied => Ok(applied?),
    };
    own.plan_again_if_changed(&mut plan.actions);
    own.prune_all(&mut plan.actions).map(|()| Some(verdict))
}

/// Makes the Nodes that are missing, and drains and removes those that are too many. Returns what that waits for.
fn resize(pool: &Pool, workers: &SharedWorkers, nodes: &Nodes, plan: &mut Plan) -> Result<Verdict> {
    let (wanted, mut verdict) = (pool.asked_replicas(), Ok(()));
    let missing = (0..wanted).filter(|ordinal| nodes.all.iter().all(|it| pool.ordinal(it.name()) != Some(*ordinal)));
    let made = plan.actions.run_each(missing.map(|ordinal| Api::Tenant.create(shared::node(pool, workers, ordinal))));
    made.into_iter().try_for_each(unless_overtaken)?;
    nodes.prepare(pool, |_| WorkerOrders::default(), plan)?;
    for node in &nodes.all {
        let since = steps::draining_since(node);
        let is_empty = nodes.evictable.get(node.name()).is_some_and(Vec::is_empty);
        if pool.ordinal(node.name()) < Some(wanted) {
            plan.actions.run_all(since.map(|_| Api::Tenant.patch(node.key(), steps::uncordon(node))))?;
        } else if is_empty
            || since.is_some_and(|it| plan.now.duration_since(it) > pool.resource.spec.drain_timeout.duration())
        {
            plan.run(Api::Tenant.delete(node))?;
        } else {
            let blocker = nodes.drain(node.name(), plan)?;
            verdict = Err(health::draining("workers that are to be removed wait", blocker.as_deref()));
        }
    }
    Ok(verdict)
}
