//! `berth backup verify`. A file on this computer needs no cluster.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berth_api::backup_file;
use berth_api::backup_job::Summary;
use berth_api::volume::title;
use berth_client::harmless;
use berth_client::restore::{self, CheckedFile};

use super::{PodLogin, is_bucket, local_path, size};
use crate::output;
use crate::target::Global;

#[derive(clap::Args)]
pub struct Verify {
    /// A file, or its URL in a bucket
    file: String,
    #[command(flatten)]
    login: PodLogin,
    /// The file with the private key of age that opens it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Verify {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (keys, place) = (
            self.key.as_deref().map(berth_client::local_files::read_keys).transpose()?.unwrap_or_default(),
            &self.file,
        );
        let through = self.login.target(place)?;
        let file = if is_bucket(place) {
            ensure!(backup_file::is_backup(place), "{place} is no backup's URL: `berth backup list` shows those");
            let target = global.target().await?;
            restore::fetch(&target, "-", place, through).await?
        } else {
            File::open(local_path(place)).with_context(|| format!("cannot read {place}"))?
        };
        output::print(&describe(&CheckedFile::read(file, keys)?.summary))
    }
}

fn describe(Summary { manifest, objects, persistent_volumes, .. }: &Summary) -> String {
    let version = manifest.spec["version"].as_str().unwrap_or_default();
    let whose = harmless(&format!("{}/{} ({version})", manifest.namespace, manifest.name));
    let head = format!("The backup is whole. It has {objects} objects of {whose} as of {:.0}.", manifest.created_at);
    let saved = manifest.volumes.iter().flatten().map(|volume| {
        vec![harmless(&title(&volume.name, &volume.claim)), size(volume.bytes), volume.entries.to_string()]
    });
    let left_out = manifest.left_out.iter().map(|it| vec![harmless(&title(&it.name, &it.claim)), harmless(&it.why)]);
    let is_silent = manifest.volumes.is_none() && manifest.left_out.is_empty() && *persistent_volumes > 0;
    let parts = [
        Some(head),
        output::section(&["VOLUME", "SIZE", "FILES AND DIRECTORIES"], saved.collect()),
        output::section(&["LEFT OUT", "WHY"], left_out.collect()),
        is_silent.then(|| format!("It does not have the data of its {persistent_volumes} volumes.")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}
