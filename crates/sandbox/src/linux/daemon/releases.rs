//! Serves kubeadm, kubectl and the kubelet in the layout of upstream's releases.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::addresses::RELEASES_PORT;
use crate::paths::{self, Paths};
use crate::{files, system};

fn root(paths: &Paths) -> PathBuf {
    paths.private().join("releases")
}

/// Those of every release in the cache.
pub fn publish(paths: &Paths) -> Result<()> {
    for version in paths::cached_versions() {
        let directory = root(paths).join(version.to_string()).join("bin/linux/amd64");
        files::directory(&directory)?;
        for name in ["kubeadm", "kubectl", "kubelet"] {
            let (source, sum) =
                (paths::kubernetes(version).join("usr/bin").join(name), directory.join(format!("{name}.sha256")));
            if !sum.exists() {
                files::symlink(&directory.join(name), &source)?;
                files::write(&sum, berth_image::sha256(&std::fs::read(source)?))?;
            }
        }
    }
    Ok(())
}

pub fn server(paths: &Paths) -> Command {
    let mut command = system::command("/usr/bin/busybox");
    command.args(["httpd", "-f", "-p", &RELEASES_PORT.to_string(), "-h"]).arg(root(paths));
    command
}
