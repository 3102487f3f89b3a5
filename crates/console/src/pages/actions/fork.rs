//! A new tenant with another's objects.

use axum::response::Response;
use berth_api::volume::VolumeChoice;
use berth_client::restore;
use maud::html;

use super::Context;
use crate::activity::Outcome;
use crate::html::Result;
use crate::html::form::Dialog;
use crate::pages::tenant_path;

pub async fn form(context: &Context) -> Result<Dialog<'static>> {
    let (Context { fields, name, .. }, _) = (context, context.tenant().await?);
    let controls = html! {
        (fields.control("name", "Name of the new tenant", "The new tenant is in the same namespace.").required(""))
        (fields.control("volumes", "Copy the contents of its volumes", "Without this, the new tenant's volumes start empty.")
            .checkbox(true))
    };
    let about = "The new tenant gets the same objects, with keys and nodes of its own. Its CronJobs start suspended.";
    Ok(Dialog::new(format!("Fork {name}"), about, "Fork", controls))
}

pub fn submit(context: &Context) -> Result<Response> {
    let new = context.fields.name("name")?.to_owned();
    let volumes = context.fields.get("volumes").is_none().then_some(VolumeChoice::Skip);
    context.start(format!("Fork {} as {new}", context.name), |target, name| async move {
        let status = restore::fork(&target, &name, &new, None, volumes).await?;
        target.reporter.note(&format!("Tenant {new} is a fork of {name}."));
        super::report(&target, &status.notes);
        Ok(Outcome { subject: Some(tenant_path(&target.namespace, &new)), kubeconfig: None })
    })
}
