//! Moves a worker's volumes to another. They stay together, since a pod may use several. It runs on a thread that may block.
//!
//! ```text
//! live passes ─► ready ─► the operator drains the worker ─► last pass ─► verify ─► each PersistentVolume is switched
//! ```
//!
//! The old directories go with the worker's claim. kine changes one key at a time, so all volumes first say where they go.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_api::backup_job::{JobResult, VolumeMove};
use berth_api::volume::{FOLLOWS_ANNOTATION, Location, MOST_PER_WORKER, split_directory};
use berth_store::data::Data;
use berth_volume::protocol::{Answer, Claim, Directories, Request};
use tokio::runtime::Handle;

use super::objects::{self, Volume};
use super::placement::{SPARE_BYTES, share_a_pool};
use super::save::until_little_changes;
use super::worker::Worker;
use crate::backup_job::say_ready;
use crate::protobuf::Message;

const POLL: Duration = Duration::from_millis(100);
/// While a disruption budget holds the pods up, the copy must not fall behind.
const PASS_INTERVAL: Duration = Duration::from_secs(30);

pub fn run(store: &Data, orders: &VolumeMove) -> Result<JobResult> {
    let read = || Handle::current().block_on(objects::volumes_now(store));
    let all = read()?;
    ensure!(all.values().all(|it| it.is_readable), "the tenant's own encryption hides its PersistentVolumes");
    let (own, mut source) = (on_worker(&all, &orders.from), Worker::connect(&orders.workers, &orders.from)?);
    source.send(&Request::Measure(own.clone()))?;
    let Answer::Sizes { bytes: sizes, pod_uids } = source.answer()? else {
        bail!("worker {} cannot measure its volumes", orders.from);
    };
    if let Some(pod) = Handle::current().block_on(objects::of_a_daemon_set(store, &pod_uids))? {
        bail!("pod {pod} uses one of them, and no drain stops a DaemonSet's pod");
    }
    let bytes = sizes.values().fold(0_u64, |sum, it| sum.saturating_add(*it));
    let mut target = choose(orders, &all, (&own, &source.claim), bytes)?;

    let new_directory = |volume: &String| format!("{volume}.{}", orders.suffix);
    let existing: Directories = own.clone().into_iter().filter(|(volume, _)| sizes.contains_key(volume)).collect();
    target.send(&Request::Fill(existing.keys().map(|volume| (volume.clone(), new_directory(volume))).collect()))?;
    let mut copy = Copy { source, target, directories: existing };
    until_little_changes(|| copy.live_pass())?;
    let has_no_more = || {
        let is_known = on_worker(&read()?, &orders.from).keys().all(|volume| own.contains_key(volume));
        is_known.then_some(()).context("a volume was made on the worker meanwhile")
    };
    let _ready = has_no_more().and_then(|()| say_ready())?;
    copy.last_pass(Duration::from_secs(orders.seconds_to_stop))?;
    copy.target.commit(bytes).and_then(|()| copy.target.wait())?;

    has_no_more()?;
    // A worker that has started again no longer keeps pods from them.
    copy.source.describe(&Request::Describe).with_context(|| format!("worker {}", orders.from))?;
    // Those that were copied are hidden by now.
    if let Some(late) = own.values().find(|directory| copy.source.claim.directories.contains(directory)) {
        bail!("{late} got its first data meanwhile");
    }
    let (target, old) =
        (copy.target.name, |directory: &String| Location { worker: orders.from.clone(), directory: directory.clone() });
    for (volume, directory) in own.iter().skip(1) {
        let follow = |object: &mut Message| object.annotate(FOLLOWS_ANNOTATION, Some(&target));
        Handle::current().block_on(objects::change(store, volume, &old(directory), follow))?;
    }
    for (volume, directory) in &own {
        let new = Location { worker: target.clone(), directory: new_directory(volume) };
        Handle::current()
            .block_on(objects::change(store, volume, &old(directory), |it| objects::relocate(it, &new)))?;
        copy.source.ask(&Request::Retire(directory.clone()))?;
    }
    Ok(JobResult { volumes: own.len(), volume_bytes: bytes, ..JobResult::default() })
}

