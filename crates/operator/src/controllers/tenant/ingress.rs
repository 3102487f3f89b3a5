//! Observes a tenant's Ingresses and HTTPRoutes, and what is published for them.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{TenantCluster, WorkerPool};
use berth_kube::{Query, Result};
use berth_plan::ingress::{self, ROUTE_KINDS};
use berth_plan::objects::{Filter, Selection, Typed, annotation, kind, name, text};
use berth_plan::tenant::Home;
use berth_plan::tenant::planners::ingress::{self as planner, Inside, Observed};
use berth_plan::tenant::planners::should_serve;
use jiff::Timestamp;
use serde_json::Value;

use crate::connections;
use crate::runtime::context::Context;
use crate::runtime::context::Lock;
use crate::runtime::controller::{Controller, PlanOf};

/// So that two tenants cannot both take one host, or one port of the gateway.
static CHOOSING: Lock = Lock::const_new(());

pub struct Ingress;

impl Controller for Ingress {
    type Resource = TenantCluster;
    const NAME: &'static str = "ingress";
    const IS_MAIN: bool = false;
    const INPUTS: fn(&TenantCluster) -> Value = planner::inputs;

    async fn plan(resource: &TenantCluster, context: &Context<'_>) -> Result<PlanOf<Self>> {
        let (Context { settings, pass, .. }, home) = (context, Home::of(resource));
        let (inventory, (_, policy)) =
            (context.inventory(&ingress::set(&home)).await?, context.policy(&home.namespace).await?);
        let (holders, ports) = (BTreeMap::new(), BTreeSet::new());
        let mut observed = Observed {
            resource,
            settings,
            pass,
            policy,
            inventory,
            inside: None,
            has_virtual_pool: false,
            holders,
            ports,
        };
        if observed.policy.as_ref().is_some_and(|policy| policy.spec.ingress.is_some()) {
            let pools: Vec<WorkerPool> = context.naming(&home.namespace, resource.name()).await?;
            observed.has_virtual_pool = pools.iter().any(|pool| pool.spec.hosts.is_none());
        }
        if should_serve(resource) && resource.api_answers() {
            observed.inside = Some(inside(&observed, context).await);
        }
        if !observed.hosts().is_empty() {
            context.hold(&CHOOSING).await;
            find_others(&mut observed, context).await?;
        }
        Ok(planner::plan(&observed, Timestamp::now()))
    }
}

async fn inside(observed: &Observed<'_>, context: &Context<'_>) -> Result<Inside> {
    let (tenant, mut inside) = (observed.resource.key(), Inside::default());
    let cluster = context.api_of(observed.resource).await?;
    for kind in ROUTE_KINDS {
        context.read.follow(&connections::inside(&tenant, kind.clone()));
        match cluster.each(&kind, Query::default(), |found| observed.add_source(&mut inside, &kind, &found)).await {
            Err(error) if !error.has_code(404) => return Err(error),
            _ => {}
        }
    }
    if inside.sources.is_empty() && observed.inventory.0.is_empty() {
        return Ok(inside);
    }
    context.read.follow(&connections::inside(&tenant, kind::SERVICE));
    let mut has_own_default = false;
    let note = |class: Value| {
        has_own_default |= name(&class) != berth_api::names::BERTH
            && annotation(&class, "ingressclass.kubernetes.io/is-default-class") == Some("true");
    };
    cluster.each(&kind::INGRESS_CLASS, Query::default(), note).await?;
    if has_own_default {
        observed.leave_those_with_no_class(&mut inside);
    }
    inside.stand_ins = cluster.inventory(&ingress::stand_in_set()).await?;
    for key in inside.named().into_iter().filter(|_| observed.grant().is_ok()) {
        inside.named.0.extend(cluster.get(&key).await?.map(|found| (key, found)));
    }
    Ok(inside)
}

/// From the caches, which have Berth's own writes at once.
async fn find_others(observed: &mut Observed<'_>, context: &Context<'_>) -> Result<()> {
    for host in observed.hosts() {
        let mut found = Vec::new();
        for kind in ROUTE_KINDS.into_iter().filter(|kind| context.has_kind(kind)) {
            let selection = Selection { kind, namespace: None, filter: Filter::Host(host.clone()) };
            found.extend(context.read.cached().by_key(selection).await?);
        }
        let by_age = found.into_iter().map(|(key, it)| (text(&it["metadata"]["creationTimestamp"]).to_owned(), key));
        observed.holders.extend(by_age.min().map(|(_, oldest)| (host, oldest)));
    }
    // Not followed, since another tenant's new port changes nothing here.
    let services = Selection { namespace: Some(context.settings.namespace.clone()), ..Selection::all(kind::SERVICE) };
    observed.ports =
        context.read.cache.select(&services).iter().flatten().filter_map(ingress::objects::gateway_port).collect();
    Ok(())
}
