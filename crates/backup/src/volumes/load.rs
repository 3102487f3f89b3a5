//! Has the workers fill new directories beside those in use. It runs on a thread that may block.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, ensure};
use berth_api::backup_job::{Manifest, VolumeTarget};
use berth_api::shared::SHARED;
use berth_api::volume::{Location, SavedVolume, Shape, VolumeChoice, title};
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
    bytes: u64,
}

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
        let is_needed = live.is_none() || manifest.volumes.iter().flatten().next().is_some();
        let (workers, absence) = if is_needed { connect(target)? } else { Default::default() };
        if let Some(why) = absence.as_ref().filter(|_| live.is_none() && target.may_have_data) {
            ensure!(target.choice == VolumeChoice::Replace, "it is not known which volumes are intact: {why}");
        }
        let mut present = match live {
            Some(live) => live.values().filter_map(|it| Some((it.name.clone(), it.location.clone()?))).collect(),
            None => on_claims(&workers, manifest, target.choice)?,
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
        let placement = Placement::decide(manifest, target, present, free);
        let placement = placement
            .map_err(|error| absence.map_or_else(|| anyhow!("{error}"), |why| anyhow!("{error}. Also, {why}")))?;
        let mut this = Self {
            bytes: manifest.volumes.iter().flatten().fold(0, |sum, it| sum.saturating_add(it.bytes)),
            current: None,
            placement,
            workers,
        };
        for worker in this.workers.values_mut() {
            let own = this.placement.filled.iter().filter(|(_, place)| place.worker == worker.name);
            let own: Directories = own.map(|(name, place)| (name.clone(), place.directory.clone())).collect();
            if worker.name == SHARED {
                let shapes = manifest.volumes.iter().flatten().map(|it| (it.name.clone(), shape(it)));
                worker.ask(&Request::Shapes(shapes.collect()))?;
            }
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

    pub fn wait_until_verified(mut self) -> Result<()> {
        self.workers.values_mut().try_for_each(Worker::wait)
    }
}

/// Where the backup does not tell the size, the claim grows to it once the tenant runs.
fn shape(volume: &SavedVolume) -> Shape {
    let size = format!("{}Gi", (volume.bytes >> 29) + 1);
    volume.shape.clone().unwrap_or(Shape { size, ..Shape::default() })
}

/// Those that answer, without what an earlier try has left on them, and why one does not.
fn connect(target: &VolumeTarget) -> Result<(BTreeMap<String, Worker>, Option<String>)> {
    let (mut workers, mut absence) = (BTreeMap::new(), None);
    for name in target.workers.all.keys() {
        match Worker::connect(&target.workers, name) {
            Ok(mut worker) => {
                let must_look = name == SHARED && target.choice == VolumeChoice::KeepIntact;
                worker.ask(&Request::Discard(target.suffix.clone()))?;
                worker.describe(&if must_look { Request::Inspect } else { Request::Describe })?;
                workers.insert(name.clone(), worker);
            }
            Err(error) => absence = Some(format!("{error:#}")),
        }
    }
    Ok((workers, absence))
}

/// Of a volume's directories on one worker, the older are those that a restore has replaced.
fn on_claims(
    workers: &BTreeMap<String, Worker>,
    manifest: &Manifest,
    choice: VolumeChoice,
) -> Result<BTreeMap<String, Location>> {
    let mut found = BTreeMap::new();
    for (volume, place) in workers.values().flat_map(Worker::directories) {
        if let Some(other) = found.insert(volume.clone(), place.clone()).filter(|other| other.worker != place.worker) {
            let is_saved = manifest.volumes.iter().flatten().any(|it| it.name == volume);
            ensure!(
                is_saved && choice == VolumeChoice::Replace,
                "both {} and {} have data of {volume}: remove the directory that is out of date{}",
                other.worker,
                place.worker,
                if is_saved { ", or replace the volumes" } else { "" }
            );
        }
    }
    Ok(found)
}

/// `restored` names the PersistentVolumes that the tenant gets.
pub fn outcome(
    manifest: &Manifest,
    choice: VolumeChoice,
    (placement, restored): (&Placement, &BTreeSet<String>),
    live: Option<&BTreeMap<String, Volume>>,
) -> Outcome {
    let mut outcome = Outcome { changed: placement.filled.len(), notes: Vec::new() };
    for volume in live.into_iter().flat_map(BTreeMap::values).filter(|it| !restored.contains(&it.name)) {
        let fate = match &volume.location {
            _ if volume.is_abandoned || !volume.is_readable => continue,
            None => "its data is not Berth's to erase".into(),
            Some(place) if volume.is_retained || choice != VolumeChoice::Replace => {
                format!("its data stays on {}, in {}", place.worker, place.directory)
            }
            Some(_) => {
                outcome.changed += 1;
                "its data is erased".into()
            }
        };
        outcome
            .notes
            .push(format!("removed, since it is not of this backup: {}; {fate}", title(&volume.name, &volume.claim)));
    }
    for (_, place) in placement.present.iter().filter(|(name, _)| live.is_none() && !restored.contains(*name)) {
        outcome.notes.push(format!(
            "not of this backup: the data in {} stays on {}, with no claim",
            place.directory, place.worker
        ));
    }
    let saved = manifest.volumes.iter().flatten().filter(|_| choice == VolumeChoice::KeepIntact);
    let intact = saved.filter(|volume| !placement.filled.contains_key(&volume.name));
    outcome.notes.extend(intact.map(|it| format!("kept, since it is intact: {}", title(&it.name, &it.claim))));
    outcome
}
