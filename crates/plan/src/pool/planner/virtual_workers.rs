//! A pool whose workers are pods.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::condition::{Conditioned, NETWORK_DISTINCT, NODE_LIMITS_SUFFICE, READY, UP_TO_DATE};
use berth_api::tenant::Record;
use berth_api::version::Version;
use berth_api::{Reason, TenantCluster};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Node, PodSpec, PodTemplateSpec, Service};
use serde_json::{Value, json};

use super::{Observed, Plan, Virtual, VirtualInside, moves, volumes};
use crate::diagnosis::Evidence;
use crate::objects::{Inventory, Key, Object, Typed, kind};
use crate::policy::effective::{self, Existing};
use crate::pool::claims::Purpose;
use crate::pool::runtime_class::NEEDS_USER_NAMESPACE_ANNOTATION;
use crate::pool::steps::{self, Seen, Worker};
use crate::pool::token::PoolToken;
use crate::pool::volume_servers::{self, STOPPED_ANNOTATION};
use crate::pool::{Pool, ROLE, Workers, health, image_check};
use crate::reconcile::{Action, Api, Members, Next};
use crate::render::ids::PodIds;
use crate::rollout::Rollout;
use crate::tenant::Tenant;
use crate::tenant::address::Address;
use crate::tenant::authorities::Signer;
use crate::verdict::{Cause, Verdict};
use crate::{Error, Result, bootstrap_token, drain};

/// Workers that sleep keep their places, and start again here once their tenant wakes.
pub fn existing(pool: &Pool, found: &Virtual, tenant: &TenantCluster, plan: &mut Plan) -> Result<Existing> {
    let stateful_set = found.inventory.get::<StatefulSet>(&pool.workers_key());
    let size = stateful_set.as_ref().map_or(0, volume_servers::size);
    if stateful_set.as_ref().is_some_and(|it| it.annotation(STOPPED_ANNOTATION).is_some()) && !is_stopped(tenant) {
        plan.run(Api::Management.patch(pool.workers_key(), resized(size, None)))?;
        plan.actions.plan_again();
    }
    // Its pods outlast a StatefulSet that is made anew for another storage class.
    let left = || running(pool, found).next().cloned();
    Ok(Existing { workers: size, pods: stateful_set.and_then(|it| as_written(it.spec?.template)).or_else(left) })
}

/// Where user namespaces are off, the API server drops the field. Admission then lets no such pod start.
fn as_written(template: PodTemplateSpec) -> Option<PodSpec> {
    let is_mapped = template
        .metadata
        .and_then(|it| it.annotations)
        .is_some_and(|it| it.contains_key(NEEDS_USER_NAMESPACE_ANNOTATION));
    template.spec.map(|spec| if is_mapped { PodSpec { host_users: Some(false), ..spec } } else { spec })
}

pub fn running<'a>(pool: &Pool, found: &'a Virtual) -> impl Iterator<Item = &'a PodSpec> {
    found.pods.iter().filter(|pod| pool.ordinal(pod.name()).is_some()).filter_map(|pod| pod.spec.as_ref())
}

/// Whether its workers run no pods for now.
pub fn is_stopped(tenant: &TenantCluster) -> bool {
    tenant.is_asleep() || tenant.is_handed_over() || volume_servers::are_stopped_for_a_restore(tenant)
}

fn resized(replicas: i32, asleep: Option<i32>) -> Value {
    let asleep = asleep.map(|size| size.to_string());
    json!({ "metadata": { "annotations": { STOPPED_ANNOTATION: asleep } }, "spec": { "replicas": replicas } })
}

