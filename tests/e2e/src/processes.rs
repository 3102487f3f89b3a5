//! What pods use. The sandbox's processes show in this computer's `/proc`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_plan::objects::text;
use serde_json::Value;

pub struct Processes(pub Vec<PathBuf>);

fn read(process: &Path, file: &str) -> String {
    fs::read_to_string(process.join(file)).unwrap_or_default()
}

/// A field of a process's `status` file.
pub fn mebibytes(status: &str, field: &str) -> Option<f64> {
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok().map(|kibibytes: f64| kibibytes / 1024.0)
}

impl Processes {
    /// All that run in these pods, their pause containers included.
    pub fn of(pods: &[Value]) -> Result<Self> {
        let uids: Vec<_> = pods.iter().map(|pod| text(&pod["metadata"]["uid"]).replace('-', "_")).collect();
        Self::matching("cgroup", |groups| uids.iter().any(|uid| groups.replace('-', "_").contains(uid)))
    }

    /// Those whose `file` under `/proc` passes `test`.
    pub fn matching(file: &str, test: impl Fn(&str) -> bool) -> Result<Self> {
        Self(fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).collect()).only(file, test)
    }

    pub fn only(mut self, file: &str, test: impl Fn(&str) -> bool) -> Result<Self> {
        self.0.retain(|process| test(&read(process, file)));
        ensure!(!self.0.is_empty(), "no such process runs");
        Ok(self)
    }

    /// The one process of Berth's `operator` or `gateway`.
    pub fn of_role(lab: &crate::Lab, role: &str) -> Result<Self> {
        let pods = lab.kubectl.within("berth-system").list(&format!("pods -l app.kubernetes.io/component={role}"))?;
        Self::of(&pods)?.only("cmdline", |words| words.contains("\0serve\0"))
    }

    /// The sum of a field of their `status`, in MiB.
    pub fn memory(&self, field: &str) -> Result<f64> {
        self.0.iter().map(|process| mebibytes(&read(process, "status"), field).context("a process has ended")).sum()
    }

    /// The names of those that no signal has stopped.
    pub fn running(&self) -> Vec<String> {
        let running = self.0.iter().filter(|process| !read(process, "status").contains("State:\tT"));
        running.map(|process| read(process, "comm").trim_end().to_owned()).collect()
    }

    /// Of their present threads, which the scheduler counts in nanoseconds.
    pub fn cpu_seconds(&self) -> f64 {
        let threads = self.0.iter().flat_map(|process| fs::read_dir(process.join("task"))).flatten().flatten();
        let time = |thread: fs::DirEntry| read(&thread.path(), "schedstat").split(' ').next()?.parse::<f64>().ok();
        threads.filter_map(time).sum::<f64>() / 1e9
    }
}
