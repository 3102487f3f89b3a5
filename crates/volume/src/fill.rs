//! Writes the records of one volume into a directory.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FallocateFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::confined::{self, Handle};
use crate::record::{Data, End, Hole, Kind, Node, Record, Time};
use crate::scan::{Pass, Scanner};
use crate::syntax::Syntax;

pub struct Filler {
    directory: PathBuf,
    syntax: Syntax,
    /// From the root to the current one. Each gets its own settings last, since its entries change its times.
    directories: Vec<(OwnedFd, Node)>,
    file: Option<(File, Node)>,
    /// Of the last pass.
    end: Option<End>,
    reader: Option<Scanner>,
}

impl Filler {
    /// Makes `directory`, which must not exist.
    pub fn new(directory: &Path) -> Result<Self> {
        fs::mkdir(directory, Mode::RWXU).with_context(|| format!("cannot make {}", directory.display()))?;
        crate::quota::enclose(directory)?;
        Ok(Self {
            directory: directory.into(),
            syntax: Syntax::default(),
            directories: Vec::new(),
            file: None,
            end: None,
            reader: None,
        })
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        self.syntax.check(&record)?;
        if !matches!(record, Record::Data(_) | Record::Hole(_))
            && let Some((file, node)) = self.file.take()
        {
            settle(Handle::Open(file.as_fd()), &node).with_context(|| self.failure_at(&node.name))?;
        }
        let name = match (&record, &self.file) {
            (Record::Node(node), _) | (_, Some((_, node))) => node.name.clone(),
            _ => Vec::new(),
        };
        self.write(record).with_context(|| self.failure_at(&name))
    }

    /// Reads the directory, and fails unless it holds what the last pass saw. A live `pass` only reads, so that the
    /// next call can leave out what has not been written since.
    pub fn verify(&mut self, pass: Pass, scratch: &Path) -> Result<()> {
        self.syntax.check_end()?;
        let end = self.end.as_ref().context("it has had no data")?;
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(Scanner::with_seed("the copy", &self.directory, scratch, end.seed)?),
        };
        let found = reader.pass(pass, &mut |_| Ok(()))?;
        // A live pass may have seen one file in two states, under two names.
        ensure!(found.digest == end.digest || matches!(pass, Pass::Live(_)), "it does not read back as it was saved");
        Ok(())
    }

    fn failure_at(&self, name: &[u8]) -> String {
        let path = self.directories.iter().skip(1).map(|(_, node)| node.name.clone()).chain([name.to_vec()]);
        format!("cannot write {}", confined::shown(&path.collect::<Vec<_>>()))
    }

    fn write(&mut self, record: Record) -> Result<()> {
        match (record, self.directories.last(), &self.file) {
            (Record::Node(root), None, _) => self.directories.push((confined::root(&self.directory)?, root)),
            (Record::Node(node), Some((parent, _)), _) => match node.kind() {
                Some(Kind::Directory) => self.directories.push((enter(parent, &node.name)?, node)),
                Some(Kind::File) => self.file = Some((open_file(parent, &node)?, node)),
                Some(Kind::HardLink) => link(&self.directories[0].0, parent, &node)?,
                _ => make_other(parent, &node)?,
            },
            (Record::Data(Data { offset, bytes }), _, Some((file, _))) => file.write_all_at(&bytes, offset)?,
            (Record::Hole(hole), _, Some((file, _))) => punch(file, hole)?,
            (Record::Remove(name), Some((parent, _)), _) => confined::remove(parent, &name)?,
            (Record::Leave(()), Some((directory, node)), _) => {
                settle(Handle::Open(directory.as_fd()), node)?;
                self.directories.pop();
            }
            (Record::End(end), ..) => self.end = Some(end),
            (Record::Begin(_), ..) => {}
            _ => bail!("a record is out of place"),
        }
        Ok(())
    }
}

