//! Fills new directories. A restore never writes to one that is in use.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result, bail};
use berth_volume::protocol::{Answer, Directories, Frame, Request};
use berth_volume::record::Record;
use berth_volume::{Filler, Pass};

use super::{Connection, claim};
use crate::files;

/// Takes the records up to `Commit`.
pub fn fill(directories: &Directories, connection: &mut Connection) -> Result<()> {
    let mut is_awaited = false;
    let outcome = take(directories, connection, &mut is_awaited).and_then(|fillers| commit(directories, fillers));
    if outcome.is_err() {
        directories.values().try_for_each(|directory| files::remove_tree(claim::draft(directory)?))?;
        // A job that is cut off in the middle of a write would never read why.
        while !is_awaited && matches!(connection.receive::<Request>(), Ok(Frame::Record(_))) {}
    }
    outcome
}

/// `is_awaited` tells whether the job has stopped writing, to wait for an answer.
fn take<'a>(
    directories: &'a Directories,
    connection: &mut Connection,
    is_awaited: &mut bool,
) -> Result<BTreeMap<&'a str, Filler>> {
    let start = |(volume, directory): (&'a String, &String)| Ok((&**volume, Filler::new(&claim::draft(directory)?)?));
    let (mut fillers, mut volume) = (directories.iter().map(start).collect::<Result<BTreeMap<_, _>>>()?, String::new());
    loop {
        let frame = connection.receive()?;
        *is_awaited = matches!(frame, Frame::Message(_));
        match frame {
            Frame::Message(Request::Commit) => return Ok(fillers),
            Frame::Message(Request::ReadBack) => {
                let pass = Pass::live(claim::root())?;
                fillers.values_mut().try_for_each(|filler| filler.verify(pass, claim::scratch()))?;
                connection.send(&Answer::Done)?;
            }
            Frame::Message(_) => bail!("the volumes are not committed"),
            Frame::Record(record) => {
                if let Record::Begin(name) = &record {
                    volume.clone_from(name);
                }
                let filler = fillers.get_mut(&*volume).context("a record is of no volume that is being filled")?;
                filler.add(record).with_context(|| format!("in {volume}"))?;
            }
        }
    }
}

fn commit(directories: &Directories, fillers: BTreeMap<&str, Filler>) -> Result<()> {
    std::thread::scope(|scope| {
        let synced = scope.spawn(claim::sync);
        for (volume, mut filler) in fillers {
            filler.verify(Pass::Frozen, claim::scratch()).with_context(|| format!("cannot verify {volume}"))?;
        }
        synced.join().ok().context("the sync has ended early")?
    })?;
    for directory in directories.values() {
        std::fs::rename(claim::draft(directory)?, claim::path(directory)?)?;
    }
    Ok(File::open(claim::root())?.sync_all()?)
}
