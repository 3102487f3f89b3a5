//! `berth claim`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_client::claim::{Claim, Claimed};
use berth_pki::Certificate;
use tokio::signal::unix::{SignalKind, signal};

use crate::output;
use crate::target::{Global, parse_duration};

#[derive(clap::Args)]
pub struct Options {
    pool: String,
    /// A name for the TenantClaim, so that you can delete it later, and the tenant with it. The default is a random one
    #[arg(long)]
    name: Option<String>,
    /// After how long the tenant is deleted
    #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "DURATION")]
    ttl: Duration,
    /// Write a kubeconfig for it to this file. You need no rights on tenants or Secrets for this
    #[arg(long, value_name = "FILE")]
    save_kubeconfig: Option<PathBuf>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let target = global.target().await?;
        // Before a tenant is used up.
        let draft = self.save_kubeconfig.as_deref().map(berth_client::local_files::draft_of).transpose()?;
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let claim = Claim::create(&target, &self.pool, self.name.as_deref(), self.ttl).await?;
        let outcome = tokio::select! {
            claimed = claim.wait(&target) => claimed.map_err(Err),
            _ = interrupt.recv() => Err(Ok(ExitCode::from(130))),
            _ = terminate.recv() => Err(Ok(ExitCode::from(143))),
        };
        let Claimed { tenant, until, access } = match outcome {
            Ok(claimed) => claimed,
            Err(end) => {
                claim.withdraw(&target).await.unwrap_or_else(|error| eprintln!("warning: {error:#}"));
                return end;
            }
        };
        output::print(&tenant)?;
        eprintln!("Tenant {tenant} is yours until {until}.");
        if let Some((mut draft, path)) = draft.zip(self.save_kubeconfig) {
            let end = Certificate::parse(&access.pair.public)?.not_after;
            if until.duration_since(end).as_mins() > 0 {
                eprintln!("Its kubeconfig works only until {end}, by the namespace's policy.");
            }
            draft.write_all(access.to_kubeconfig().as_bytes())?;
            draft.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
