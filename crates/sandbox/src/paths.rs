//! Where a sandbox keeps things. Only root may write to any of these places or their parents.

use std::path::{Path, PathBuf};

use crate::{MachineName, Version};

pub const STATE_ROOT: &str = "/var/lib/berth-sandbox";
pub const RUN_ROOT: &str = "/run/berth-sandbox";
/// Shared by all sandboxes. An entry appears by a rename, so one that exists is whole.
pub const CACHE: &str = "/var/cache/berth-sandbox";
pub const DEFAULT_NAME: &str = "default";

/// Raise the number whenever the packages in the root file system change.
pub const SYSTEM: &str = "debian-trixie-1";

/// A machine's root file system, or the lower layer of one.
pub fn cached(entry: &str) -> PathBuf {
    Path::new(CACHE).join(entry)
}

/// A layer for machines: the programs of one release, in `usr/bin`.
pub fn kubernetes(version: Version) -> PathBuf {
    cached(&format!("kubernetes-{version}"))
}

/// The releases that are in the cache, from the oldest.
pub fn cached_versions() -> Vec<Version> {
    let entries = crate::files::list(Path::new(CACHE)).unwrap_or_default();
    let mut versions: Vec<_> = entries.iter().filter_map(|it| it.strip_prefix("kubernetes-")?.parse().ok()).collect();
    versions.sort();
    versions
}

/// A layer for machines: containerd 2 in `usr/bin`, and in `usr/sbin` a runc that can start pods in user namespaces.
pub fn containerd() -> PathBuf {
    cached("containerd-2-runc")
}

/// The Debian system that machines are laid over.
pub fn system() -> PathBuf {
    cached(SYSTEM)
}

/// Holds `usr/bin/coredns`.
pub fn coredns() -> PathBuf {
    cached(&format!("coredns-{}", crate::COREDNS_TAG))
}

/// Holds `usr/bin/helm`.
pub fn helm() -> PathBuf {
    cached(&format!("helm-{}", crate::HELM_TAG))
}

#[derive(Clone, Debug)]
pub struct Paths {
    pub name: String,
    /// Outlasts a reboot.
    pub state: PathBuf,
    /// Does not.
    pub run: PathBuf,
}

impl Paths {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), state: Path::new(STATE_ROOT).join(name), run: Path::new(RUN_ROOT).join(name) }
    }

    pub fn record(&self) -> PathBuf {
        self.state.join("sandbox.json")
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.state.join("kubeconfig")
    }

    /// Holds kubectl and nothing else.
    pub fn tools(&self) -> PathBuf {
        self.state.join("bin")
    }

    /// Closed to other users.
    pub fn private(&self) -> PathBuf {
        self.state.join("private")
    }

    pub fn machine(&self, name: &MachineName) -> PathBuf {
        self.private().join("machines").join(name.as_str())
    }

    pub fn registry(&self) -> PathBuf {
        self.private().join("registry")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.private().join("daemon.log")
    }

    /// Locked for as long as the daemon serves.
    pub fn daemon_alive(&self) -> PathBuf {
        self.run.join("daemon.alive")
    }

    /// Locked for as long as the machine has power.
    pub fn machine_alive(&self, name: &MachineName) -> PathBuf {
        self.run.join(format!("machine-{name}.alive"))
    }

    /// The process id of the machine's systemd.
    pub fn machine_init(&self, name: &MachineName) -> PathBuf {
        self.run.join(format!("machine-{name}.pid"))
    }

    /// Exists once `up` has seen the management cluster work since its machine was powered on.
    pub fn ready(&self) -> PathBuf {
        self.run.join("ready")
    }
}
