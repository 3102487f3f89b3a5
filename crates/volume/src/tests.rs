//! On a real file system. What only root may do is shown end to end.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, FallocateFlags, FileType, Mode, SeekFrom, XattrFlags};
use tempfile::TempDir;

use crate::record::{self, Data, Node, Record};
use crate::{Filler, Pass, Scanner};

const BLOCK: u64 = 64 << 10;

struct Copy {
    home: TempDir,
    scanner: Scanner,
    filler: Filler,
}

impl Copy {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join("from")).unwrap();
        let scanner = Scanner::new(&format!("pvc-{:036}", 0), &home.path().join("from"), home.path()).unwrap();
        Self { filler: Filler::new(&home.path().join("to")).unwrap(), scanner, home }
    }

    fn from(&self, name: &str) -> PathBuf {
        self.home.path().join("from").join(name)
    }

    /// Returns the bytes of data that it took.
    fn pass(&mut self) -> usize {
        let mut sent = 0;
        let mut sink = |record: Record| {
            let mut bytes = Vec::new();
            record.write(&mut bytes)?;
            sent += if let Record::Data(data) = &record { data.bytes.len() } else { 0 };
            self.filler.add(Record::read(&mut &*bytes)?.unwrap())
        };
        self.scanner.pass(Pass::Frozen, &mut sink).unwrap();
        sent
    }

    fn assert_same(mut self) -> TempDir {
        assert_eq!(listing(&self.home.path().join("to")), listing(&self.from("")));
        self.filler.verify(Pass::Frozen, self.home.path()).unwrap();
        self.home
    }
}

/// By the standard library, apart from the scanner's digest.
fn listing(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut open, mut inodes) = (BTreeMap::new(), vec![PathBuf::new()], BTreeMap::<_, Vec<_>>::new());
    while let Some(name) = open.pop() {
        let path = root.join(&name);
        let (found, mut attribute) = (path.symlink_metadata().unwrap(), [0; 16]);
        if found.is_dir() {
            open.extend(fs::read_dir(&path).unwrap().map(|entry| name.join(entry.unwrap().file_name())));
        }
        let contents = found.is_file().then(|| twox_hash::XxHash3_128::oneshot(&fs::read(&path).unwrap()));
        let attribute =
            rustix::fs::lgetxattr(&path, "user.note", &mut attribute).map(|length| attribute[..length].to_vec());
        let facts = (found.mode(), found.modified().unwrap(), contents, fs::read_link(&path).ok(), attribute.ok());
        inodes.entry(found.ino()).or_default().push(name.clone());
        all.insert(name, format!("{facts:?}"));
    }
    for mut names in inodes.into_values() {
        names.sort();
        for name in &names {
            all.get_mut(name).unwrap().push_str(&names[0].to_string_lossy());
        }
    }
    all
}

#[derive(Clone, Debug)]
enum Change {
    Write(String, u64, usize, u8),
    Resize(String, u64),
    Punch(String, u64, u64),
    Directory(String),
    Remove(String),
    Rename(String, String),
    Link(String, String),
    Symlink(String, String),
    Pipe(String),
    Mode(String, u32),
    Note(String, Option<u8>),
    Pass,
}

fn change() -> impl Strategy<Value = Change> {
    let (name, offset) = (|| "[abc](/[ab]){0,2}", || (0..40_u64, 0..2_u64).prop_map(|(pages, odd)| pages * 8192 + odd));
    prop_oneof![
        6 => (name(), offset(), 0..100_000_usize, 0..3_u8).prop_map(|(a, b, c, d)| Change::Write(a, b, c, d)),
        2 => (name(), offset()).prop_map(|(a, b)| Change::Resize(a, b)),
        2 => (name(), offset(), offset()).prop_map(|(a, b, c)| Change::Punch(a, b, c)),
        3 => name().prop_map(Change::Directory),
        2 => name().prop_map(Change::Remove),
        4 => (name(), name()).prop_map(|(a, b)| Change::Rename(a, b)),
        4 => (name(), name()).prop_map(|(a, b)| Change::Link(a, b)),
        1 => (name(), name()).prop_map(|(a, b)| Change::Symlink(a, b)),
        1 => name().prop_map(Change::Pipe),
        1 => (name(), 0..0o10_000_u32).prop_map(|(a, b)| Change::Mode(a, b | 0o700)),
        1 => (name(), any::<Option<u8>>()).prop_map(|(a, b)| Change::Note(a, b)),
        4 => Just(Change::Pass),
    ]
}

