//! `berth credential`, and the kubeconfigs that run it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::access::Role;
use berth_client::access::{self, Wish};
use berth_pki::Certificate;
use berth_plan::render::kubeconfig::Proof;
use berth_plan::tenant::credentials::UserAccess;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::output;
use crate::target::Global;

const API_VERSION: &str = "client.authentication.k8s.io/v1";
/// So a right that is lost on the management cluster is lost in the tenant within this time.
const LIFETIME: Duration = Duration::from_hours(1);
/// kubectl says nothing while it waits.
const PATIENCE: &str = "1m";

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// viewer, editor or admin [default: the most that you may have]
    #[arg(long)]
    role: Option<Role>,
    /// Where the credential is kept until it is due for renewal
    #[arg(long, value_name = "FILE")]
    cache: PathBuf,
}

pub fn wish(role: Option<Role>) -> Wish {
    Wish { role, ttl: Some(LIFETIME), identity: None }
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let kept = std::fs::read(&self.cache).ok().and_then(|kept| serde_json::from_slice::<Value>(&kept).ok());
        let renew_at = |kept: &Value| kept["status"]["expirationTimestamp"].as_str()?.parse::<Timestamp>().ok();
        if let Some(kept) = kept.filter(|kept| renew_at(kept).is_some_and(|time| Timestamp::now() < time)) {
            return output::print(&kept.to_string());
        }
        let access = access::request(&*global.bare_target().await?, &self.name, &wish(self.role)).await?;
        output::print(&keep(&access, &self.cache)?)
    }
}

/// A kubeconfig that starts with `access`, which it keeps in `cache`, and then renews itself.
pub fn kubeconfig(global: &Global, access: &UserAccess, role: Option<Role>, cache: &Path) -> Result<String> {
    keep(access, cache)?;
    let (mut arguments, (variable, value)) = global.pinned()?;
    arguments.extend([
        format!("--namespace={}", access.home.namespace),
        format!("--timeout={PATIENCE}"),
        format!("--cache={}", cache.display()),
    ]);
    arguments.extend(role.map(|role| format!("--role={role}")));
    let command = json!({
        "apiVersion": API_VERSION,
        "command": std::env::current_exe().context("cannot find Berth's own executable")?,
        "args": ([vec!["credential".into(), access.home.name.as_str().into()], arguments].concat()),
        "env": [{ "name": variable, "value": value }],
        "interactiveMode": "IfAvailable",
    });
    Ok(access.kubeconfig_with(Proof::Command(&command)))
}

/// Returns the ExecCredential. Only its user can read the file.
fn keep(access: &UserAccess, cache: &Path) -> Result<String> {
    let (now, end) = (Timestamp::now(), Certificate::parse(&access.pair.public)?.not_after);
    let status = json!({
        "clientCertificateData": access.pair.public,
        "clientKeyData": access.pair.private,
        // Early, so that no request begins with a certificate that is about to end.
        "expirationTimestamp": format!("{:.0}", now + end.duration_since(now) * 4 / 5),
    });
    let credential = json!({ "apiVersion": API_VERSION, "kind": "ExecCredential", "status": status }).to_string();
    let write = || {
        cache.parent().map(std::fs::create_dir_all).transpose()?;
        let mut draft = berth_client::local_files::draft_of(cache)?;
        draft.write_all(credential.as_bytes())?;
        anyhow::Ok(draft.persist(cache)?)
    };
    write().with_context(|| format!("cannot write {}", cache.display()))?;
    Ok(credential)
}
