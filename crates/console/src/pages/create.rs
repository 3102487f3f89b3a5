//! The form for a new tenant, beside the YAML that it will apply.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_api::policy::WorkerKind;
use berth_api::tenant::Exposure;
use berth_client::choices::Choices;
use berth_client::create::TenantRequest;
use berth_client::scale::{REPLICAS, WORKERS};
use berth_plan::objects::kind;
use berth_plan::render::kubeconfig::yaml;
use maud::{Markup, html};

use super::tenant_path;
use crate::activity::Outcome;
use crate::html::form::{self, Fields};
use crate::html::{Page, Problem, Result, require_name, widgets};
use crate::visit::Visit;

/// Stands in the YAML until a name is typed.
const UNNAMED: &str = "NAME";

pub async fn page(visit: Visit, fields: Fields) -> Result<Response> {
    let namespace = fields.get("namespace").unwrap_or(&visit.console.default_namespace);
    let choices = choices(&visit, namespace).await;
    let request = choices.as_ref().ok().map(|choices| request(&fields, choices));
    let (shown, mut refusal) = match request {
        Some(Ok(request)) => (Some(request), None),
        Some(Err(problem)) => (None, Some(problem)),
        None => (None, None),
    };
    if let Some(request) = shown.as_ref().filter(|it| fields.is_submitted || it.name != UNNAMED) {
        match try_out(&visit, namespace, request).await {
            Ok(()) if fields.is_submitted => return start(&visit, namespace, request.clone()),
            outcome => refusal = outcome.err(),
        }
    }
    let problem = choices.as_ref().err().or(refusal.as_ref());
    let documents = shown.iter().flat_map(|it| it.resources(Some(namespace))).map(|object| yaml(&object.body));
    let may_restore = choices.is_ok() && visit.may("create", &kind::RESTORE, namespace).await?;
    let restore = html! {
        @if may_restore { a.button href=(visit.link(super::deleted::PATH)) { (super::deleted::TITLE) } }
    };
    let body = html! {
        (widgets::trail(&[("Tenants", &visit.link("/"))]))
        (widgets::heading("Create a tenant", "The form offers what the namespace's policy allows.", &restore))
        div.columns {
            form #create .card.dialog method="post" action="/tenants/new" data-redraws {
                div.pair {
                    (fields.control("name", "Name", "").required(""))
                    (fields.control("namespace", "Namespace", "").required(namespace))
                }
                @if let Ok(choices) = &choices { (controls(&fields, choices)) }
                (form::refusal(problem))
                div #buttons .actions {
                    @if choices.is_ok() { button.primary { "Create tenant" } }
                    button.unscripted formmethod="get" formnovalidate { "Update the form" }
                    a.button href=(visit.link("/")) { "Back" }
                }
            }
            section.card {
                h2 { "YAML" }
                p.faint { "To keep the tenant in git, commit this YAML instead of creating it here." }
                pre #yaml tabindex="0" { (documents.collect::<Vec<_>>().join("---\n")) }
            }
        }
    };
    Ok(Page::form("Create a tenant", body, problem.filter(|_| fields.is_submitted)).into_response())
}

async fn choices(visit: &Visit, namespace: &str) -> Result<Choices> {
    require_name("namespace", namespace)?;
    if !visit.may("create", &kind::TENANT_CLUSTER, namespace).await? {
        let message = format!("{} may not create tenants in namespace {namespace}", visit.session.user);
        return Err(Problem::new(StatusCode::FORBIDDEN, message));
    }
    let mut choices = visit.choices(namespace).await?;
    if !visit.may("create", &kind::WORKER_POOL, namespace).await? {
        choices.workers.clear();
    }
    Ok(choices)
}