/// With no drain: the Nodes and their pods stay in the tenant's data, and come back with the workers.
fn stop(pool: &Pool, found: &Virtual, tenant: &TenantCluster, plan: &mut Plan) -> Result<Next> {
    if pool.resource.is_deleted() {
        return plan.run(Action::wake(tenant.key())).map(|()| Next::WATCHING);
    }
    if let Some(size @ 1..) = found.inventory.workload(&pool.workers_key()).map(|it| it.wanted) {
        plan.run(Api::Management.patch(pool.workers_key(), resized(0, Some(size))))?;
    }
    if tenant.is_handed_over() {
        drain::hurry(&mut plan.actions, found.pods.iter().filter(|pod| pod.is_deleted()))?;
    }
    plan.status.ready_replicas = Some(0);
    plan.conditions.set(READY, Err(why_stopped(tenant)));
    Ok(Next::DORMANT)
}

pub(super) fn why_stopped(tenant: &TenantCluster) -> Cause {
    if tenant.is_handed_over() {
        Cause::new(Reason::HandedOver, "its tenant has left this cluster")
    } else if tenant.is_asleep() {
        Cause::new(Reason::Asleep, "its tenant sleeps")
    } else {
        Cause::new(Reason::Restoring, "its workers are stopped for a restore")
    }
}

/// Leaves the claims that may hold the tenant's volumes, which are not in the pool's set.
pub fn remove(pool: &Pool, found: &Virtual, plan: &mut Plan) -> Result<Next> {
    moves::cancel(pool, found, plan)?;
    Members::new(Api::Management, pool.set(), &found.inventory).prune_all(&mut plan.actions)?;
    let pods = drain::hurry(&mut plan.actions, &found.pods)?;
    Ok(super::wait_for_removal(pods.first().or(found.inventory.0.keys().next()), plan))
}

