//! One tenant: what its tabs have in common.

pub mod backups;
pub mod events;
pub mod manifest;
pub mod overview;
mod parts;

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::StatusCode;
use berth_api::{Backup, TenantCluster, WorkerPool};
use berth_plan::objects::Typed;
use maud::{Markup, html};

use super::actions::Action;
use super::list::within;
use super::tenant_path;
use crate::html::{Page, Result, link, widgets};
use crate::mirror::{Objects, Selection};
use crate::session::Right;
use crate::summary::{PodSummary, Requests, State};
use crate::visit::Visit;

const TABS: [(&str, &str); 4] =
    [("Overview", ""), ("Conditions and Events", "/events"), ("Backups", "/backups"), ("YAML", "/yaml")];

/// What tenants have beside themselves, as far as the user may read it.
#[derive(Default)]
pub struct Belongings {
    pools: Option<Arc<Objects<WorkerPool>>>,
    backups: Option<Arc<Objects<Backup>>>,
    pods: Option<Arc<Objects<PodSummary>>>,
}

/// Those of one tenant.
pub struct Own<'a> {
    pub pools: Vec<&'a WorkerPool>,
    pub backups: Vec<&'a Backup>,
    pub pods: Vec<&'a PodSummary>,
}

impl Belongings {
    /// An empty namespace stands for all.
    pub async fn read(visit: &Visit, namespace: &str) -> Self {
        let (pools, backups, pods) = tokio::join!(
            visit.if_at_hand(Selection::within(namespace)),
            visit.if_at_hand(Selection::within(namespace)),
            visit.if_at_hand(PodSummary::selection(namespace)),
        );
        Self { pools, backups, pods }
    }

    /// For the states of many tenants, where [`Self::of`] would search a namespace for each.
    pub fn states<'a>(&'a self) -> impl Fn(&'a TenantCluster) -> State<'a> {
        let mut pools: HashMap<(&str, &str), Vec<&WorkerPool>> = HashMap::new();
        for pool in self.pools.iter().flat_map(|all| all.values()) {
            pools.entry((pool.namespace_name(), &pool.spec.cluster)).or_default().push(pool);
        }
        move |tenant| {
            State::of_tenant(tenant, pools.get(&(tenant.namespace_name(), tenant.name())).map_or(&[], |own| own))
        }
    }

    pub fn of<'a>(&'a self, tenant: &'a TenantCluster) -> Own<'a> {
        let (namespace, name) = (tenant.namespace_name(), tenant.name());
        let pools: Vec<_> = within(self.pools.as_deref(), namespace).filter(|it| *it.spec.cluster == *name).collect();
        Own {
            backups: within(self.backups.as_deref(), namespace).filter(|it| *it.spec.cluster == *name).collect(),
            pods: within(self.pods.as_deref(), namespace).filter(PodSummary::belongs_to(tenant, &pools)).collect(),
            pools,
        }
    }
}

impl Own<'_> {
    pub fn requests(&self) -> Requests {
        self.pods.iter().map(|pod| pod.requests).sum()
    }
}

/// `tab` is the end of its path.
async fn frame(visit: &Visit, tenant: &TenantCluster, tab: &str, content: &Markup) -> Result<Page> {
    let (namespace, name) = (tenant.namespace_name(), tenant.name());
    let (path, mut offered) = (tenant_path(namespace, name), Vec::new());
    for action in Action::ALL {
        if action.is_offered(visit, tenant).await? {
            offered.push(action);
        }
    }
    let may_patch = visit.session.may(Right::to("patch", &TenantCluster::KIND, namespace).named(name)).await?;
    let belongings = Belongings::read(visit, namespace).await;
    let keeps_data_asleep = tenant.spec.storage.backend().obstacle_to_sleep().is_none();
    let (switch, switch_path) =
        if tenant.is_asleep() { ("Wake", "/tenants/wake") } else { ("Sleep", "/tenants/sleep") };
    let body = html! {
        (widgets::trail(&[("Tenants", "/"), (namespace, &link("/", &[("namespace", namespace)]))]))
        header.heading {
            div.title { h1 { (name) } (widgets::badge(State::of_tenant(tenant, &belongings.of(tenant).pools))) }
            div.actions {
                @if may_patch && is_in_service(tenant) && !tenant.spec.paused && keeps_data_asleep {
                    form id=(switch) method="post" action=(switch_path) {
                        button name="tenant" value=(widgets::id(tenant)) { (switch) }
                    }
                }
                @for action in offered {
                    a.button.primary[action == Action::Kubeconfig].warning[action == Action::Delete]
                        id=(action) href={ (path) "/" (action) } { (action.label()) }
                }
            }
        }
        div #tasks {
            @for task in visit.tasks().iter().filter(|task| task.end.is_none() && task.subject == path) {
                p { "Running now: " a href={ "/activity/" (task.id) } { (task.title) } }
            }
        }
        (widgets::tabs(TABS.map(|(label, end)| (label, format!("{path}{end}"), end == tab))))
        (content)
    };
    Ok(Page::live(name, body))
}

pub fn is_in_service(tenant: &TenantCluster) -> bool {
    !tenant.is_deleted() && !tenant.is_handed_over()
}

async fn missing(visit: &Visit, namespace: &str, name: &str) -> Result<Page> {
    let may_restore = Action::Restore.is_allowed(visit, namespace, name).await?;
    let advice = html! {
        p { "Namespace " (namespace) " has no tenant " (name) ". It may have been deleted, or have expired." }
        div.actions {
            a.button href=(link("/", &[("namespace", namespace)])) { "See the tenants of " (namespace) }
            @if may_restore {
                a.button href={ (tenant_path(namespace, name)) "/" (Action::Restore) } { "Restore it from a backup" }
            }
        }
    };
    let body = html! { h1.hidden { (name) } (widgets::empty("No such tenant", &advice)) };
    Ok(Page { status: StatusCode::NOT_FOUND, ..Page::live(name, body) })
}
