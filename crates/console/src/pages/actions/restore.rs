//! A backup, in place of a tenant's data or for a tenant that is gone.

use axum::response::Response;
use berth_api::restore::Source;
use berth_client::{Target, restore};
use berth_plan::objects::{Typed, kind};
use jiff::Timestamp;
use maud::html;

use super::{Context, files};
use crate::activity::Outcome;
use crate::html::form::Dialog;
use crate::html::{Problem, Result, widgets};
use crate::pages::tenant::backups;

pub async fn form(context: &Context) -> Result<Dialog<'static>> {
    let (Context { visit, fields, target, name }, has_files) = (context, context.visit.console.directory.is_some());
    let mut known = backups::newest_first(visit, &target.namespace, name).await?;
    known.retain(|backup| backups::file(backup).is_some());
    let chosen = fields.get("backup").filter(|chosen| *chosen != files::CHOICE);
    if let Some(chosen) = chosen.filter(|chosen| known.iter().all(|it| it.name() != *chosen)) {
        return Err(Problem::missing(format!("there is no Backup {chosen} with a file in a bucket")));
    }
    let options = known.iter().map(|it| (it.name(), format!("{} ({})", widgets::date(it.created_at()), it.name())));
    let options = options.chain(has_files.then(|| (files::CHOICE, files::CHOICE.into())));
    let options = options.chain([("", "A file in a bucket".to_owned())]);
    let key =
        "The Secret must have the private age key under `key`. Leave this field empty if the backup is not encrypted.";
    let url = "You can also give the URL that you backed up to. Berth then takes the tenant's newest backup there.";
    let command = format!("berth restore {name} -n {} --from FILE", target.namespace);
    let controls = html! {
        @if has_files || !known.is_empty() { (fields.control("backup", "Backup", "").select(options)) }
        (files::controls(context, "Empty this field if the backup is not encrypted."))
        div.in-bucket {
            div.elsewhere {
                (fields.control("url", "File in a bucket", url).optional("s3://BUCKET/PATH"))
                (fields.control("secret", "Secret with the bucket's keys", "").optional(""))
            }
            (fields.control("key-secret", "Secret with the backup's key", key).optional(""))
        }
        (fields.confirmation(name))
        @if !has_files { p.faint { "For a file on your computer, run " code { (command) } "." } }
    };
    let loss = "The tenant goes back to the time of the backup, so expect to lose all later changes. A volume that the backup left out keeps its contents.";
    let (about, button) = match target.cluster.get(&target.key(kind::TENANT_CLUSTER, name)).await? {
        Some(_) => (loss, "Replace its data"),
        None => ("The tenant does not exist, so it is created from the backup.", "Restore it"),
    };
    Ok(Dialog { destroys_data: true, ..Dialog::new(format!("Restore {name}"), about, button, controls) })
}

pub fn submit(context: &Context) -> Result<Response> {
    let Context { fields, name, .. } = context;
    fields.require_confirmation(name)?;
    let mut source = Source { key_secret: fields.get("key-secret").map(Into::into), ..Source::default() };
    match (fields.get("backup"), fields.get("url").zip(fields.get("secret"))) {
        (Some(files::CHOICE), _) => return files::restore(context),
        (Some(backup), _) => source.backup = Some(backup.into()),
        (None, Some((url, secret))) => (source.url, source.secret) = (Some(url.into()), Some(secret.into())),
        (None, None) => {
            return Err(Problem::bad_input("choose a backup, or give a file's URL and its bucket's Secret"));
        }
    }
    context.start(format!("Restore {name}"), |target, name| async move {
        let status = restore::from_bucket(&target, &name, &source).await?;
        report(&target, &name, status.data_of, status.fork == Some(true), &status.notes);
        Ok(Outcome::default())
    })
}

pub fn report(target: &Target, name: &str, data_of: Option<Timestamp>, is_fork: bool, notes: &[String]) {
    if let Some(time) = data_of {
        target.reporter.note(&format!("Tenant {name} is as it was at {}.", widgets::date(time)));
    }
    if is_fork {
        target
            .reporter
            .note("The tenant has new keys and nodes, since the original tenant may still use those in the backup.");
    }
    super::report(target, notes);
}
