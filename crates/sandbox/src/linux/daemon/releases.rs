//! Serves kubeadm, kubectl and the kubelet in the layout of upstream's releases.

use std::process::Command;

use anyhow::Result;

use crate::addresses::{RELEASES_PORT, SWITCH};
use crate::paths::{self, Paths};
use crate::{Version, files, system};

pub fn server(paths: &Paths) -> Result<Command> {
    let root = paths.private().join("releases");
    for version in Version::ALL {
        let directory = root.join(version.as_str()).join("bin/linux/amd64");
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
    let mut command = system::command("/usr/bin/busybox");
    command.args(["httpd", "-f", "-p", &format!("{SWITCH}:{RELEASES_PORT}"), "-h"]).arg(root);
    Ok(command)
}