pub fn keep(
    observed: &Observed,
    (pool, resource): (&Pool, &TenantCluster),
    found: &Virtual,
    may_replace: bool,
    plan: &mut Plan,
) -> Result<Next> {
    // A move writes to the tenant's store, which is about to stop or to be replaced.
    let is_store_leaving = resource.is_asleep() || resource.record().is_some_and(volume_servers::is_store_changing);
    if is_store_leaving && !found.move_jobs.0.is_empty() {
        moves::cancel(pool, found, plan)?;
    }
    let is_read = resource.is_asleep()
        && !pool.resource.is_deleted()
        && volume_servers::may_hold_volumes(pool.resource)
        && volume_servers::are_being_read(resource, &found.backups, &found.restores);
    if is_stopped(resource) && pool.resource.is_deleted() && !resource.is_asleep() {
        return remove(pool, found, plan);
    } else if is_stopped(resource) && !is_read {
        return stop(pool, found, resource, plan);
    }
    let (Some(access), Some(record)) = (&observed.access, resource.record()) else {
        plan.conditions.set(READY, Err(health::waiting_for(resource)));
        return Ok(Next::SETTLED);
    };
    let tenant = Tenant::new(resource, observed.settings, record.clone(), PodIds::of(&observed.namespace))?;
    let (stateful_set, is_deleted) = (found.inventory.workload(&pool.workers_key()), pool.resource.is_deleted());
    plan.status.replicas = i32::try_from(found.pods.len()).ok();
    plan.status.volume_claim_class = Purpose::Volumes.bound_class(pool, &found.volume_claims);
    plan.status.image_claim_class = Purpose::Images.bound_class(pool, &found.inventory);

    let distinct = health::network_distinct(record, &found.management);
    plan.conditions.set(NETWORK_DISTINCT, distinct.clone());
    // Workers that ran before the management cluster grew into the tenant's ranges are left running.
    if distinct.is_err() && stateful_set.is_none() && !is_deleted {
        plan.conditions.set(READY, distinct);
        return Ok(Next::SETTLED);
    }
    let workers = Workers {
        pool,
        tenant: &tenant,
        address: &access.address,
        version: version(observed, resource),
        agent_image: resource.status.as_ref().and_then(|status| status.agent_image.as_deref()),
        service_ip: service_ip(found.entrance.as_ref(), &access.address),
        limit_ranges: &found.limit_ranges,
    };
    let mut outside = Outside::new(&workers, found, &access.signer);
    if is_read {
        let size = found.inventory.get(&pool.workers_key()).as_ref().map_or(0, volume_servers::size);
        let token = PoolToken::ensure(pool, &found.inventory, &Inventory::default(), false, plan.now)?;
        plan.status.ready_replicas = Some(0);
        plan.conditions.set(READY, Err(why_stopped(resource)));
        return outside.apply(size, &token, plan).map(|()| Next::DORMANT);
    }
    let asked = pool.asked_replicas();
    let existing = stateful_set.as_ref().map_or(0, |it| it.wanted);
    crate::kubelet::retry_refused(&mut plan.actions, &found.pods, &found.events);

    let Some(inside) = &found.inside else {
        // Workers can start while the tenant does, but none is removed without it.
        let token = PoolToken::ensure(pool, &found.inventory, &Inventory::default(), true, plan.now)?;
        outside.apply(asked.max(existing), &token, plan)?;
        plan.conditions.set(READY, Err(health::waiting_for(resource)));
        return Ok(Next::WATCHING);
    };
    let inside = inside.as_ref().map_err(Clone::clone)?;
    let hold = moves::hold(observed, pool, (found, &inside.volumes), existing, plan)?;
    let (wanted, kept) = staying((asked, existing), record, hold.as_ref());
    let is_moving = hold.as_ref().is_some_and(|hold| hold.cause.reason == Reason::Moving);
    // A tenant can refuse these writes, and that must not keep its pool from being scaled or replaced.
    let served = serve(pool, resource, inside, if is_moving { asked } else { wanted }, plan)
        .and(inside.nodes.forget_stale_addresses(&found.pods, plan));

    let nodes = &inside.nodes;
    plan.conditions.set_if_relevant(NODE_LIMITS_SUFFICE, health::low_limit(&nodes.all, &found.pods).map(Err));
    let seen =
        Seen { stateful_set: stateful_set.as_ref(), pods: &found.pods, nodes: &nodes.all, evictable: &nodes.evictable };
    let by_ordinal = seen.workers(pool, pool.resource.spec.drain_timeout.duration(), plan.now);
    let mut tokens = Members::new(Api::Tenant, bootstrap_token::set(ROLE, &pool.name), &inside.tokens);
    // Before anything is applied, which would make again what was just removed.
    if is_deleted && existing == 0 && by_ordinal.is_empty() {
        tokens.prune_all(&mut plan.actions)?;
        outside.release_claims(0, &by_ordinal, inside, plan)?;
        return remove(pool, found, plan);
    }
    let mut next = steps::next(wanted, may_replace, &by_ordinal);
    hold.iter().filter(|hold| hold.needs_draining).for_each(|hold| next.empty(hold.ordinal, &by_ordinal));
    let unready = (0..wanted).find(|ordinal| !by_ordinal.get(ordinal).is_some_and(|worker| worker.ready));
    let token = PoolToken::ensure(pool, &found.inventory, &inside.tokens, unready.is_some(), plan.now)?;
    outside.apply(next.replicas, &token, plan)?;
    tokens.apply(&mut plan.actions, token.registration())?;
    tokens.prune_all(&mut plan.actions)?;
    let blocker = nodes.take(&next.steps, pool, &seen, plan)?;
    outside.release_claims(next.replicas.max(existing), &by_ordinal, inside, plan)?;
    outside.own.plan_again_if_changed(&mut plan.actions);

    let claims =
        [Purpose::Images.found(pool, &found.inventory), Purpose::Volumes.found(pool, &found.volume_claims)].concat();
    let (pods, events) = (found.pods.iter().collect(), &found.events);
    let evidence = Evidence { what: "the pool", workload: stateful_set.clone(), pods, claims, events };
    let delay = unready.map(|ordinal| seen.why_not_ready(pool, ordinal));
    let verdicts = health::judge(wanted, &by_ordinal, &evidence, delay.as_deref(), blocker.as_deref());
    let settings_kept = stateful_set.as_ref().map_or(Ok(()), |stored| health::settings_kept(pool, stored));
    let is_settled = verdicts.ready.is_ok() && verdicts.up_to_date.is_ok() && next.replicas == existing;
    if is_settled && outside.applied.is_ok() {
        plan.status.version = Some(workers.version.to_string());
    }
    plan.status.ready_replicas = Some(verdicts.ready_workers);
    let ready = if is_moving { kept.and(verdicts.ready) } else { verdicts.ready.and(kept) };
    plan.conditions.set(READY, settings_kept.and(ready));
    plan.conditions.set(UP_TO_DATE, verdicts.up_to_date.and(outside.applied.clone()));
    served?;
    let is_at_rest = is_settled && outside.applied.is_ok() && found.move_jobs.0.is_empty();
    Ok(if is_at_rest { Next::SETTLED } else { Next::Waiting(Duration::from_secs(1)) })
}

