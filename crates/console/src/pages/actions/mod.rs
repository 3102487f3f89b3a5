//! What can be done to one tenant through a form. Each has a `form` and a `submit`.

mod backup;
mod delete;
mod files;
mod fork;
mod kubeconfig;
mod restore;
mod scale;
mod upgrade;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_api::TenantCluster;
use berth_client::{Target, require_unmanaged};
use berth_plan::objects::{Typed, kind};
use maud::Render;

use super::tenant::is_in_service;
use super::tenant_path;
use crate::activity::Outcome;
use crate::html::form::{Dialog, Fields};
use crate::html::{Problem, Result, require_name};
use crate::session::Right;
use crate::visit::Visit;

/// Its name is the end of its path.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    Scale,
    Upgrade,
    BackUp,
    Restore,
    Fork,
    Delete,
    Kubeconfig,
}

impl Render for Action {
    fn render(&self) -> maud::Markup {
        self.to_string().render()
    }
}

impl Action {
    pub const ALL: [Self; 7] =
        [Self::Scale, Self::Upgrade, Self::BackUp, Self::Restore, Self::Fork, Self::Delete, Self::Kubeconfig];

    pub fn label(self) -> &'static str {
        match self {
            Self::Scale => "Scale",
            Self::Upgrade => "Upgrade",
            Self::BackUp => "Back up",
            Self::Restore => "Restore",
            Self::Fork => "Fork",
            Self::Delete => "Delete",
            Self::Kubeconfig => "Get kubeconfig",
        }
    }

    pub async fn is_allowed(self, visit: &Visit, namespace: &str, name: &str) -> Result<bool> {
        let tenants = kind::TENANT_CLUSTER;
        let on_tenant = |verb| visit.session.may(Right::to(verb, &tenants, namespace).named(name));
        Ok(match self {
            Self::Scale | Self::Upgrade => on_tenant("patch").await?,
            Self::Delete => on_tenant("delete").await?,
            Self::BackUp => visit.may("create", &kind::BACKUP, namespace).await?,
            Self::Restore | Self::Fork => visit.may("create", &kind::RESTORE, namespace).await?,
            Self::Kubeconfig => !kubeconfig::roles(visit, namespace, name).await?.is_empty(),
        })
    }

    pub async fn is_offered(self, visit: &Visit, tenant: &TenantCluster) -> Result<bool> {
        let applies = match self {
            Self::Delete => !tenant.is_deleted() && require_unmanaged(tenant).is_ok(),
            Self::Upgrade => is_in_service(tenant) && require_unmanaged(tenant).is_ok(),
            _ => is_in_service(tenant),
        };
        Ok(applies && self.is_allowed(visit, tenant.namespace_name(), tenant.name()).await?)
    }

    async fn form(self, context: &Context) -> Result<Dialog<'static>> {
        match self {
            Self::Scale => scale::form(context).await,
            Self::Upgrade => upgrade::form(context).await,
            Self::BackUp => backup::form(context).await,
            Self::Restore => restore::form(context).await,
            Self::Fork => fork::form(context).await,
            Self::Delete => delete::form(context).await,
            Self::Kubeconfig => kubeconfig::form(context).await,
        }
    }

    async fn submit(self, context: &Context) -> Result<Response> {
        match self {
            Self::Scale => scale::submit(context),
            Self::Upgrade => upgrade::submit(context).await,
            Self::BackUp => backup::submit(context).await,
            Self::Restore => restore::submit(context),
            Self::Fork => fork::submit(context),
            Self::Delete => delete::submit(context).await,
            Self::Kubeconfig => kubeconfig::submit(context).await,
        }
    }
}

struct Context {
    visit: Visit,
    fields: Fields,
    target: Target,
    name: String,
}

impl Context {
    /// Read afresh, since a form acts on it.
    async fn tenant(&self) -> Result<TenantCluster> {
        Ok(self.target.tenant(&self.name).await?)
    }

    /// `work` also gets the tenant's name.
    fn start<F>(&self, title: String, work: impl FnOnce(Target, String) -> F) -> Result<Response>
    where
        F: Future<Output = anyhow::Result<Outcome>> + Send + 'static,
    {
        let namespace = &self.target.namespace;
        self.visit
            .start(title, (namespace, tenant_path(namespace, &self.name)), |target| work(target, self.name.clone()))
    }
}

pub async fn page(
    visit: Visit,
    Path((namespace, name, action)): Path<(String, String, String)>,
    fields: Fields,
) -> Result<Response> {
    let action: Action = action.parse().map_err(|_| Problem::missing("the console has no such page"))?;
    require_name("namespace", &namespace).and(require_name("name", &name))?;
    if !action.is_allowed(&visit, &namespace, &name).await? {
        let message = format!("{} may not use \"{}\" on tenant {name}", visit.session.user, action.label());
        return Err(Problem::new(StatusCode::FORBIDDEN, message));
    }
    // Or a link could choose the key that a backup is encrypted with.
    let fields = fields.distrust_links(&["backup"]);
    let (context, mut refusal) = (Context { target: visit.target(&namespace), visit, fields, name }, None);
    if context.fields.is_submitted {
        match Box::pin(action.submit(&context)).await {
            Ok(response) => return Ok(response),
            Err(problem) => refusal = Some(problem),
        }
    }
    let back = tenant_path(&namespace, &context.name);
    Ok(Box::pin(action.form(&context)).await?.page((&context.name, &back), refusal.as_ref()).into_response())
}

/// For what a Restore has to tell.
fn report(target: &Target, notes: &[String]) {
    for note in notes {
        target.reporter.note(note);
    }
}
