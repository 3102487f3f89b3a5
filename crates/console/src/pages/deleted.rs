//! Asks which deleted tenant to restore, since no list has it.

use axum::response::{IntoResponse, Redirect, Response};
use maud::html;

use super::actions::Action;
use super::tenant_path;
use crate::html::form::{Dialog, Fields};
use crate::visit::Visit;

pub const PATH: &str = "/tenants/restore";
pub const TITLE: &str = "Restore a deleted tenant";

pub async fn page(visit: Visit, fields: Fields) -> Response {
    let named = || Ok(tenant_path(fields.name("namespace")?, fields.name("name")?));
    let refusal = match fields.is_submitted.then(named) {
        Some(Ok(tenant)) => return Redirect::to(&format!("{tenant}/{}", Action::Restore)).into_response(),
        outcome => outcome.and_then(Result::err),
    };
    let controls = html! {
        div.pair {
            (fields.control("name", "Name", "").required(""))
            (fields.control("namespace", "Namespace", "").required(visit.namespace_or_default()))
        }
    };
    Dialog::new(TITLE.into(), "Berth creates the tenant again, from a backup.", "Choose the backup", controls)
        .page(("Tenants", &visit.link("/")), refusal.as_ref())
        .into_response()
}
