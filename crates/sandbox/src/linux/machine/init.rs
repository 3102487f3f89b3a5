//! A machine's first process: builds its view of the world, then becomes systemd.
//!
//! Every mount here is in the machine's own namespace, and so goes when its last process does.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, SFlag, mknod};
use nix::unistd::{chdir, pivot_root, sethostname};

use super::disk;
use crate::linux::cgroup;
use crate::paths::{self, Paths};
use crate::state::{Machine, State};
use crate::{MachineName, files};

/// Settings of the whole computer that the kubelet insists on, and the values that it wants to find.
const PRETENDED: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];
/// What the management cluster's nodes report.
const LEAST_PROCESSORS: usize = 32;
const DEVICES: [&str; 9] = ["full", "fuse", "kmsg", "net/tun", "null", "random", "tty", "urandom", "zero"];

pub fn run(paths: &Paths, name: &MachineName) -> Result<()> {
    // A machine whose supervisor is gone counts as off, so it must be.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let state = State::require(paths)?;
    super::system_group(paths, name).join()?;
    unshare(
        CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWCGROUP,
    )
    .context("cannot make the machine's namespaces")?;
    change("/", MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    sethostname(name.as_str())?;

    // From here on, relative paths are the machine's and absolute ones the computer's.
    mount_disk(paths, name, state.machine(name)?)?;
    mount("tmpfs", "run", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "mode=755")?;
    if state.is_management_node(name) {
        mount_unmasked()?;
    }
    mount_proc()?;
    mount("sysfs", "sys", MsFlags::MS_RDONLY, "")?;
    if state.is_management_node(name) {
        overstate_processors()?;
    }
    let v2 = cgroup::is_v2();
    mount_cgroups(v2)?;
    mount_devices()?;

    pivot_root(".", ".").context("cannot change to the machine's root")?;
    umount2(".", MntFlags::MNT_DETACH).context("cannot let go of the computer's root")?;
    chdir("/")?;
    change("/", MsFlags::MS_REC | MsFlags::MS_SHARED)?;

    let mut systemd = Command::new("/usr/lib/systemd/systemd");
    systemd.env_clear().env("container", "berth");
    if !v2 {
        // In a container, systemd takes its arguments for the kernel's command line.
        systemd.args(["systemd.unified_cgroup_hierarchy=0", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"]);
    }
    Err(systemd.exec()).context("cannot start systemd")
}

/// Leaves the machine's root as the working directory.
fn mount_disk(paths: &Paths, name: &MachineName, machine: &Machine) -> Result<()> {
    let (disk, root) = (disk::directory(paths, name), paths.machine(name).join("root"));
    files::directory(&root)?;
    let options = format!(
        "lowerdir={}:{}:{},upperdir={disk}/upper,workdir={disk}/work,index=off",
        paths::kubernetes(machine.version).display(),
        paths::containerd().display(),
        paths::cached(&machine.system).display(),
        disk = disk.display(),
    );
    mount("overlay", &root, MsFlags::empty(), &options).with_context(|| {
        format!("{} must be on a file system that can hold an overlay, such as ext4, XFS or Btrfs", paths::STATE_ROOT)
    })?;
    chdir(&root)?;
    bind(disk.join("data"), "var/lib")
}

/// The kernel lets a user namespace mount proc and sysfs only where one of each is mounted with nothing hidden.
fn mount_unmasked() -> Result<()> {
    let place = Path::new("run/unmasked");
    files::directory_with_mode(place, 0o700)?;
    ["proc", "sysfs"].into_iter().try_for_each(|kind| {
        files::directory(place.join(kind))?;
        mount(kind, place.join(kind), MsFlags::empty(), "")
    })
}

/// Of the kernel's settings, a machine may change only those of its own network.
fn mount_proc() -> Result<()> {
    mount("proc", "proc", MsFlags::empty(), "")?;
    bind("proc/sys", "proc/sys")?;
    bind("proc/sys/net", "proc/sys/net")?;
    change("proc/sys", MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY)?;

    let boot = files::read("/proc/sys/kernel/random/uuid")?;
    files::directory("run/sandbox")?;
    for (setting, value) in PRETENDED.into_iter().chain([("kernel/random/boot_id", boot.trim())]) {
        let (real, stand_in) =
            (Path::new("proc/sys").join(setting), Path::new("run/sandbox").join(setting.replace('/', ".")));
        if real.exists() {
            files::write(&stand_in, format!("{value}\n"))?;
            bind(stand_in, real)?;
        }
    }
    Ok(())
}

/// Pods ask for far more CPU than they use while idle, so a small computer would have room for a tenant or two.
///
/// The kubelet has no setting for that, but it adds up the processors of each NUMA node, so it is shown one many times.
fn overstate_processors() -> Result<()> {
    let (nodes, stand_in) = (Path::new("sys/devices/system/node"), Path::new("run/sandbox/nodes"));
    if !nodes.join("node0").exists() || nodes.join("node1").exists() {
        return Ok(());
    }
    let is_processor = |name: &&String| name.strip_prefix("cpu").is_some_and(|number| number.parse::<u32>().is_ok());
    let processors = files::list(&nodes.join("node0"))?.iter().filter(is_processor).count();
    files::directory(stand_in.join("node0"))?;
    bind(nodes.join("node0"), stand_in.join("node0"))?;
    for copy in 1..LEAST_PROCESSORS.div_ceil(processors.max(1)) {
        files::symlink(&stand_in.join(format!("node{copy}")), "node0")?;
    }
    bind(stand_in, nodes)
}

fn mount_cgroups(v2: bool) -> Result<()> {
    let root = Path::new(cgroup::ROOT.trim_start_matches('/'));
    if v2 {
        return mount("cgroup2", root, MsFlags::empty(), "");
    }
    mount("tmpfs", root, MsFlags::empty(), "mode=755")?;
    for hierarchy in cgroup::v1_hierarchies()? {
        let directory = root.join(&hierarchy.directory);
        files::directory(&directory)?;
        mount("cgroup", directory, MsFlags::empty(), &hierarchy.options)?;
        for controller in hierarchy.directory.split(',').filter(|it| *it != hierarchy.directory) {
            files::symlink(&root.join(controller), &hierarchy.directory)?;
        }
    }
    Ok(())
}

/// No disk and no terminal of the computer is among them.
fn mount_devices() -> Result<()> {
    mount("tmpfs", "dev", MsFlags::MS_NOSUID, "mode=755")?;
    files::directory("dev/net")?;
    files::directory("dev/pts")?;
    for name in DEVICES {
        let Ok(original) = Path::new("/dev").join(name).metadata() else { continue };
        let path = Path::new("dev").join(name);
        mknod(&path, SFlag::S_IFCHR, Mode::empty(), original.rdev())
            .with_context(|| format!("cannot make /dev/{name}"))?;
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(original.mode() & 0o666))?;
    }
    mount("devpts", "dev/pts", MsFlags::MS_NOSUID, "newinstance,ptmxmode=666,mode=620,gid=5")?;
    files::symlink(Path::new("dev/ptmx"), "pts/ptmx")
}

fn mount(kind: &str, target: impl AsRef<Path>, flags: MsFlags, options: &str) -> Result<()> {
    let target = target.as_ref();
    nix::mount::mount(Some(kind), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {kind} on the machine's {}", target.display()))
}

fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let target = target.as_ref();
    nix::mount::mount(Some(source.as_ref()), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("cannot mount over the machine's {}", target.display()))
}

fn change(target: &str, flags: MsFlags) -> Result<()> {
    nix::mount::mount(None::<&str>, target, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("cannot change the mount at {target}"))
}
