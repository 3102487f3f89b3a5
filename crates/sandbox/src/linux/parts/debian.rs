//! The root file system that all machines share, and the parts of the node image, from Debian's packages. apt checks their signatures.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_image::{Architecture, Program};
use flate2::read::GzDecoder;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::files;
use crate::images::{CNI_DIRECTORY, CONTAINERD_PROGRAMS};
use crate::linux::process::{self, LONG};
use crate::linux::progress::step;
use crate::paths::CACHE;
use crate::system::System;

pub const SUITE: &str = "trixie";
/// The first with containerd 2.
const SUITE_OF_CONTAINERD: &str = "forky";
/// The one that has been tested.
const OLDEST_CONTAINERD: [u32; 3] = [2, 1, 9];
/// A change here needs a new [`crate::paths::SYSTEM`].
const PACKAGES: [&str; 21] = [
    "busybox",
    "ca-certificates",
    "catatonit",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "curl",
    "dbus",
    "docker-registry",
    "etcd-client",
    "etcd-server",
    "iproute2",
    "iptables",
    "mount",
    "netbase",
    "nftables",
    "procps",
    "runc",
    "slirp4netns",
    "systemd",
    "systemd-sysv",
];
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Call it on a thread of its own, which it moves into a new mount namespace.
pub fn bootstrap(root: &Path) -> Result<()> {
    step("Installing Debian for the sandbox's machines", |_| {
        // mmdebstrap mounts /dev and /proc in the new system. If it is killed, those mounts must go with it.
        unshare(CloneFlags::CLONE_NEWNS)
            .and_then(|()| mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>))
            .context("cannot make a mount namespace; is this a container without privileges?")?;
        let mut command = tool("mmdebstrap");
        command.args(["--mode=root", "--variant=apt", "--architectures=amd64", "--aptopt=Acquire::Retries \"3\""]);
        command.arg(format!("--include={}", PACKAGES.join(","))).arg(SUITE).arg(root);
        process::run("mmdebstrap", &mut command, "", LONG).with_context(|| {
            format!("cannot install Debian {SUITE}, which takes a network and a debian-archive-keyring that knows it")
        })?;

        let (packaged, usual) = (root.join("usr/lib/cni"), root.join(CNI_DIRECTORY.trim_start_matches('/')));
        files::directory(&usual)?;
        for plugin in files::list(&packaged)? {
            fs::hard_link(packaged.join(&plugin), usual.join(&plugin)).context("cannot link a CNI plugin")?;
        }
        disarm(&root.join("usr")).context("cannot clear set-user-id bits in the new system")
    })
}

/// Unpacks `packages` and all that they need. None of their scripts runs, so it takes no root and any architecture.
pub fn extract(suite: &str, architecture: Architecture, packages: &str, root: &Path) -> Result<()> {
    extract_with(tool("mmdebstrap"), suite, architecture, packages, root)
}

fn extract_with(
    mut command: Command,
    suite: &str,
    architecture: Architecture,
    packages: &str,
    root: &Path,
) -> Result<()> {
    command.args(["--variant=extract", "--mode=chrootless", "--aptopt=Acquire::Retries \"3\""]);
    command.arg(format!("--architectures={}", architecture.as_str())).arg(format!("--include={packages}"));
    process::run("mmdebstrap", command.arg(suite).arg(root), "", LONG).with_context(|| {
        format!("cannot fetch packages of Debian {suite}, which takes a network, mmdebstrap and a current debian-archive-keyring")
    })
}

/// What to make of a mirror that lags. The index of [`SUITE_OF_CONTAINERD`] expires within a week.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpiredIndex {
    Refused,
    /// For the sandbox, whose cache gets no security updates anyway. The signature is still checked.
    Accepted,
}

