//! Backups and restores of a volume, beside `tar | zstd | age` on the same files.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use berth_api::volume::WORKER_VOLUME_DIRECTORY;
use berth_e2e::{BUSYBOX, PATIENCE, Run, Space, Tenant, eventually};
use serde_json::json;

use super::Options;
use super::backup::peak;
use super::figure::{Figure, Target, median};
use crate::programs::{self, as_root};

const PIPELINE: &str = "tar, zstd and age";
const WRITER: &str = "while usleep 10000; do date >>/data/log; test ! -e /data/busy || date 1<>/data/files/file; done";

struct Contents {
    /// Writes `$1` tenths of them into the current directory.
    script: &'static str,
    is_one_file: bool,
    /// Of the backup, the restore, the memory and the pause.
    figures: [&'static str; 4],
}

const CONTENTS: [Contents; 2] = [
    Contents {
        script: "base64 </dev/urandom | head -c $(($1 * 214748365)) >file",
        is_one_file: true,
        figures: ["Back up 2 GiB", "Restore 2 GiB", "Memory to back up 2 GiB", "Pause with 2 GiB"],
    },
    Contents {
        script: "for part in $(seq $(($1 * 20))); do
            mkdir $part; base64 </dev/urandom | head -c 1024000 | split -b 1024 -a 3 - $part/
        done",
        is_one_file: false,
        figures: [
            "Back up 200,000 files",
            "Restore 200,000 files",
            "Memory to back up 200,000 files",
            "Pause with 200,000 files",
        ],
    },
];

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    programs::install(&[("age", "age"), ("zstd", "zstd")])?;
    let mut figures = Vec::new();
    Space::test("bench-volumes", |space| {
        let bench = Bench::start(space)?;
        let empty: Vec<_> =
            (0..options.samples).map(|_| Ok((bench.back_up()?.0, bench.restore()?))).collect::<Result<_>>()?;
        let (backups, restores): (Vec<_>, Vec<_>) = empty.into_iter().unzip();
        let fixed = (median(&backups), median(&restores));
        eprintln!("With an empty volume, a backup takes {:.1} s and a restore {:.1} s.", fixed.0, fixed.1);
        for contents in &CONTENTS {
            figures.extend(bench.measure(contents, fixed, options.samples)?);
            figures.extend(contents.is_one_file.then(|| bench.pause_in_a_large_file(options.samples)).transpose()?);
        }
        Ok(())
    })?;
    Ok(figures)
}

struct Bench<'a> {
    space: &'a Space,
    tenant: Tenant<'a>,
}

