//! A backup to a bucket, or to a file.

use axum::response::Response;
use berth_api::TenantCluster;
use berth_client::backup;
use berth_plan::objects::Typed;
use maud::html;
use serde_json::json;

use super::{Context, files};
use crate::activity::Outcome;
use crate::html::form::Dialog;
use crate::html::{Problem, Result};
use crate::pages::tenant_path;

pub async fn form(context: &Context) -> Result<Dialog<'static>> {
    let (Context { fields, name, .. }, tenant) = (context, context.tenant().await?);
    let own = tenant.spec.backup.clone().unwrap_or_default();
    let by_policy = is_by_policy(&tenant);
    let usual = if by_policy { Some("That of the namespace's policy".into()) } else { own.target.map(|it| it.url.0) };
    let url = fields.control("url", "Bucket", "`s3://`, `gs://` or `az://`, with a bucket and a path.");
    let secret = fields.control(
        "secret",
        "Secret with the bucket's keys",
        "It must be in the same namespace as the TenantCluster.",
    );
    let hint =
        "The backup is encrypted with this key. To see the public key in a key file, run `grep 'public key' FILE`.";
    let recipient = fields.control("recipient", "age public key", hint);
    let command = format!("berth backup {name} -n {} --key FILE", tenant.namespace_name());
    let has_files = context.visit.console.directory.is_some();
    let mut places = [("", "A bucket"), (files::CHOICE, files::CHOICE)];
    places.rotate_left(usual.is_none().into());
    // Not `required`, which a browser would also demand of a field that is hidden.
    let controls = html! {
        @if has_files { (fields.control("place", "Save it to", "").select(places)) }
        (files::controls(context, "A backup holds the tenant's keys, so it is encrypted. A new key is made if this file does not exist."))
        div.in-bucket {
            (url.optional(usual.as_deref().unwrap_or("s3://BUCKET/PATH")))
            (secret.optional(if usual.is_some() { "Only for another bucket" } else { "" }))
            (recipient.optional(if by_policy || own.encryption.is_some() { "As for its other backups" } else { "age1…" }))
        }
        (fields.control("without-volumes", "Leave out what workloads keep in volumes", "").checkbox(false))
        @if !has_files { p.faint { "For a file on your computer, run " code { (command) } "." } }
    };
    let about = "Berth copies the tenant's objects, keys and volumes into one file.";
    Ok(Dialog::new(format!("Back up {name}"), about, "Back up", controls))
}

/// What a policy sets shows only in the status.
fn is_by_policy(tenant: &TenantCluster) -> bool {
    let mut effects = tenant.status.iter().flat_map(|status| &status.policy).flat_map(|it| &it.overridden);
    effects.any(|field| field == "spec.backup")
}

pub async fn submit(context: &Context) -> Result<Response> {
    let Context { fields, target, name, .. } = context;
    if fields.get("place") == Some(files::CHOICE) {
        return files::back_up(context);
    } else if fields.get("url").is_some() != fields.get("secret").is_some() {
        return Err(Problem::bad_input("give both a bucket and its Secret, or neither"));
    }
    let tenant = context.tenant().await?;
    let own = tenant.spec.backup.clone().unwrap_or_default();
    for (field, what, has_own) in [
        ("url", "a bucket and its Secret", own.target.is_some()),
        ("recipient", "an age public key", own.encryption.is_some()),
    ] {
        if fields.get(field).is_none() && !has_own && !is_by_policy(&tenant) {
            return Err(Problem::bad_input(format!("give {what}, since the tenant has none in spec.backup")));
        }
    }
    let spec = json!({
        "target": fields.get("url").map(|url| json!({ "url": url, "secret": fields.get("secret") })),
        "encryption": fields.get("recipient").map(|key| json!({ "recipients": [key] })),
        "withoutVolumes": fields.get("without-volumes").map(|_| true),
    });
    let key = backup::start(target, name, spec).await?;
    context.start(format!("Back up {name}"), |target, name| async move {
        let status = backup::finish(&target, &key).await?.status.unwrap_or_default();
        target.reporter.note(&format!("The backup is in {}.", status.url.as_deref().unwrap_or_default()));
        super::report(&target, &backup::caveats(&status));
        Ok(Outcome { subject: Some(tenant_path(&target.namespace, &name) + "/backups"), kubeconfig: None })
    })
}
