//! Ends all that runs on a worker whose tenant leaves for another cluster, so that no write follows the last pass.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::worker::daemon;

const DEADLINE: Duration = Duration::from_secs(30);

/// The worker exits when this is dropped. Started anew, it runs no pod until its API answers.
pub struct Halt;

impl Halt {
    pub fn new() -> Result<Self> {
        ensure!(std::process::id() == 1, "only the first process of a container may end all others");
        daemon::start_no_more();
        let (halt, began) = (Self, Instant::now());
        while daemon::kill_all_others() {
            ensure!(began.elapsed() < DEADLINE, "some of its processes do not end");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(halt)
    }
}

impl Drop for Halt {
    fn drop(&mut self) {
        let _ = kill(Pid::this(), Signal::SIGTERM);
    }
}