/// In place of whatever has that name.
fn replace<T>(parent: &OwnedFd, name: &[u8], make: impl Fn() -> rustix::io::Result<T>) -> Result<T> {
    match make() {
        Err(Errno::EXIST) => Ok(confined::remove(parent, name).and_then(|()| Ok(make()?))?),
        outcome => Ok(outcome?),
    }
}

fn enter(parent: &OwnedFd, name: &[u8]) -> Result<OwnedFd> {
    let open = || confined::open(parent, name, OFlags::RDONLY | OFlags::DIRECTORY);
    match open() {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
            replace(parent, name, || fs::mkdirat(parent, name, Mode::RWXU))?;
            Ok(open()?)
        }
        opened => Ok(opened?),
    }
}

fn open_file(parent: &OwnedFd, node: &Node) -> Result<File> {
    let file = File::from(if node.is_patch {
        let found = confined::find(parent, &node.name)?;
        ensure!(Kind::of(fs::fstat(&found)?.st_mode) == Some(Kind::File), "it is no file");
        confined::reopen(&found, OFlags::WRONLY)?
    } else {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        replace(parent, &node.name, || confined::open(parent, &node.name, flags))?
    });
    Ok(file.set_len(node.size).map(|()| file)?)
}

fn punch(file: &File, Hole { offset, length }: Hole) -> Result<()> {
    match fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length) {
        // As on NFS before 4.2. A scan never makes one so long.
        Err(Errno::NOTSUP) if length <= 1 << 20 => Ok(file.write_all_at(&vec![0; usize::try_from(length)?], offset)?),
        punched => Ok(punched?),
    }
}

fn link(root: &OwnedFd, parent: &OwnedFd, node: &Node) -> Result<()> {
    let (first, way) = node.link.split_last().context("it links to nothing")?;
    let step = |directory, name: &Vec<u8>| confined::open(directory, name, OFlags::PATH | OFlags::DIRECTORY);
    let directory = way.iter().try_fold(root.try_clone()?, step)?;
    replace(parent, &node.name, || fs::linkat(&directory, &**first, parent, &*node.name, AtFlags::empty()))
}

fn make_other(parent: &OwnedFd, node: &Node) -> Result<()> {
    let name = &*node.name;
    replace(parent, name, || match FileType::from_raw_mode(node.mode) {
        FileType::Symlink => fs::symlinkat(&*node.target, parent, name),
        special => fs::mknodat(parent, name, special, Mode::empty(), node.device),
    })?;
    settle(Handle::Found(confined::find(parent, name)?.as_fd()), node)
}

/// The owner comes first, since a change of it clears the set-id bits and the capabilities.
fn settle(handle: Handle, node: &Node) -> Result<()> {
    let (Handle::Open(file) | Handle::Found(file)) = handle;
    let (owner, group) = (Uid::from_raw_unchecked(node.uid), Gid::from_raw_unchecked(node.gid));
    fs::chownat(file, "", Some(owner), Some(group), AtFlags::EMPTY_PATH).context("cannot set its owner")?;
    // From an earlier pass, or from its directory's default ACL.
    for name in handle.attribute_names()? {
        if node.attributes.iter().all(|attribute| attribute.name != name) {
            fs::removexattr(handle.path(), name)?;
        }
    }
    for attribute in &node.attributes {
        fs::setxattr(handle.path(), &*attribute.name, &attribute.value, XattrFlags::empty())
            .with_context(|| format!("cannot set its attribute {:.255}", attribute.name.escape_ascii().to_string()))?;
    }
    let time = |time: Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.into() };
    let times = Timestamps { last_access: time(node.accessed), last_modification: time(node.modified) };
    let mode = Mode::from_raw_mode(node.mode);
    match handle {
        Handle::Open(file) => fs::fchmod(file, mode).and_then(|()| fs::futimens(file, &times))?,
        Handle::Found(_) => {
            (node.kind() != Some(Kind::Symlink)).then(|| fs::chmod(handle.path(), mode)).transpose()?;
            fs::utimensat(fs::CWD, handle.path(), &times, AtFlags::empty())?;
        }
    }
    Ok(())
}
