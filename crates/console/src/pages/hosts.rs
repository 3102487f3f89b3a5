//! The inventory of machines, and the form that approves one.

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_api::Host;
use berth_client::host;
use berth_plan::objects::{Typed, kind};
use maud::{Markup, Render, html};

use super::list::List;
use super::tenant_path;
use crate::activity::Outcome;
use crate::html::form::{Dialog, Fields};
use crate::html::{Page, Problem, Result, require_name, widgets};
use crate::summary::{State, Tone};
use crate::visit::Visit;

pub async fn page(visit: Visit, fields: Fields) -> Result<Page> {
    let (list, may_approve) = (List::<Host>::read(&visit, &fields).await, visit.may("patch", &kind::HOST, "").await?);
    let row = |host: &Host| {
        let (spec, status) = (&host.spec, host.status.clone().unwrap_or_default());
        let pool = spec.binding.as_ref().map(|it| {
            html! {
                a href=(tenant_path(&it.namespace, &it.cluster)) { (it.cluster) }
                small { (it.namespace) ", pool " (it.pool) }
            }
        });
        // A free host that a tenant was root on passes to another namespace only by a new approval.
        let awaits_approval = !spec.approved || (spec.used_by.is_some() && spec.binding.is_none());
        [
            widgets::name(host, None),
            widgets::state(State::of(host)),
            widgets::or_dash(status.phase.map(|phase| format!("{phase:?}"))),
            widgets::or_dash(pool),
            widgets::or_dash(machine(host)),
            widgets::or_dash(granted_to(host)),
            html! {
                @if may_approve && awaits_approval {
                    a.button href={ "/hosts/" (host.name()) "/approve" } { "Approve" }
                }
            },
        ]
    };
    let nothing = widgets::nothing("No hosts", "`berth host enroll-command` prints the line that enrols a machine.");
    let body = html! {
        (widgets::heading("Hosts", "Machines that worker pools can take.", &html! {}))
        (list.filters(&html! {}))
        (list.table(["Host", "State", "Phase", "Tenant", "Machine", "Granted to", ""], row, &nothing))
    };
    Ok(Page::live("Hosts", body))
}

fn machine(host: &Host) -> Option<Markup> {
    let inventory = host.status.as_ref()?.inventory.as_ref()?;
    Some(html! {
        (inventory.cpus) " CPUs, " (widgets::size(f64::from(inventory.memory) * f64::from(1 << 20)))
        small { (inventory.os) " " (inventory.os_version) ", " (inventory.architecture) }
    })
}

fn granted_to(host: &Host) -> Option<String> {
    let namespaces: Vec<_> = host.spec.granted_to.iter().map(|it| &**it).collect();
    (!namespaces.is_empty()).then(|| namespaces.join(", "))
}

pub async fn approve(visit: Visit, Path(name): Path<String>, fields: Fields) -> Result<Response> {
    require_name("name", &name)?;
    let title = format!("Approve {name}");
    let host = host::find(&visit.target(""), &name).await?;
    let shown = format!("{} {}", host.spec.key, host.metadata.generation.unwrap_or_default());
    if fields.is_submitted {
        if fields.text("shown") != shown {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                "nothing was changed: the host has changed since the form was opened",
            ));
        }
        return visit.start(title, ("", "/hosts".into()), |target| async move {
            host::approve(&target, &name).await.map(|()| Outcome::default())
        });
    }
    let controls = html! {
        input type="hidden" name="shown" value=(shown);
        (widgets::facts([
            ("Key", Some(html! { code { (host.spec.key) } })),
            ("Machine", machine(&host)),
            ("Granted to", Some(granted_to(&host).as_deref().unwrap_or("No namespace yet").render())),
        ]))
        @if let Some(namespace) = &host.spec.used_by {
            @let warning = html! {
                p { "A tenant of " (namespace.0) " was root on it. Other namespaces will be able to take it." }
            };
            (widgets::callout(Tone::Working, "It has been used", &warning))
        }
    };
    let about = "Once approved, the host can be taken by a worker pool in any namespace that it is granted to. The tenant of that pool is then root on the host.";
    Ok(Dialog::new(title, about, "Approve", controls).page(("Hosts", "/hosts"), None).into_response())
}
