//! The virtual machine's disk: a Debian system, which is kept between runs, and today's Berth.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::programs::{as_root, run};

const SYSTEM: &str = "/var/cache/berth-vm/system";
const DRAFT: &str = "/var/cache/berth-vm/draft";
pub const IMAGE: &str = "/var/cache/berth-vm/disk.img";
const SANDBOX_CACHE: &str = "/var/cache/berth-sandbox";
/// In the machine, like the next.
pub const BERTH: &str = "/usr/local/bin/berth";
pub const XTASK: &str = "/usr/local/bin/xtask";

pub fn in_system(path: &str) -> PathBuf {
    Path::new(SYSTEM).join(path.trim_start_matches('/'))
}

pub fn build(berth: &Path) -> Result<()> {
    if !Path::new(SYSTEM).exists() {
        install_debian()?;
    }
    remove()?;
    run(as_root("cp").args(["--archive", "--link", SANDBOX_CACHE]).arg(in_system(SANDBOX_CACHE)))?;
    run(as_root("install").arg(berth).arg(in_system(BERTH)))?;
    run(as_root("install").arg(std::env::current_exe()?).arg(in_system(XTASK)))?;
    run(as_root("mke2fs").args(["-q", "-t", "ext4", "-d", SYSTEM, IMAGE, "24G"]))
}

/// All but the Debian system.
pub fn remove() -> Result<()> {
    run(as_root("rm").args(["--recursive", "--force", IMAGE]).args([SANDBOX_CACHE, BERTH, XTASK].map(in_system)))
}

fn install_debian() -> Result<()> {
    run(as_root("rm").args(["--recursive", "--force", "--one-file-system", DRAFT]))?;
    run(as_root("mkdir").args(["--parents", DRAFT]))?;
    // In a mount namespace, so that the mounts of an interrupted run go with it.
    let mut mmdebstrap = as_root("unshare");
    mmdebstrap.args(["--mount", "mmdebstrap", "--quiet", "--mode=root", "--variant=apt", "--architectures=amd64"]);
    run(mmdebstrap.args(["--include=linux-image-amd64,systemd-sysv,udev,dbus,ca-certificates", "trixie", DRAFT]))?;
    run(as_root("mv").args([DRAFT, SYSTEM]))
}
