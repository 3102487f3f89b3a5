//! The cgroups that hold every process of a sandbox.
//!
//! With cgroup v2 there is one tree. With v1 there is one for each set of controllers, and a group is made in all.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::process;
use crate::files;
use crate::paths::Paths;

pub const ROOT: &str = "/sys/fs/cgroup";

pub fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// A cgroup v1 tree.
#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    /// Its name under [`ROOT`].
    pub directory: String,
    /// What mounts it.
    pub options: String,
}

pub fn v1_hierarchies() -> Result<Vec<Hierarchy>> {
    let mut hierarchies = parse_hierarchies(&files::read("/proc/self/cgroup")?);
    hierarchies.retain(|it| Path::new(ROOT).join(&it.directory).exists());
    Ok(hierarchies)
}

fn parse_hierarchies(listing: &str) -> Vec<Hierarchy> {
    let lists = listing.lines().filter_map(|line| line.split(':').nth(1)).filter(|list| !list.is_empty());
    lists
        .map(|list| match list.strip_prefix("name=") {
            Some(name) => Hierarchy { directory: name.into(), options: format!("none,{list}") },
            None => Hierarchy { directory: list.into(), options: list.into() },
        })
        .collect()
}

fn trees() -> Result<Vec<PathBuf>> {
    let root = Path::new(ROOT);
    if is_v2() {
        return Ok(vec![root.to_owned()]);
    }
    let mut trees: Vec<_> = v1_hierarchies()?.iter().map(|it| root.join(&it.directory)).collect();
    ensure!(!trees.is_empty(), "the sandbox needs cgroups, and none are mounted at {ROOT}");
    // A computer in hybrid mode has a v2 tree too, by which its systemd decides what to kill at logout.
    trees.extend(Some(root.join("unified")).filter(|tree| tree.join("cgroup.procs").exists()));
    Ok(trees)
}

/// A path within every tree.
pub struct Group(PathBuf);

impl Group {
    pub fn sandbox(paths: &Paths) -> Self {
        Self(format!("berth-sandbox-{}", paths.name).into())
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    /// Makes the group if need be, and moves this process into it.
    pub fn join(&self) -> Result<()> {
        for mut directory in trees()? {
            for part in &self.0 {
                let child = directory.join(part);
                if !child.exists() {
                    files::directory(&child)?;
                }
                inherit(&directory, &child)?;
                directory = child;
            }
            files::write(directory.join("cgroup.procs"), "0")?;
        }
        Ok(())
    }

    /// Moves this process into a group that someone else manages.
    pub fn visit(&self) -> Result<()> {
        trees()?.iter().try_for_each(|tree| files::write(tree.join(&self.0).join("cgroup.procs"), "0"))
    }

    pub fn contains(&self, process: u32) -> bool {
        let inside = |line: &str| {
            line.splitn(3, ':').nth(2).is_some_and(|it| Path::new(it).starts_with(Path::new("/").join(&self.0)))
        };
        files::read(format!("/proc/{process}/cgroup")).is_ok_and(|listing| listing.lines().any(inside))
    }

    /// Kills every process in the group and below it, and removes the groups.
    pub fn destroy(&self) -> Result<()> {
        let trees = trees()?;
        process::wait_for(&format!("the processes in cgroup {} to end", self.0.display()), process::SHORT, || {
            let mut groups = Vec::new();
            for tree in &trees {
                collect(&tree.join(&self.0), &mut groups);
            }
            for group in &groups {
                kill_members(group);
            }
            let mut gone = true;
            for group in groups.iter().rev() {
                match fs::remove_dir(group) {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => gone = false,
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    other => other.with_context(|| format!("cannot remove {}", group.display()))?,
                }
            }
            Ok(gone.then_some(()))
        })
    }
}

/// Gives `child` what it needs from `parent` before it can hold a machine.
fn inherit(parent: &Path, child: &Path) -> Result<()> {
    if !is_v2() {
        for setting in ["cpuset.cpus", "cpuset.mems"] {
            if files::read(child.join(setting)).is_ok_and(|value| value.trim().is_empty()) {
                files::write(child.join(setting), files::read(parent.join(setting))?)?;
            }
        }
        return Ok(());
    }
    for controller in files::read(parent.join("cgroup.controllers"))?.split_whitespace() {
        let outcome = files::write(parent.join("cgroup.subtree_control"), format!("+{controller}"));
        if ["cpu", "memory", "pids"].contains(&controller) {
            outcome.with_context(|| format!("cannot hand the {controller} controller to the sandbox's cgroups"))?;
        }
    }
    Ok(())
}

/// Parents come before their children.
fn collect(group: &Path, groups: &mut Vec<PathBuf>) {
    let Ok(entries) = fs::read_dir(group) else { return };
    groups.push(group.to_owned());
    for entry in entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        collect(&entry.path(), groups);
    }
}

fn kill_members(group: &Path) {
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    // Zero stands for a process of another PID namespace, and to `kill` it would mean our own group.
    for member in members.lines().filter_map(|line| line.parse().ok()).filter(|member| *member > 0) {
        let _ = kill(Pid::from_raw(member), Signal::SIGKILL);
    }
    // Under cgroup v1 a frozen process does not die until it is thawed.
    let freezer = group.join("freezer.state");
    if freezer.exists() {
        let _ = fs::write(freezer, "THAWED");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hierarchies_may_be_shared_or_named() {
        let expected = [("systemd", "none,name=systemd"), ("cpu,cpuacct", "cpu,cpuacct")]
            .map(|(directory, options)| Hierarchy { directory: directory.into(), options: options.into() });
        assert_eq!(parse_hierarchies("2:name=systemd:/a:b\n1:cpu,cpuacct:/\n0::/user.slice\n"), expected);
    }
}
