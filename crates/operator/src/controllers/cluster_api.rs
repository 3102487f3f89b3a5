//! Observes Cluster API's resources, and those that Berth makes for them.

use berth_api::cluster_api::{BerthCluster, BerthControlPlane, BerthMachine};
use berth_api::names::COMPONENT_LABEL;
use berth_api::{TenantCluster, WorkerPool};
use berth_kube::{Query, Result};
use berth_plan::cluster_api::core::Machine;
use berth_plan::cluster_api::{bootstrap, control_plane, machine, owner, planners};
use berth_plan::host;
use berth_plan::objects::{Filter, Key, Typed, kind};
use berth_plan::pool::{self, Pool};
use berth_plan::tenant::{CONTROL_PLANE, Home, record};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::Value;

use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct Clusters;

impl Controller for Clusters {
    type Resource = BerthCluster;
    const NAME: &'static str = "berth-cluster";

    async fn plan(resource: &BerthCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        Ok(planners::plan_cluster(resource, context.pass, Timestamp::now()))
    }
}

pub struct ControlPlanes;

impl Controller for ControlPlanes {
    type Resource = BerthControlPlane;
    const NAME: &'static str = "berth-control-plane";

    async fn plan(resource: &BerthControlPlane, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (read, cluster) = (context.read, owner(resource, kind::CLUSTER));
        let mut observed = planners::control_plane::Observed {
            resource,
            pass: context.pass,
            exposure: control_plane::default_exposure(
                context.settings,
                context.policy(resource.namespace_name()).await?.1.as_ref(),
            ),
            spec: super::stored(resource, context).await?["spec"].take(),
            inventory: read.inventory(&control_plane::set(resource)).await?,
            cluster: read.find_any(cluster.clone()).await?,
            tenant: None,
            has_record: false,
            pods: Vec::new(),
        };
        if let Some(cluster) = cluster {
            let home = Home::named(resource.namespace_name(), &cluster.name);
            observed.tenant = read.get(&Key { kind: kind::TENANT_CLUSTER, ..cluster }).await?;
            observed.has_record = read.get(&record::key(&home)).await?.is_some();
            observed.pods = read.all::<Pod>(Some(&home.namespace), Filter::Set(home.set.id().into())).await?;
            observed.pods.retain(|pod| pod.label(COMPONENT_LABEL) == Some(CONTROL_PLANE));
        }
        Ok(planners::control_plane::plan(&observed, Timestamp::now()))
    }
}

pub struct Machines;

impl Controller for Machines {
    type Resource = BerthMachine;
    const NAME: &'static str = "berth-machine";
    const INPUTS: fn(&TenantCluster) -> Value = pool::planner::inputs;

    async fn plan(resource: &BerthMachine, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let read = context.read;
        let machine: Option<Machine> = read.find_any(owner(resource, kind::MACHINE)).await?;
        let named = |kind| machine.as_ref().map(|it| resource.key_beside(kind, &it.spec.cluster_name));
        let (cluster, tenant) =
            (read.find_any(named(kind::CLUSTER)).await?, read.find_any(named(kind::TENANT_CLUSTER)).await?);
        let pool = read.get(&machine::pool_key(resource)).await?;
        let nodes = nodes(tenant.as_ref(), pool.as_ref().and_then(WorkerPool::from_json), context).await;
        let (mut hosts, joined) = (Vec::new(), || nodes.iter().flatten().map(Typed::name).collect());
        for name in machine::host_name(resource).map_or_else(joined, |name| vec![name]) {
            hosts.extend(read.find(&host::key(name)).await?);
        }
        let mut kubeadm_config = None;
        if let Some(name) = machine.as_ref().and_then(|it| bootstrap::kubeadm_config(&it.spec.bootstrap)) {
            kubeadm_config = context.operator.management.get(&resource.key_beside(kind::KUBEADM_CONFIG, name)).await?;
        }
        let observed = planners::machine::Observed {
            resource,
            pass: context.pass,
            machine,
            kubeadm_config,
            cluster,
            tenant,
            pool,
            hosts,
            nodes,
        };
        Ok(planners::machine::plan(&observed, Timestamp::now()))
    }
}

async fn nodes(tenant: Option<&TenantCluster>, pool: Option<WorkerPool>, context: &Context<'_>) -> Result<Vec<Node>> {
    let Some((tenant, pool)) = tenant.filter(|it| pool::planner::can_be_asked(it)).zip(pool) else {
        return Ok(Vec::new());
    };
    context.api_of(tenant).await?.all(Query::default().labels(&Pool::of(&pool).selector())).await
}
