//! Observes a tenant's objects in the management cluster, and those that its spec names.

use berth_api::Restore;
use berth_api::TenantCluster;
use berth_kube::{Query, Result};
use berth_plan::install::gateway_service_key;
use berth_plan::objects::{Filter, Key, Selection, Typed, kind};
use berth_plan::pool::claims::volume_set;
use berth_plan::tenant::planners::control_plane::{self as planner, Around, DEPENDENTS, Observed};
use berth_plan::tenant::upgrade::{Kubelet, kubelet_of};
use berth_plan::tenant::{Home, KINDS, gateway_names};
use berth_plan::{data_store, ingress, load_balancers, probes, registration};
use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::Value;
use std::time::Duration;

use super::{basics, with_warnings};
use crate::connections::inside;
use crate::runtime::context::Context;
use crate::runtime::controller::{Controller, PlanOf};

pub struct ControlPlane;

impl Controller for ControlPlane {
    type Resource = TenantCluster;
    const NAME: &'static str = "control-plane";
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;
    const RESYNC: Duration = Duration::from_mins(10);

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        // Most clusters lack that kind.
        let monitors = Some(kind::POD_MONITOR).filter(|kind| context.read.cache.keeps(kind));
        context.read.follow(&Home::of(resource).set.selection(kind::POD_MONITOR));
        let kinds: Vec<_> = KINDS.iter().cloned().chain(monitors).collect();
        let (basics, around) = tokio::try_join!(basics(resource, &kinds, context), surroundings(resource, context))?;
        let mut observed = Observed { basics: with_warnings(basics, context).await?, around };
        if observed.basics.policy.as_ref().is_some_and(|policy| policy.spec.limits.tenants.is_some()) {
            observed.around.neighbours = context.read.all(Some(resource.namespace_name()), Filter::All).await?;
        }
        // The record may be among them, and names more.
        if find_unlabelled(&mut observed, context).await? {
            find_unlabelled(&mut observed, context).await?;
        }
        find_named(&mut observed, context).await?;
        if observed.needs_kubelets() && !resource.is_asleep() {
            observed.around.kubelets = Some(kubelets(resource, context).await);
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn surroundings(resource: &TenantCluster, context: &Context<'_>) -> Result<Around> {
    let (home, read) = (Home::of(resource), context.read);
    let (namespace_key, gateway_key) =
        (Key::new(kind::NAMESPACE, "", &home.namespace), gateway_service_key(context.settings));
    let (namespace, gateway, backups, restores) = tokio::try_join!(
        read.find(&namespace_key),
        read.find(&gateway_key),
        context.naming(&home.namespace, resource.name()),
        context.naming::<Restore>(&home.namespace, resource.name()),
    )?;
    let management = context.operator.network.get(read);
    let mut around = Around {
        namespace: namespace.unwrap_or_default(),
        management,
        gateway,
        network_probe: read.cached().find(&probes::network::result_key(context.settings)).await?,
        backups,
        restores,
        ..Around::default()
    };
    if resource.is_handed_over() {
        around.volume_servers = crate::controllers::pool::pools_with_pods(&resource.key(), |_| true, context).await?;
    } else if resource.record().is_some_and(berth_plan::pool::volume_servers::is_store_changing) {
        around.volume_servers = crate::controllers::pool::volume_servers(&resource.key(), context).await?;
    }
    if !gateway_names::asked(resource).is_empty() {
        around.name_holders = read.all(None, Filter::GatewayNames).await?;
    }
    if resource.record().is_none() || resource.is_deleted() {
        around.volumes = read.inventory(&volume_set(&home.namespace, &home.name)).await?;
        let workloads = berth_plan::shared::namespace::set(&home);
        around.volumes.0.extend(read.inventory_of(&workloads, &[kind::NAMESPACE]).await?.0);
    }
    if resource.is_deleted() || resource.is_handed_over() {
        for set in [load_balancers::set(resource), ingress::set(&home), registration::argo_cd_set(&home)] {
            around.published.0.extend(context.inventory(&set).await?.0);
        }
    }
    if resource.is_deleted() {
        let naming = |kind| Selection {
            kind,
            namespace: Some(home.namespace.clone()),
            filter: Filter::Tenant(resource.name().into()),
        };
        around
            .dependents
            .0
            .extend(try_join_all(DEPENDENTS.map(|kind| read.by_key(naming(kind)))).await?.into_iter().flatten());
    }
    Ok(around)
}

/// Returns whether it found any.
async fn find_unlabelled(observed: &mut Observed<'_>, context: &Context<'_>) -> Result<bool> {
    let (set, mut keys) = (observed.basics.home().set, observed.irreplaceable());
    keys.retain(|key| !observed.basics.inventory.has(key) && !observed.around.foreign.contains(key));
    let reads: Vec<_> = keys.iter().map(|key| context.read.get(key)).collect();
    for (key, found) in keys.iter().zip(try_join_all(reads).await?) {
        match found {
            Some(found) if set.recognises(&found) => drop(observed.basics.inventory.0.insert(key.clone(), found)),
            Some(_) => observed.around.foreign.push(key.clone()),
            None => {}
        }
    }
    Ok(keys.iter().any(|key| observed.basics.inventory.has(key)))
}

async fn find_named(observed: &mut Observed<'_>, context: &Context<'_>) -> Result<()> {
    let (read, management) = (context.read, &context.operator.management);
    for name in observed.data_stores() {
        observed.around.data_stores.extend(read.find(&data_store::key(&name)).await?);
    }
    for key in observed.secrets() {
        observed.around.secrets.extend(read.find(&key).await?.map(|secret| (key, secret)));
    }
    for (eraser, node) in observed.host_paths() {
        observed.around.erasers.extend(management.find(&eraser).await?);
        observed.around.nodes.extend(read.get(&Key::new(kind::NODE, "", &node)).await?.map(|_| node));
    }
    Ok(())
}

async fn kubelets(resource: &TenantCluster, context: &Context<'_>) -> Result<Vec<Kubelet>> {
    context.read.follow(&inside(&resource.key(), kind::NODE));
    let mut kubelets = Vec::new();
    context.api_of(resource).await?.each_as(Query::default(), |node| kubelets.extend(kubelet_of(&node))).await?;
    Ok(kubelets)
}
