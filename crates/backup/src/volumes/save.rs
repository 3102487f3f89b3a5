//! Captures a tenant's volumes and its store's revision at one moment. It runs on a thread that may block.
//!
//! ```text
//! live passes, until little changes ─► hooks ─► all workers freeze and make a last pass ─► revision ─► thaw ─► hooks
//! ```
//!
//! Where the workers' claims have CSI snapshots, that is tried first. One snapshot is of one moment, so nothing is frozen
//! unless there are several.
//!
//! ```text
//! hooks ─► (freeze) ─► revision ─► sync ─► snapshots ─► (thaw) ─► hooks ─► one pass over each snapshot
//! ```

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_api::backup_job::{Original, Workers};
use berth_api::snapshot::SnapshotOrders;
use berth_api::volume::{BACKUP_ANNOTATION, LeftOut, Location, SavedVolume};
use berth_store::data::Data;
use berth_volume::protocol::{Answer, Directories, Request};
use berth_volume::record::{End, Record};
use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::objects::{self, Volume};
use super::snapshots;
use super::worker::Worker;
use crate::backup_job::say_ready;
use crate::entries::Spool;

const MOST_LIVE_PASSES: u32 = 4;
/// After a pass so short, the next has as little to copy as it will get.
const SHORT_PASS: Duration = Duration::from_secs(2);

pub type Sink<'a> = &'a mut dyn FnMut(&Record) -> Result<()>;

#[derive(Default)]
pub struct Moment {
    pub revision: i64,
    pub time: Timestamp,
    pub saved: Vec<SavedVolume>,
    pub left_out: Vec<LeftOut>,
    pub pause_milliseconds: u64,
    pub warnings: Vec<String>,
    pub snapshots: usize,
    pub snapshot_failure: Option<String>,
    /// Of the revision, if the store may have compacted that by now.
    pub entries: Option<Spool>,
}

/// The tenant's volumes, each with its place or why it is left out.
type Listing = Vec<(Volume, Result<Location, String>)>;

pub fn capture(store: &Data, original: &Original, sink: Sink) -> Result<Moment> {
    let (known, workers, places) = (original.workers.as_ref(), BTreeMap::new(), BTreeMap::new());
    let mut capture =
        Capture { store, known, scratch: &original.scratch, sink, workers, places, has_last_hooks: false };
    let (max_pause, mut snapshot_failure) = (Duration::from_secs(original.max_pause_seconds), None);
    if let Some(orders) = &original.snapshots {
        capture.find_sources()?;
        if !capture.workers.is_empty() && capture.workers.keys().all(|name| orders.workers.contains(name)) {
            capture.prepare()?;
            match capture.change_to_snapshots(orders, max_pause) {
                Ok((moment, listing, _ready)) => return capture.pass().map(|()| capture.account(moment, listing)),
                Err(error) => {
                    let why = format!("the volumes were copied, since their CSI snapshots failed: {error:#}");
                    tracing::warn!("{why}");
                    snapshot_failure = Some(why);
                    // A worker that loses its connection thaws its pods.
                    capture.workers.clear();
                }
            }
        }
    }
    until_little_changes(|| capture.find_sources().and_then(|()| capture.pass()))?;
    // A hook may have written much, such as a dump.
    if capture.prepare()? > SHORT_PASS {
        capture.pass()?;
    }
    capture.ask_all(&Request::Freeze(max_pause.as_millis().try_into()?))?;
    let mut moment = Moment { snapshot_failure, ..capture.now()? };
    let listing = capture.thaw(&mut moment)?;
    Ok(capture.account(moment, listing))
}

pub(super) fn until_little_changes(mut pass: impl FnMut() -> Result<()>) -> Result<()> {
    let mut last = Duration::MAX;
    for _ in 0..MOST_LIVE_PASSES {
        let began = Instant::now();
        pass()?;
        let took = began.elapsed();
        if took < SHORT_PASS || took > last / 2 {
            break;
        }
        last = took;
    }
    Ok(())
}

struct Capture<'a> {
    store: &'a Data,
    known: Option<&'a Workers>,
    scratch: &'a Path,
    sink: Sink<'a>,
    workers: BTreeMap<String, Source>,
    /// Where each volume was first seen.
    places: BTreeMap<String, Location>,
    has_last_hooks: bool,
}