pub(super) fn on_worker(all: &BTreeMap<String, Volume>, worker: &str) -> Directories {
    let wanted = all.values().filter(|volume| !volume.is_abandoned);
    let places = wanted.filter_map(|it| Some((&it.name, it.location.as_ref().filter(|place| place.worker == worker)?)));
    places.map(|(name, place)| (name.clone(), place.directory.clone())).collect()
}

fn choose(
    orders: &VolumeMove,
    all: &BTreeMap<String, Volume>,
    (own, source): (&Directories, &Claim),
    bytes: u64,
) -> Result<Worker> {
    let mut names: Vec<_> = orders.workers.all.iter().filter(|(name, _)| **name != orders.from).collect();
    let is_followed = |name: &String| own.keys().any(|volume| all[volume].follows.as_ref() == Some(name));
    let must_follow = names.iter().any(|(name, _)| is_followed(name));
    names.retain(|(name, worker)| if must_follow { is_followed(name) } else { worker.ip.is_ok() });
    let mut fitting = Vec::new();
    for (name, _) in names {
        let mut worker = Worker::connect(&orders.workers, name)?;
        worker
            .ask(&Request::Erase(earlier_copies(own, source, &worker.claim)))
            .and_then(|()| worker.describe(&Request::Describe))?;
        let has_room = worker.claim.free_bytes >= bytes.saturating_add(SPARE_BYTES);
        fitting.extend((has_room && on_worker(all, name).len() + own.len() <= MOST_PER_WORKER).then_some(worker));
    }
    let best = fitting.into_iter().max_by_key(|it| (share_a_pool(&it.name, &orders.from), it.claim.free_bytes));
    best.with_context(|| {
        format!("no other worker has room for its {} volumes, which hold {} MiB", own.len(), bytes.div_ceil(1 << 20))
    })
}

/// What an earlier try has left on `other`. Where the source has no data of a volume, that may be all there is of it.
fn earlier_copies(own: &Directories, source: &Claim, other: &Claim) -> Vec<String> {
    let is_on_source = |volume| own.get(volume).is_some_and(|directory| source.directories.contains(directory));
    other
        .directories
        .iter()
        .filter(|it| split_directory(it).is_some_and(|(volume, _)| is_on_source(volume)))
        .cloned()
        .collect()
}

pub(super) struct Copy {
    pub source: Worker,
    pub target: Worker,
    pub directories: Directories,
}

impl Copy {
    pub fn pass_on(&mut self, request: &Request) -> Result<Answer> {
        self.source.send(request)?;
        self.source.receive(&mut |record| self.target.send_record(&record))
    }

    pub fn live_pass(&mut self) -> Result<()> {
        self.pass_on(&Request::Copy(self.directories.clone()))?;
        self.target.ask(&Request::ReadBack)
    }

    fn last_pass(&mut self, patience: Duration) -> Result<()> {
        let (began, mut copied) = (Instant::now(), Instant::now());
        while matches!(self.pass_on(&Request::Release(self.directories.clone()))?, Answer::InUse) {
            ensure!(began.elapsed() < patience, "a pod still uses one of them, long after the drain");
            if copied.elapsed() > PASS_INTERVAL {
                self.live_pass()?;
                copied = Instant::now();
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_erased_only_while_the_source_has_the_volume() {
        let [intact, lost, foreign] = [1, 2, 3].map(|number| format!("pvc-{number:036}"));
        let own = [&intact, &lost].map(|volume| (volume.clone(), volume.clone())).into();
        let source = Claim { directories: vec![intact.clone()], ..Claim::default() };
        let directories = [&intact, &lost, &foreign].map(|volume| format!("{volume}.0123abcd")).to_vec();
        let other = Claim { directories, ..Claim::default() };
        assert_eq!(earlier_copies(&own, &source, &other), other.directories[..1]);
    }
}