fn request(fields: &Fields, choices: &Choices) -> Result<TenantRequest> {
    let kind = chosen(fields, "kind", &choices.workers, |it| format!("{it:?}"))?;
    let exposure = chosen(fields, "endpoint", &choices.exposures, |it| format!("{it:?}"))?;
    let data_store = match &choices.data_stores {
        None => fields.get("datastore").map(Into::into),
        Some(stores) => {
            let first = stores.first().filter(|_| !choices.allows_own_etcd && !fields.is_submitted);
            chosen(fields, "datastore", stores, String::clone)?.or(first).cloned()
        }
    };
    Ok(TenantRequest {
        name: fields.get("name").map_or(Ok(UNNAMED), |_| fields.name("name"))?.to_owned(),
        version: chosen(fields, "version", &choices.versions, ToString::to_string)?.copied(),
        workers: if kind.is_some() { fields.number("workers", WORKERS)?.unwrap_or(1) } else { 0 },
        is_shared: kind == Some(&WorkerKind::Shared),
        replicas: fields.number("replicas", REPLICAS)?.filter(|count| *count > 1),
        exposure: exposure.or(choices.exposures.first()).copied().filter(|it| *it != Exposure::default()),
        data_store,
    })
}

/// A choice that was made for another namespace is dropped from a draft, but is never dropped from what is sent.
fn chosen<'a, T>(fields: &Fields, field: &str, offered: &'a [T], name: fn(&T) -> String) -> Result<Option<&'a T>> {
    let Some(given) = fields.get(field) else { return Ok(None) };
    match offered.iter().find(|it| name(it) == given) {
        None if fields.is_submitted => Err(Problem::bad_input(format!("{given} is not offered in this namespace"))),
        found => Ok(found),
    }
}

fn controls(fields: &Fields, choices: &Choices) -> Markup {
    let twice = |text: String| (text.clone(), text);
    let first = |label: &str| [(String::new(), label.to_owned())].into_iter();
    let versions = first("Default").chain(choices.versions.iter().map(|it| twice(it.to_string())));
    let kinds = first("None").chain(choices.workers.iter().map(|it| twice(format!("{it:?}"))));
    let exposures = choices.exposures.iter().map(|it| twice(format!("{it:?}")));
    let kind = choices.workers.iter().find(|kind| format!("{kind:?}") == fields.text("kind"));
    let about_workers = match kind {
        None => "No pod can run in the tenant until you add workers.",
        Some(WorkerKind::Shared) => "The tenant's pods run as pods of the management cluster.",
        Some(_) => "Each worker is a pod with its own kubelet.",
    };
    html! {
        div #sizes .pair {
            (fields.control("version", "Kubernetes version", "").select(versions))
            (fields.control("replicas", "Control-plane pods", "With two or more, the API stays up when one fails.").number(1, REPLICAS))
        }
        div #pool .pair {
            (fields.control("kind", "Workers", about_workers).select(kinds))
            @if kind.is_some() { (fields.control("workers", "How many", "").number(1, WORKERS)) }
        }
        div #places .pair {
            (fields.control("endpoint", "Endpoint", "How clients reach the tenant's API.").select(exposures))
            @match &choices.data_stores {
                Some(stores) => {
                    @let own = first("An etcd of its own").filter(|_| choices.allows_own_etcd);
                    @let shared = stores.iter().map(|it| (it.clone(), format!("DataStore {it}")));
                    (fields.control("datastore", "Storage", "").select(own.chain(shared)))
                }
                None if choices.allows_own_etcd => {
                    (fields.control("datastore", "DataStore", "If you name none, the tenant gets an etcd of its own.").optional(""))
                }
                None => (fields.control("datastore", "DataStore", "The platform's admin knows its name.").required("")),
            }
        }
    }
}

/// So that a refusal of the pool leaves no tenant behind.
async fn try_out(visit: &Visit, namespace: &str, request: &TenantRequest) -> Result<()> {
    require_name("name", &request.name).map_err(|_| Problem::bad_input("give the tenant a name"))?;
    for object in request.resources(Some(namespace)) {
        visit.session.cluster.try_out(&object).await?;
    }
    Ok(())
}

fn start(visit: &Visit, namespace: &str, request: TenantRequest) -> Result<Response> {
    let (title, path) = (format!("Create {}", request.name), tenant_path(namespace, &request.name));
    visit.start(title, (namespace, path), |target| async move {
        request.create(&target).await?;
        request.wait(&target).await?;
        target.reporter.note(&format!("Tenant {} is ready.", request.name));
        Ok(Outcome::default())
    })
}
