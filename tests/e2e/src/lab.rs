//! The sandbox that tests share, with this build of Berth installed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::minors::{DEFAULT, Minor};
use berth_image::Image;
use berth_sandbox::{Access, NAME_VARIABLE, Sandbox, UpOptions, Version};

use crate::space::KEEP_VARIABLE;
use crate::{Kubectl, PATIENCE, Run, tools};

const REALISTIC: &str = "nodes";
const CURL: &str = "sandbox exec management -- curl --fail --silent --show-error --max-time 10";

pub struct Lab {
    pub access: Access,
    /// The management cluster.
    pub kubectl: Kubectl,
    berth: Mutex<PathBuf>,
    sandbox: String,
    /// The images that tests have pushed.
    pushed: Mutex<BTreeSet<String>>,
}

/// The `berth` of the same build as the running program.
pub fn berth_executable() -> Result<PathBuf> {
    let own = std::env::current_exe()?;
    let found = own.ancestors().skip(1).take(2).map(|directory| directory.join("berth")).find(|path| path.is_file());
    found.context("berth is not built: run the tests with `cargo xtask test`")
}

fn realistic_sandbox() -> Result<Sandbox> {
    Ok(Sandbox::named(&format!("{}-{REALISTIC}", Sandbox::locate()?.name()))?.with_executable(berth_executable()?))
}

