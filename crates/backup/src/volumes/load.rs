//! Has the workers fill new directories beside those in use. It runs on a thread that may block.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use berth_api::backup_job::{Manifest, VolumeTarget};
use berth_api::volume::{Location, VolumeChoice, split_directory, title};
use berth_volume::protocol::{Directories, Request};
use berth_volume::record::Record;

use super::objects::Volume;
use super::placement::Placement;
use super::worker::Worker;

pub struct Loader {
    placement: Placement,
    workers: BTreeMap<String, Worker>,
    /// The worker that gets the records of the current pass.
    current: Option<String>,
    /// Directories that no store will ever name again, so that nothing later could erase them.
    superseded: Vec<Location>,
    bytes: u64,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Outcome {
    /// How many volumes are filled or are to go.
    pub changed: usize,
    pub notes: Vec<String>,
}

impl Loader {
    /// Fails if there is no room. `live` has the tenant's volumes, unless it is new or has lost its store.
    pub fn start(
        manifest: &Manifest,
        target: &VolumeTarget,
        is_fork: bool,
        live: Option<&BTreeMap<String, Volume>>,
    ) -> Result<Self> {
        let workers = connect(target, live.is_none())?;
        let mut present: BTreeMap<_, _> = match live {
            Some(live) => live.values().filter_map(|it| Some((it.name.clone(), it.location.clone()?))).collect(),
            None => workers.values().flat_map(on_claim).collect(),
        };
        // Another tenant's volume of the same name is not the backup's.
        present.retain(|_, _| !is_fork);
        if target.choice == VolumeChoice::KeepIntact {
            let is_empty = |place: &Location| {
                workers.get(&place.worker).is_some_and(|it| !it.claim.directories.contains(&place.directory))
            };
            present.retain(|_, place| !is_empty(place));
        }
        let free = workers.values().map(|worker| (worker.name.clone(), worker.claim.free_bytes)).collect();
        let placement = Placement::decide(manifest, target, present, free)?;
        let replaced = placement.filled.keys().filter_map(|name| placement.present.get(name).cloned());
        let mut this = Self {
            superseded: replaced.filter(|_| live.is_none()).collect(),
            outcome: outcome(manifest, target.choice, &placement, live),
            bytes: manifest.volumes.iter().flatten().fold(0, |sum, it| sum.saturating_add(it.bytes)),
            current: None,
            placement,
            workers,
        };
        for worker in this.workers.values_mut() {
            let own = this.placement.filled.iter().filter(|(_, place)| place.worker == worker.name);
            let own: Directories = own.map(|(name, place)| (name.clone(), place.directory.clone())).collect();
            worker.send(&Request::Fill(own))?;
        }
        Ok(this)
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        if let Record::Begin(volume) = record {
            self.current = self.placement.filled.get(volume).map(|place| place.worker.clone());
        }
        self.current.as_ref().and_then(|name| self.workers.get_mut(name)).map_or(Ok(()), |it| it.send_record(record))
    }

    /// The workers begin to verify what they were given.
    pub fn commit(&mut self) -> Result<Placement> {
        self.workers.values_mut().try_for_each(|worker| worker.commit(self.bytes))?;
        Ok(std::mem::take(&mut self.placement))
    }

    /// Once all else has succeeded.
    pub fn finish(mut self) -> Result<Outcome> {
        self.workers.values_mut().try_for_each(Worker::wait)?;
        for Location { worker, directory } in self.superseded {
            let erased = self.workers.get_mut(&worker).map(|it| it.ask(&Request::Erase(vec![directory.clone()])));
            if let Some(Err(error)) = erased {
                self.outcome.notes.push(format!("{directory} is not erased: {error:#}"));
            }
        }
        Ok(self.outcome)
    }
}

/// Without what an earlier try has left on them.
fn connect(target: &VolumeTarget, must_see_all: bool) -> Result<BTreeMap<String, Worker>> {
    let mut workers = BTreeMap::new();
    for (name, known) in &target.workers.all {
        if let Err(why) = &known.ip {
            let is_needed = must_see_all && target.choice == VolumeChoice::KeepIntact;
            ensure!(!is_needed, "worker {name} {why}, so it is not known which volumes are intact");
            continue;
        }
        Worker::connect(&target.workers, name)?.ask(&Request::Discard(target.suffix.clone()))?;
        workers.insert(name.clone(), Worker::connect(&target.workers, name)?);
    }
    Ok(workers)
}

/// The newest directory of a volume comes last.
fn on_claim(worker: &Worker) -> impl Iterator<Item = (String, Location)> {
    worker.claim.directories.iter().filter_map(|directory| {
        let place = Location { worker: worker.name.clone(), directory: directory.clone() };
        Some((split_directory(directory)?.0.to_owned(), place))
    })
}

fn outcome(
    manifest: &Manifest,
    choice: VolumeChoice,
    placement: &Placement,
    live: Option<&BTreeMap<String, Volume>>,
) -> Outcome {
    let mut outcome = Outcome { changed: placement.filled.len(), notes: Vec::new() };
    if choice == VolumeChoice::Skip || manifest.volumes.is_none() {
        return outcome;
    }
    let saved = || manifest.volumes.iter().flatten();
    let known: BTreeSet<_> = saved().map(|it| &it.name).chain(manifest.left_out.iter().map(|it| &it.name)).collect();
    for volume in live.into_iter().flat_map(BTreeMap::values).filter(|it| !known.contains(&it.name)) {
        let fate = match &volume.location {
            _ if volume.is_abandoned => continue,
            None => "its claim is removed, and its data is not Berth's to erase".into(),
            Some(place) if volume.is_retained || choice == VolumeChoice::KeepIntact => {
                format!("its claim is removed, and its data stays on {}", place.worker)
            }
            Some(_) => "it is erased with its claim".into(),
        };
        outcome.changed += 1;
        outcome.notes.push(format!("{} was made since the backup: {fate}", title(&volume.name, &volume.claim)));
    }
    for (name, place) in placement.present.iter().filter(|(name, _)| live.is_none() && !known.contains(name)) {
        outcome
            .notes
            .push(format!("{name} is not of this backup: it has no claim, and its data stays on {}", place.worker));
    }
    let intact = saved().filter(|volume| !placement.filled.contains_key(&volume.name));
    outcome.notes.extend(intact.map(|it| format!("{} is intact, and is kept", title(&it.name, &it.claim))));
    outcome
}
