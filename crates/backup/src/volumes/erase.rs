//! Erases the directories that a restore has replaced, or has filled in vain. It runs on a thread that may block.

use std::collections::BTreeMap;

use anyhow::Result;
use berth_api::backup_job::{UnusedVolumes, Workers};
use berth_api::volume::Location;
use berth_volume::protocol::Request;

use super::objects::Volume;
use super::worker::Worker;

/// Those that a restore has filled, and that the tenant never used.
pub fn given_up(workers: &Workers, suffix: &str) -> Result<()> {
    running(workers).try_for_each(|worker| worker?.ask(&Request::Discard(suffix.into())))
}

/// The other directories of the `live` volumes, where no old store is left to name them.
pub fn superseded(workers: &Workers, live: &BTreeMap<String, Volume>) -> Result<()> {
    running(workers).try_for_each(|worker| {
        let mut worker = worker?;
        let is_superseded = |(name, place): &(String, Location)| {
            live.get(name).and_then(|it| it.location.as_ref()).is_some_and(|it| it != place)
        };
        let old = worker.directories().filter(is_superseded).map(|(_, place)| place.directory).collect();
        worker.ask(&Request::Erase(old))
    })
}

/// `unused` are the PersistentVolumes of the place that is erased, and `live` those that the tenant has.
pub fn unused(
    orders: &UnusedVolumes,
    unused: &BTreeMap<String, Volume>,
    live: &BTreeMap<String, Volume>,
) -> Result<()> {
    let mut by_worker = spent(unused, live, orders.erases_newer);
    // The claim of a worker that is gone has gone with it, or is kept on purpose.
    by_worker.retain(|worker, _| orders.workers.all.contains_key(worker));
    by_worker
        .into_iter()
        .try_for_each(|(worker, old)| Worker::connect(&orders.workers, &worker)?.ask(&Request::Erase(old)))
}

fn running(workers: &Workers) -> impl Iterator<Item = Result<Worker>> {
    workers.all.iter().filter(|(_, worker)| worker.ip.is_ok()).map(|(name, _)| Worker::connect(workers, name))
}

/// The directories, by their workers.
fn spent(
    unused: &BTreeMap<String, Volume>,
    live: &BTreeMap<String, Volume>,
    erases_newer: bool,
) -> BTreeMap<String, Vec<String>> {
    let mut spent = BTreeMap::<_, Vec<_>>::new();
    for (old, place) in unused.values().filter_map(|old| Some((old, old.location.as_ref()?))) {
        let is_spent = match live.get(&old.name) {
            Some(new) => new.location.as_ref().is_some_and(|new| new != place),
            None => old.is_abandoned || (erases_newer && !old.is_retained),
        };
        if is_spent {
            spent.entry(place.worker.clone()).or_default().push(place.directory.clone());
        }
    }
    spent
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_replaced_or_was_made_since_is_erased() {
        let volume = |name: &str, suffix: &str| {
            let location = Some(Location { worker: "w".into(), directory: format!("{name}{suffix}") });
            (
                name.to_owned(),
                Volume { name: name.into(), location, is_retained: name == "retained", ..Volume::default() },
            )
        };
        let old = ["hidden", "kept", "newer", "replaced", "retained"].map(|name| volume(name, "")).into();
        let live = [("hidden".into(), Volume::default()), volume("kept", ""), volume("replaced", ".1")].into();
        assert_eq!(spent(&old, &live, true)["w"], ["newer", "replaced"]);
        assert_eq!(spent(&old, &live, false)["w"], ["replaced"]);
    }
}