/// Puts its programs in `usr/bin` below `root`, and its runc in `usr/sbin`. They run on `system`.
pub fn containerd(system: &System, expired: ExpiredIndex, root: &Path) -> Result<()> {
    let architecture = system.architecture;
    let (unpacked, directory) = (root.join("unpacked"), root.join("usr/bin"));
    files::directory(&directory)?;
    step(&format!("Downloading containerd for {}", architecture.as_str()), |_| {
        let mut command = tool("mmdebstrap");
        command.args((expired == ExpiredIndex::Accepted).then_some("--aptopt=Acquire::Check-Valid-Until \"false\""));
        extract_with(command, SUITE_OF_CONTAINERD, architecture, "containerd", &unpacked)
    })?;
    let found = packaged_version(&unpacked.join("usr/share/doc/containerd/changelog.Debian.gz"))?;
    ensure!(
        found[..] >= OLDEST_CONTAINERD[..] && found[0] == OLDEST_CONTAINERD[0],
        "Debian's mirror has containerd {found:?}, and Berth needs {OLDEST_CONTAINERD:?} or a later one of that major"
    );
    for program in CONTAINERD_PROGRAMS {
        fs::rename(unpacked.join("usr/bin").join(program), directory.join(program))
            .with_context(|| format!("Debian's package has no {program}"))?;
    }
    files::directory(root.join("usr/sbin"))?;
    fs::rename(unpacked.join("usr/sbin/runc"), root.join("usr/sbin/runc")).context("Debian's packages have no runc")?;
    if Program::read("/proc/self/exe".as_ref())?.architecture == architecture {
        process::run("containerd", system.command(&directory.join("containerd")).arg("--version"), "", LONG)
            .with_context(|| format!("the containerd of Debian {SUITE_OF_CONTAINERD} does not run on {SUITE}"))?;
    }
    files::remove(&unpacked)
}

/// Upstream's three numbers, from a first line such as `containerd (2.1.9+ds1-5) unstable`.
fn packaged_version(changelog: &Path) -> Result<Vec<u32>> {
    let mut line = String::new();
    BufReader::new(GzDecoder::new(fs::File::open(changelog)?).take(200)).read_line(&mut line)?;
    Ok(line.split(|it: char| !it.is_ascii_digit()).filter_map(|number| number.parse().ok()).take(3).collect())
}

/// Every user of the computer can read the cache, and it gets no security updates: nothing in it may raise privileges.
fn disarm(directory: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        let mode = metadata.permissions().mode();
        if metadata.is_dir() {
            disarm(&entry.path())?;
        } else if metadata.is_file() && mode & 0o6000 != 0 {
            fs::set_permissions(entry.path(), fs::Permissions::from_mode(mode & 0o777))?;
        }
    }
    Ok(())
}

pub fn install_mmdebstrap() -> Result<()> {
    let installed = |program| std::env::split_paths(PATH).any(|directory| directory.join(program).exists());
    let has_keys = Path::new("/usr/share/keyrings/debian-archive-keyring.gpg").exists();
    if installed("mmdebstrap") && (has_keys || !installed("apt-get")) {
        return Ok(());
    }
    ensure!(
        installed("apt-get") && Path::new("/etc/debian_version").exists(),
        "the sandbox's machines are built by mmdebstrap, which Berth can install only on Debian and its derivatives. \
         Install mmdebstrap, apt and Debian's archive keyring with this system's package manager, \
         or run `berth sandbox prepare` on a Debian computer and copy {CACHE} from there, keeping owners and links"
    );
    step("Installing mmdebstrap and Debian's keyring on this computer", |_| {
        // One broken source of the user's fails the update, though the packages may well be there.
        let update = process::run("apt-get update", tool("apt-get").arg("update"), "", LONG);
        let mut install = tool("apt-get");
        install.args(["install", "--yes", "--no-install-recommends", "--option=DPkg::Lock::Timeout=600"]);
        process::run("apt-get install", install.args(["mmdebstrap", "debian-archive-keyring"]), "", LONG)
            .or_else(|error| update.and(Err(error)))
    })
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", PATH).env("DEBIAN_FRONTEND", "noninteractive").env_remove("TMPDIR").current_dir("/");
    command
}
