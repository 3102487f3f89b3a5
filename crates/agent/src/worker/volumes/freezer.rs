//! Freezes the processes of cgroups, and thaws them when it is dropped.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::worker::cgroups;

pub enum Freezer {
    /// The cgroups that it has frozen.
    Unified(BTreeSet<PathBuf>),
    /// The processes that it has stopped. What cgroup v1 has frozen cannot be killed, so a worker that died during the
    /// pause would hang on its node for good.
    Signals(BTreeSet<Pid>),
}

impl Freezer {
    pub fn for_root(root: &Path) -> Self {
        if cgroups::is_unified(root) { Self::Unified(BTreeSet::new()) } else { Self::Signals(BTreeSet::new()) }
    }

    /// Returns whether it found any that was not frozen.
    pub fn freeze(&mut self, cgroups: &[PathBuf]) -> Result<bool> {
        let mut is_news = false;
        match self {
            Self::Unified(frozen) => {
                for cgroup in cgroups {
                    if frozen.insert(cgroup.clone()) {
                        let written = fs::write(cgroup.join("cgroup.freeze"), "1");
                        // Its pod may just have ended.
                        written
                            .or_else(|it| if cgroup.exists() { Err(it) } else { Ok(()) })
                            .context("cannot freeze a pod")?;
                        is_news = true;
                    }
                }
            }
            // Parents first, which would otherwise see their children stop.
            Self::Signals(stopped) => {
                for process in cgroups.iter().flat_map(|cgroup| processes_in(cgroup)).collect::<BTreeSet<_>>() {
                    // One that somebody else has stopped is theirs to continue.
                    if !stopped.contains(&process) && !is_still(process) && kill(process, Signal::SIGSTOP).is_ok() {
                        is_news = stopped.insert(process);
                    }
                }
            }
        }
        Ok(is_news)
    }

    /// A process first finishes a write that it is in.
    pub fn has_frozen_all(&self) -> bool {
        match self {
            Self::Unified(frozen) => frozen.iter().all(|cgroup| {
                fs::read_to_string(cgroup.join("cgroup.events")).ok().is_none_or(|events| events.contains("frozen 1"))
            }),
            Self::Signals(stopped) => stopped.iter().copied().all(is_still),
        }
    }
}

impl Drop for Freezer {
    /// It fails only for what is gone.
    fn drop(&mut self) {
        match self {
            Self::Unified(frozen) => frozen.iter().for_each(|it| drop(fs::write(it.join("cgroup.freeze"), "0"))),
            Self::Signals(stopped) => {
                stopped.iter().rev().for_each(|it| kill(*it, Signal::SIGCONT).unwrap_or_default());
            }
        }
    }
}

fn processes_in(cgroup: &Path) -> Vec<Pid> {
    let own = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    let own = own.lines().filter_map(|line| line.parse().ok()).filter(|id| *id > 1).map(Pid::from_raw);
    own.chain(cgroups::children(cgroup).flat_map(|it| processes_in(&it))).collect()
}

/// Whether none of its threads can run.
fn is_still(process: Pid) -> bool {
    fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten().all(|thread| {
        let read = |file| fs::read(thread.path().join(file)).unwrap_or_default();
        let stat = read("stat");
        match stat.iter().rposition(|byte| *byte == b')').and_then(|end| stat.get(end + 2)) {
            None | Some(b'T' | b't' | b'Z' | b'X') => true,
            // After vfork, it waits for a child that is stopped.
            Some(b'D') => matches!(&*read("wchan"), b"kernel_clone" | b"wait_for_vfork_done"),
            Some(_) => false,
        }
    })
}
