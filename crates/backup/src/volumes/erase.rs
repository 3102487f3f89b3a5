//! Erases the directories that a restore has replaced, or has filled in vain.

use std::collections::BTreeMap;

use anyhow::Result;
use berth_api::backup_job::UnusedVolumes;
use berth_volume::protocol::Request;

use super::objects::Volume;
use super::worker::Worker;

/// `unused` are the PersistentVolumes of the place that is erased, and `live` those that the tenant has. It may block.
pub fn run(orders: &UnusedVolumes, unused: &BTreeMap<String, Volume>, live: &BTreeMap<String, Volume>) -> Result<()> {
    let mut requests = BTreeMap::new();
    if let Some(suffix) = &orders.suffix {
        let running = orders.workers.all.iter().filter(|(_, worker)| worker.ip.is_ok());
        requests.extend(running.map(|(name, _)| (name.clone(), Request::Discard(suffix.clone()))));
    } else {
        let by_worker = spent(unused, live, orders.erases_newer);
        requests.extend(by_worker.into_iter().map(|(worker, directories)| (worker, Request::Erase(directories))));
    }
    // The claim of a worker that is gone has gone with it, or is kept on purpose.
    requests.retain(|worker, _| orders.workers.all.contains_key(worker));
    requests.iter().try_for_each(|(worker, request)| Worker::connect(&orders.workers, worker)?.ask(request))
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
    use berth_api::volume::Location;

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
