//! Observes a WorkerPool's workers, and their Nodes in the tenant.

use berth_api::host::BindingState;
use berth_api::names::Name;
use berth_api::shared::workloads::NAMESPACE_LABEL;
use berth_api::{Host, TenantCluster, WorkerPool};
use berth_kube::{Cluster, Query, Result};
use berth_plan::host::{self, claims, upgrade};
use berth_plan::install::gateway_service_key;
use berth_plan::objects::{Filter, Key, Typed, is_terminating, kind, text};
use berth_plan::pool::claims::volume_set;
use berth_plan::pool::planner::{self, Hosts, HostsInside, Nodes, Observed, Shared, Virtual, VirtualInside, Workers};
use berth_plan::pool::volume_servers::{PoolPods, VolumeServers, have_volumes};
use berth_plan::pool::volumes::{self, Volumes, Waiting};
use berth_plan::pool::{Pool, ROLE, steps};
use berth_plan::tenant::{Home, services};
use berth_plan::{bootstrap_token, drain, probes, shared};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::Value;
use std::collections::BTreeMap;

use super::host::traces;
use crate::connections::{inside, node_of};
use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

const MOST_CLASSES: usize = 100;

pub struct Pools;

impl Controller for Pools {
    type Resource = WorkerPool;
    const NAME: &'static str = "pool";
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &WorkerPool, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (pool, tenant) = (Pool::of(resource), context.tenant_of(resource, &resource.spec.cluster).await?);
        let (namespace, policy) = context.policy(&pool.namespace).await?;
        let mut neighbours = Vec::new();
        if policy.as_ref().is_some_and(|policy| policy.spec.limits.workers.is_some()) {
            neighbours = context.read.all(Some(&pool.namespace), Filter::All).await?;
        }
        let (access, cluster) = match &tenant {
            Some(tenant) if tenant.is_asleep() => (context.access(tenant).await?.map(|(access, _)| access), None),
            Some(tenant) => context.connect(tenant).await?.unzip(),
            None => (None, None),
        };
        let cluster = cluster.filter(|_| tenant.as_ref().is_some_and(planner::can_be_asked));
        let key = resource.key_beside(kind::TENANT_CLUSTER, &resource.spec.cluster);
        let entrance = match access.as_ref().filter(|access| access.address.route.is_none()) {
            Some(_) => services::endpoint_key(&Home::named(&pool.namespace, &key.name)),
            None => gateway_service_key(context.settings),
        };
        let workers = if resource.spec.hosts.is_some() {
            Workers::Hosts(hosts(&pool, &key, cluster, context).await?)
        } else if resource.spec.shared.is_some() {
            let state = (cluster, tenant.as_ref().is_some_and(planner::is_stopped));
            Workers::Shared(Box::new(Box::pin(shared_workers(&pool, (&key, &entrance), state, context)).await?))
        } else {
            let mut found = Box::pin(virtual_workers(&pool, (&key, &entrance), cluster, context)).await?;
            if tenant.as_ref().is_some_and(TenantCluster::is_asleep) {
                (found.backups, found.restores) = tokio::try_join!(
                    context.naming(&pool.namespace, &key.name),
                    context.naming(&pool.namespace, &key.name)
                )?;
            }
            if planner::may_move_volumes(&pool, &found) {
                found.tenant_data = Box::pin(super::backup::original(&key, context)).await?;
            }
            Workers::Virtual(Box::new(found))
        };
        let (settings, pass) = (context.settings, context.pass);
        let of_tenant = context.read.all(Some(&pool.namespace), Filter::SharedPoolOf(key.name)).await?;
        let shared_pool =
            shared::accepted(&of_tenant).map(|it| it.name().to_owned()).filter(|it| it != resource.name());
        let confinement_probe = context.read.cached().find(&probes::confinement::result_key(settings)).await?;
        let observed = Observed {
            resource,
            settings,
            pass,
            tenant,
            access,
            namespace,
            policy,
            neighbours,
            shared_pool,
            confinement_probe,
            workers,
        };
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn virtual_workers(
    pool: &Pool<'_>,
    (tenant, entrance): (&Key, &Key),
    cluster: Option<&Cluster>,
    context: &Context<'_>,
) -> Result<Virtual> {
    let (read, namespace, set) = (context.read, Some(&*pool.namespace), pool.set());
    let volumes = volume_set(&pool.namespace, &Name::new(&tenant.name));
    let (inventory, volume_claims, pods, limit_ranges, entrance) = tokio::try_join!(
        read.inventory(&set),
        read.inventory(&volumes),
        read.all::<Pod>(namespace, Filter::Set(set.id().into())),
        read.all(namespace, Filter::All),
        read.find(entrance),
    )?;
    let others = inventory.0.values().chain(volume_claims.0.values()).map(|it| text(&it["metadata"]["uid"]).to_owned());
    let uids = pods.iter().filter_map(|pod| pod.metadata.uid.clone()).chain(others).collect();
    let (events, management) = (context.warnings(&pool.namespace, uids).await?, context.operator.network.get(read));
    for kind in [kind::CLAIM, kind::NODE, kind::VOLUME] {
        read.follow(&inside(tenant, kind));
    }
    let inside = match cluster {
        Some(cluster) => Some(virtual_inside(pool, cluster).await),
        None => None,
    };
    let (move_jobs, (backups, restores, tenant_data)) = (read.inventory(&pool.move_set()).await?, Default::default());
    Ok(Virtual {
        inventory,
        volume_claims,
        pods,
        events,
        limit_ranges,
        entrance,
        management,
        backups,
        restores,
        inside,
        move_jobs,
        image_checks: read.inventory(&pool.image_check_set()).await?,
        tenant_data,
    })
}

async fn shared_workers(
    pool: &Pool<'_>,
    (tenant, entrance): (&Key, &Key),
    (cluster, is_stopped): (Option<&Cluster>, bool),
    context: &Context<'_>,
) -> Result<Shared> {
    let (read, namespace, home) = (context.read, &*pool.namespace, Home::named(&pool.namespace, &tenant.name));
    let (set, workloads) = (pool.set(), shared::namespace::set(&home));
    let (inventory, workloads, pods, entrance, pools, backups, restores) = tokio::try_join!(
        read.inventory(&set),
        read.inventory(&workloads),
        read.all::<Pod>(Some(namespace), Filter::Set(set.id().into())),
        read.find(entrance),
        context.naming(namespace, &tenant.name),
        context.naming(namespace, &tenant.name),
        context.naming(namespace, &tenant.name),
    )?;
    let events = context.warnings(namespace, pods.iter().filter_map(|pod| pod.metadata.uid.clone()).collect()).await?;
    let (quotas, limit_ranges) =
        tokio::try_join!(read.all(Some(namespace), Filter::All), read.all(Some(namespace), Filter::All))?;
    // Neither is cached, since a tenant may have thousands.
    let (name, (mut has_claims, mut has_pods)) = (shared::namespace::key(&home).name, (false, false));
    let (api, query) = (&context.operator.management, Query { only_metadata: true, ..Query::within(&name) });
    if pool.resource.is_deleted() {
        api.each(&kind::CLAIM, query, |claim| has_claims |= !is_terminating(&claim)).await?;
    }
    if is_stopped {
        let running = query.labels(NAMESPACE_LABEL).fields("status.phase!=Succeeded,status.phase!=Failed");
        api.each(&kind::POD, running, |_| has_pods = true).await?;
    }
    read.follow(&inside(tenant, kind::NODE));
    let nodes = match cluster {
        Some(cluster) => Some(nodes(pool, cluster, |name| pool.ordinal(name).is_some()).await),
        None => None,
    };
    let management = context.operator.network.get(read);
    Ok(Shared {
        inventory,
        workloads,
        pods,
        events,
        entrance,
        management,
        quotas,
        limit_ranges,
        pools,
        backups,
        restores,
        has_claims,
        has_pods,
        nodes,
    })
}

pub(super) async fn volume_servers(tenant: &Key, context: &Context<'_>) -> Result<VolumeServers> {
    pools_with_pods(tenant, have_volumes, context).await
}

pub(super) async fn pools_with_pods(
    tenant: &Key,
    is_wanted: fn(&WorkerPool) -> bool,
    context: &Context<'_>,
) -> Result<VolumeServers> {
    let (namespace, mut servers) = (tenant.namespace.as_deref().unwrap_or_default(), VolumeServers::default());
    for pool in context.naming(namespace, &tenant.name).await?.into_iter().filter(is_wanted) {
        let (key, set) = (Pool::of(&pool).workers_key(), Filter::Set(Pool::of(&pool).set().id().into()));
        let (stateful_set, pods) = tokio::try_join!(context.read.find(&key), context.read.all(Some(namespace), set))?;
        let move_jobs = context.read.inventory(&Pool::of(&pool).move_set()).await?.all();
        servers.0.push(PoolPods { pool, stateful_set, pods, move_jobs });
    }
    Ok(servers)
}

async fn virtual_inside(pool: &Pool<'_>, cluster: &Cluster) -> Result<VirtualInside> {
    let (mut volumes, set) = (Volumes::default(), bootstrap_token::set(ROLE, &pool.name));
    let (nodes, tokens, ()) = tokio::try_join!(
        nodes(pool, cluster, |name| pool.ordinal(name).is_some()),
        cluster.inventory(&set),
        cluster.each_as(Query::default(), |volume| volumes.add(pool, &volume)),
    )?;
    let (mut classes, mut waiting) = (Vec::new(), Waiting::default());
    let keep = |class: StorageClass| {
        let has_room = (classes.len() < MOST_CLASSES && volumes::matters(&class)) || class.name() == volumes::CLASS;
        classes.extend(has_room.then_some(class));
    };
    let listed = tokio::try_join!(
        cluster.each_as(Query::default(), keep),
        cluster.each_as(Query::default(), |claim| waiting.add(pool, &volumes, claim)),
    );
    Ok(VirtualInside { nodes, tokens, volumes, claims: listed.map(|_| (classes, waiting)) })
}

async fn hosts(pool: &Pool<'_>, tenant: &Key, cluster: Option<&Cluster>, context: &Context<'_>) -> Result<Hosts> {
    let (resource, read) = (pool.resource, context.read);
    let only = read.find_any::<Host>(planner::only_host(resource).map(host::key)).await?;
    let all = if let Some(host) = only.filter(|host| claims::is_member(host, resource)) {
        read.follow(&node_of(tenant, host.name()));
        vec![host]
    } else {
        read.follow(&inside(tenant, kind::NODE));
        let all = read.all::<Host>(None, Filter::All).await?.into_iter();
        all.filter(|host| claims::is_granted(host, resource) || claims::is_member(host, resource)).collect()
    };
    let mut found = Hosts { all, operations: read.inventory(&upgrade::set(pool)).await?, inside: None };
    if let Some(cluster) = cluster {
        found.inside = Some(hosts_inside(pool, &found.own(resource), cluster).await);
    }
    Ok(found)
}

async fn hosts_inside(pool: &Pool<'_>, own: &[&Host], cluster: &Cluster) -> Result<HostsInside> {
    let nodes = nodes(pool, cluster, |name| own.iter().any(|host| host.name() == name)).await?;
    let mut found = HostsInside { nodes, traces: BTreeMap::new() };
    for host in own {
        if host.spec.binding.as_ref().is_some_and(|binding| binding.state == BindingState::Draining) {
            found.traces.extend(traces(host.name(), cluster).await.map(|traces| (host.name().to_owned(), traces)));
        }
    }
    Ok(found)
}

async fn nodes(pool: &Pool<'_>, cluster: &Cluster, is_own: impl Fn(&str) -> bool) -> Result<Nodes> {
    let mut nodes = Nodes::default();
    let keep = |mut node: Node| {
        node.metadata.managed_fields = None;
        node.status.iter_mut().for_each(|status| status.images = None);
        nodes.all.extend(is_own(node.name()).then_some(node));
    };
    cluster.each_as(Query::default().labels(&pool.selector()), keep).await?;
    for node in &nodes.all {
        if steps::draining_since(node).is_some() {
            nodes.evictable.insert(node.name().to_owned(), cluster.pods_on(node.name(), drain::is_evictable).await?);
        }
    }
    Ok(nodes)
}
