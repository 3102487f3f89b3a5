//! Keeps the pods that use some volumes frozen, for a limited time.
//!
//! A thread of its own does it, so that they are thawed in time also if a read of the disk hangs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::freezer::Freezer;
use crate::worker::cgroups;

const PODS: &str = "/var/lib/kubelet/pods";
const QUICK_POLL: Duration = Duration::from_millis(2);
/// How soon a process that starts during the pause is frozen too.
const POLL: Duration = Duration::from_millis(25);

/// Asks to be told, once all are frozen, how often something had to be frozen so far.
type Question = mpsc::Sender<u32>;

pub struct Pause {
    /// The thread ends when this is dropped.
    questions: Option<mpsc::Sender<Question>>,
    thread: Option<JoinHandle<Result<Duration>>>,
    limit: Duration,
}

impl Pause {
    pub fn begin(volumes: Vec<String>, limit: Duration) -> Result<Self> {
        let root = Path::new(cgroups::ROOT);
        Self::of(Freezer::for_root(root), move || Ok(cgroups_of(root, &pods_using(&volumes)?)), limit)
    }

    pub(super) fn of(
        freezer: Freezer,
        cgroups: impl Fn() -> Result<Vec<PathBuf>> + Send + 'static,
        limit: Duration,
    ) -> Result<Self> {
        let (questions, asked) = mpsc::channel();
        let thread = std::thread::Builder::new().spawn(move || hold(freezer, cgroups, limit, &asked))?;
        Ok(Self { questions: Some(questions), thread: Some(thread), limit })
    }

    /// Returns a number that is the same the next time unless something has run in between.
    pub fn wait_until_frozen(&mut self) -> Result<u32> {
        let (question, answer) = mpsc::channel();
        self.questions.as_ref().map(|questions| questions.send(question));
        answer.recv().map_err(|_| self.failure())
    }

    /// Fails once the pods run again.
    pub fn check(&mut self) -> Result<()> {
        if self.thread.as_ref().is_some_and(|it| !it.is_finished()) { Ok(()) } else { Err(self.failure()) }
    }

    /// Returns for how long any pod was frozen. Fails if they were thawed before.
    pub fn end(mut self) -> Result<Duration> {
        self.join()
    }

    fn failure(&mut self) -> anyhow::Error {
        self.join().err().unwrap_or_else(|| too_long(self.limit))
    }

    fn join(&mut self) -> Result<Duration> {
        self.questions = None;
        self.thread.take().and_then(|thread| thread.join().ok()).context("the pause has ended")?
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        drop(self.join());
    }
}

fn hold(
    mut freezer: Freezer,
    cgroups: impl Fn() -> Result<Vec<PathBuf>>,
    limit: Duration,
    asked: &mpsc::Receiver<Question>,
) -> Result<Duration> {
    let (mut since, mut changes, mut waiting) = (None, 0, None::<Question>);
    loop {
        if freezer.freeze(&cgroups()?)? {
            changes += 1;
            since.get_or_insert_with(Instant::now);
        } else if let Some(question) = waiting.take_if(|_| freezer.has_frozen_all()) {
            question.send(changes)?;
        }
        // With no pod, the time is nobody's loss.
        let lasted = || since.map(|since: Instant| since.elapsed()).unwrap_or_default();
        ensure!(lasted() < limit, too_long(limit));
        match asked.recv_timeout(if waiting.is_some() { QUICK_POLL } else { POLL }) {
            Ok(question) => waiting = Some(question),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                drop(freezer);
                return Ok(lasted());
            }
        }
    }
}

fn too_long(limit: Duration) -> anyhow::Error {
    anyhow!(
        "the last pass took over {limit:?}, so the pods were thawed: raise the tenant's backup.maxPause, or back up when \
         fewer large files change"
    )
}

/// The uids of the pods for which the kubelet has mounted any of these PersistentVolumes.
pub fn pods_using(volumes: &[String]) -> Result<BTreeSet<String>> {
    let pods = match std::fs::read_dir(PODS) {
        // No kubelet has run, as while the tenant sleeps.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
        pods => pods.context("cannot list the pods")?,
    };
    let uses_one = |pod: &std::fs::DirEntry| {
        let mut mounted =
            std::fs::read_dir(pod.path().join("volumes/kubernetes.io~local-volume")).into_iter().flatten();
        mounted.any(|found| found.is_ok_and(|found| volumes.iter().any(|volume| found.file_name() == **volume)))
    };
    Ok(pods.flatten().filter(uses_one).filter_map(|pod| pod.file_name().into_string().ok()).collect())
}

/// As the kubelet's driver `cgroupfs` lays them out.
fn cgroups_of(root: &Path, pods: &BTreeSet<String>) -> Vec<PathBuf> {
    let all = if cgroups::is_unified(root) { root.join("kubepods") } else { root.join("pids/kubepods") };
    let places = |uid| ["", "burstable", "besteffort"].map(|class| all.join(class).join(format!("pod{uid}")));
    pods.iter().flat_map(places).filter(|place| place.exists()).collect()
}