struct Source {
    worker: Worker,
    asked: Directories,
    /// Of the latest round of passes.
    ends: BTreeMap<String, End>,
}

impl Source {
    /// Returns the answer.
    fn pass_on(&mut self, sink: Sink) -> Result<Answer> {
        let mut volume = String::new();
        self.ends.clear();
        self.worker.receive(&mut |record| {
            match &record {
                Record::Begin(name) if self.asked.contains_key(name) => volume.clone_from(name),
                Record::Begin(_) => bail!("it sends a volume that is not its own"),
                Record::End(end) => drop(self.ends.insert(volume.clone(), end.clone())),
                _ => {}
            }
            sink(&record)
        })
    }
}

impl Capture<'_> {
    fn volumes(&mut self, revision: i64) -> Result<Listing> {
        let (all, opted_out) = Handle::current().block_on(async {
            tokio::try_join!(objects::volumes(self.store, revision), objects::opted_out(self.store, revision))
        })?;
        let has_workers = self.known.is_some_and(|known| !known.all.is_empty());
        ensure!(
            !has_workers || all.values().all(|volume| volume.is_readable),
            "the tenant's own encryption hides its PersistentVolumes, so their data cannot be found: take them out of \
             its configuration, or back up without volumes"
        );
        for (name, place) in all.iter().filter_map(|(name, volume)| Some((name, volume.location.as_ref()?))) {
            let first = self.places.entry(name.clone()).or_insert_with(|| place.clone());
            ensure!(first == place, "{name} was moved or restored during the backup");
        }
        let judge = |volume: &Volume| match (&volume.location, self.known) {
            (None, _) if volume.csi_driver.is_empty() => Err("Berth does not provide it".into()),
            (None, _) => Err(format!("it is of the CSI driver {:.63}", volume.csi_driver)),
            (Some(_), None) => Err("the backup was made without volumes".into()),
            _ if opted_out.contains(&volume.claim) => Err(format!("its PVC has {BACKUP_ANNOTATION}: \"false\"")),
            (Some(place), Some(known)) if known.all.contains_key(&place.worker) => Ok(place.clone()),
            (Some(place), _) => Err(format!("its worker {} does not exist", place.worker)),
        };
        Ok(all.into_values().filter(|it| !it.is_abandoned).map(|it| (it.clone(), judge(&it))).collect())
    }

    /// For the volumes that there are now.
    fn find_sources(&mut self) -> Result<()> {
        let Some(known) = self.known.filter(|known| !known.all.is_empty()) else { return Ok(()) };
        self.workers.values_mut().for_each(|source| source.asked.clear());
        for (volume, place) in self.volumes(Handle::current().block_on(self.store.revision())?)? {
            let Ok(Location { worker, directory }) = place else { continue };
            let source = match self.workers.entry(worker) {
                Entry::Occupied(found) => found.into_mut(),
                Entry::Vacant(place) => {
                    let worker = Worker::connect(known, place.key())?;
                    place.insert(Source { worker, asked: Directories::new(), ends: BTreeMap::new() })
                }
            };
            source.asked.insert(volume.name, directory);
        }
        Ok(())
    }

    fn pass(&mut self) -> Result<()> {
        self.workers.values_mut().try_for_each(|source| {
            source.worker.send(&Request::Copy(source.asked.clone()))?;
            source.pass_on(self.sink).map(drop)
        })
    }

    /// One worker after the other, in the order of their names, so that two backups never wait for each other. Returns
    /// how long it took.
    fn prepare(&mut self) -> Result<Duration> {
        if self.workers.is_empty() {
            return Ok(Duration::ZERO);
        }
        let mut hooks =
            Handle::current().block_on(objects::hooks(self.store, &self.workers.keys().cloned().collect()))?;
        self.has_last_hooks = hooks.values().flatten().any(|hook| !hook.after.is_empty());
        let began = Instant::now();
        for (name, Source { worker, asked, .. }) in &mut self.workers {
            let volumes = asked.keys().cloned().collect();
            worker.ask(&Request::Prepare { volumes, hooks: hooks.remove(name).unwrap_or_default() })?;
        }
        Ok(began.elapsed())
    }

    /// Has snapshots taken, and connects to their pods in place of the workers. Nothing goes to the sink yet.
    /// They last until the handle is dropped.
    fn change_to_snapshots(
        &mut self,
        orders: &SnapshotOrders,
        max_pause: Duration,
    ) -> Result<(Moment, Listing, AbortOnDropHandle<()>)> {
        let pause = (self.workers.len() > 1).then_some(max_pause);
        if let Some(limit) = pause {
            // So that little is left to write during the pause.
            self.ask_all(&Request::Sync)?;
            self.ask_all(&Request::Freeze(limit.as_millis().try_into()?))?;
        }
        // First, so that no object tells of work which the volumes do not hold.
        let mut moment = Moment { snapshots: self.workers.len(), ..self.now()? };
        self.ask_all(&Request::Sync)?;
        let ready = say_ready()?;
        snapshots::wait_until_taken(orders, pause)?;
        let (listing, since) = (self.thaw(&mut moment)?, self.volumes(self.now()?.revision)?);
        // A snapshot may have caught one while it was being erased.
        let left: BTreeSet<_> = since.iter().map(|(volume, _)| &volume.name).collect();
        if let Some((gone, _)) = listing.iter().find(|(volume, place)| place.is_ok() && !left.contains(&volume.name)) {
            bail!("{} was deleted meanwhile", gone.name);
        }

        let (mut addresses, mut servers) = (snapshots::servers(orders)?, self.known.cloned().unwrap_or_default());
        for (name, server) in &mut servers.all {
            server.ip = addresses.remove(name).ok_or_else(|| "has no snapshot".into());
        }
        for (name, source) in &mut self.workers {
            source.worker = Worker::connect(&servers, name)?;
        }
        Ok((moment, listing, ready))
    }

    /// At once.
    fn ask_all(&mut self, request: &Request) -> Result<()> {
        self.workers.values_mut().try_for_each(|source| source.worker.send(request))?;
        self.workers.values_mut().try_for_each(|source| source.worker.wait())
    }

    fn now(&self) -> Result<Moment> {
        let revision = Handle::current().block_on(self.store.revision())?;
        Ok(Moment { revision, time: Timestamp::now(), ..Moment::default() })
    }

    /// Returns the volumes of that moment.
    fn thaw(&mut self, moment: &mut Moment) -> Result<Listing> {
        self.workers.values_mut().try_for_each(|source| source.worker.send(&Request::Thaw))?;
        // Hooks and snapshots can take longer than the store keeps the revision.
        let listing = self.volumes(moment.revision)?;
        if self.has_last_hooks || moment.snapshots > 0 {
            moment.entries = Some(Spool::write(self.store, moment.revision, self.scratch)?);
        }
        for source in self.workers.values_mut() {
            let Answer::Thawed { milliseconds, warnings } = source.pass_on(self.sink)? else {
                bail!("worker {} has not thawed", source.worker.name);
            };
            moment.pause_milliseconds = moment.pause_milliseconds.max(milliseconds);
            moment.warnings.extend(warnings.iter().take(3).map(|warning| format!("{warning:.500}")));
        }
        Ok(listing)
    }

    /// For every volume that the tenant had at that moment.
    fn account(&self, mut moment: Moment, listing: Listing) -> Moment {
        for (Volume { name, claim, location, shape, .. }, place) in listing {
            let captured = place.and_then(|place| {
                let source = self.workers.get(&place.worker).filter(|it| it.asked.get(&name) == Some(&place.directory));
                let source = source.ok_or("it was made during the backup")?;
                Ok((place.worker, source.ends.get(&name).ok_or("its worker has no directory for it")?))
            });
            match captured {
                Ok((worker, end)) => {
                    moment.saved.push(SavedVolume {
                        name,
                        claim,
                        worker,
                        bytes: end.bytes,
                        entries: end.entries,
                        shape: Some(shape),
                    });
                }
                Err(why) => moment.left_out.push(LeftOut { name, claim, worker: location.map(|it| it.worker), why }),
            }
        }
        moment
    }
}