/// What the tenant's API servers have reached, or are starting with.
fn version(observed: &Observed, tenant: &TenantCluster) -> Version {
    let reached = tenant.status.as_ref().and_then(|status| status.version.clone());
    let known = reached.or(tenant.version().map(|it| it.0)).and_then(|version| version.parse().ok());
    known.unwrap_or_else(|| effective::default_version(observed.settings, observed.policy.as_ref()))
}

/// Nodes dial a NodePort Service at other ports than its cluster address has.
pub(super) fn service_ip<'a>(entrance: Option<&'a Service>, address: &Address) -> Option<&'a str> {
    let spec = entrance?.spec.as_ref()?;
    spec.cluster_ip.as_deref().filter(|_| address.route.is_some() || spec.type_.as_deref() != Some("NodePort"))
}

/// How many workers stay, and why if that is more than are asked for.
fn staying((asked, existing): (i32, i32), record: &Record, hold: Option<&moves::Hold>) -> (i32, Verdict) {
    match hold {
        _ if asked < existing && volume_servers::are_being_filled(record) => {
            (existing, Err(Cause::new(Reason::Restoring, "no worker is removed while a restore fills volumes")))
        }
        Some(hold) => (asked.max(hold.ordinal + 1), Err(hold.cause.clone())),
        None => (asked, Ok(())),
    }
}

/// Keeps the pool's Nodes and volumes in the tenant as they should be.
fn serve(pool: &Pool, tenant: &TenantCluster, inside: &VirtualInside, staying: i32, plan: &mut Plan) -> Result<()> {
    let provided = volumes::provide(pool, inside, staying, plan);
    let ordinal = |node: &Node| pool.ordinal(node.name()).unwrap_or_default();
    let has_kube_proxy = tenant.spec.addons.kube_proxy.enabled.0;
    inside.nodes.prepare(pool, |node| inside.volumes.orders(ordinal(node), has_kube_proxy), plan)?;
    let erased = inside.nodes.all.iter().flat_map(|node| inside.volumes.erased(ordinal(node), node));
    volumes::delete(erased, plan).and(provided)
}

/// The pool's part of the management cluster.
struct Outside<'a> {
    workers: &'a Workers<'a>,
    signer: &'a Signer,
    own: Members<'a>,
    volume_claims: Members<'a>,
    image_checks: Members<'a>,
    /// Why a claim or the workers stay as they were, which holds nothing else up.
    applied: Verdict,
}

impl<'a> Outside<'a> {
    fn new(workers: &'a Workers<'a>, found: &'a Virtual, signer: &'a Signer) -> Self {
        let members = |purpose: Purpose, inventory| {
            let set = purpose.set(workers.pool).with_common(&workers.tenant.spec.common_metadata);
            Members::new(Api::Management, set, inventory)
        };
        let (own, volume_claims) =
            (members(Purpose::Images, &found.inventory), members(Purpose::Volumes, &found.volume_claims));
        let checks = workers.pool.image_check_set().with_common(&workers.tenant.spec.common_metadata);
        let image_checks = Members::new(Api::Management, checks, &found.image_checks);
        Self { workers, signer, own, volume_claims, image_checks, applied: Ok(()) }
    }

