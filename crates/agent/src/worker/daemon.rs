//! A program that is kept running. PID 1 must wait for every orphan, so all waiting is done here, in [`reap`].

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const STOP_DEADLINE: Duration = Duration::from_secs(3);
const ATTEMPTS_TO_START: u32 = 5;
const ALL_OTHERS: Pid = Pid::from_raw(-1);

static IS_HALTED: AtomicBool = AtomicBool::new(false);

pub fn start_no_more() {
    IS_HALTED.store(true, Ordering::SeqCst);
}

pub struct Daemon {
    program: &'static str,
    arguments: Vec<String>,
    /// Added to the container's own.
    pub environment: Vec<(&'static str, String)>,
    process: Option<(Pid, Instant)>,
    next_start: Instant,
    pause: Duration,
    /// How often it has exited soon after its start. `None` once it has run for a while, or was stopped.
    failed_starts: Option<u32>,
}

impl Daemon {
    pub fn new(program: &'static str, arguments: Vec<String>) -> Self {
        Self {
            program,
            arguments,
            environment: Vec::new(),
            process: None,
            next_start: Instant::now(),
            pause: FIRST_PAUSE,
            failed_starts: Some(0),
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Says so if it has never stayed up. One that has is tried without end, since pods may be running.
    pub fn failure_to_start(&self) -> Option<String> {
        let count = self.failed_starts.filter(|count| *count >= ATTEMPTS_TO_START)?;
        Some(format!("{} has exited {count} times, each soon after its start", self.program))
    }

    /// Starts it, unless it runs or has only just failed.
    pub fn keep_running(&mut self) -> anyhow::Result<()> {
        if self.is_running() || Instant::now() < self.next_start || IS_HALTED.load(Ordering::SeqCst) {
            return Ok(());
        }
        // These would point it at the management cluster.
        let environment = std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"KUBERNETES_"));
        let mut command = Command::new(self.program);
        command.args(&self.arguments).env_clear().envs(environment).envs(self.environment.iter().cloned());
        let child = command.stdin(Stdio::null()).spawn();
        let child = child.with_context(|| format!("cannot start {}; is it in the node image?", self.program))?;
        self.process = Some((Pid::from_raw(child.id().try_into()?), Instant::now()));
        tracing::info!("started {}", self.program);
        Ok(())
    }

    /// `other` is told if it is found to have exited meanwhile.
    pub async fn stop(&mut self, other: &mut Self) {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let Some((pid, _)) = self.process else { return };
            self.failed_starts = None;
            let _ = kill(pid, signal);
            let deadline = Instant::now() + STOP_DEADLINE;
            while self.is_running() && Instant::now() < deadline {
                sleep(Duration::from_millis(10)).await;
                reap([self, other]);
            }
        }
    }
}

/// Returns whether any other process of the container was left.
pub fn kill_all_others() -> bool {
    let was_any = kill(ALL_OTHERS, Signal::SIGKILL).is_ok();
    super::cgroups::thaw_all();
    was_any
}

/// The kernel ends them when PID 1 exits, but the container would hang for good on one that is frozen. runc freezes a
/// pod's container for a moment as it removes it, and may be killed in that moment.
pub async fn end_all_others(one: &mut Daemon, other: &mut Daemon) {
    let deadline = Instant::now() + STOP_DEADLINE;
    while kill_all_others() && Instant::now() < deadline {
        sleep(Duration::from_millis(10)).await;
        reap([one, other]);
    }
}

/// Collects every child that has exited.
pub fn reap(mut daemons: [&mut Daemon; 2]) {
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
        && let Some(exited) = status.pid()
    {
        for daemon in &mut daemons {
            if let Some((_, started)) = daemon.process.take_if(|(pid, _)| *pid == exited) {
                tracing::info!(?status, "{} exited", daemon.program);
                let steady = started.elapsed() > LONGEST_PAUSE;
                daemon.failed_starts = daemon.failed_starts.filter(|_| !steady).map(|count| count + 1);
                daemon.pause = if steady { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * daemon.pause) };
                daemon.next_start = Instant::now() + daemon.pause;
            }
        }
    }
}
