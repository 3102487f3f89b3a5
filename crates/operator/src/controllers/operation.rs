//! Observes the cluster that an Operation works on.

use berth_api::version::Version;
use berth_api::{Operation, Reason, TenantCluster};
use berth_kube::{Cluster, Query, Result};
use berth_plan::objects::{Filter, Key, Typed, kind};
use berth_plan::operation::planner::{self, Found, Need, Observed};
use berth_plan::operation::progress::Progress;
use berth_plan::operation::runbook::{CONTROL_PLANE_LABEL, Candidate, Runbook, Site};
use berth_plan::operation::tasks::{self, Leftovers, Scene};
use berth_plan::operation::{agent, node};
use berth_plan::verdict::Cause;
use berth_plan::{operation, pool};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use serde_json::Value;

use crate::runtime::context::{Context, Lock};
use crate::runtime::controller::{Controller, PlanOf};

/// So that two Operations cannot both take a control-plane node of the management cluster.
static CLAIMING: Lock = Lock::const_new(());

pub struct Operations;

impl Controller for Operations {
    type Resource = Operation;
    const NAME: &'static str = "operation";
    const INPUTS: fn(&TenantCluster) -> Value = pool::planner::inputs;

    async fn plan(resource: &Operation, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let named = resource.spec.cluster.as_ref().map(|name| resource.key_beside(kind::TENANT_CLUSTER, name));
        let (inventory, tenant) =
            (context.read.inventory(&operation::set(resource)).await?, context.read.find_any(named).await?);
        let mut observed =
            Observed { resource, settings: context.settings, pass: context.pass, inventory, tenant, found: None };
        let Some(need) = observed.need() else { return Ok(planner::plan(&observed, Timestamp::now())) };
        let cluster = match &observed.tenant {
            Some(tenant) => context.connect(tenant).await?.map(|(_, cluster)| cluster),
            None => resource.spec.cluster.is_none().then_some(&context.operator.management),
        };
        if let Some(cluster) = cluster {
            observed.found = Some(match need {
                Need::Site => site(&observed, cluster, context).await.map(Found::Site),
                Need::Scene(stored) => scene(resource, &stored, cluster, context).await.map(Found::Scene),
                Need::Leftovers => leftovers(resource, cluster).await.map(Found::Leftovers),
            });
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn site(
    Observed { resource, tenant, .. }: &Observed<'_>,
    cluster: &Cluster,
    context: &Context<'_>,
) -> Result<Site> {
    let mut nodes = Vec::new();
    cluster.each_as(Query::default(), |node| nodes.push(Candidate::of(&node, &resource.spec))).await?;
    let (reported, pools) = match tenant {
        // What all of its API servers have reached.
        Some(it) => (
            it.status.as_ref().and_then(|it| it.version.clone()).unwrap_or_default(),
            context.naming(it.namespace_name(), it.name()).await?,
        ),
        None => (cluster.version().await?, Vec::new()),
    };
    let unknown = || Cause::new(Reason::BadVersion, format!("the cluster's version {reported:?} cannot be read"));
    Ok(Site {
        nodes,
        api: Version::reported(&reported).ok_or_else(unknown)?,
        virtual_pools: pool::virtual_labels(&pools),
    })
}

async fn scene(
    operation: &Operation,
    (runbook, progress): &(Runbook, Progress),
    cluster: &Cluster,
    context: &Context<'_>,
) -> Result<Scene> {
    let Some(node_group) = runbook.node_groups.get(progress.node_group).filter(|_| !progress.tasks.is_empty()) else {
        return Ok(Scene::default());
    };
    let mut scene = Scene { agents: cluster.inventory(&agent::set(operation)).await?, ..Scene::default() };
    let mut needs_the_control_plane = false;
    for task in &progress.tasks {
        let Some(node) = cluster.find::<Node>(&Key::new(kind::NODE, "", &task.node)).await? else { continue };
        let pods = match tasks::waits_for(operation, context.settings, node_group, task) {
            Some(test) => cluster.pods_on(&task.node, test).await?,
            None => Vec::new(),
        };
        needs_the_control_plane |= tasks::needs_the_control_plane(operation, task, &node);
        scene.nodes.insert(task.node.clone(), (node, pods));
    }
    if needs_the_control_plane {
        context.hold(&CLAIMING).await;
        for node in cluster.all::<Node>(Query::default().labels(CONTROL_PLANE_LABEL)).await? {
            let unwell = cluster.pods_on(node.name(), |pod| tasks::is_unwell(pod, operation)).await?;
            scene.control_plane.push((node, unwell));
        }
    }
    let operations: Vec<Operation> = context.read.all(Some(operation.namespace_name()), Filter::All).await?;
    scene.operations = operations.iter().map(|it| it.name().to_owned()).collect();
    Ok(scene)
}

async fn leftovers(operation: &Operation, cluster: &Cluster) -> Result<Leftovers> {
    let mut nodes = Vec::new();
    let keep = |node: Node| nodes.extend(Some(node).filter(|it| node::holder(it) == Some(operation.name())));
    cluster.each_as(Query::default(), keep).await?;
    Ok(Leftovers { agents: cluster.inventory(&agent::set(operation)).await?, nodes })
}
