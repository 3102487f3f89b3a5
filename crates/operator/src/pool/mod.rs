//! The controller of WorkerPools.

mod nodes;

use berth_api::condition::{self, ALLOWED, CONTROL_PLANE_READY, Conditioned, PAUSED, READY, UP_TO_DATE};
use berth_api::pool::WorkerPoolStatus;
use berth_api::{TenantCluster, WorkerPool};
use berth_plan::diagnosis::Evidence;
use berth_plan::install::gateway_service_key;
use berth_plan::objects::{Inventory, Key, Kind, kind};
use berth_plan::policy::effective;
use berth_plan::pool::steps::{self, Seen};
use berth_plan::pool::token::PoolToken;
use berth_plan::pool::{Pool, Workers, health};
use berth_plan::tenant::Tenant;
use berth_plan::verdict::Cause;
use kube::Resource;
use serde_json::Value;

use self::nodes::Nodes;
use crate::client::{Keeper, Query};
use crate::connections::{Reach, nodes_of};
use crate::policy::Rules;
use crate::runtime::controller::{Controlled, Outcome};
use crate::{Operator, Result};

type Report = crate::runtime::controller::Report<WorkerPoolStatus>;

impl Controlled for WorkerPool {
    const KIND: Kind = kind::WORKER_POOL;

    async fn converge(&self, operator: &Operator, report: &mut Report) -> Result<Outcome> {
        let pool = Pool::of(self);
        let tenant_key = Key::new(kind::TENANT_CLUSTER, &pool.namespace, &*self.spec.cluster);
        let followed = vec![nodes_of(&tenant_key), tenant_key.clone(), gateway_service_key(&operator.settings)];
        operator.triggers.follow(&self.key(), [followed, Rules::sources(&pool.namespace).into()].concat());
        let tenant = operator.management.get_as::<TenantCluster>(&tenant_key).await?;
        let is_paused = tenant.as_ref().is_some_and(|tenant| tenant.spec.paused);
        report.conditions.set_if_relevant(PAUSED, is_paused.then_some(Ok(())));
        report.status.selector = Some(pool.selector());
        if is_paused {
            return Ok(Outcome::SETTLED);
        }
        let tenant = tenant.filter(|tenant| !tenant.is_deleted());
        if let Some(deleted) = &self.meta().deletion_timestamp {
            let has_run = tenant.as_ref().and_then(|it| it.status.as_ref()).is_some_and(|it| it.version.is_some());
            // Twice, so that a drain which runs to its own deadline can still remove its Nodes.
            if !has_run || report.now.duration_since(deleted.0) > self.spec.drain_timeout.duration() * 2 {
                return remove(&pool, operator).await;
            }
        }
        let Some(tenant) = tenant else {
            report.conditions.set(READY, Err(Cause::new("TenantMissing", format!("there is no {tenant_key}"))));
            return Ok(Outcome::SETTLED);
        };
        keep_as_allowed(self, &tenant, operator, report).await
    }
}

async fn keep_as_allowed(
    asked: &WorkerPool,
    tenant: &TenantCluster,
    operator: &Operator,
    report: &mut Report,
) -> Result<Outcome> {
    let rules = Rules::find(operator, &Pool::of(asked).namespace).await?;
    let neighbours = rules.neighbours(operator, |limits| limits.workers).await?;
    let effective = effective::pool(asked, rules.policy.as_ref(), &rules.namespace, &neighbours);
    report.status.policy = effective.effect;
    report.conditions.set_if_relevant(ALLOWED, effective.allowed.clone());
    let outcome = keep(&Pool::of(&effective.resource), tenant, operator, report).await?;
    match effective.allowed {
        // Room can come from a neighbour, of which no watch tells.
        Some(Err(cause)) if effective.resource.spec.replicas < asked.spec.replicas && !asked.is_deleted() => {
            report.conditions.set(READY, Err(cause));
            Ok(Outcome::WATCHING)
        }
        _ => Ok(outcome),
    }
}