    fn apply(&mut self, replicas: i32, token: &PoolToken, plan: &mut Plan) -> Result<()> {
        let pool = self.workers.pool;
        // First, so that no worker mounts a claim that another tenant left under the same name.
        for (members, purpose) in [(&mut self.volume_claims, Purpose::Volumes), (&mut self.own, Purpose::Images)] {
            for (key, error) in members.apply_each(&mut plan.actions, purpose.objects(pool, replicas)) {
                if error.status().is_none() || !members.inventory.has(&key) {
                    return Err(error);
                }
                self.applied = Err(error.cause());
            }
        }
        let identity = volume_servers::identity(pool, self.own.inventory, self.signer, plan.now)?;
        let mut objects = vec![token.secret(pool, &self.signer.bundle, identity)];
        objects.extend(self.workers.budget(replicas));
        let workers = self.workers.object(replicas, self.own.inventory);
        if let Err(cause) = self.check_image(&workers, plan)? {
            if self.own.inventory.workload(&workers.key).is_some_and(|it| it.wanted != replicas) {
                plan.run(Api::Management.patch(workers.key.clone(), json!({ "spec": { "replicas": replicas } })))?;
            }
            self.own.leave([workers.key]);
            self.applied = Err(cause);
        } else {
            objects.push(workers);
        }
        let rollout = Rollout {
            resource: pool.resource.key(),
            settings: self.workers.tenant.settings,
            surroundings: self.workers.surroundings(),
            is_serving: pool.resource.current(READY).is_some() && plan.status.ready_replicas > Some(0),
            is_ready: pool.resource.is(READY),
        };
        match rollout.apply(&mut plan.actions, &mut self.own, objects) {
            Err(error @ Error::Queued) => self.applied = Err(error.cause()),
            other => other?,
        }
        Ok(())
    }

    fn check_image(&mut self, workers: &Object, plan: &mut Plan) -> Result<Verdict> {
        let mut verdict = Ok(());
        if let Some(pod) = image_check::pod(self.workers.pool, workers, self.own.inventory, self.workers.tenant.ids) {
            let found = self.image_checks.inventory.get(&pod.key);
            verdict = image_check::verdict(&pod, found.as_ref());
            let is_stuck = verdict.is_err() && found.as_ref().is_some_and(|it| image_check::is_stuck(it, plan.now));
            self.image_checks.leave((!is_stuck).then(|| pod.key.clone()));
            match self.image_checks.apply(&mut plan.actions, found.is_none().then_some(pod)) {
                Err(error) if error.has_code(403) || error.has_code(422) => {
                    verdict = Err(image_check::held(error.cause()));
                }
                applied => applied?,
            }
        }
        self.image_checks.prune_all(&mut plan.actions).map(|()| verdict)
    }

    /// Deletes the claims of workers that are gone for good, unless they hold volumes that are to be kept.
    fn release_claims(
        &self,
        replicas: i32,
        workers: &BTreeMap<i32, Worker>,
        inside: &VirtualInside,
        plan: &mut Plan,
    ) -> Result<()> {
        let pool = self.workers.pool;
        let gone = |purpose: Purpose, key: &Key| {
            purpose.ordinal(pool, key).filter(|ordinal| *ordinal >= replicas && !workers.contains_key(ordinal))
        };
        let spent = |key: &Key| gone(Purpose::Volumes, key).filter(|it| !inside.volumes.are_kept_on(pool, *it));
        for ordinal in self.volume_claims.inventory.0.keys().filter_map(spent) {
            volumes::delete(inside.volumes.on(ordinal), plan)?;
        }
        self.volume_claims.prune(&mut plan.actions, |key| spent(key).is_none())?;
        self.own
            .prune(&mut plan.actions, |key| key.kind != kind::DISRUPTION_BUDGET && gone(Purpose::Images, key).is_none())
    }
}
