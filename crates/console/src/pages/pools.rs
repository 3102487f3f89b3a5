//! TenantPools with their claims, and WorkerPools.

use berth_api::{TenantClaim, TenantPool, WorkerPool};
use berth_plan::objects::{Typed, kind};
use maud::{Markup, Render, html};

use super::list::List;
use super::tenant_path;
use crate::html::form::Fields;
use crate::html::{Page, Result, link, widgets};
use crate::summary::{self, State};
use crate::visit::Visit;

const TABS: [(&str, &str); 3] = [("Tenant pools", ""), ("Claims", "claims"), ("Worker pools", "workers")];

pub async fn page(visit: Visit, fields: Fields) -> Result<Page> {
    let tab = fields.text("tab");
    let keep_tab = html! { input type="hidden" name="tab" value=(tab); };
    let content = match tab {
        "claims" => claims(&List::read(&visit, &fields).await, &keep_tab),
        "workers" => worker_pools(&List::read(&visit, &fields).await, &keep_tab),
        _ => tenant_pools(&List::read(&visit, &fields).await).await?,
    };
    let path = |tab| link("/pools", &[("tab", tab), ("namespace", &visit.namespace)]);
    let about = "A tenant pool keeps tenants ready to be claimed. A worker pool gives a tenant its nodes.";
    let body = html! {
        (widgets::heading("Pools", about, &html! {}))
        (widgets::tabs(TABS.map(|(label, name)| (label, path(name), name == tab))))
        (content)
    };
    Ok(Page::live("Pools", body))
}

async fn tenant_pools(list: &List<'_, TenantPool>) -> Result<Markup> {
    let found = list.found(|_| String::new());
    let claimable = list.allowing("create", &kind::TENANT_CLAIM, list.page(&found)).await?;
    let row = |pool: &TenantPool| {
        let status = pool.status.clone().unwrap_or_default();
        [
            widgets::name(pool, None),
            widgets::state(State::of(pool)),
            widgets::count((status.ready_replicas.unwrap_or_default(), pool.spec.replicas)),
            status.claimed.unwrap_or_default().render(),
            html! {
                @if claimable.contains(pool.namespace_name()) {
                    a.button href={ "/pools/" (widgets::id(pool)) "/claim" } { "Claim" }
                }
            },
        ]
    };
    let nothing = widgets::nothing(
        "No tenant pools",
        "Apply a `TenantPool`, so that a job or a person gets a tenant without waiting for one to start.",
    );
    Ok(html! {
        (list.filters(&html! {})) (list.table(["Tenant pool", "State", "Spares ready", "Claimed", ""], row, &nothing))
    })
}

fn claims(list: &List<TenantClaim>, keep_tab: &Markup) -> Markup {
    let row = |claim: &TenantClaim| {
        let status = claim.status.clone().unwrap_or_default();
        [
            widgets::name(claim, None),
            widgets::state(State::of(claim)),
            claim.spec.pool.0.render(),
            widgets::or_dash(status.cluster.map(|tenant| tenant_link(claim, &tenant))),
            widgets::or_dash(claim.spec.holder.as_ref().map(|holder| &holder.user)),
            widgets::or_dash(status.expires_at.map(widgets::time)),
        ]
    };
    let nothing = widgets::nothing("No claims", "A claim takes one tenant of a tenant pool, for a while.");
    html! {
        (list.filters(keep_tab)) (list.table(["Claim", "State", "Tenant pool", "Tenant", "Holder", "Expires"], row, &nothing))
    }
}

fn worker_pools(list: &List<WorkerPool>, keep_tab: &Markup) -> Markup {
    let row = |pool: &WorkerPool| {
        let status = pool.status.clone().unwrap_or_default();
        [
            widgets::name(pool, None),
            widgets::state(State::of(pool)),
            tenant_link(pool, &pool.spec.cluster),
            html! {
                (format!("{:?}", pool.spec.kind())) @if let Some(it) = status.confinement { small { (it.to_string()) } }
            },
            widgets::count(summary::workers([pool])),
            widgets::or_dash(status.version),
        ]
    };
    let nothing = widgets::nothing("No worker pools", "Scale a tenant to give it a worker pool.");
    html! {
        (list.filters(keep_tab)) (list.table(["Pool", "State", "Tenant", "Kind", "Workers", "Version"], row, &nothing))
    }
}

fn tenant_link(beside: &impl Typed, tenant: &str) -> Markup {
    html! { a href=(tenant_path(beside.namespace_name(), tenant)) { (tenant) } }
}