/// Many cannot be made, and fail.
fn make(change: &Change, copy: &mut Copy) -> Result<()> {
    let open = |name| {
        anyhow::ensure!(copy.from(name).metadata().ok().is_none_or(|it| it.is_file()), "it is no file");
        Ok(File::options().write(true).create(true).truncate(false).open(copy.from(name))?)
    };
    match change {
        Change::Write(name, offset, length, byte) => open(name)?.write_all_at(&vec![*byte; *length], *offset)?,
        Change::Resize(name, size) => open(name)?.set_len(*size)?,
        Change::Punch(name, offset, length) => {
            rustix::fs::fallocate(
                open(name)?,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                *offset,
                *length,
            )?;
        }
        Change::Directory(name) => fs::create_dir_all(copy.from(name))?,
        Change::Remove(name) => fs::remove_file(copy.from(name)).or_else(|_| fs::remove_dir_all(copy.from(name)))?,
        Change::Rename(old, new) => fs::rename(copy.from(old), copy.from(new))?,
        Change::Link(old, new) => fs::hard_link(copy.from(old), copy.from(new))?,
        Change::Symlink(target, name) => symlink(target, copy.from(name))?,
        Change::Pipe(name) => rustix::fs::mknodat(CWD, copy.from(name), FileType::Fifo, Mode::RWXU, 0)?,
        Change::Mode(name, mode) => fs::set_permissions(copy.from(name), fs::Permissions::from_mode(*mode))?,
        Change::Note(name, None) => rustix::fs::removexattr(copy.from(name), "user.note")?,
        Change::Note(name, Some(byte)) => {
            rustix::fs::setxattr(copy.from(name), "user.note", &[*byte], XattrFlags::empty())?;
        }
        Change::Pass => {
            copy.pass();
            // As if the next change came long after. The file system's clock must have moved on.
            std::thread::sleep(Duration::from_millis(11));
            copy.scanner.trust_times();
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn the_copy_ends_as_the_volume_is_whatever_changes_between_passes(changes in prop::collection::vec(change(), 0..60)) {
        let mut copy = Copy::new();
        for change in &changes {
            drop(make(change, &mut copy));
        }
        copy.pass();
        copy.assert_same();
    }
}

#[test]
fn a_later_pass_sends_only_the_blocks_that_differ_and_holes_stay() {
    let mut copy = Copy::new();
    let file = File::create(copy.from("table")).unwrap();
    file.write_all_at(&vec![1; 1 << 20], 1 << 24).unwrap();
    assert_eq!(copy.pass(), 1 << 20);
    // With the same size and time, as when two writes fall in one tick of the clock.
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"row", (1 << 24) + BLOCK).and_then(|()| file.set_modified(modified)).unwrap();
    assert_eq!(copy.pass() as u64, BLOCK);
    let home = copy.assert_same();
    assert_eq!(rustix::fs::seek(File::open(home.path().join("to/table")).unwrap(), SeekFrom::Data(0)), Ok(1 << 24));
}

#[test]
fn any_name_and_time_is_kept_and_reading_changes_no_time() {
    use std::os::unix::ffi::OsStrExt;
    let mut copy = Copy::new();
    let name = std::ffi::OsStr::from_bytes(b"-\n\xff \\*");
    let (file, long_ago) =
        (File::create(copy.from("").join(name)).unwrap(), SystemTime::UNIX_EPOCH - Duration::new(5, 7));
    file.write_all_at(b"text", 0).unwrap();
    file.set_times(fs::FileTimes::new().set_modified(long_ago).set_accessed(long_ago)).unwrap();
    copy.pass();
    for side in ["from", "to"] {
        assert_eq!(copy.home.path().join(side).join(name).metadata().unwrap().accessed().unwrap(), long_ago);
    }
    copy.assert_same();
}

#[test]
fn a_directory_that_keeps_turning_into_a_link_never_shows_what_is_outside() {
    let mut copy = Copy::new();
    let (outside, inner, link) = (copy.home.path().join("outside"), copy.from("inner"), copy.from("link"));
    for (directory, text) in [(&outside, "secret"), (&inner, "")] {
        fs::create_dir(directory).and_then(|()| fs::write(directory.join("file"), text)).unwrap();
    }
    symlink(&outside, &link).unwrap();
    let is_done = AtomicBool::new(false);
    let sent = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                rustix::fs::renameat_with(CWD, &inner, CWD, &link, rustix::fs::RenameFlags::EXCHANGE).unwrap();
            }
        });
        let sent =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..500).map(|_| copy.pass()).sum::<usize>()));
        is_done.store(true, Ordering::Relaxed);
        sent.unwrap()
    });
    assert_eq!(sent, 0);
    copy.pass();
    let _home = copy.assert_same();
    assert_eq!(fs::read(outside.join("file")).unwrap(), b"secret");
}

