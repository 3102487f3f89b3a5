//! Makes the container's own cgroup look like the root, so that nested pods stay under the container's limits.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{AccessFlags, access};

pub const ROOT: &str = "/sys/fs/cgroup";
pub const NOT_DELEGATED: &str =
    "a container cannot make cgroups below its own, which takes a runtime with cgroup_writable and SystemdCgroup";

pub fn enter(is_confined: bool) -> anyhow::Result<()> {
    let root = Path::new(ROOT);
    let unified = is_unified(root);
    unshare(CloneFlags::CLONE_NEWCGROUP).context("cannot enter a cgroup namespace")?;
    // A mount keeps the view of the namespace in which it was made.
    while umount2(root, MntFlags::MNT_DETACH).is_ok() {}
    if unified { mount_new("cgroup2", root, "") } else { mount_hierarchies(root) }?;
    let own = if unified { root.into() } else { root.join("memory") };
    ensure!(!is_confined || access(&own, AccessFlags::W_OK).is_ok(), NOT_DELEGATED);
    if unified { delegate(root) } else { Ok(()) }
}

/// Moves a confined worker two cgroups down, and limits the upper one. No mount shows that one any more, so not even the
/// worker's root can lift its limits.
pub fn limit_processes_and_cgroups(most: u32) -> anyhow::Result<()> {
    let (root, unified) = (Path::new(ROOT), is_unified(Path::new(ROOT)));
    let limited = if unified { root.join("limited") } else { root.join("pids/limited") };
    let set = |file: &str, value: u32| {
        fs::write(limited.join(file), value.to_string()).with_context(|| format!("cannot set the cgroup's {file}"))
    };
    fs::create_dir_all(limited.join("node")).context("cannot make a cgroup")?;
    set("pids.max", most)?;
    if unified {
        set("cgroup.max.descendants", most)?;
        hand_controllers_down(&limited)?;
    }
    set("node/cgroup.procs", std::process::id())?;
    enter(true)
}

pub fn is_unified(root: &Path) -> bool {
    root.join("cgroup.controllers").exists()
}

/// A cgroup that is gone has none.
pub fn children(group: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

/// Under cgroup v1 a frozen process does not die until it is thawed.
pub fn thaw_all() {
    fn thaw(group: &Path) {
        for inner in children(group) {
            // It fails only for a cgroup that is gone.
            let _ = fs::write(inner.join("freezer.state"), "THAWED");
            thaw(&inner);
        }
    }
    thaw(&Path::new(ROOT).join("freezer"));
}

fn delegate(root: &Path) -> anyhow::Result<()> {
    // Otherwise one process that is killed for the container's memory takes the whole node along. Not always allowed.
    let _ = fs::write(root.join("memory.oom.group"), "0");
    // A group can hand its controllers down only while it has no process of its own.
    let leaf = root.join("init");
    fs::create_dir_all(&leaf).context("cannot make a cgroup")?;
    for process in fs::read_to_string(root.join("cgroup.procs"))?.lines() {
        // It may have exited. If it stays, the next step says so.
        let _ = fs::write(leaf.join("cgroup.procs"), process);
    }
    hand_controllers_down(root)
}

fn hand_controllers_down(group: &Path) -> anyhow::Result<()> {
    for controller in fs::read_to_string(group.join("cgroup.controllers"))?.split_whitespace() {
        fs::write(group.join("cgroup.subtree_control"), format!("+{controller}"))
            .with_context(|| format!("cannot delegate the {controller} controller"))?;
    }
    Ok(())
}

fn mount_hierarchies(root: &Path) -> anyhow::Result<()> {
    mount_new("tmpfs", root, "mode=755")?;
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    for controllers in memberships.lines().filter_map(|line| line.split(':').nth(1)).filter(|list| !list.is_empty()) {
        let (directory, options) = match controllers.strip_prefix("name=") {
            Some(name) => (name, format!("none,{controllers}")),
            None => (controllers, controllers.to_owned()),
        };
        fs::create_dir(root.join(directory))?;
        mount_new("cgroup", &root.join(directory), &options)?;
        for alias in directory.split(',').filter(|alias| *alias != directory) {
            symlink(directory, root.join(alias))?;
        }
    }
    Ok(())
}

fn mount_new(kind: &str, at: &Path, options: &str) -> anyhow::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some(kind), at, Some(kind), flags, Some(options)).with_context(|| format!("cannot mount {}", at.display()))
}
