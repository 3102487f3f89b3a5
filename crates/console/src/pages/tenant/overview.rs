//! What is wrong with a tenant, and what it consists of.

use axum::extract::Path;
use berth_api::TenantCluster;
use berth_client::diagnosis::{self, Finding, Level};
use berth_plan::objects::Typed;
use berth_plan::render::flags::comma_separated;
use kube::ResourceExt;
use maud::{Markup, Render, html};

use super::{Belongings, Own, frame, missing, parts};
use crate::html::{Page, Result, widgets};
use crate::summary::{self, State, Tone};
use crate::visit::Visit;

pub async fn page(visit: Visit, Path((namespace, name)): Path<(String, String)>) -> Result<Page> {
    let Some(tenant) = visit.one::<TenantCluster>(&namespace, &name).await? else {
        return missing(&visit, &namespace, &name).await;
    };
    let belongings = Belongings::read(&visit, &namespace).await;
    let own = belongings.of(&tenant);
    let content = html! {
        (findings(&tenant, &own))
        (widgets::card("Parts", &parts::picture(&tenant, &own)))
        div.columns {
            (widgets::card("Details", &details(&tenant, &own)))
            (widgets::card("Apps", &apps(&tenant)))
        }
    };
    frame(&visit, &tenant, "", &content).await
}

/// As `berth doctor` tells them, less its checks inside the tenant.
fn findings(tenant: &TenantCluster, own: &Own) -> Markup {
    let of_pools = own.pools.iter().map(|pool| diagnosis::pool::state(pool, tenant));
    let mut found: Vec<Finding> = Vec::new();
    let mut add = |more: Vec<Finding>| {
        for finding in more.into_iter().filter(|it| it.level != Level::Ok) {
            // One cause shows in many conditions, which quote it.
            if !found.iter().any(|cause| finding.message.ends_with(&cause.message)) {
                found.push(finding);
            }
        }
        found.len()
    };
    let of_serving = add(diagnosis::tenant::of_serving(tenant).into_iter().chain(of_pools).collect());
    add(diagnosis::tenant::beside_serving(tenant));
    let has_fault = own.pools.iter().any(|pool| State::of(*pool).tone == Tone::Failing);
    let (tone, title, pressing) = match State::of_tenant(tenant, &own.pools).tone {
        Tone::Working if !has_fault => (Tone::Working, "In progress", of_serving),
        tone if tone == Tone::Failing || found.iter().any(|it| it.level == Level::Failure) => {
            (Tone::Failing, "What is wrong", of_serving)
        }
        tone => (tone, "", 0),
    };
    let (pressing, rest) = found.split_at(pressing);
    html! { div #findings { (callout(tone, title, pressing)) (callout(Tone::Working, "Worth a look", rest)) } }
}

fn callout(tone: Tone, title: &str, found: &[Finding]) -> Markup {
    let list = html! {
        ul.findings {
            @for Finding { check, message, mend, .. } in found {
                li {
                    b.sentence { (check) }
                    div {
                        p { (message) }
                        @if let Some(mend) = mend { p.next { "Next step: " (widgets::prose(mend)) "." } }
                    }
                }
            }
        }
    };
    html! { @if !found.is_empty() { (widgets::callout(tone, title, &list)) } }
}

fn details(tenant: &TenantCluster, own: &Own) -> Markup {
    let (status, requests) = (tenant.status.clone().unwrap_or_default(), own.requests());
    let (record, sleep) = (tenant.record(), tenant.sleep_times());
    let labels = html! { div.chips { @for (key, value) in tenant.labels() { span.chip { (key) "=" (value) } } } };
    let policy = status.policy.map(|it| {
        html! {
            (it.name) @if !it.overridden.is_empty() { small { "It overrides " (it.overridden.join(", ")) } }
        }
    });
    widgets::facts([
        ("Version", summary::version(tenant).map(|it| it.render())),
        ("Created", Some(widgets::time(tenant.created_at()))),
        ("Expires", status.expires_at.map(widgets::time)),
        ("Requests", (!own.pods.is_empty()).then(|| widgets::requests(requests))),
        (
            "Last backup",
            Some(widgets::or_dash(summary::last_good_backup(tenant, own.backups.iter().copied()).map(widgets::time))),
        ),
        ("Sleeps when idle for", sleep.after_idle.map(|it| it.0.render())),
        ("Kept awake", status.sleep.and_then(|it| it.kept_awake).map(|it| it.render())),
        ("Pod ranges", record.map(|it| comma_separated(&it.pod_cidrs).render())),
        ("Service ranges", record.map(|it| comma_separated(&it.service_cidrs).render())),
        ("Policy", policy),
        ("Labels", (!tenant.labels().is_empty()).then_some(labels)),
    ])
}

fn apps(tenant: &TenantCluster) -> Markup {
    let urls = tenant.status.as_ref().map_or(&[][..], |status| &status.urls);
    // They are made from what the tenant's admin writes, and another scheme could run a script.
    let is_web = |url: &str| url.starts_with("https://") || url.starts_with("http://");
    html! {
        @if urls.is_empty() {
            p.faint {
                "No app is published. "
                "The tenant's Ingresses and HTTPRoutes appear here if the namespace's policy grants a domain."
            }
        }
        ul.links {
            @for url in urls {
                li {
                    @if is_web(url) { a href=(url) target="_blank" rel="noopener noreferrer" { (url) } } @else { (url) }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_web_address_becomes_a_link() {
        let status = json!({ "urls": ["javascript:run()", "https://app.test/\"><b>"] });
        let tenant = TenantCluster::from_json(&json!({ "metadata": {}, "spec": {}, "status": status })).unwrap();
        let page = apps(&tenant).into_string();
        assert_eq!(page.matches("href=").count(), 1);
        assert!(page.contains(r#"href="https://app.test/&quot;&gt;&lt;b&gt;""#), "{page}");
    }
}
