//! Runs the machine's own programs, each with a deadline.

use std::io::{Read, Seek, SeekFrom, Write};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::Command;
use tokio::time::{Instant, timeout, timeout_at};

const DEADLINE: Duration = Duration::from_mins(15);
const LONGEST_OUTPUT: u64 = 16 << 20;
/// Of a failed program's output.
const LAST_WORDS: usize = 1500;

/// `words` is split at spaces. Add others to the result.
pub fn command(words: &str) -> Command {
    let mut words = words.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Returns stdout.
pub async fn run(command: &mut Command) -> Result<String> {
    run_with(command, "").await
}

pub async fn run_with(command: &mut Command, input: &str) -> Result<String> {
    let name = command.as_std().get_program().to_string_lossy().into_owned();
    // Files, so that nothing is held in memory and no pipe outlives the program.
    let (mut stdin, stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?, tempfile::tempfile()?);
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
    command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).kill_on_drop(true);
    let status = timeout(DEADLINE, command.status()).await.with_context(|| format!("{name} did not end in time"))?;
    let status = status.with_context(|| format!("cannot run {name}"))?;
    let read = |mut file: std::fs::File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.take(LONGEST_OUTPUT).read_to_end(&mut bytes))?;
        anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    let complaint = read(stderr)?;
    let last_words = complaint[complaint.ceil_char_boundary(complaint.len().saturating_sub(LAST_WORDS))..].trim();
    ensure!(status.success(), "{name} ended with {status}: {last_words}");
    read(stdout)
}

/// For a program whose whole output is for people. At the deadline it is killed, with all that it has started.
pub async fn run_until(command: &mut Command, deadline: Instant) -> Result<()> {
    let (name, mut output) = (command.as_std().get_program().to_string_lossy().into_owned(), tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?).process_group(0);
    let mut child = command.kill_on_drop(true).spawn().with_context(|| format!("cannot run {name}"))?;
    let end = match timeout_at(deadline, child.wait()).await {
        Ok(status) if status.as_ref().is_ok_and(ExitStatus::success) => return Ok(()),
        Ok(status) => format!("ended with {}", status?),
        Err(_) => {
            killpg(Pid::from_raw(child.id().context("it has no process")?.try_into()?), Signal::SIGKILL)?;
            "did not end in time".to_owned()
        }
    };
    let (length, mut tail) = (output.metadata()?.len(), Vec::new());
    output.seek(SeekFrom::Start(length.saturating_sub(LAST_WORDS as u64)))?;
    output.take(LAST_WORDS as u64).read_to_end(&mut tail)?;
    bail!("{name} {end}: {}", String::from_utf8_lossy(&tail).trim())
}

pub fn exists(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|it| it.join(program).exists())
}

/// Returns only if the machine is still up after `patience`.
pub async fn reboot(patience: Duration) -> Result<()> {
    // It may be killed by the very shutdown that it asked for.
    let asked = run(&mut command("systemctl reboot")).await;
    tokio::time::sleep(if asked.is_ok() { patience } else { Duration::from_mins(1) }).await;
    asked.and_then(|_| bail!("the machine did not go down"))
}
