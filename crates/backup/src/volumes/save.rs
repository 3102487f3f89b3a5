//! Captures a tenant's volumes and its store's revision at one moment. It runs on a thread that may block.
//!
//! ```text
//! live passes, until little changes ─► hooks ─► all workers freeze and make a last pass ─► revision ─► thaw ─► hooks
//! ```

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_api::backup_job::{Original, Workers};
use berth_api::volume::{BACKUP_ANNOTATION, LeftOut, Location, SavedVolume};
use berth_store::data::Data;
use berth_volume::protocol::{Answer, Directories, Request};
use berth_volume::record::{End, Record};
use jiff::Timestamp;
use tokio::runtime::Handle;

use super::objects::{self, Volume};
use super::worker::Worker;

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
}

pub fn capture(store: &Data, original: &Original, sink: Sink) -> Result<Moment> {
    let (known, workers, places) = (original.workers.as_ref(), BTreeMap::new(), BTreeMap::new());
    let mut capture = Capture { store, known, sink, workers, places };
    until_little_changes(|| capture.copy())?;
    capture.prepare()?;
    let mut moment = capture.freeze(Duration::from_secs(original.max_pause_seconds))?;
    capture.account(&mut moment)?;
    Ok(moment)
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
    sink: Sink<'a>,
    workers: BTreeMap<String, Source>,
    /// Where each volume was first seen.
    places: BTreeMap<String, Location>,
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
    /// Each with its place, or why it is left out.
    fn volumes(&mut self, revision: i64) -> Result<Vec<(Volume, Result<Location, String>)>> {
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
            _ if opted_out.contains(&volume.claim) => Err(format!("its claim has {BACKUP_ANNOTATION}: \"false\"")),
            (Some(place), Some(known)) if known.all.contains_key(&place.worker) => Ok(place.clone()),
            (Some(place), _) => Err(format!("its worker {} does not exist", place.worker)),
        };
        Ok(all.into_values().filter(|it| !it.is_abandoned).map(|it| (it.clone(), judge(&it))).collect())
    }

    /// A live pass over the volumes that there are now.
    fn copy(&mut self) -> Result<()> {
        let Some(known) = self.known.filter(|known| !known.all.is_empty()) else { return Ok(()) };
        self.workers.values_mut().for_each(|source| source.asked.clear());
        for (volume, place) in self.volumes(Handle::current().block_on(self.store.revision())?)? {
            let Ok(Location { worker, directory }) = place else { continue };
            let source = match self.workers.entry(worker) {
                std::collections::btree_map::Entry::Occupied(found) => found.into_mut(),
                std::collections::btree_map::Entry::Vacant(place) => {
                    let worker = Worker::connect(known, place.key())?;
                    place.insert(Source { worker, asked: Directories::new(), ends: BTreeMap::new() })
                }
            };
            source.asked.insert(volume.name, directory);
        }
        self.pass()
    }

    fn pass(&mut self) -> Result<()> {
        self.workers.values_mut().try_for_each(|source| {
            source.worker.send(&Request::Copy(source.asked.clone()))?;
            source.pass_on(self.sink).map(drop)
        })
    }

    /// One worker after the other, in the order of their names, so that two backups never wait for each other.
    fn prepare(&mut self) -> Result<()> {
        if self.workers.is_empty() {
            return Ok(());
        }
        let mut hooks =
            Handle::current().block_on(objects::hooks(self.store, &self.workers.keys().cloned().collect()))?;
        let began = Instant::now();
        for (name, source) in &mut self.workers {
            source.worker.ask(&Request::Prepare(hooks.remove(name).unwrap_or_default()))?;
        }
        // A hook may have written much, such as a dump.
        if began.elapsed() > SHORT_PASS { self.pass() } else { Ok(()) }
    }

    fn freeze(&mut self, limit: Duration) -> Result<Moment> {
        let (mut moment, request) = (Moment::default(), Request::Freeze(limit.as_millis().try_into()?));
        self.workers.values_mut().try_for_each(|source| source.worker.send(&request))?;
        self.workers.values_mut().try_for_each(|source| source.worker.wait())?;
        (moment.revision, moment.time) = (Handle::current().block_on(self.store.revision())?, Timestamp::now());
        self.workers.values_mut().try_for_each(|source| source.worker.send(&Request::Thaw))?;
        for source in self.workers.values_mut() {
            let Answer::Thawed { milliseconds, warnings } = source.pass_on(self.sink)? else {
                bail!("worker {} has not thawed", source.worker.name);
            };
            moment.pause_milliseconds = moment.pause_milliseconds.max(milliseconds);
            moment.warnings.extend(warnings.iter().take(3).map(|warning| format!("{warning:.500}")));
        }
        Ok(moment)
    }

    /// For every volume that the tenant had at that moment.
    fn account(&mut self, moment: &mut Moment) -> Result<()> {
        for (Volume { name, claim, location, .. }, place) in self.volumes(moment.revision)? {
            let captured = place.and_then(|place| {
                let source = self.workers.get(&place.worker).filter(|it| it.asked.get(&name) == Some(&place.directory));
                let source = source.ok_or("it was made during the backup")?;
                Ok((place.worker, source.ends.get(&name).ok_or("its worker has no directory for it")?))
            });
            match captured {
                Ok((worker, end)) => {
                    moment.saved.push(SavedVolume { name, claim, worker, bytes: end.bytes, entries: end.entries });
                }
                Err(why) => moment.left_out.push(LeftOut { name, claim, worker: location.map(|it| it.worker), why }),
            }
        }
        Ok(())
    }
}