#[test]
fn no_record_writes_outside() {
    let node = |name: &str, mode| Node { name: name.into(), mode, size: 1, ..Node::default() };
    let (file, data) = (|name| node(name, 0o100_666), Record::Data(Data { offset: 0, bytes: "x".into() }));
    let attempts = [
        vec![Record::Node(file("../outside/file")), data.clone()],
        vec![Record::Node(node("..", 0o040_777)), Record::Node(file("new"))],
        vec![Record::Node(Node { is_patch: true, ..file("to-file") }), data.clone()],
        vec![Record::Node(file("to-file")), data.clone()],
        vec![
            Record::Node(node("to-directory", 0o040_777)),
            Record::Node(file("file")),
            data.clone(),
            Record::Leave(()),
        ],
        vec![Record::Node(Node { link: vec!["to-directory".into(), "file".into()], ..file("hard") })],
        vec![
            Record::Node(Node { link: vec!["to-file".into()], ..file("hard") }),
            Record::Node(Node { is_patch: true, ..file("hard") }),
            data,
        ],
        vec![Record::Remove("to-directory".into()), Record::Remove("..".into())],
        vec![Record::Leave(()), Record::Leave(()), Record::Node(file("new"))],
    ];
    for attempt in attempts {
        let Copy { home, mut filler, .. } = Copy::new();
        let outside = home.path().join("outside");
        fs::create_dir(&outside).and_then(|()| fs::write(outside.join("file"), "secret")).unwrap();
        let (before, owner) = (listing(&outside), outside.metadata().unwrap());
        let links = [("to-directory", "../outside"), ("to-file", "../outside/file")]
            .map(|(name, target)| Record::Node(Node { target: target.into(), ..node(name, 0o120_777) }));
        let mut add = |mut record| {
            if let Record::Node(node) = &mut record {
                (node.uid, node.gid) = (owner.uid(), owner.gid());
            }
            filler.add(record)
        };
        record::sample().into_iter().take(2).chain(links).try_for_each(&mut add).unwrap();
        drop(attempt.into_iter().try_for_each(add));
        assert_eq!(listing(&outside), before);
        assert_eq!(
            (outside.join("file").metadata().unwrap().nlink(), fs::read_dir(home.path()).unwrap().count()),
            (1, 3)
        );
    }
}

#[test]
fn a_copy_that_differs_is_not_verified() {
    let mut copy = Copy::new();
    fs::write(copy.from("file"), "right").unwrap();
    copy.pass();
    copy.filler.verify(Pass::live(copy.home.path()).unwrap(), copy.home.path()).unwrap();
    fs::write(copy.home.path().join("to/file"), "wrong").unwrap();
    assert!(copy.filler.verify(Pass::Frozen, copy.home.path()).unwrap_err().to_string().contains("does not read back"));
}

#[test]
fn a_hole_that_is_filled_during_a_pass_is_sent_by_the_next() {
    let mut copy = Copy::new();
    let file = File::create(copy.from("log")).unwrap();
    for offset in [0, BLOCK + 8192] {
        file.write_all_at(&[1; 4096], offset).unwrap();
    }
    // By then the scanner has found where the second block's data begins.
    let mut sink = |record| {
        if matches!(record, Record::Data(_)) {
            file.write_all_at(&[2; 4096], BLOCK)?;
        }
        copy.filler.add(record)
    };
    copy.scanner.pass(Pass::Frozen, &mut sink).unwrap();
    copy.pass();
    copy.assert_same();
}
