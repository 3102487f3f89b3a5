//! A machine is systemd in its own namespaces, on an overlay of the shared Debian system.

pub mod disk;
pub mod exec;
pub mod init;
mod settings;
pub mod supervisor;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::cgroup::Group;
use super::{process, progress};
use crate::paths::Paths;
use crate::state::State;
use crate::{MachineName, Task, files};

fn group(paths: &Paths, name: &MachineName) -> Group {
    Group::sandbox(paths).child(&format!("machine-{name}"))
}

/// The part of [`group`] that the machine sees as the root of its cgroups.
fn system_group(paths: &Paths, name: &MachineName) -> Group {
    group(paths, name).child("system")
}

/// Boots the machine unless it is running, first making its disk if it has none. Returns once containerd is up.
pub fn power_on(paths: &Paths, state: &State, name: &MachineName) -> Result<()> {
    if files::is_held(&paths.machine_alive(name)) {
        return Ok(());
    }
    progress::step(&format!("Booting machine {name}"), |_| {
        power_off(paths, name)?;
        if !disk::exists(paths, name) {
            disk::create(paths, state, name)?;
        }
        let has_runtime = |init| Path::new(&format!("/proc/{init}/root/run/containerd/containerd.sock")).exists();
        let log = paths.machine(name).join("console.log");
        process::launch(paths, &Task::Keep(name.clone()), &format!("machine {name}"), &log, || {
            systemd(paths, name).is_some_and(has_runtime)
        })
    })
}

/// As if the plug were pulled.
pub fn power_off(paths: &Paths, name: &MachineName) -> Result<()> {
    if *name == MachineName::first() {
        files::remove(&paths.ready())?;
    }
    group(paths, name).destroy()?;
    files::remove(&paths.machine_init(name))?;
    files::remove(&paths.machine_alive(name))
}

pub fn erase(paths: &Paths, name: &MachineName) -> Result<()> {
    power_off(paths, name)?;
    disk::remove(paths, name)
}

/// The machine's first process, once that has become systemd. Until then it still sees the computer's files.
fn systemd(paths: &Paths, name: &MachineName) -> Option<u32> {
    let init = files::read(paths.machine_init(name)).ok()?.parse().ok()?;
    let booted = files::read(format!("/proc/{init}/comm")).ok()?.trim() == "systemd"
        && system_group(paths, name).contains(init)
        && Path::new(&format!("/proc/{init}/root/run/systemd/private")).exists();
    booted.then_some(init)
}

/// Runs a program in the machine, for its effect.
pub fn run(paths: &Paths, name: &MachineName, words: &[&str], input: &str, patience: Duration) -> Result<()> {
    let mut command = process::berth(paths);
    command.args(["sandbox", "exec", name.as_str(), "--"]).args(words);
    let what = format!("`{}` on machine {name}", words[..words.len().min(2)].join(" "));
    process::run(&what, &mut command, input, patience)
}
