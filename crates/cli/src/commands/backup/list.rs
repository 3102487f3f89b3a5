//! `berth backup list`.

use anyhow::{Context, Result, ensure};
use berth_api::backup_file;
use berth_api::backup_job::StoredFile;
use berth_client::{harmless, restore};

use super::{PodLogin, is_bucket, size};
use crate::output;
use crate::target::Global;

#[derive(clap::Args)]
pub struct List {
    /// The tenant. With --from, it need not exist
    name: String,
    /// The URL that backups were made to [default: the tenant's backup.target]
    #[arg(long, value_name = "URL")]
    from: Option<String>,
    #[command(flatten)]
    login: PodLogin,
}

impl List {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, name) = (global.target().await?, &self.name);
        let (url, through) = if let Some(url) = self.from {
            ensure!(is_bucket(&url), "{url} is no bucket: `berth backup verify` shows what a file holds");
            (url.clone(), self.login.target(&url)?)
        } else {
            let own = target.tenant(name).await?.spec.backup.and_then(|policy| policy.target);
            let own = own.with_context(|| format!("tenant {name} has no backup.target of its own: name a bucket with --from. Backups to a local file are not listed"))?;
            (own.url.0.clone(), self.login.target(&own.url)?.or(Some(own)))
        };
        let files = restore::list(&target, name, &url, through).await?;
        if files.is_empty() {
            eprintln!("{url} has no backup of {}/{name}.", target.namespace);
            return Ok(());
        }
        let header = output::row(&["TIME", "SIZE", "MADE", "ENCRYPTED", "URL"]);
        output::print(&output::table([header].into_iter().chain(files.iter().map(cells))))
    }
}

fn cells(StoredFile { url, bytes }: &StoredFile) -> Vec<String> {
    let file = url.rsplit('/').next().unwrap_or_default();
    vec![
        backup_file::time_of(file).map_or("-".into(), |time| time.to_string()),
        size(*bytes),
        if backup_file::is_scheduled(file) { "scheduled" } else { "manual" }.into(),
        if file.strip_suffix(".age").is_some() { "yes" } else { "no" }.into(),
        harmless(url),
    ]
}
