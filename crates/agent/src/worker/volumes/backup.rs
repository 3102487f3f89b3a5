//! One backup's or one move's passes over the worker's volumes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_volume::protocol::{Answer, Directories, Hook};
use berth_volume::record::Record;
use berth_volume::{Pass, Scanner};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

use super::halt::Halt;
use super::hooks::Hooks;
use super::pause::{Pause, pods_using};
use super::{Connection, claim};

/// Held from a backup's first hooks to its last, so that none thaws the pods of another.
static PODS: Mutex<()> = Mutex::const_new(());
const TIME_FOR_ANOTHER_BACKUP: Duration = Duration::from_mins(25);

/// When it is dropped, its pods are thawed, and then their hooks run.
#[derive(Default)]
pub struct Backup {
    pause: Option<Pause>,
    hooks: Hooks,
    lock: Option<MutexGuard<'static, ()>>,
    /// Those whose pods are prepared.
    volumes: Vec<String>,
    scanners: BTreeMap<String, Scanner>,
    last_pass: Option<File>,
    hidden: Vec<claim::Hidden>,
    halt: Option<Halt>,
}

impl Backup {
    pub fn copy(&mut self, directories: &Directories, connection: &mut Connection) -> Result<()> {
        self.scanners.retain(|volume, _| directories.contains_key(volume));
        for (volume, directory) in directories {
            if let Some(path) = claim::find(claim::root(), directory).filter(|_| !self.scanners.contains_key(volume)) {
                self.scanners.insert(volume.clone(), Scanner::new(volume, &path, claim::scratch())?);
            }
        }
        self.send(if self.halt.is_some() { Pass::Frozen } else { Pass::live(claim::root())? }, connection)
    }

    pub fn halt(&mut self) -> Result<()> {
        self.halt = Some(self.halt.take().map_or_else(Halt::new, Ok)?);
        Ok(())
    }

    fn send(&mut self, pass: Pass, connection: &mut Connection) -> Result<()> {
        let mut scanners = self.scanners.values_mut();
        scanners.try_for_each(|scanner| scanner.pass(pass, &mut |record| connection.send_record(&record)).map(drop))
    }

    pub fn release(&mut self, directories: &Directories, connection: &mut Connection) -> Result<Answer> {
        let is_in_use = || pods_using(&directories.keys().cloned().collect::<Vec<_>>()).map(|pods| !pods.is_empty());
        if is_in_use()? {
            return Ok(Answer::InUse);
        }
        let hidden = directories.values().map(|directory| claim::Hidden::new(directory)).collect::<Result<_>>()?;
        // The kubelet makes a pod's mount point before it looks for the directory.
        if is_in_use()? {
            return Ok(Answer::InUse);
        }
        self.hidden = hidden;
        self.send(Pass::Frozen, connection).map(|()| Answer::Done)
    }

    pub fn prepare(&mut self, volumes: Vec<String>, mut hooks: Vec<Hook>) -> Result<()> {
        let lock = Handle::current().block_on(async { timeout(TIME_FOR_ANOTHER_BACKUP, PODS.lock()).await });
        self.lock = Some(lock.context("another backup does not let go of the pods")?);
        let pods = pods_using(&volumes)?;
        self.volumes = volumes;
        hooks.retain(|hook| pods.contains(&hook.uid));
        self.hooks.run_first(hooks)
    }

    /// The pass goes to the disk, so that the pause does not depend on the network or on a bucket.
    pub fn freeze(&mut self, limit: Duration) -> Result<()> {
        ensure!(self.lock.is_some(), "the backup is not prepared");
        let mut file = BufWriter::new(tempfile::tempfile_in(claim::scratch())?);
        let pause = self.pause.insert(Pause::begin(self.volumes.clone(), limit)?);
        loop {
            let changes = pause.wait_until_frozen()?;
            for scanner in self.scanners.values_mut() {
                scanner.pass(Pass::Frozen, &mut |record| pause.check().and_then(|()| Ok(record.write(&mut file)?)))?;
            }
            // A process that started meanwhile may have written.
            if pause.wait_until_frozen()? == changes {
                self.last_pass = Some(file.into_inner()?);
                return Ok(());
            }
        }
    }

    pub fn thaw(&mut self, connection: &mut Connection) -> Result<Answer> {
        ensure!(self.lock.is_some(), "the backup is not prepared");
        let paused = self.pause.take().map(Pause::end).transpose()?.unwrap_or_default();
        let warnings = self.hooks.run_last();
        self.lock = None;
        if let Some(mut file) = self.last_pass.take() {
            file.rewind()?;
            let mut records = BufReader::new(file);
            while !records.fill_buf()?.is_empty() {
                connection.send_record(&Record::read(&mut records)?.context("the last pass is damaged")?)?;
            }
        }
        Ok(Answer::Thawed { milliseconds: paused.as_millis().try_into()?, warnings })
    }
}
