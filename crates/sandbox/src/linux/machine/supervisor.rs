//! A machine's power supply: the parent of its first process.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;

use crate::linux::{network, process, progress};
use crate::paths::Paths;
use crate::state::State;
use crate::{MachineName, Task, files};

pub fn run(paths: &Paths, name: &MachineName) -> Result<()> {
    process::detach()?;
    super::group(paths, name).child("supervisor").join()?;
    let _alive = files::hold(&paths.machine_alive(name))?;
    loop {
        // Each boot gets a new thread, because a thread can make only one PID namespace.
        let status = process::isolated(|| boot(paths, name))?;
        files::remove(&paths.machine_init(name))?;
        super::system_group(paths, name).destroy()?;
        // This is how the kernel reports that the first process of a PID namespace asked for a reboot.
        if status.signal() != Some(Signal::SIGHUP as i32) {
            progress::say(&format!("machine {name} is off ({status})"));
            return Ok(());
        }
        progress::say(&format!("machine {name} reboots"));
    }
}

fn boot(paths: &Paths, name: &MachineName) -> Result<ExitStatus> {
    let state = State::require(paths)?;
    network::plug_in(paths, &state, name)?;
    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
    let mut command = process::berth(paths);
    let mut init = command.args(Task::Init(name.clone()).arguments()?).spawn().context("cannot start the machine")?;
    files::write(paths.machine_init(name), init.id().to_string())?;
    Ok(init.wait()?)
}
