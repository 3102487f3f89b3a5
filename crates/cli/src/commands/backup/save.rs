//! `berth backup`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_api::backup::BackupStatus;
use berth_api::backup_file::{self, Maker};
use berth_api::bucket_login::BucketLogin;
use berth_backup::bucket::Place;
use berth_client::backup::{self, download};
use berth_client::{local_files, unique};
use berth_plan::backup::file_url;
use jiff::Timestamp;
use serde_json::json;

use super::{PodLogin, is_bucket, local_path};
use crate::output;
use crate::target::Global;

#[derive(clap::Args)]
pub struct Save {
    /// A file, a directory, or s3://, gs:// or az:// with a bucket and a path [default: the tenant's backup.target, or
    /// this directory]. A file that exists is replaced
    #[arg(long, value_name = "URL")]
    to: Option<String>,
    #[command(flatten)]
    login: PodLogin,
    /// Encrypt it for the private key of age in this file, which is made if it is not there
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Encrypt it for this public key of age; can be repeated [default: the tenant's backup.encryption]
    #[arg(long, value_name = "KEY")]
    recipient: Vec<String>,
    /// Leave it open to whoever gets the file, with the tenant's CA and all its Secrets
    #[arg(long, conflicts_with_all = ["key", "recipient"])]
    no_encrypt: bool,
    /// Leave out what workloads keep in volumes [default: the tenant's backup.withoutVolumes]
    #[arg(long)]
    without_volumes: bool,
}

impl Save {
    pub async fn run(self, name: &str, global: &Global) -> Result<()> {
        let target = global.target().await?;
        let tenant = target.tenant(name).await?;
        let (uid, policy) = (tenant.metadata.uid.unwrap_or_default(), tenant.spec.backup);
        let (default_target, default_encryption) = policy.map(|it| (it.target, it.encryption)).unwrap_or_default();
        let own = self.key.as_deref().map(|path| local_files::read_or_make_keys(path, &*target.reporter));
        let own = own.transpose()?.map(|keys| keys.recipients());
        let encryption = match [own.unwrap_or_default(), self.recipient].concat() {
            _ if self.no_encrypt => json!({ "disabled": true }),
            recipients if !recipients.is_empty() => json!({ "recipients": recipients }),
            _ => json!(default_encryption.context(
                "a backup holds the tenant's keys: encrypt it with --key FILE or --recipient, or say --no-encrypt"
            )?),
        };
        let ending = if encryption["recipients"].is_array() { ".berth.age" } else { ".berth" };
        let to = self.to.as_deref().unwrap_or(".");
        let bucket = self.login.target(to)?.or(default_target.filter(|_| self.to.is_none()));
        let spec = json!({ "target": bucket, "encryption": encryption, "withoutVolumes": self.without_volumes.then_some(true) });
        let (made, place) = if bucket.is_some() {
            let made = backup::finish(&target, &backup::start(&target, name, spec).await?).await?;
            let url = made.status.as_ref().and_then(|status| status.url.clone());
            (made, url.unwrap_or_default())
        } else if is_bucket(to) {
            let file =
                backup_file::name(Timestamp::now(), &uid, Maker::User(&unique()?), encryption["recipients"].is_array());
            let url = file_url(to, &target.namespace, name, &file)?;
            let place = Place::open(&url, BucketLogin::Any)?;
            (download(&target, name, spec, |parts| Box::pin(async move { place.write(parts).await })).await?, url)
        } else {
            let mut path = local_path(to).to_owned();
            if path.is_dir() {
                path.push(format!("{}-{}{ending}", name, Timestamp::now().strftime("%Y%m%dT%H%M%SZ")));
            }
            let real = |path: &Path| path.canonicalize().ok();
            let is_the_key = self.key.as_deref().is_some_and(|key| real(key) == real(&path));
            ensure!(!is_the_key, "{} is the key's file: choose another name for the backup", path.display());
            (local_files::save_backup(&target, name, spec, &path).await?, path.display().to_string())
        };
        report(name, &made.status.unwrap_or_default());
        output::print(&place)
    }
}

fn report(name: &str, status: &BackupStatus) {
    let [bytes, pause] =
        [status.volume_bytes, status.pause_milliseconds].map(|it| it.unwrap_or_default().unsigned_abs());
    let volumes = match status.volumes.unwrap_or_default() {
        0 => String::new(),
        count => format!(", with {count} volume{} ({})", if count == 1 { "" } else { "s" }, super::size(bytes)),
    };
    let pause = if pause == 0 { String::new() } else { format!(" Pods with volumes were frozen for {pause} ms.") };
    let source = if status.snapshots.is_some() { ", from CSI snapshots" } else { "" };
    eprintln!("Tenant {name} is backed up{volumes}{source}.{pause}");
    for line in backup::caveats(status) {
        eprintln!("{line}");
    }
}
