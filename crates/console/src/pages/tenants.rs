//! The list of tenants.

use berth_api::TenantCluster;
use berth_plan::objects::{Typed, kind};
use maud::{Markup, html};

use super::list::List;
use super::tenant::Belongings;
use super::tenant_path;
use crate::html::form::Fields;
use crate::html::{Page, Result, widgets};
use crate::summary::{self, State, Tone};
use crate::visit::Visit;

const COLUMNS: [&str; 7] = ["Tenant", "State", "Version", "Workers", "Requests", "Expires", "Last backup"];
const STATES: [(Tone, &str); 4] = [
    (Tone::Ready, "Ready"),
    (Tone::Working, "In progress"),
    (Tone::Failing, "Failing"),
    (Tone::Idle, "Asleep or paused"),
];

pub async fn page(visit: Visit, fields: Fields) -> Result<Page> {
    let list = List::<TenantCluster>::read(&visit, &fields).await;
    let mut found = list.found(|tenant| summary::version(tenant).unwrap_or_default());
    let belongings =
        if found.is_empty() { Belongings::default() } else { Belongings::read(&visit, list.watched).await };
    let state_of = belongings.states();
    let (tones, wanted): (Vec<_>, _) = (found.iter().map(|it| state_of(it).tone).collect(), fields.get("state"));
    found.retain(|tenant| wanted.is_none_or(|wanted| state_of(tenant).tone.name() == wanted));
    let shown = list.page(&found);
    let changeable = list.allowing("patch", &kind::TENANT_CLUSTER, shown).await?;
    let may_create = list.is_readable() && visit.may("create", &kind::TENANT_CLUSTER, list.scope).await?;
    // Who sees all may have the right in one namespace only.
    let may_create = may_create
        || (list.is_readable() && visit.may("create", &kind::TENANT_CLUSTER, visit.namespace_or_default()).await?);

    let create = html! { @if may_create { a.button.primary href=(visit.link("/tenants/new")) { "Create tenant" } } };
    let rows =
        shown.iter().map(|it| (widgets::id(*it), row(it, &belongings, changeable.contains(it.namespace_name()))));
    let table = html! {
        form #tenants method="post" action="/tenants/wake" {
            (widgets::table(COLUMNS, rows))
            @if !changeable.is_empty() {
                div.bulk {
                    span { "With the selected tenants" }
                    button { "Wake" }
                    button formaction="/tenants/sleep" { "Sleep" }
                    button.quiet.scripted type="button" data-selects-all { "Select all" }
                    button.quiet type="reset" { "Clear" }
                }
            }
        }
    };
    let place = if list.scope.is_empty() { "yet".to_owned() } else { format!("in namespace {}", list.scope) };
    let nothing =
        html! { p { "A tenant is a Kubernetes cluster whose control plane runs as pods of this one." } (create) };
    let body = html! {
        (widgets::heading("Tenants", "Looking at a tenant here never wakes it.", &create))
        (list.filters(&html! { @if list.is_readable() { (state_filter(&tones, wanted)) } }))
        (list.show(&found, &table, &widgets::empty(&format!("No tenants {place}"), &nothing)))
    };
    Ok(Page::live("Tenants", body))
}

fn state_filter(tones: &[Tone], wanted: Option<&str>) -> Markup {
    html! {
        fieldset.segments {
            legend.hidden { "State" }
            label { input type="radio" name="state" value="" checked[wanted.is_none()]; "All" b { (tones.len()) } }
            @for (tone, label) in STATES {
                label.(tone.name()) {
                    input type="radio" name="state" value=(tone.name()) checked[wanted == Some(tone.name())];
                    (label) b { (tones.iter().filter(|it| **it == tone).count()) }
                }
            }
        }
    }
}

fn row(tenant: &TenantCluster, belongings: &Belongings, is_changeable: bool) -> [Markup; 7] {
    let (id, path, own) =
        (widgets::id(tenant), tenant_path(tenant.namespace_name(), tenant.name()), belongings.of(tenant));
    [
        html! {
            div.pick {
                @if is_changeable { input type="checkbox" name="tenant" value=(id) aria-label={ "Select " (id) }; }
                div { (widgets::name(tenant, Some(&path))) }
            }
        },
        widgets::state(State::of_tenant(tenant, &own.pools)),
        widgets::or_dash(summary::version(tenant)),
        widgets::or_dash((!own.pools.is_empty()).then(|| widgets::count(summary::workers(own.pools.iter().copied())))),
        widgets::requests(own.requests()),
        widgets::or_dash(tenant.status.as_ref().and_then(|status| status.expires_at).map(widgets::time)),
        widgets::or_dash(summary::last_good_backup(tenant, own.backups).map(widgets::time)),
    ]
}
