//! The most memory that a backup takes, of a large tenant and of a small one. Then the figures of volumes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use berth_backup::archive::{Reader, VolumeWriter};
use berth_e2e::{Run, Space, mebibytes};
use berth_store::data::Entry;
use serde_json::json;

use super::Options;
use super::figure::{Figure, Target};

/// Parts of command lines.
const JOB: &str = "\0serve\0courier\0";
const COMMAND: &str = "\0backup\0demo\0";
const WORKER: &str = "\0serve\0worker\0";

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    let (mut baseline, mut berth) = (Vec::new(), Vec::new());
    Space::test("bench-backup", |space| {
        space.create("demo", &json!({}), 0)?;
        space.berth("backup demo --no-encrypt --to").arg(space.path("empty")).run()?;
        for (objects, samples) in [(10_000, &mut baseline), (100_000, &mut berth)] {
            space.berth("delete demo").run()?;
            restore_with(space, objects)?;
            *samples = (0..options.samples).map(|_| peak(space)).collect::<Result<_>>()?;
        }
        Ok(())
    })?;
    let (name, target) = ("Memory to back up 100,000 objects", Target::AtMost(1.5));
    let objects = Figure { name, unit: "MiB", berth, baseline_name: "10,000 objects", baseline, target };
    Ok([vec![objects], super::volumes::run(options)?].concat())
}

/// Much faster than through the API.
fn restore_with(space: &Space, objects: u32) -> Result<()> {
    let (mut reader, manifest) = Reader::open(File::open(space.path("empty"))?, |_| Ok(()))?;
    let mut writer = VolumeWriter::start(File::create(space.path("full"))?)?.finish(&manifest)?;
    while let Some(entry) = reader.next_entry()? {
        writer.add(&entry)?;
    }
    for name in (0..objects).map(|number| format!("filler-{number}")) {
        let text: String = (0..16).map(|part| berth_api::names::digest(&format!("{name} {part}"), 32)).collect();
        let metadata = json!({ "name": name, "namespace": "default" });
        let value = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "text": text } });
        writer.add(&Entry {
            key: format!("configmaps/default/{name}").into(),
            value: value.to_string().into(),
            ttl: 0,
        })?;
    }
    writer.finish()?;
    space.berth("restore demo --yes --from").arg(space.path("full")).run().map(drop)
}

/// The sum of the peaks of the command, the backup job and any worker. The sandbox's processes show in this computer's `/proc`.
pub fn peak(space: &Space) -> Result<f64> {
    let mut command = space.berth("backup demo --key");
    command.arg(space.path("key")).arg("--to").arg(space.path("measured"));
    let (backup, mut peaks) = (std::thread::spawn(move || command.run()), HashMap::new());
    while !backup.is_finished() {
        for process in fs::read_dir("/proc")?.flatten().map(|entry| entry.path()) {
            let read = |file| fs::read_to_string(process.join(file)).unwrap_or_default();
            let line = read("cmdline");
            let role = [JOB, COMMAND, WORKER].into_iter().find(|it| line.contains(it));
            // A worker's high-water mark is of its whole life.
            let field = if role == Some(WORKER) { "VmRSS" } else { "VmHWM" };
            if let Some((role, now)) = role.and_then(|role| Some((role, mebibytes(&read("status"), field)?))) {
                peaks.entry(role).and_modify(|peak: &mut f64| *peak = peak.max(now)).or_insert(now);
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    backup.join().map_err(|_| anyhow!("the backup panicked"))??;
    ensure!(peaks.contains_key(JOB) && peaks.contains_key(COMMAND), "the command or the backup job was not seen");
    Ok(peaks.values().sum())
}
