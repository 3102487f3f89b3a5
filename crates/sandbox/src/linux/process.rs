//! Running programs and waiting for things, always with a deadline.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::paths::Paths;
use crate::{NAME_VARIABLE, Task, files};

/// For what takes a moment. Like the next, long enough for a computer that is emulated in software.
pub const SHORT: Duration = Duration::from_mins(5);
/// For what takes up to a minute or two.
pub const LONG: Duration = Duration::from_mins(45);

/// This very program, even if its file has been replaced.
pub const SELF: &str = "/proc/self/exe";

/// Asks `check` until it gives a value, less often as time passes. An error from it ends the wait.
pub fn wait_for<T>(what: &str, patience: Duration, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(value) = check()? {
            return Ok(value);
        }
        ensure!(started.elapsed() < patience, "waited {} s in vain for {what}", patience.as_secs());
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(250)));
    }
}

/// Repeats `attempt` until it works. At the deadline, its last error is the cause.
pub fn retry<T>(what: &str, patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < patience => std::thread::sleep(Duration::from_millis(500)),
            outcome => return outcome.with_context(|| format!("waited {} s in vain for {what}", patience.as_secs())),
        }
    }
}

/// Runs `command` on `input`. If it fails, the error ends with the last of its output.
pub fn run(what: &str, command: &mut Command, input: &str, patience: Duration) -> Result<()> {
    // Files, not pipes: nothing can fill up, and a process left behind cannot keep us reading.
    let (mut stdin, output) = (tempfile::tempfile()?, tempfile::tempfile()?);
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    command.stdin(stdin).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("cannot start {what}"))?;
    match wait_for(what, patience, || Ok(child.try_wait()?)) {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => bail!("{what} failed ({status}):\n{}", tail(output)),
        Err(error) => {
            let _ = child.kill();
            let _ = child.wait();
            bail!("{error}:\n{}", tail(output))
        }
    }
}

fn tail(mut file: File) -> String {
    const LENGTH: u16 = 3000;
    let mut bytes = Vec::new();
    let _ = file.seek(SeekFrom::End(-i64::from(LENGTH))).or_else(|_| file.seek(SeekFrom::Start(0)));
    let _ = file.take(LENGTH.into()).read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

/// This program again, in the same sandbox, with nothing else from the environment.
pub fn berth(paths: &Paths) -> Command {
    let mut command = Command::new(SELF);
    command.arg0("berth").env_clear().env(NAME_VARIABLE, &paths.name).current_dir("/");
    command
}

/// Starts a task that outlives this process, and waits until it is `ready`. The task must call [`detach`].
pub fn launch(paths: &Paths, task: &Task, what: &str, log: &Path, mut ready: impl FnMut() -> bool) -> Result<()> {
    let output = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
    let mut command = berth(paths);
    command.args(task.arguments()?).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    let mut child: Child = command.spawn().with_context(|| format!("cannot start {what}"))?;
    let outcome = wait_for(what, SHORT, || match child.try_wait()? {
        Some(status) => bail!("{what} stopped ({status})"),
        None => Ok(ready().then_some(())),
    });
    outcome
        .map_err(|error| anyhow!("{error}; {} ends:\n{}", log.display(), File::open(log).map(tail).unwrap_or_default()))
}

/// Leaves the caller's terminal, and closes inherited pipes, whose readers would otherwise wait for us.
pub fn detach() -> Result<()> {
    nix::unistd::setsid().context("cannot leave the terminal")?;
    for descriptor in files::list(Path::new("/proc/self/fd"))?.iter().filter_map(|name| name.parse::<i32>().ok()) {
        if descriptor > 2 {
            // One of them was the listing's own, and is closed already.
            let _ = nix::unistd::close(descriptor);
        }
    }
    Ok(())
}

/// Runs `work` on a thread of its own, so that the namespaces which it enters are left when it ends.
pub fn isolated<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the async runtime")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_carries_the_output() {
        let error =
            run("cat", Command::new("cat").args(["-", "/no/such/file"]), "given", SHORT).unwrap_err().to_string();
        assert!(error.contains("given") && error.contains("/no/such/file"), "{error}");
    }

    #[test]
    fn a_program_is_stopped_at_the_deadline() {
        let error = run("sleep", Command::new("sleep").arg("600"), "", Duration::ZERO).unwrap_err();
        assert!(error.to_string().contains("in vain for sleep"));
    }
}