impl<'a> Bench<'a> {
    fn start(space: &'a Space) -> Result<Self> {
        let (tenant, labels) = (space.create("demo", &json!({}), 1)?, json!({ "app": "writer" }));
        let mounts = json!([{ "name": "data", "mountPath": "/data" }]);
        let container =
            json!({ "name": "main", "image": BUSYBOX, "command": ["sh", "-c", WRITER], "volumeMounts": mounts });
        let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "4Gi" } } });
        let pod = json!({ "containers": [container], "terminationGracePeriodSeconds": 1 });
        let spec = json!({
            "selector": { "matchLabels": labels },
            "template": { "metadata": { "labels": labels }, "spec": pod },
            "volumeClaimTemplates": [{ "metadata": { "name": "data" }, "spec": claim }],
        });
        let metadata = json!({ "name": "writer" });
        tenant
            .kubectl
            .apply(&json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec }))?;
        let this = Self { space, tenant };
        this.wait_for_writer().map(|()| this)
    }

    fn wait_for_writer(&self) -> Result<()> {
        self.tenant.wait_until(&["Ready", "UpToDate"])?;
        eventually(|| self.tenant.kubectl.shell("writer-0", "ls /data/log")).map(drop)
    }

    /// `fixed` has the seconds of a backup and of a restore of an empty volume.
    fn measure(&self, contents: &Contents, fixed: (f64, f64), samples: u8) -> Result<[Figure; 4]> {
        let [backup, restore, memory, pause] = contents.figures;
        let mut backup = Figure::new(PIPELINE, (backup, "s", Target::AtMost(1.25)));
        let mut restore = Figure::new(PIPELINE, (restore, "s", Target::AtMost(1.25)));
        let mut memory = Figure::new("a tenth of it", (memory, "MiB", Target::AtMost(1.2)));
        let mut pause = Figure::new("budget", (pause, "s", Target::AtMost(1.0)));
        let fill = |tenths: u8| {
            self.in_volume(&format!("rm -rf files; mkdir files; cd files; set -- {tenths}; {}; sync", contents.script))
        };
        fill(1)?;
        memory.baseline = (0..samples).map(|_| peak(self.space)).collect::<Result<_>>()?;
        fill(10)?;
        memory.berth = (0..samples).map(|_| peak(self.space)).collect::<Result<_>>()?;
        for _ in 0..samples {
            let packed = self.in_volume(
                r#"tar --xattrs --sparse -c files | zstd | age -e -i "$1/key" >"$1/packed"; sync "$1/packed""#,
            )?;
            let (seconds, paused) = self.back_up()?;
            backup.add(seconds - fixed.0, packed);
            pause.add(paused, 1.0);
            let unpacked = self.in_volume(r#"mkdir "$1/out"; age -d -i "$1/key" "$1/packed" | zstd -d | tar --xattrs -xC "$1/out"; sync -f "$1/out""#)?;
            self.in_volume(r#"rm -r "$1/out" "$1/packed"; sync"#)?;
            restore.add(self.restore()? - fixed.1, unpacked);
        }
        Ok([backup, restore, memory, pause])
    }

    /// As with a database: the last pass must read the whole file.
    fn pause_in_a_large_file(&self, samples: u8) -> Result<Figure> {
        let mut pause = Figure::new("budget", ("Pause with a writer in the 2 GiB", "s", Target::AtMost(1.0)));
        self.in_volume("touch busy")?;
        for _ in 0..samples {
            pause.add(self.back_up()?.1, 1.0);
        }
        self.in_volume("rm busy").map(|_| pause)
    }

    /// Returns the seconds of the command, and those of the pause.
    fn back_up(&self) -> Result<(f64, f64)> {
        let (began, mut command) = (Instant::now(), self.space.berth("backup demo --key"));
        command.arg(self.space.path("key")).arg("--to").arg(self.space.path("measured"));
        let said = command.start()?.finish_for_messages()?;
        let pause = said.split("frozen for ").nth(1).and_then(|rest| rest.split(' ').next()?.parse::<f64>().ok());
        Ok((began.elapsed().as_secs_f64(), pause.context("the backup does not tell its pause")? / 1000.0))
    }

    fn restore(&self) -> Result<f64> {
        let (began, mut command) = (Instant::now(), self.space.berth("restore demo --yes --key"));
        command.arg(self.space.path("key")).arg("--from").arg(self.space.path("measured"));
        let seconds = command.start()?.finish_within(PATIENCE * 3).map(|_| began.elapsed().as_secs_f64())?;
        self.wait_for_writer().map(|()| seconds)
    }

    /// Runs it on this computer, with the benchmark's own directory as `$1`. Returns its seconds.
    fn in_volume(&self, script: &str) -> Result<f64> {
        let enter = format!(r#"cd "$2"/root{WORKER_VOLUME_DIRECTORY}/pvc-*; {script}"#);
        let (mut shell, began) = (as_root("bash"), Instant::now());
        shell.args(["-ec", &enter, "bash"]).arg(self.space.path("")).arg(worker_process()?);
        programs::run(&mut shell).map(|()| began.elapsed().as_secs_f64())
    }
}

/// The sandbox's processes show in this computer's `/proc`.
fn worker_process() -> Result<PathBuf> {
    let is_worker =
        |it: &PathBuf| std::fs::read_to_string(it.join("cmdline")).is_ok_and(|it| it.contains("\0serve\0worker\0"));
    std::fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).find(is_worker).context("no worker runs")
}
