//! `berth connect`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use berth_api::access::Role;
use berth_client::access;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::credential;
use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// viewer, editor or admin [default: the most that you may have]
    #[arg(long)]
    role: Option<Role>,
    /// Go through the management cluster's API even if the tenant's endpoint is in reach
    #[arg(long)]
    port_forward: bool,
    /// What to run [default: your shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let target = global.target().await?;
        let route = target.tenant(&self.name).await?.status.and_then(|status| status.gateway);
        let mut access = access::request(&target, &self.name, &credential::wish(self.role)).await?;
        if let Err(error) = target.awake_tenant(&self.name).await {
            // A viewer may not ask for that, but a connection through the gateway does it too.
            let is_refused = error.downcast_ref::<berth_kube::Error>().is_some_and(|it| it.has_code(403));
            access::wake_by_dialling(&target, is_refused.then_some(&access).ok_or(error)?).await?;
        }
        // Somebody else may have woken it a moment ago.
        berth_client::sleep::wait_while_waking(&target, &self.name).await?;
        // The sandbox's own addresses mean something else, or nothing, on this computer's network.
        let is_shut_in = target.sandbox.as_ref().is_some_and(|it| access.server != format!("https://{}", it.gateway));
        // In a directory of its own, because kubectl writes a lock file beside it.
        let directory = tempfile::Builder::new().prefix("berth-").tempdir()?;
        let mut is_direct = !self.port_forward && !is_shut_in;
        if let Some(route) = route.filter(|_| is_direct && access.server_name.is_some()) {
            match access::relayed(&access, &route.names, directory.path()).await {
                Ok(relayed) => access = relayed,
                Err(_) => is_direct = false,
            }
        }
        if !is_direct || !access::is_in_reach(&access).await {
            access = access::forwarded(&target, access).await?;
        }
        let mut kubeconfig = tempfile::NamedTempFile::new_in(&directory)?;
        let cache = directory.path().join("credential.json");
        kubeconfig.write_all(credential::kubeconfig(global, &access, self.role, &cache)?.as_bytes())?;

        let mut words = self.command.into_iter();
        let program = words.next().unwrap_or_else(|| {
            eprintln!("KUBECONFIG now leads to tenant {}. Leave with `exit`.", self.name);
            std::env::var_os("SHELL").unwrap_or_else(|| "sh".into())
        });
        let mut command = Command::new(&program);
        command.args(words).env("KUBECONFIG", kubeconfig.path());
        if let Some(sandbox) = target.sandbox {
            let own = std::env::var_os("PATH").unwrap_or_default();
            command.env("PATH", std::env::join_paths(std::env::split_paths(&own).chain([sandbox.kubectl_directory]))?);
        }
        finish(command.spawn().with_context(|| format!("cannot run {}", program.display()))?).await
    }
}

/// Outlives the child, whose forwarded connections and kubeconfig end with this process.
async fn finish(mut child: Child) -> Result<ExitCode> {
    let pid = Pid::from_raw(child.id().context("the command has no process")?.try_into()?);
    // The terminal sends this one to the child as well.
    let _interrupts = signal(SignalKind::interrupt())?;
    let (mut terminate, mut hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            _ = terminate.recv() => kill(pid, Signal::SIGTERM)?,
            _ = hang_up.recv() => kill(pid, Signal::SIGHUP)?,
        }
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}