impl Lab {
    /// Starts the sandbox that `BERTH_SANDBOX` names, if need be.
    pub fn get() -> Result<&'static Self> {
        Self::get_with(berth_executable)
    }

    /// The first call chooses the `berth` of all later ones.
    pub fn get_with(berth: impl FnOnce() -> Result<PathBuf>) -> Result<&'static Self> {
        static LAB: OnceLock<Result<Lab>> = OnceLock::new();
        LAB.get_or_init(|| Self::start(Sandbox::locate()?, berth()?))
            .as_ref()
            .map_err(|error| anyhow!("no sandbox: {error:#}"))
    }

    /// A second sandbox that is like a real cluster: three nodes, NetworkPolicies enforced, and the versions that a real
    /// installation defaults to. It stays until [`Self::remove_realistic`].
    pub fn realistic() -> Result<&'static Self> {
        static LAB: OnceLock<Result<Lab>> = OnceLock::new();
        let start = || {
            let sandbox = realistic_sandbox()?;
            sandbox.up(UpOptions { nodes: Some(3), ..UpOptions::default() })?;
            let lab = Self::start(sandbox, berth_executable()?)?;
            lab.add_kubernetes(DEFAULT)?;
            lab.push(&format!("etcd:{}", DEFAULT.etcd), || {
                Ok(vec![(tools::ETCD_3_7.path()?, "/usr/local/bin/etcd".into())])
            })?;
            let core_dns = berth_sandbox::core_dns_image(&tools::CORE_DNS.path()?)?;
            lab.push_image(&format!("coredns/coredns:{}", DEFAULT.core_dns), &core_dns)?;
            lab.berth("install --kubernetes-version= --etcd-version= --coredns-version=").run().map(|_| lab)
        };
        LAB.get_or_init(start).as_ref().map_err(|error| anyhow!("no sandbox with several nodes: {error:#}"))
    }

    /// `beside` is the name of the tests' first sandbox.
    pub fn remove_realistic(beside: &str) -> Result<()> {
        Sandbox::named(&format!("{beside}-{REALISTIC}"))?.with_executable(berth_executable()?).down(false)
    }

    /// Builds the minor from source, unless the sandbox has it.
    pub fn add_kubernetes(&self, Minor { version, .. }: Minor) -> Result<()> {
        let mut prepare = self.bare_berth(&format!("sandbox prepare --kubernetes {version}"));
        if !berth_sandbox::cached_versions().contains(&Version(version)) {
            prepare.arg("--from").arg(tools::kubernetes_from_source(version.minor)?).run()?;
        }
        Sandbox::named(&self.sandbox)?.with_executable(berth_executable()?).ensure_up().map(drop)
    }

    pub fn push_image(&self, name: &str, image: &Image) -> Result<String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(Sandbox::named(&self.sandbox)?.push(name, image))
    }

    /// Runs `test` in a second sandbox, which is removed afterwards, for a test that changes the management cluster.
    pub fn apart(version: Version, test: impl FnOnce(&'static Self) -> Result<()>) -> Result<()> {
        Self::apart_with(berth_executable()?, version, test)
    }

    /// The same with another `berth`, until [`Self::upgrade`].
    pub fn apart_with(berth: PathBuf, version: Version, test: impl FnOnce(&'static Self) -> Result<()>) -> Result<()> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let sandbox = Sandbox::named(&format!("{}-apart", Sandbox::locate()?.name()))?;
        let sandbox = sandbox.with_executable(berth_executable()?);
        sandbox.down(false)?;
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            sandbox.clone().with_executable(&berth).up(UpOptions { version: Some(version), ..UpOptions::default() })?;
            test(Box::leak(Box::new(Self::start(sandbox.clone(), berth)?)))
        }));
        if matches!(outcome, Ok(Ok(()))) || std::env::var_os(KEEP_VARIABLE).is_none() {
            sandbox.down(false)?;
        }
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn start(sandbox: Sandbox, berth: PathBuf) -> Result<Self> {
        let sandbox = sandbox.with_executable(&berth);
        let access = sandbox.ensure_up()?;
        ensure!(!access.uplink, "tests need a sandbox with no way out: run `berth sandbox up --no-uplink`");
        let kubectl = Kubectl::new(access.kubectl_directory.join("kubectl"), access.kubeconfig.clone());
        let lab =
            Self { access, kubectl, berth: berth.into(), sandbox: sandbox.name().into(), pushed: Mutex::default() };
        lab.install().map(|()| lab)
    }

    /// Replaces the command with that of this build, and installs it.
    pub fn upgrade(&self) -> Result<()> {
        *self.berth.lock().unwrap_or_else(PoisonError::into_inner) = berth_executable()?;
        self.install()
    }

    /// On a busy computer, the API server can take longer over a CRD than the command waits.
    fn install(&self) -> Result<()> {
        crate::eventually(|| self.berth("install").run().map(drop))
    }

    /// Pushes an image of these files, each a source and its place, unless that is done. Returns its reference.
    pub fn push(&self, name: &str, files: impl FnOnce() -> Result<Vec<(PathBuf, PathBuf)>>) -> Result<String> {
        let mut pushed = self.pushed.lock().unwrap_or_else(PoisonError::into_inner);
        if !pushed.contains(name) {
            let pairs = files()?.into_iter().map(|(source, place)| format!("{}={}", source.display(), place.display()));
            self.bare_berth("sandbox push").arg(name).args(pairs).run()?;
            pushed.insert(name.to_owned());
        }
        Ok(format!("sandbox.local/{name}"))
    }

    /// Returns the reference of its image.
    pub fn push_metrics_server(&self) -> Result<String> {
        self.push("metrics-server:test", || Ok(vec![(tools::METRICS_SERVER.path()?, "/metrics-server".into())]))
    }

    /// Those of its ingress controller on this computer, for HTTP and for HTTPS.
    pub fn ingress_ports(&self) -> Result<[u16; 2]> {
        self.access.ingress_ports.context("this test needs `berth sandbox up --ingress`")
    }

    /// `berth --sandbox`, then `words` split at spaces.
    pub fn berth(&self, words: &str) -> Command {
        let mut command = self.bare_berth("--sandbox");
        command.arg(format!("--timeout={}s", PATIENCE.as_secs())).args(words.split_whitespace());
        command
    }

    /// `berth` with no flag that aims it, and with the sandbox's kubectl first on its path.
    pub fn bare_berth(&self, words: &str) -> Command {
        let mut command = Command::new(&*self.berth.lock().unwrap_or_else(PoisonError::into_inner));
        let own = std::env::var_os("PATH").unwrap_or_default();
        let path = [self.access.kubectl_directory.clone()].into_iter().chain(std::env::split_paths(&own));
        command.env("PATH", std::env::join_paths(path).unwrap_or_default()).env("NO_PROXY", "*");
        command.env(NAME_VARIABLE, &self.sandbox).args(words.split_whitespace());
        command
    }

    /// Runs a shell script as root in one of the sandbox's machines.
    pub fn shell(&self, machine: &str, script: &str) -> Result<String> {
        self.bare_berth("sandbox exec").args([machine, "--", "sh", "-ec", script]).run()
    }

    /// Makes an HTTP request from the management cluster's machine.
    pub fn fetch(&self, url: &str) -> Result<String> {
        self.bare_berth(CURL).arg(url).run()
    }

    /// The same with a bearer token.
    pub fn fetch_with(&self, url: &str, token: &str) -> Result<String> {
        self.bare_berth(CURL).args(["--oauth2-bearer", token, url]).run()
    }

    /// The one that leads.
    pub fn kill_operator(&self) -> Result<()> {
        let lease = || self.kubectl.within("berth-system").get("lease berth-operator");
        crate::eventually(|| {
            self.kill("berth-system", lease()?["spec"]["holderIdentity"].as_str().unwrap_or_default(), "operator")
        })
    }

    /// With SIGKILL, so that it finishes nothing. The kubelet starts it again.
    pub fn kill(&self, namespace: &str, pod: &str, container: &str) -> Result<()> {
        self.signal(namespace, pod, container, "KILL")
    }

    pub fn signal(&self, namespace: &str, pod: &str, container: &str, signal: &str) -> Result<()> {
        let status = self.kubectl.within(namespace).get(&format!("pod {pod}"))?["status"].take();
        let statuses = ["initContainerStatuses", "containerStatuses"].map(|list| status[list].as_array());
        let found = statuses.into_iter().flatten().flatten().find(|status| status["name"] == container);
        let id = found.and_then(|status| status["containerID"].as_str()?.strip_prefix("containerd://"));
        let id = id.with_context(|| format!("{container} of {pod} does not run"))?;
        self.bare_berth("sandbox exec management -- ctr -n k8s.io tasks kill --signal")
            .args([signal, id])
            .run()
            .map(drop)
    }
}
