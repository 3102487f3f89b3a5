//! Runs a command in a machine, on the caller's own stdin, stdout and stderr.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, chdir};

use crate::linux::cluster::ADMIN_KUBECONFIG;
use crate::linux::{cgroup, process, progress};
use crate::paths::Paths;
use crate::state::State;
use crate::{MachineName, files};

pub fn exec(paths: &Paths, name: &MachineName, words: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = words.split_first().context("name a command to run")?;
    State::require(paths)?.machine(name)?;
    enter(paths, name)?;

    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("HOME", "/root").env("LANG", "C.UTF-8");
    command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin");
    command.envs(std::env::var_os("TERM").map(|terminal| ("TERM", terminal)));
    if Path::new(ADMIN_KUBECONFIG).exists() {
        command.env("KUBECONFIG", ADMIN_KUBECONFIG);
    }
    // The codes are a shell's.
    let code = match command.spawn() {
        Ok(child) => attend(child).map(|status| status.code().unwrap_or(128 + status.signal().unwrap_or_default()))?,
        Err(error) => {
            progress::say(&format!("cannot run {} on machine {name}: {error}", program.display()));
            if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
        }
    };
    Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn enter(paths: &Paths, name: &MachineName) -> Result<()> {
    let init = process::wait_for(&format!("machine {name} to boot"), process::SHORT, || {
        let powered = files::is_held(&paths.machine_alive(name));
        ensure!(powered, "machine {name} is off; start it with `berth sandbox machine boot {name}`");
        Ok(super::systemd(paths, name))
    })?;
    let open = |kind| File::open(format!("/proc/{init}/ns/{kind}")).with_context(|| format!("machine {name} stopped"));
    let namespaces = ["cgroup", "ipc", "uts", "net", "pid", "mnt"].into_iter().map(open).collect::<Result<Vec<_>>>()?;

    let group = super::system_group(paths, name);
    // Under cgroup v2, only a group without children can hold a process.
    if cgroup::is_v2() { group.child("init.scope") } else { group }.visit()?;
    for namespace in namespaces {
        setns(namespace, CloneFlags::empty()).with_context(|| format!("cannot enter machine {name}"))?;
    }
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    Ok(chdir("/root")?)
}

/// Waits for the command, passing on the signals that would otherwise end only this process.
fn attend(mut child: Child) -> Result<ExitStatus> {
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]);
    signals.thread_block()?;
    let id = Pid::from_raw(child.id().try_into()?);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        match signals.wait()? {
            Signal::SIGCHLD => {}
            // A terminal sends these to the command as well.
            Signal::SIGINT | Signal::SIGQUIT if std::io::stdin().is_terminal() => {}
            signal => kill(id, signal)?,
        }
    }
}
