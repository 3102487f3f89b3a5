//! The steps that are taken on the node. All but `Run` can be begun again from their start.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_api::operation::protocol::{SCRATCH_DIRECTORY, TaskConfig};
use berth_api::operation::{Action, Step};
use berth_net::web::Place;
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout_at};

use super::{certificates, fitness};
use crate::programs::{command, exists, reboot, run, run_until};
use crate::releases;

const POLL: Duration = Duration::from_millis(300);
const KUBELET_HEALTH_PORT: u16 = 10248;
/// For a release's programs, twice.
const LEAST_SPACE: u64 = 600 << 20;

pub async fn take(config: &TaskConfig, step: &Step, deadline: Instant) -> Result<()> {
    let work = async {
        match step.action {
            Action::Preflight => preflight(config, deadline).await,
            Action::Fetch => Release::fetch(config).await.map(drop),
            Action::UpgradeApply | Action::UpgradeNode => upgrade(config, step, deadline).await,
            Action::Install => Release::fetch(config).await?.install(),
            Action::RestartKubelet => restart_kubelet(deadline).await,
            Action::RenewCertificates => certificates::renew(kubeadm(None).await?, deadline).await,
            Action::RestartComponents => certificates::restart_components(deadline).await,
            Action::CheckCertificates => certificates::check_served(deadline).await,
            Action::Reboot => reboot(deadline - Instant::now()).await,
            Action::Run => {
                let (program, arguments) = step.command.split_first().context("the step has no command")?;
                run_until(Command::new(program).args(arguments), deadline).await
            }
            Action::Drain | Action::HealthGate | Action::Uncordon | Action::Wait => {
                bail!("this step is the operator's")
            }
        }
    };
    // A little later, since a step that minds the deadline itself says more.
    timeout_at(deadline + Duration::from_secs(2), work).await.context("it did not end in time")?
}

/// Repeats `check` until it passes, and otherwise returns its last complaint.
pub async fn until<T>(deadline: Instant, check: impl AsyncFn() -> Result<T>) -> Result<T> {
    loop {
        match check().await {
            Err(_) if Instant::now() + POLL < deadline => sleep(POLL).await,
            outcome => return outcome,
        }
    }
}

/// Changes nothing.
async fn preflight(config: &TaskConfig, deadline: Instant) -> Result<()> {
    let any = |test: fn(Action) -> bool| config.actions.iter().copied().any(test);
    if any(Action::needs_a_machine) {
        ensure!(Path::new("/run/systemd/system").exists(), "the node does not run systemd");
        kubelet_path().await?;
    }
    if any(Action::needs_a_version) {
        ensure!(Path::new("/var/lib/kubelet/kubeadm-flags.env").exists(), "the node was not set up by kubeadm");
        ensure!(exists("curl"), "the node has no curl");
        fitness::check(config).await?;
        for (name, path) in Release::places().await? {
            releases::checksum(config.programs.as_deref().unwrap_or_default(), name).await?;
            for directory in [path.with_file_name(""), scratch()] {
                let disk = nix::sys::statvfs::statvfs(&directory)?;
                let is_writable = !disk.flags().contains(nix::sys::statvfs::FsFlags::ST_RDONLY);
                let has_room = disk.blocks_available() * disk.fragment_size() >= LEAST_SPACE;
                ensure!(
                    is_writable,
                    "{} is read-only, so the node's own way of updating must be used",
                    directory.display()
                );
                ensure!(has_room, "{} cannot take {} MiB", directory.display(), LEAST_SPACE >> 20);
            }
        }
    }
    if any(|action| action == Action::RenewCertificates) {
        run_until(kubeadm(None).await?.args(["certs", "check-expiration"]), deadline).await?;
    }
    Ok(())
}

/// The pod's volume, from the node.
fn scratch() -> PathBuf {
    format!("/proc/{}/root{SCRATCH_DIRECTORY}", std::process::id()).into()
}

