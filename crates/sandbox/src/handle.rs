//! The sandbox as the command line and tests see it.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::addresses::{DOMAIN, FIRST_MACHINE, GATEWAY_DOMAIN, GATEWAY_PORT};
use crate::paths::{self, Paths};
use crate::state::State;
use crate::{
    COREDNS_TAG, ETCD_TAG, MachineName, NAME_VARIABLE, Source, Task, UpOptions, Version, files, images, names, task,
};

/// How to use a running sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// For the management cluster. Only the user who started the sandbox can read it.
    pub kubeconfig: PathBuf,
    /// Holds `kubectl` and nothing else.
    pub kubectl_directory: PathBuf,
    /// The gateway, from this computer.
    pub gateway: SocketAddr,
    /// The gateway, from machines and pods.
    pub gateway_for_machines: SocketAddr,
    /// The ingress controller's ports on this computer's loopback address, for HTTP and for HTTPS, if there is one.
    pub ingress_ports: Option<[u16; 2]>,
    /// In the lab, every name below this one resolves to the gateway.
    pub wildcard_domain: String,
    /// The registry's name in the lab, which stands in for upstream's.
    pub registry: String,
    /// The registry, from this computer.
    pub registry_address: SocketAddr,
    /// In the lab, the URL that stands in for upstream's releases.
    pub releases: String,
    /// The whole reference of this executable's image.
    pub berth_image: String,
    /// Its tag. The node image is `berth-node:VERSION-TAG`.
    pub berth_tag: String,
    /// The releases of Kubernetes that it has images and programs for.
    pub versions: Vec<Version>,
    /// What its tenants get that name none.
    pub default_version: Version,
    pub etcd_tag: String,
    pub coredns_tag: String,
    pub uplink: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::struct_excessive_bools, reason = "independent facts, as scripts read them")]
