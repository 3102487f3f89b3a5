//! A backup to a file and a restore from one, on the computer that runs `berth console`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context as _, anyhow, ensure};
use axum::response::Response;
use berth_client::restore::{self, CheckedFile};
use berth_client::{backup, local_files, port_forward, unique};
use berth_plan::restore::Request;
use maud::{Markup, html};
use serde_json::json;

use super::Context;
use crate::activity::Outcome;
use crate::html::{Problem, Result};

/// The value of a form's choice that stands for a file. No Backup can have this name.
pub const CHOICE: &str = "A file on this computer";

/// `key_hint` is for the key's file.
pub fn controls(Context { visit, fields, name, .. }: &Context, key_hint: &str) -> Markup {
    html! {
        @if let Some(directory) = &visit.console.directory {
            div.on-computer {
                @let hint = format!("A relative path starts in `{}`.", directory.display());
                (fields.control("file", "File", &hint).filled(&format!("{name}.berth.age")))
                (fields.control("key-file", "File with the key", key_hint).filled("backup.key"))
            }
        }
    }
}

/// The backup's, and the key's if one is named.
fn paths(Context { visit, fields, .. }: &Context) -> Result<(PathBuf, Option<PathBuf>)> {
    let in_a_pod = || Problem::bad_input("this console runs in the cluster, and has no files of yours");
    let directory = visit.console.directory.as_ref().ok_or_else(in_a_pod)?;
    let path = |field| {
        let text = fields.get(field)?;
        let in_home = text.strip_prefix("~/").zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        Some(in_home.unwrap_or_else(|| directory.join(text)))
    };
    Ok((path("file").ok_or_else(|| Problem::bad_input("give the path of the backup's file"))?, path("key-file")))
}

pub fn back_up(context: &Context) -> Result<Response> {
    let (file, key) = paths(context)?;
    let key = key.ok_or_else(|| Problem::bad_input("give the path of the key's file, which encrypts the backup"))?;
    if key == file {
        return Err(Problem::bad_input("the backup and its key have the same path: choose another for one of them"));
    }
    if file.exists() {
        return Err(Problem::bad_input(format!("the file {} exists: choose a new name", file.display())));
    }
    let without_volumes = context.fields.get("without-volumes").map(|_| true);
    context.start(format!("Back up {}", context.name), |target, name| async move {
        let recipients = local_files::read_or_make_keys(&key, &*target.reporter)?.recipients();
        ensure!(!file.exists(), "the key is in {}: choose another name for the backup", file.display());
        let spec = json!({ "encryption": { "recipients": recipients }, "withoutVolumes": without_volumes });
        let status = local_files::save_backup(&target, &name, spec, &file).await?.status.unwrap_or_default();
        target.reporter.note(&format!("The backup is in {}.", file.display()));
        super::report(&target, &backup::caveats(&status));
        Ok(Outcome::default())
    })
}

pub fn restore(context: &Context) -> Result<Response> {
    let (path, key) = paths(context)?;
    let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let keys = key.as_deref().map(local_files::read_keys).transpose()?.unwrap_or_default();
    context.start(format!("Restore {}", context.name), |target, name| async move {
        port_forward::require_right(&target.cluster, &target.namespace).await?;
        let backup = tokio::task::spawn_blocking(|| CheckedFile::read(file, keys)).await??;
        let request = Request {
            summary: &backup.summary,
            namespace: &target.namespace,
            name: &name,
            id: &unique()?,
            storage: None,
            is_same_store: false,
            replaces_another_tenant: false,
            volumes: None,
            is_fork: false,
        };
        let around = Box::pin(restore::surroundings(&target.cluster, &request)).await?;
        let decision = request.decide(&around).map_err(|why| anyhow!(why))?;
        let notes = [decision.notes.clone(), backup.restore(&target, &name, &decision).await?].concat();
        super::restore::report(&target, &name, Some(backup.summary.manifest.created_at), decision.is_fork, &notes);
        Ok(Outcome::default())
    })
}