async fn keep(pool: &Pool<'_>, resource: &TenantCluster, operator: &Operator, report: &mut Report) -> Result<Outcome> {
    let (management, status) = (&operator.management, resource.status.clone().unwrap_or_default());
    let (Some(reach), Some(record)) = (Reach::find(operator, resource).await?, status.record) else {
        report.conditions.set(READY, Err(health::waiting_for(resource)));
        return Ok(Outcome::WATCHING);
    };
    let tenant = Tenant::new(resource, &operator.settings, record)?;
    let wanted = if pool.resource.is_deleted() { 0 } else { pool.resource.spec.replicas };
    let mut keeper = Keeper::observe(management, pool.set().with_common(&resource.spec.common_metadata)).await?;
    let pods = management.list(&kind::POD, Query::within(&pool.namespace).labels(&pool.selector())).await?;
    let gateway = management.get(&gateway_service_key(&operator.settings)).await?.unwrap_or_default();
    let workers = Workers {
        pool,
        tenant: &tenant,
        address: &reach.address,
        version: status.version.and_then(|version| version.parse().ok()).unwrap_or(tenant.version),
        gateway_ip: gateway["spec"]["clusterIP"].as_str(),
    };
    let stateful_set = keeper.inventory.0.get(&pool.workers_key()).cloned();
    report.status.replicas = i32::try_from(pods.len()).ok();

    let is_up = condition::is_true(resource.conditions(), CONTROL_PLANE_READY);
    let mut nodes = if is_up { Some(Nodes::observe(&reach.connection.cluster, pool).await?) } else { None };
    let (none, no_pods) = (Inventory::default(), std::collections::BTreeMap::new());
    let seen = Seen {
        stateful_set: stateful_set.as_ref(),
        pods: &pods,
        nodes: nodes.as_ref().map_or(&[], |nodes| &nodes.all),
        evictable: nodes.as_ref().map_or(&no_pods, |nodes| &nodes.evictable),
    };
    let by_ordinal = seen.workers(pool, pool.resource.spec.drain_timeout.duration(), report.now);
    let next = steps::next(wanted, &by_ordinal);
    // Workers can start while the tenant does, but none is removed without it.
    let replicas = if is_up { next.replicas } else { wanted.max(seen.replicas()) };

    let joining = !is_up || (0..wanted).any(|ordinal| !by_ordinal.get(&ordinal).is_some_and(|worker| worker.ready));
    let registered = nodes.as_ref().map_or(&none, |nodes| &nodes.tokens.inventory);
    let token = PoolToken::ensure(pool, &keeper.inventory, registered, joining, report.now)?;
    let objects = [token.secret(pool, &reach.signer.bundle), workers.object(replicas, &keeper.inventory)];
    keeper.apply(objects).await?;
    let Some(nodes) = &mut nodes else {
        report.conditions.set(READY, Err(health::waiting_for(resource)));
        return Ok(Outcome::WATCHING);
    };
    nodes.tokens.apply(token.registration()).await?;
    nodes.tokens.prune(|_| false).await?;
    let blocker = nodes.take(&next.steps, pool, &pods, management, report.now).await?;
    if pool.resource.is_deleted() && by_ordinal.is_empty() {
        return remove(pool, operator).await;
    }

    let events: Vec<Value> = if joining { management.warnings(&pool.namespace).await } else { Vec::new() };
    let workload = keeper.inventory.0.get(&pool.workers_key());
    let evidence =
        Evidence { what: "the pool", workload, pods: pods.iter().collect(), claims: Vec::new(), events: &events };
    let verdicts = health::judge(wanted, &by_ordinal, &evidence, blocker.as_deref());
    let is_settled = verdicts.ready.is_ok() && verdicts.up_to_date.is_ok();
    if is_settled {
        report.status.version = Some(workers.version.to_string());
    }
    report.status.ready_replicas = Some(verdicts.ready_workers);
    report.conditions.set(READY, verdicts.ready);
    report.conditions.set(UP_TO_DATE, verdicts.up_to_date);
    Ok(if is_settled { Outcome::SETTLED } else { Outcome::Waiting(std::time::Duration::from_secs(1)) })
}

async fn remove(pool: &Pool<'_>, operator: &Operator) -> Result<Outcome> {
    let mut keeper = Keeper::observe(&operator.management, pool.set()).await?;
    keeper.prune(|_| false).await?;
    let pods = operator.management.hurry_pods(&pool.namespace, &pool.selector()).await?;
    Ok(if pods.is_empty() && keeper.inventory.0.is_empty() { Outcome::Released } else { Outcome::WATCHING })
}