async fn kubelet_path() -> Result<PathBuf> {
    let start = run(&mut command("systemctl show kubelet --property=ExecStart --value")).await?;
    let path = start.split(" ;").find_map(|part| Some(PathBuf::from(part.split_once("path=")?.1)));
    let path = path.filter(|path| path.ends_with("kubelet")).context("systemd has no service that runs the kubelet")?;
    fs::canonicalize(&path).with_context(|| format!("cannot find {}", path.display()))
}

/// The one in `directory`, or else the node's own. It looks for the kubelet on its path.
async fn kubeadm(directory: Option<&Path>) -> Result<Command> {
    let (own, beside) = (std::env::var_os("PATH").unwrap_or_default(), kubelet_path().await?.with_file_name(""));
    let mut kubeadm = Command::new(directory.map_or("kubeadm".into(), |directory| directory.join("kubeadm")));
    kubeadm.env("PATH", std::env::join_paths([beside].into_iter().chain(std::env::split_paths(&own)))?);
    Ok(kubeadm)
}

/// A version's programs, checked and ready in the pod's volume.
struct Release(Vec<(&'static str, PathBuf)>);

impl Release {
    /// Each program, and where the node has it. kubectl is replaced only where there is one.
    async fn places() -> Result<Vec<(&'static str, PathBuf)>> {
        let (kubelet, own) = (kubelet_path().await?, std::env::var_os("PATH").unwrap_or_default());
        let find = |name| {
            let mut directories = [kubelet.with_file_name("")].into_iter().chain(std::env::split_paths(&own));
            Some((name, directories.find_map(|directory| fs::canonicalize(directory.join(name)).ok())?))
        };
        let kubeadm = find("kubeadm").unwrap_or(("kubeadm", kubelet.with_file_name("kubeadm")));
        Ok([Some(kubeadm), find("kubectl"), Some(("kubelet", kubelet.clone()))].into_iter().flatten().collect())
    }

    async fn fetch(config: &TaskConfig) -> Result<Self> {
        let places = Self::places().await?;
        let names: Vec<_> = places.iter().map(|(name, _)| *name).collect();
        releases::fetch(config.programs.as_deref().context("the task has no version")?, &names, &scratch()).await?;
        Ok(Self(places))
    }

    fn install(&self) -> Result<()> {
        for (name, path) in &self.0 {
            let draft = path.with_extension("draft");
            fs::copy(scratch().join(name), &draft).with_context(|| format!("cannot write {}", draft.display()))?;
            releases::put_in_place(&draft, path)?;
        }
        Ok(())
    }
}

async fn upgrade(config: &TaskConfig, step: &Step, deadline: Instant) -> Result<()> {
    Release::fetch(config).await?;
    let mut kubeadm = kubeadm(Some(&scratch())).await?;
    if step.action == Action::UpgradeApply {
        kubeadm.args(["upgrade", "apply", "--yes"]).args(&config.version);
    } else {
        kubeadm.args(["upgrade", "node"]);
    }
    if fitness::check(config).await?.overlooks_cgroup_v1 {
        kubeadm.arg("--ignore-preflight-errors=SystemVerification");
    }
    run_until(kubeadm.args(&step.flags), deadline).await
}

async fn restart_kubelet(deadline: Instant) -> Result<()> {
    for words in ["systemctl daemon-reload", "systemctl restart kubelet"] {
        run(&mut command(words)).await?;
    }
    let page = Place { host: "127.0.0.1".into(), port: KUBELET_HEALTH_PORT, path: "/healthz".into() };
    let is_well =
        async || page.get(None, None, 4096).await?.status().is_success().then_some(()).context("it is unwell");
    if let Err(error) = until(deadline, is_well).await {
        let log = run(&mut command("journalctl --unit=kubelet --lines=5 --no-pager --output=cat")).await;
        bail!("the kubelet did not come back ({error}): {}", log.unwrap_or_default().trim());
    }
    Ok(())
}