pub struct Status {
    pub name: String,
    /// Whether it has disks, running or not.
    pub exists: bool,
    pub running: bool,
    pub uplink: bool,
    pub ipv6: bool,
    /// On this computer, like the next two.
    pub api: Option<SocketAddr>,
    pub gateway: Option<SocketAddr>,
    pub registry: Option<SocketAddr>,
    pub machines: Vec<MachineStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineStatus {
    pub name: MachineName,
    pub running: bool,
    /// What was installed when it was added.
    pub version: Version,
    pub nat: bool,
    /// IPv4 first.
    pub addresses: Vec<IpAddr>,
}

/// One sandbox, which may not exist yet.
///
/// Methods that change it block while a root process does the work, with progress and errors on stderr. They are safe
/// to call from many processes at once, and from within an async runtime.
#[derive(Clone, Debug)]
pub struct Sandbox {
    paths: Paths,
    executable: PathBuf,
}

impl Sandbox {
    /// The one that [`NAME_VARIABLE`] names, or the default one.
    pub fn locate() -> Result<Self> {
        match std::env::var_os(NAME_VARIABLE).filter(|name| !name.is_empty()) {
            Some(name) => Self::named(&name.to_string_lossy()).with_context(|| format!("{NAME_VARIABLE} is wrong")),
            None => Self::named(paths::DEFAULT_NAME),
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        names::check_label("sandbox", name)?;
        let executable = std::env::current_exe().context("cannot find Berth's own executable")?;
        Ok(Self { paths: Paths::new(name), executable })
    }

    /// For callers that are not `berth`, such as tests: the `berth` that does the work and whose images are pushed.
    pub fn with_executable(self, executable: impl Into<PathBuf>) -> Self {
        Self { executable: executable.into(), ..self }
    }

    pub fn name(&self) -> &str {
        &self.paths.name
    }

    /// Starts the sandbox if need be. If it is up and has this executable's images, this only reads a few small files.
    pub fn ensure_up(&self) -> Result<Access> {
        self.access()?.map_or_else(|| self.up(UpOptions::default()), Ok)
    }

    /// Starts whatever is not running, and checks that the management cluster works.
    pub fn up(&self, options: UpOptions) -> Result<Access> {
        let (task, versions) = (Task::Up(options), paths::cached_versions());
        self.delegate(&task)?;
        // Another sandbox may have added one to the cache meanwhile.
        if versions != paths::cached_versions() && self.access()?.is_none() {
            self.delegate(&task)?;
        }
        self.access()?.context("the sandbox stopped, or Berth's executable changed, just as it came up; try again")
    }

    /// `None` unless the sandbox is up, open to this user, and has this executable's images.
    pub fn access(&self) -> Result<Option<Access>> {
        let Some(state) = State::load(&self.paths)? else { return Ok(None) };
        Ok(state.tag_of(&self.executable)?.and_then(|tag| self.access_to(&state, tag, paths::cached_versions())))
    }

    /// The same for the executable whose images were pushed last, which may be an earlier build than this one.
    pub fn last_access(&self) -> Result<Option<Access>> {
        let Some(state) = State::load(&self.paths)? else { return Ok(None) };
        Ok(state.builds.last().and_then(|build| {
            let versions = if build.versions.is_empty() { paths::cached_versions() } else { build.versions.clone() };
            self.access_to(&state, &build.tag, versions)
        }))
    }

    fn access_to(&self, state: &State, tag: &str, versions: Vec<Version>) -> Option<Access> {
        let usable = self.is_running() && std::fs::File::open(self.paths.kubeconfig()).is_ok();
        usable.then(|| Access {
            kubeconfig: self.paths.kubeconfig(),
            kubectl_directory: self.paths.tools(),
            gateway: loopback(state.ports.gateway),
            gateway_for_machines: (FIRST_MACHINE, GATEWAY_PORT).into(),
            ingress_ports: state.ports.ingress,
            wildcard_domain: GATEWAY_DOMAIN.into(),
            registry: DOMAIN.into(),
            registry_address: loopback(state.ports.registry),
            releases: format!("http://{DOMAIN}:{}", crate::addresses::RELEASES_PORT),
            berth_image: format!("{DOMAIN}/{}", images::berth_name(tag)),
            berth_tag: tag.into(),
            versions,
            default_version: Version::default(),
            etcd_tag: ETCD_TAG.into(),
            coredns_tag: COREDNS_TAG.into(),
            uplink: state.uplink,
        })
    }

    fn is_running(&self) -> bool {
        self.paths.ready().exists()
            && files::is_held(&self.paths.daemon_alive())
            && files::is_held(&self.paths.machine_alive(&MachineName::first()))
    }

    pub fn status(&self) -> Result<Status> {
        let name = self.name().to_owned();
        let Some(state) = State::load(&self.paths)? else { return Ok(Status { name, ..Status::default() }) };
        let machines = state.machines.iter().map(|(name, machine)| MachineStatus {
            name: name.clone(),
            running: files::is_held(&self.paths.machine_alive(name)),
            version: machine.version,
            nat: machine.nat,
            addresses: machine.addresses(state.ipv6),
        });
        Ok(Status {
            name,
            exists: true,
            running: self.is_running(),
            uplink: state.uplink,
            ipv6: state.ipv6,
            api: Some(loopback(state.ports.api)),
            gateway: Some(loopback(state.ports.gateway)),
            registry: Some(loopback(state.ports.registry)),
            machines: machines.collect(),
        })
    }

    /// The path of the management cluster's kubeconfig. Starts nothing.
    pub fn kubeconfig(&self) -> Result<PathBuf> {
        let path = self.paths.kubeconfig();
        ensure!(path.exists(), "there is no sandbox; start one with `berth sandbox up`");
        Ok(path)
    }

    /// Removes the sandbox and all that is in it. With `purge`, the download cache too.
    pub fn down(&self, purge: bool) -> Result<()> {
        self.delegate(&Task::Down { purge })
    }

    /// Fills the download cache, after which nothing needs a network. Needs root only if something is missing.
    ///
    /// A sandbox that runs gets the images of a further `release` at once.
    pub fn prepare(&self, release: Option<(Version, Source)>) -> Result<()> {
        if let Some((version, source)) = &release {
            let place = paths::kubernetes(*version);
            anyhow::ensure!(
                matches!(source, Source::Usual) || !(place.exists() || Version::PACKAGED.contains(version)),
                "the sandbox has its own Kubernetes {version}, in {}, and takes no second one",
                place.display()
            );
        }
        let release = release.filter(|(version, _)| !paths::kubernetes(*version).exists());
        let is_news = release.is_some();
        if is_news || !images::parts_are_cached() {
            self.delegate(&Task::Prepare(release))?;
        }
        if is_news && self.is_running() { self.ensure_up().map(drop) } else { Ok(()) }
    }

    /// Adds and boots a machine that is ready for `kubeadm join`.
    pub fn add_machine(&self, name: &MachineName, version: Version, nat: bool) -> Result<()> {
        self.delegate(&Task::Add { name: name.clone(), version, nat })
    }

    /// Cuts the power. The disk stays.
    pub fn halt_machine(&self, name: &MachineName) -> Result<()> {
        self.delegate(&Task::Halt(name.clone()))
    }

    pub fn boot_machine(&self, name: &MachineName) -> Result<()> {
        self.delegate(&Task::Boot(name.clone()))
    }

    pub fn remove_machine(&self, name: &MachineName) -> Result<()> {
        self.delegate(&Task::Remove(name.clone()))
    }

    /// A command that runs `words` as root in a machine.
    pub fn command(
        &self,
        machine: &MachineName,
        words: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Command> {
        State::require(&self.paths)?.machine(machine)?;
        let mut command = task::as_root(&self.executable, self.name(), &format!("enter machine {machine}"))?;
        command.args(["sandbox", "exec", machine.as_str(), "--"]).args(words);
        Ok(command)
    }

    /// Pushes an image to the sandbox's registry as `name` (`REPOSITORY:TAG`), and returns its reference in the lab.
    ///
    /// It holds `files`, each a source and its path in the image, on top of busybox and the C library.
    pub async fn push_files(&self, name: &str, files: &[(PathBuf, PathBuf)], entrypoint: &[String]) -> Result<String> {
        self.push(name, &images::of_files(files, entrypoint)?).await
    }

    /// The same for any image.
    pub async fn push(&self, name: &str, image: &berth_image::Image) -> Result<String> {
        ensure!(self.is_running(), "the sandbox is not running; start it with `berth sandbox up`");
        let owned = std::fs::File::open(self.paths.kubeconfig());
        owned.context("the sandbox is another user's; `berth sandbox up` makes it yours")?;
        let mut registry = images::sandbox_registry(State::require(&self.paths)?.ports.registry)?;
        registry.push(name, image).await?;
        Ok(format!("{DOMAIN}/{name}"))
    }

    fn delegate(&self, task: &Task) -> Result<()> {
        let purpose = task.purpose();
        let mut command = task::as_root(&self.executable, self.name(), &purpose)?;
        // The caller's stdout is for data, and its stdin may be meant for a later command.
        command.args(task.arguments()?).stdin(Stdio::null()).stdout(std::io::stderr());
        let status = command.status().with_context(|| format!("cannot run {}", self.executable.display()))?;
        ensure!(status.success(), "could not {purpose} ({status})");
        Ok(())
    }

    /// The body of `berth sandbox task`. Call it before any thread is started.
    pub fn perform(&self, task: Task) -> Result<()> {
        task::check_platform()?;
        ensure!(task::is_root(), "Berth needs root to {}", task.purpose());
        #[cfg(target_os = "linux")]
        crate::linux::perform(&self.paths, task)?;
        Ok(())
    }

    /// The body of `berth sandbox exec`, which moves this process into the machine. Call it before any thread is started.
    pub fn exec(&self, machine: &MachineName, words: &[OsString]) -> Result<ExitCode> {
        #[cfg(target_os = "linux")]
        if task::is_root() {
            return crate::linux::exec(&self.paths, machine, words);
        }
        let error = std::os::unix::process::CommandExt::exec(&mut self.command(machine, words)?);
        Err(error).context("cannot run sudo")
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
