//! Keeps each volume near its size where no project quota does, so that one cannot fill the claim that all share.
//!
//! Pods are evicted only while a volume grows beyond its size. Otherwise none could start to make room in it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use berth_api::roles::WorkerConfig;
use berth_api::volume::split_directory;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::claim;
use super::pause::pods_using;
use crate::cri::Runtime;
use crate::repeated_errors::RepeatedErrors;
use crate::worker::disk::usage;
use crate::worker::evictor::Evictor;

const SHORTEST_REST: Duration = Duration::from_secs(5);
/// After each walk, it rests so many times as long.
const REST_FACTOR: u32 = 20;
/// A pod that starts on a volume which is too full may still write a lock or a log.
const SLACK: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
enum Verdict {
    Fits,
    TooFull,
    Grows,
}

/// The least that each volume has held since its pods were last evicted, if it is too full, and else its size.
#[derive(Default)]
struct Marks(BTreeMap<String, u64>);

impl Marks {
    fn judge(&mut self, directory: &str, used: u64, size: u64) -> Verdict {
        let level = used.max(size);
        let mark = self.0.entry(directory.into()).or_insert(level);
        let grows = used > (*mark).max(size).saturating_add(SLACK);
        *mark = if grows { level } else { level.min((*mark).max(size)) };
        match (grows, used > size) {
            (true, _) => Verdict::Grows,
            (false, true) => Verdict::TooFull,
            (false, false) => Verdict::Fits,
        }
    }
}

/// Does not return. `sizes` has the mebibytes of each directory.
pub async fn guard(config: &WorkerConfig, worker: &str, sizes: watch::Receiver<BTreeMap<String, u64>>) {
    let (mut errors, mut guard) =
        (RepeatedErrors::default(), Guard { config, worker, marks: Marks::default(), warned: BTreeMap::new() });
    loop {
        let (began, sizes) = (Instant::now(), sizes.borrow().clone());
        guard.marks.0.retain(|directory, _| sizes.contains_key(directory));
        guard.warned.retain(|directory, _| sizes.contains_key(directory));
        for (directory, mebibytes) in &sizes {
            if let Err(error) = guard.check(directory, *mebibytes).await {
                errors.note("keep a volume to its size", &error);
            }
        }
        sleep(began.elapsed().saturating_mul(REST_FACTOR).clamp(SHORTEST_REST, Duration::from_mins(5))).await;
    }
}

struct Guard<'a> {
    config: &'a WorkerConfig,
    worker: &'a str,
    marks: Marks,
    /// The pods that know that a directory is too full.
    warned: BTreeMap<String, Vec<String>>,
}

impl Guard<'_> {
    async fn check(&mut self, directory: &str, mebibytes: u64) -> Result<()> {
        let Some((volume, _)) = split_directory(directory) else { return Ok(()) };
        let pods = pods_using(&[volume.into()])?;
        if pods.is_empty() && self.marks.0.contains_key(directory) {
            return Ok(());
        }
        let used = usage::of(vec![claim::path(directory)?]).await?;
        let verdict = self.marks.judge(directory, used, mebibytes.saturating_mul(1 << 20));
        let warned = self.warned.remove(directory).unwrap_or_default();
        if verdict == Verdict::Fits {
            return Ok(());
        }
        self.warned.insert(directory.into(), pods.iter().cloned().collect());
        let message = format!(
            "volume {volume} holds {} MiB, and its size is {mebibytes} MiB: delete files, or raise the claim's request. \
             Its pods are evicted while it grows",
            used.div_ceil(1 << 20),
        );
        let mut outcome = Ok(());
        for uid in pods.iter().filter(|uid| verdict == Verdict::Grows || !warned.contains(uid)) {
            outcome = outcome.and(self.tell(uid, &verdict, &message).await);
        }
        if verdict == Verdict::Grows {
            // The next pod is not to blame for these pods' last writes.
            self.marks.0.insert(directory.into(), usage::of(vec![claim::path(directory)?]).await?);
        }
        outcome
    }

    async fn tell(&self, uid: &str, verdict: &Verdict, message: &str) -> Result<()> {
        let evictor = Evictor::new(self.config, self.worker).await?;
        if *verdict != Verdict::Grows {
            return evictor.warn(uid, "VolumeTooFull", message).await;
        }
        let runtime = Runtime::connect().await?;
        let mut containers = runtime.containers().await?;
        containers.retain(|container| container.pod("uid") == uid);
        if containers.is_empty() { Ok(()) } else { evictor.evict(&runtime, &containers, message).await }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Fits, Grows, TooFull};
    use super::*;

    /// Each look has the tenths of a mebibyte that are used, and the size.
    fn verdicts(looks: &[(u64, u64)]) -> Vec<Verdict> {
        let mut marks = Marks::default();
        looks.iter().map(|(used, size)| marks.judge("a", (used << 20) / 10, (size << 20) / 10)).collect()
    }

    #[test]
    fn pods_are_evicted_only_while_a_volume_grows_beyond_its_size() {
        let looks = [10, 100, 300, 300, 200, 250, 50].map(|used| (used, 100));
        assert_eq!(verdicts(&looks), [Fits, Fits, Grows, TooFull, TooFull, Grows, Fits]);
        assert_eq!(verdicts(&[(300, 100), (305, 100), (400, 500), (505, 500)]), [TooFull, TooFull, Fits, TooFull]);
    }

    #[test]
    fn small_steps_add_up() {
        assert_eq!(verdicts(&[100, 106, 112].map(|used| (used, 100))), [Fits, TooFull, Grows]);
    }
}
