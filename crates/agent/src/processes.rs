//! The node's own programs that are running, as a pod that shares its processes sees them.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(100);
/// Of the name that the kernel keeps.
const LONGEST_NAME: usize = 15;

pub struct Process {
    pub pid: Pid,
    pub directory: PathBuf,
    arguments: Vec<String>,
}

impl Process {
    /// Among those on the node's network, so not that of a tenant or a virtual worker that runs on the node.
    pub fn find(name: &str) -> Result<Self> {
        let (own, short) = (fs::read_link("/proc/self/ns/net")?, &name[..name.len().min(LONGEST_NAME)]);
        let is_it = |process: &PathBuf| {
            fs::read_to_string(process.join("comm")).is_ok_and(|found| found.trim_end() == short)
                && fs::read_link(process.join("ns/net")).is_ok_and(|network| network == own)
        };
        let mut all = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
        let directory = all.find(is_it).with_context(|| format!("no {name} runs"))?;
        let pid = Pid::from_raw(directory.file_name().unwrap_or_default().to_string_lossy().parse()?);
        let arguments = fs::read_to_string(directory.join("cmdline"))?.split('\0').map(str::to_owned).collect();
        Ok(Self { pid, directory, arguments })
    }

    /// The last value, written `--name=value` or `--name value`.
    pub fn flag<'a>(&'a self, name: &str) -> Option<&'a str> {
        let value = |(index, word): (usize, &'a String)| match word.strip_prefix(name)? {
            "" => self.arguments.get(index + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        };
        self.arguments.iter().enumerate().rev().find_map(value)
    }

    /// Asks it to end, and waits half a minute for that.
    pub async fn stop(&self, signal: Signal) -> Result<()> {
        kill(self.pid, signal).with_context(|| format!("cannot stop process {}", self.pid))?;
        for _ in 0..300 {
            if kill(self.pid, None).is_err() {
                return Ok(());
            }
            sleep(POLL).await;
        }
        bail!("process {} does not stop", self.pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_last_value_in_either_form() {
        let arguments = ["kubelet", "--config=a", "--config", "b", "--config-dir=c"].map(str::to_owned).into();
        let process = Process { pid: Pid::this(), directory: PathBuf::new(), arguments };
        assert_eq!(["--config", "--config-dir", "--v"].map(|name| process.flag(name)), [Some("b"), Some("c"), None]);
    }
}
