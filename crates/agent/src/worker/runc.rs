//! What a confined worker's containerd calls for runc.
//!
//! The worker's sysfs is read-only, and the kernel lets a user namespace mount no other that is not. A privileged
//! container asks for a writable one, and would never start.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::files;

/// containerd takes a program with no arguments of its own, so this is a script.
pub const PATH: &str = "/run/berth/runc";

pub fn install() -> Result<()> {
    // Berth may be started through a loader, so its program is all that came before `serve`.
    let own = fs::read_to_string("/proc/self/cmdline").context("cannot read the worker's command line")?;
    let program: Vec<_> = own.split('\0').take_while(|word| *word != "serve").collect();
    files::replace(PATH, &format!("#!/usr/bin/env -S {} runc\n", program.join(" ")))?;
    fs::set_permissions(PATH, fs::Permissions::from_mode(0o755))
        .with_context(|| format!("cannot make {PATH} a program"))
}

/// Returns only with an error.
pub fn run(arguments: &[OsString]) -> Result<()> {
    if let Some(file) = bundle(arguments).map(|it| it.join("config.json")) {
        let failed = || format!("cannot change {}", file.display());
        let mut spec = serde_json::from_slice(&fs::read(&file).with_context(failed)?).with_context(failed)?;
        protect_sysfs(&mut spec);
        fs::write(&file, spec.to_string()).with_context(failed)?;
    }
    Err(Command::new("runc").args(arguments).exec()).context("cannot start runc")
}

/// That of a container which is being created.
fn bundle(arguments: &[OsString]) -> Option<PathBuf> {
    let mut rest = arguments.iter().skip_while(|it| *it != "create").skip_while(|it| *it != "--bundle");
    rest.nth(1).map(|it| Path::new(it).to_owned())
}

fn protect_sysfs(spec: &mut Value) {
    let mounts = spec["mounts"].as_array_mut().into_iter().flatten().filter(|mount| mount["type"] == "sysfs");
    for option in mounts.filter_map(|mount| mount["options"].as_array_mut()).flatten().filter(|it| *it == "rw") {
        *option = "ro".into();
    }
}
