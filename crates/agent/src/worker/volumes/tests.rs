//! Pauses of a real process in a real cgroup, by each means. Needs root.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use super::freezer::Freezer;
use super::pause::Pause;

const NONE: Option<&str> = None;
const LONG: Duration = Duration::from_mins(1);

struct Pod {
    home: TempDir,
    cgroup: PathBuf,
    writers: Vec<Child>,
}

impl Pod {
    fn new(name: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).expect("this test mounts cgroups, so it must run as root");
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
        let home = TempDir::new().unwrap();
        let root = home.path().join("cgroups");
        fs::create_dir(&root).unwrap();
        mount(Some("cgroup2"), &root, Some("cgroup2"), MsFlags::empty(), NONE).unwrap();
        let cgroup = root.join(format!("berth-test-{}-{name}", std::process::id()));
        fs::create_dir_all(cgroup.join("container")).unwrap();
        let mut pod = Self { home, cgroup, writers: Vec::new() };
        pod.start_writer();
        pod
    }

    fn start_writer(&mut self) {
        let mut shell = Command::new("sh");
        let script = "n=0; while [ $((n += 1)) -lt 1000000 ]; do echo >>log; done";
        let writer = shell.args(["-c", script]).current_dir(&self.home).spawn().unwrap();
        fs::write(self.cgroup.join("container/cgroup.procs"), writer.id().to_string()).unwrap();
        self.writers.push(writer);
    }

    fn pause(&self, freezer: Freezer, limit: Duration) -> Pause {
        let cgroup = self.cgroup.clone();
        Pause::of(freezer, move || Ok(vec![cgroup.clone()]), limit).unwrap()
    }

    fn writes_within(&self, time: Duration) -> bool {
        let size = || self.home.path().join("log").metadata().map_or(0, |it| it.len());
        let (before, deadline) = (size(), Instant::now() + time);
        while size() == before && Instant::now() < deadline {
            sleep(Duration::from_millis(5));
        }
        size() != before
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.writers.iter_mut().for_each(|writer| drop(writer.kill().and_then(|()| writer.wait())));
        drop(fs::remove_dir(self.cgroup.join("container")).and_then(|()| fs::remove_dir(&self.cgroup)));
        umount(&self.home.path().join("cgroups")).unwrap_or_default();
    }
}

const FREEZERS: [fn() -> Freezer; 2] = [|| Freezer::Unified([].into()), || Freezer::Signals([].into())];

#[test]
fn nothing_is_written_during_a_pause_and_it_ends_when_it_is_dropped() {
    for freezer in FREEZERS {
        let pod = Pod::new("dropped");
        assert!(pod.writes_within(LONG));
        let mut pause = pod.pause(freezer(), LONG);
        pause.wait_until_frozen().unwrap();
        assert!(!pod.writes_within(Duration::from_millis(200)));
        drop(pause);
        assert!(pod.writes_within(LONG));
    }
}

#[test]
fn a_pause_ends_by_itself_at_its_limit_and_then_fails() {
    for freezer in FREEZERS {
        let pod = Pod::new("overdue");
        let mut pause = pod.pause(freezer(), Duration::from_millis(100));
        drop(pause.wait_until_frozen());
        sleep(Duration::from_millis(200));
        assert!(pod.writes_within(LONG));
        assert!(pause.end().is_err());
    }
}

#[test]
fn a_process_that_starts_during_a_pause_is_stopped_and_noticed() {
    let mut pod = Pod::new("joined");
    let mut pause = pod.pause(Freezer::Signals([].into()), LONG);
    let before = pause.wait_until_frozen().unwrap();
    assert_eq!(pause.wait_until_frozen().unwrap(), before);
    pod.start_writer();
    assert!(pause.wait_until_frozen().unwrap() > before);
    assert!(!pod.writes_within(Duration::from_millis(200)));
}
