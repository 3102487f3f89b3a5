//! `berth restore`. The file is checked and decrypted here, so its key never enters the cluster.

use std::fs::File;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::volume::VolumeChoice;
use berth_client::restore::{self, CheckedFile};
use berth_client::{Target, port_forward, unique};
use berth_plan::restore::Request;
use serde_json::json;

use super::{PodLogin, StorageChoice, is_bucket, local_path, tell_of_cron_jobs};
use crate::output::{self, harmless};
use crate::target::Global;

#[derive(clap::Args)]
pub struct Restore {
    name: String,
    /// A file, or its URL in a bucket. For a URL that backups were made to, it is the tenant's newest there
    #[arg(long, value_name = "URL")]
    from: String,
    #[command(flatten)]
    access: BackupAccess,
    #[command(flatten)]
    storage: StorageChoice,
    /// The deleted tenant last ran in this very shared etcd or database, so no client has seen a later revision
    #[arg(long, conflicts_with = "own_etcd")]
    same_store: bool,
    /// Replace a tenant's data without asking. Where there is no terminal to ask on, this is required
    #[arg(short, long)]
    yes: bool,
    /// Replace a tenant's data although the backup is of another tenant
    #[arg(long)]
    replace_with_another_tenant: bool,
    #[command(flatten)]
    volumes: VolumeFlags,
}

/// What opens a backup and its bucket.
#[derive(clap::Args)]
pub struct BackupAccess {
    #[command(flatten)]
    login: PodLogin,
    /// The file with the private key of age that opens it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl BackupAccess {
    pub fn is_given(&self) -> bool {
        self.key.is_some() || self.login.secret.is_some() || self.login.service_account.is_some()
    }

    pub async fn read(&self, target: &Target, tenant: &str, from: &str) -> Result<CheckedFile> {
        let (keys, through) =
            (self.key.as_deref().map(berth_client::local_files::read_keys).transpose()?, self.login.target(from)?);
        let file = if is_bucket(from) {
            restore::fetch(target, tenant, from, through).await?
        } else {
            File::open(local_path(from)).with_context(|| format!("cannot read {from}"))?
        };
        CheckedFile::read(file, keys.unwrap_or_default())
    }
}

#[derive(clap::Args)]
struct VolumeFlags {
    /// Restore no volume. Those that the tenant has stay as they are, and others start empty
    #[arg(long)]
    objects_only: bool,
    /// For a tenant that reports DataLost, also replace the volumes that are intact
    #[arg(long, conflicts_with = "objects_only")]
    replace_volumes: bool,
}

impl Restore {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, name) = (global.target().await?, &self.name);
        target.require_berth().await?;
        port_forward::require_right(&target.cluster, &target.namespace).await?;
        let backup = self.access.read(&target, name, &self.from).await?;
        let request = Request {
            summary: &backup.summary,
            namespace: &target.namespace,
            name,
            id: &unique()?,
            storage: self.storage.spec().map(|storage| json!(storage)),
            is_same_store: self.same_store,
            replaces_another_tenant: self.replace_with_another_tenant,
            volumes: (self.volumes.objects_only.then_some(VolumeChoice::Skip))
                .or(self.volumes.replace_volumes.then_some(VolumeChoice::Replace)),
            is_fork: false,
        };
        let around = Box::pin(restore::surroundings(&target.cluster, &request)).await?;
        let decision = request.decide(&around).map_err(|why| anyhow!(harmless(&why)))?;
        if let Some(question) = decision.question.as_ref().filter(|_| !self.yes) {
            let data = if around.tenant.is_some() { "data" } else { "retained data" };
            ensure!(
                std::io::stdin().is_terminal(),
                "this replaces all {data} of tenant {name}, and there is no terminal to ask on: add --yes"
            );
            output::confirm(&harmless(question))?;
        }
        if let Some(twin) = &around.twin {
            eprintln!("{} may still have the backup's keys, so {name} gets its own.", harmless(&twin.to_string()));
        }
        let notes = [decision.notes.clone(), backup.restore(&target, name, &decision).await?].concat();
        let except = if notes.is_empty() { "." } else { ", but for these volumes:" };

        let manifest = &backup.summary.manifest;
        if decision.is_fork {
            let original = harmless(&format!("{}/{}", manifest.namespace, manifest.name));
            eprintln!(
                "Tenant {name} is a fork of {original} as it was at {:.0}, with its own keys and nodes{except}",
                manifest.created_at
            );
            super::tell_of_volumes(&notes);
            tell_of_cron_jobs(backup.summary.cron_jobs.try_into()?);
        } else {
            eprintln!("Tenant {name} is as it was at {:.0}{except}", manifest.created_at);
            super::tell_of_volumes(&notes);
        }
        Ok(())
    }
}
