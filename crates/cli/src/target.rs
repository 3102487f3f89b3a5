//! The management cluster that a command is aimed at.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use berth_api::version::Version;
pub use berth_client::time::parse_duration;
use berth_kube::Cluster;
use berth_sandbox::Sandbox;
use kube::config::Kubeconfig;

use crate::output::program_name;
use crate::progress::Stderr;
use crate::{installation, kubeconfigs};

#[derive(clap::Args)]
#[command(next_help_heading = "Where and how long")]
pub struct Global {
    /// The namespace, if not that of the context
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig's context, if not the current one
    #[arg(long, global = true)]
    context: Option<String>,
    /// The management cluster's kubeconfig, if not that of KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Aim at the sandbox on this computer, and start it if need be
    #[arg(long, global = true, conflicts_with_all = ["context", "kubeconfig"])]
    pub sandbox: bool,
    /// How long to wait for the result
    #[arg(long, global = true, default_value = "10m", value_parser = parse_duration, value_name = "DURATION")]
    pub timeout: Duration,
}

/// The client's target, and the sandbox if it is there.
#[derive(Clone)]
pub struct Target {
    client: berth_client::Target,
    /// With `--sandbox`.
    pub sandbox: Option<berth_sandbox::Access>,
    server: String,
}

impl Target {
    /// Also without `--sandbox`, if the kubeconfig leads there.
    pub fn sandbox_behind(&self) -> Option<berth_sandbox::Access> {
        self.sandbox.clone().or_else(|| {
            let sandbox = Sandbox::locate().ok()?;
            let own = Kubeconfig::read_from(sandbox.kubeconfig().ok()?).ok()?.clusters.pop()?.cluster?.server?;
            if own == self.server.trim_end_matches('/') { sandbox.last_access().ok()? } else { None }
        })
    }

    /// Of a real cluster's registry, nothing is known.
    pub fn require_images(&self, versions: impl IntoIterator<Item = Version>) -> Result<()> {
        let Some(sandbox) = self.sandbox_behind() else { return Ok(()) };
        let missing = versions.into_iter().find(|version| sandbox.versions.iter().all(|it| it.0 != *version));
        missing.map_or(Ok(()), |version| {
            anyhow::bail!(
                "the sandbox has no images of {version}: run `berth sandbox prepare --kubernetes {version}` first"
            )
        })
    }

    /// The same, for waits that should give up sooner.
    pub fn within(&self, timeout: Duration) -> berth_client::Target {
        berth_client::Target { timeout: timeout.min(self.timeout), ..self.client.clone() }
    }
}

impl Deref for Target {
    type Target = berth_client::Target;

    fn deref(&self) -> &Self::Target {
        &self.client
    }
}

impl Global {
    /// In the sandbox, this also installs Berth, or upgrades it to this executable.
    pub async fn target(&self) -> Result<Target> {
        let target = self.bare_target().await?;
        if target.sandbox.is_some() {
            installation::ensure_in_sandbox(&target).await?;
        }
        Ok(target)
    }

    pub async fn bare_target(&self) -> Result<Target> {
        let sandbox = self.sandbox.then(|| Sandbox::locate()?.ensure_up()).transpose()?;
        let file = sandbox.as_ref().map(|access| &access.kubeconfig).or(self.kubeconfig.as_ref());
        let mut config = kubeconfigs::load(file.map(PathBuf::as_path), self.context.clone()).await?;
        if sandbox.is_some() {
            config.proxy_url = None;
        }
        Ok(Target { server: config.cluster_url.to_string(), client: self.aimed_by(config)?, sandbox })
    }

    /// Another cluster of the same kubeconfig.
    pub async fn in_context(&self, context: &str) -> Result<berth_client::Target> {
        anyhow::ensure!(!context.is_empty(), "the context has no name");
        self.aimed_by(kubeconfigs::load(self.kubeconfig.as_deref(), Some(context.into())).await?)
    }

    fn aimed_by(&self, config: kube::Config) -> Result<berth_client::Target> {
        let namespace =
            self.namespace.clone().filter(|it| !it.is_empty()).unwrap_or_else(|| config.default_namespace.clone());
        let cluster = Cluster::new(config.try_into()?);
        Ok(berth_client::Target { cluster, namespace, timeout: self.timeout, reporter: Arc::new(Stderr) })
    }

    /// The flags and the variable that aim a later command at the same cluster, whatever is current by then.
    pub fn pinned(&self) -> Result<(Vec<String>, (&'static str, String))> {
        if self.sandbox {
            return Ok((vec!["--sandbox".into()], (berth_sandbox::NAME_VARIABLE, Sandbox::locate()?.name().into())));
        }
        let (files, current) = kubeconfigs::in_use(self.kubeconfig.as_deref())?;
        let context = self.context.clone().filter(|name| !name.is_empty()).or(current);
        // With no context, it is the cluster that this runs in.
        let files = if context.is_some() { files } else { "/dev/null".into() };
        Ok((context.iter().map(|name| format!("--context={name}")).collect(), ("KUBECONFIG", files)))
    }

    /// `berth` with the flags that aim another command at the same place, for hints.
    pub fn invocation(&self) -> String {
        let quoted = |word: &str| shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into);
        let mut words = vec![program_name()];
        words.extend(self.sandbox.then(|| "--sandbox".to_owned()));
        words.extend(self.kubeconfig.iter().map(|path| format!("--kubeconfig {}", quoted(&path.to_string_lossy()))));
        words.extend(self.context.iter().map(|context| format!("--context {}", quoted(context))));
        words.extend(self.namespace.iter().map(|namespace| format!("-n {}", quoted(namespace))));
        words.join(" ")
    }
}
