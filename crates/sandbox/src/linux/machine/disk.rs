//! A machine's disk.
//!
//! ```text
//! disk/upper   what the machine has written, laid over Kubernetes' programs, containerd and the Debian system in the cache
//! disk/work    the overlay's scratch space
//! disk/data    its /var/lib, a plain directory, because containerd's overlays cannot sit on another
//! ```

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::settings;
use crate::linux::process;
use crate::paths::{self, Paths};
use crate::state::State;
use crate::{MachineName, files, system};

pub fn directory(paths: &Paths, name: &MachineName) -> PathBuf {
    paths.machine(name).join("disk")
}

pub fn exists(paths: &Paths, name: &MachineName) -> bool {
    directory(paths, name).exists()
}

/// Where the computer finds a file that the machine has written at the absolute `path`.
pub fn written_file(paths: &Paths, name: &MachineName, path: &str) -> PathBuf {
    match path.strip_prefix("/var/lib/") {
        Some(rest) => directory(paths, name).join("data").join(rest),
        None => directory(paths, name).join("upper").join(path.trim_start_matches('/')),
    }
}

pub fn create(paths: &Paths, state: &State, name: &MachineName) -> Result<()> {
    let draft = paths.machine(name).join("draft");
    files::remove(&draft)?;
    files::directory(draft.join("work"))?;
    let mut copy = system::command("/usr/bin/cp");
    copy.arg("--archive").arg(paths::cached(&state.machine(name)?.system).join("var/lib")).arg(draft.join("data"));
    process::run("cp", &mut copy, "", process::SHORT)?;

    let place = |path: &str| {
        let path = draft.join("upper").join(path.trim_start_matches('/'));
        files::directory(path.parent().unwrap_or(&draft)).map(|()| path)
    };
    let identity = files::read("/proc/sys/kernel/random/uuid")?.replace('-', "");
    for (path, content) in settings::files(state, name, identity)? {
        let mode = if path == settings::DELEGATING_RUNC { 0o755 } else { 0o644 };
        files::replace(&place(&path)?, content.as_bytes(), mode)?;
    }
    for (path, target) in settings::links() {
        files::symlink(&place(&path)?, target)?;
    }
    for path in ["/etc/cni/net.d", "/etc/kubernetes/manifests"] {
        files::directory(place(path)?)?;
    }
    // kubeadm checks the kernel's build settings, which most distributions keep here.
    let kernel_settings = format!("/boot/config-{}", files::read("/proc/sys/kernel/osrelease")?.trim());
    if Path::new(&kernel_settings).exists() {
        files::write(place(&kernel_settings)?, files::read(&kernel_settings)?)?;
    }
    std::fs::rename(&draft, directory(paths, name)).with_context(|| format!("cannot make the disk of machine {name}"))
}

pub fn remove(paths: &Paths, name: &MachineName) -> Result<()> {
    if exists(paths, name) {
        // Half a disk must never be booted.
        let draft = paths.machine(name).join("draft");
        files::remove(&draft)?;
        std::fs::rename(directory(paths, name), draft).with_context(|| format!("cannot remove machine {name}"))?;
    }
    files::remove(&paths.machine(name))
}
