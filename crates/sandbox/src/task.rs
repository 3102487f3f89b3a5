//! The work that needs root, and how a process that may lack it gets it done.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{MachineName, NAME_VARIABLE, Version};

/// What downloads need to know, and sudo would drop.
const PASSED_ON: [&str; 12] = [
    NAME_VARIABLE,
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NO_COLOR",
];

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct UpOptions {
    /// Whether machines can reach the world. Unchanged when unset; off in a new sandbox.
    pub uplink: Option<bool>,
    /// Adds an ingress controller, which then stays.
    #[serde(default)]
    pub ingress: bool,
    /// Of the management cluster, when it is first made.
    pub version: Option<Version>,
    /// Of the management cluster, likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u8>,
}

/// Where the programs of a release of Kubernetes come from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Source {
    /// The pinned packages where there are any, and else upstream's release files.
    #[default]
    Usual,
    /// A URL below which they are laid out as upstream's.
    Releases(String),
    /// Directories that hold the programs, one for each architecture.
    Folders(Vec<PathBuf>),
}

/// The argument of the hidden command `berth sandbox task`, which passes it to [`crate::Sandbox::perform`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    /// With a further release of Kubernetes.
    Prepare(Option<(Version, Source)>),
    Up(UpOptions),
    Down {
        purge: bool,
    },
    Add {
        name: MachineName,
        version: Version,
        nat: bool,
    },
    Halt(MachineName),
    Boot(MachineName),
    Remove(MachineName),
    /// Serves DNS, the registry, the loopback ports, volumes and the uplink.
    Daemon,
    /// Powers a machine, and starts it again when it reboots.
    Keep(MachineName),
    /// The first process of a machine, which becomes its systemd.
    Init(MachineName),
}

impl Task {
    pub(crate) fn arguments(&self) -> Result<[String; 3]> {
        Ok(["sandbox".into(), "task".into(), serde_json::to_string(self)?])
    }

    /// Completes "Berth needs root to ..." and "could not ...".
    pub(crate) fn purpose(&self) -> String {
        match self {
            Self::Prepare(_) => "unpack a Debian system and Kubernetes into the sandbox's cache".into(),
            Self::Up(_) | Self::Daemon => "set up the sandbox's namespaces, cgroups and cluster".into(),
            Self::Down { .. } => "remove the sandbox".into(),
            Self::Add { name, .. } => format!("add machine {name}"),
            Self::Halt(name) => format!("halt machine {name}"),
            Self::Boot(name) | Self::Keep(name) | Self::Init(name) => format!("boot machine {name}"),
            Self::Remove(name) => format!("remove machine {name}"),
        }
    }
}

impl std::str::FromStr for Task {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json)
    }
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn check_platform() -> Result<()> {
    use std::env::consts::{ARCH, OS};
    ensure!((OS, ARCH) == ("linux", "x86_64"), "the sandbox needs Linux on x86_64, and this is {OS} on {ARCH}");
    Ok(())
}

/// A command that runs `program` as root in sandbox `name`. Says why if that takes sudo.
pub fn as_root(program: &Path, name: &str, purpose: &str) -> Result<Command> {
    check_platform()?;
    let mut command = Command::new(program);
    if !is_root() {
        let path = std::env::var_os("PATH").unwrap_or_default();
        ensure!(
            std::env::split_paths(&path).any(|directory| directory.join("sudo").exists()),
            "Berth needs root to {purpose}, and sudo is not installed; run this command as root"
        );
        let _ = writeln!(std::io::stderr(), "Berth needs root to {purpose}, so it runs itself through sudo.");
        // By name only: a proxy's URL may hold a password, which must not show among the arguments.
        let set = PASSED_ON.into_iter().filter(|it| *it == NAME_VARIABLE || std::env::var_os(it).is_some());
        command = Command::new("sudo");
        command.arg(format!("--preserve-env={}", set.collect::<Vec<_>>().join(","))).arg("--").arg(program);
    }
    command.env(NAME_VARIABLE, name);
    Ok(command)
}
