//! One pass over a volume's entries, in the order of the index of the pass before.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use prost::Message;
use rustix::fs::{self, AtFlags, Dir, OFlags, Stat};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::contents::{BLOCK, Contents};
use super::index::{self, EarlierSums, Seen};
use super::{Scanner, Sink};
use crate::confined::{self, Handle};
use crate::record::{End, Kind, Node, Record, Time};
use crate::syntax::DEEPEST;

/// Of one directory, and of files whose other names are yet to come. Both are held in memory.
const MOST_NAMES: usize = 5_000_000;
/// What the last part of a file, or a directory, is taken to waste.
const DISK_BLOCK: u64 = 4096;

pub struct Walk<'a, 'b> {
    scanner: &'a mut Scanner,
    index: index::Writer,
    sink: Sink<'a, 'b>,
    /// The names from the root to the current entry.
    path: Vec<Vec<u8>>,
    /// By inode.
    linked: HashMap<u64, FirstName>,
    digest: XxHash3_128,
    end: End,
    buffer: Vec<u8>,
}

/// Of a file that has several.
struct FirstName {
    path: Vec<Vec<u8>>,
    was_sent: bool,
    names_left: u64,
}

impl<'a, 'b> Walk<'a, 'b> {
    pub fn new(scanner: &'a mut Scanner, index: index::Writer, sink: Sink<'a, 'b>) -> Self {
        let (digest, end) = (XxHash3_128::with_seed(scanner.seed), End { seed: scanner.seed, ..End::default() });
        Self { scanner, index, sink, path: Vec::new(), linked: HashMap::new(), digest, end, buffer: Vec::new() }
    }

    pub fn run(mut self, root: &OwnedFd) -> Result<(End, index::Writer)> {
        let walked = fs::fstat(root).map_err(Into::into).and_then(|stat| self.directory(root, &stat, true));
        walked.with_context(|| format!("at {} in {}", confined::shown(&self.path), self.scanner.volume))?;
        Ok((End { digest: self.digest.finish_128().to_be_bytes().into(), ..self.end }, self.index))
    }

    /// `is_known` if its entries come next in the old index.
    fn directory(&mut self, found: &OwnedFd, stat: &Stat, is_known: bool) -> Result<()> {
        ensure!(self.path.len() < DEEPEST, "directories are nested over {DEEPEST} deep");
        let directory = open_quietly(found)?;
        let node = self.node(stat, Handle::Open(directory.as_fd()))?;
        let seen = Seen { bytes: DISK_BLOCK, digest: self.digest_of(&node, 0), ..self.seen(stat) };
        self.count(&seen);
        if !self.path.is_empty() {
            self.index.add(&seen)?;
        }
        (self.sink)(Record::Node(node))?;
        let mut old = if is_known { self.scanner.index.next()? } else { None };
        for name in names_in(&directory)? {
            self.remove_before(Some(&name), &mut old)?;
            let same = old.take_if(|it| it.name == name);
            self.path.push(name);
            self.entry(&directory, same.as_ref())?;
            self.path.pop();
            if same.is_some() {
                old = self.scanner.index.next()?;
            }
        }
        self.remove_before(None, &mut old)?;
        self.digest.write(b"/");
        self.index.leave()?;
        (self.sink)(Record::Leave(()))
    }

    /// With no `name`, all that are left of the directory.
    fn remove_before(&mut self, name: Option<&[u8]>, old: &mut Option<Seen>) -> Result<()> {
        while let Some(gone) = old.take_if(|it| name.is_none_or(|name| *it.name < *name)) {
            self.scanner.index.skip_contents(&gone)?;
            (self.sink)(Record::Remove(gone.name))?;
            *old = self.scanner.index.next()?;
        }
        Ok(())
    }

    fn entry(&mut self, directory: &OwnedFd, old: Option<&Seen>) -> Result<()> {
        let name = self.name();
        if let Some(old) = old.filter(|it| !it.is_directory())
            && let Ok(stat) = fs::statat(directory, &*name, AtFlags::SYMLINK_NOFOLLOW)
            && self.is_unchanged(old, &stat)
        {
            self.note_name(&stat, false)?;
            return self.finish(old);
        }
        let found = match confined::find(directory, &name) {
            // What is mounted there is no part of the volume.
            Err(Errno::NOENT | Errno::XDEV) => None,
            found => Some(found?),
        };
        let found = found.map(|found| fs::fstat(&found).map(|stat| (found, stat))).transpose()?;
        if let Some((found, stat)) = found.as_ref().filter(|(_, it)| Kind::of(it.st_mode) == Some(Kind::Directory)) {
            return self.directory(found, stat, old.is_some_and(Seen::is_directory));
        }
        old.map(|old| self.scanner.index.skip_contents(old)).transpose()?;
        let Some((found, stat)) = found else { return old.map_or(Ok(()), |_| (self.sink)(Record::Remove(name))) };
        let seen = match self.first_name(&stat).map(|first| first.path.clone()) {
            Some(link) => self.send_link(&stat, link)?,
            None if Kind::of(stat.st_mode) == Some(Kind::File) => self.send_file(&found, &stat, old)?,
            None => self.send_other(&found, &stat)?,
        };
        self.note_name(&stat, true)?;
        self.finish(&seen)
    }

    fn is_unchanged(&self, old: &Seen, stat: &Stat) -> bool {
        let has_its_link = match self.first_name(stat) {
            // A file that was sent anew has lost its other names.
            Some(first) => !first.was_sent && first.path == old.link,
            None => old.link.is_empty(),
        };
        has_its_link
            && (old.inode, old.mode, old.changed, old.size) == (stat.st_ino, stat.st_mode, changed(stat), size(stat))
            && old.changed.seconds < self.scanner.trusted_before
    }

    fn send_link(&mut self, stat: &Stat, link: Vec<Vec<u8>>) -> Result<Seen> {
        let node = Node { name: self.name(), link: link.clone(), ..Node::default() };
        let seen = Seen { link, digest: self.digest_of(&node, 0), ..self.seen(stat) };
        (self.sink)(Record::Node(node)).map(|()| seen)
    }

    fn send_file(&mut self, found: &OwnedFd, stat: &Stat, old: Option<&Seen>) -> Result<Seen> {
        let (file, size) = (open_quietly(found)?, size(stat));
        let patched = old.filter(|old| old.inode == stat.st_ino && old.sum_count > 0 && size > BLOCK);
        let node = Node { size, is_patch: patched.is_some(), ..self.node(stat, Handle::Open(file.as_fd()))? };
        (self.sink)(Record::Node(node.clone()))?;
        let (first_sum, earlier) = (self.scanner.sums.count, patched.map(EarlierSums::of).unwrap_or_default());
        let (sums, seed, buffer) = (&mut self.scanner.sums, self.scanner.seed, &mut self.buffer);
        let (contents, bytes) = Contents { file: file.into(), size, earlier, sums, seed, buffer }.send(self.sink)?;
        Ok(Seen {
            digest: self.digest_of(&node, contents),
            bytes: bytes.next_multiple_of(DISK_BLOCK),
            first_sum,
            sum_count: self.scanner.sums.count - first_sum,
            ..self.seen(stat)
        })
    }

    fn send_other(&mut self, found: &OwnedFd, stat: &Stat) -> Result<Seen> {
        let mut node = self.node(stat, Handle::Found(found.as_fd()))?;
        match node.kind() {
            Some(Kind::Symlink) => node.target = fs::readlinkat(found, "", Vec::new())?.into_bytes(),
            _ => node.device = stat.st_rdev,
        }
        let seen = Seen { digest: self.digest_of(&node, 0), ..self.seen(stat) };
        (self.sink)(Record::Node(node)).map(|()| seen)
    }

    fn first_name(&self, stat: &Stat) -> Option<&FirstName> {
        self.linked.get(&stat.st_ino).filter(|_| stat.st_nlink > 1)
    }

    #[allow(clippy::useless_conversion, reason = "its width differs between architectures")]
    fn note_name(&mut self, stat: &Stat, was_sent: bool) -> Result<()> {
        if stat.st_nlink > 1 {
            ensure!(self.linked.len() < MOST_NAMES, "over {MOST_NAMES} files have hard links");
            match self.linked.entry(stat.st_ino) {
                Entry::Occupied(first) if first.get().names_left == 1 => drop(first.remove()),
                Entry::Occupied(mut first) => first.get_mut().names_left -= 1,
                Entry::Vacant(place) => {
                    let names_left = u64::from(stat.st_nlink) - 1;
                    place.insert(FirstName { path: self.path.clone(), was_sent, names_left });
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self, seen: &Seen) -> Result<()> {
        self.count(seen);
        Ok(self.index.add(seen)?)
    }

    fn count(&mut self, seen: &Seen) {
        self.digest.write(&seen.digest);
        (self.end.bytes, self.end.entries) = (self.end.bytes + seen.bytes, self.end.entries + 1);
    }

    fn name(&self) -> Vec<u8> {
        self.path.last().cloned().unwrap_or_default()
    }

    fn node(&self, stat: &Stat, handle: Handle) -> Result<Node> {
        Ok(Node {
            name: self.name(),
            mode: stat.st_mode,
            uid: stat.st_uid,
            gid: stat.st_gid,
            modified: time(stat.st_mtime, stat.st_mtime_nsec),
            accessed: time(stat.st_atime, stat.st_atime_nsec),
            attributes: handle.attributes()?,
            ..Node::default()
        })
    }

    fn seen(&self, stat: &Stat) -> Seen {
        let (name, mode, inode) = (self.name(), stat.st_mode, stat.st_ino);
        Seen { name, mode, inode, changed: changed(stat), size: size(stat), ..Seen::default() }
    }

    /// Without what another file system may round or order in its own way.
    fn digest_of(&self, node: &Node, contents: u128) -> Vec<u8> {
        let (modified, accessed, attributes, is_patch) = Default::default();
        let mut bytes = Node { modified, accessed, attributes, is_patch, ..node.clone() }.encode_to_vec();
        bytes.extend(contents.to_be_bytes());
        XxHash3_128::oneshot_with_seed(self.scanner.seed, &bytes).to_be_bytes().into()
    }
}

/// Without changing its time of access, where that is allowed.
fn open_quietly(found: &OwnedFd) -> rustix::io::Result<OwnedFd> {
    match confined::reopen(found, OFlags::RDONLY | OFlags::NOATIME) {
        Err(Errno::PERM) => confined::reopen(found, OFlags::RDONLY),
        opened => opened,
    }
}

fn names_in(directory: &OwnedFd) -> Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in Dir::new(directory.try_clone()?)? {
        names.extend(Some(entry?.file_name().to_bytes().to_vec()).filter(|name| !matches!(&**name, b"." | b"..")));
        ensure!(names.len() <= MOST_NAMES, "a directory has over {MOST_NAMES} entries");
    }
    names.sort_unstable();
    // One that is renamed meanwhile can be listed twice.
    names.dedup();
    Ok(names)
}

fn time(seconds: i64, nanoseconds: u64) -> Time {
    Time { seconds, nanoseconds: nanoseconds.try_into().unwrap_or_default() }
}

fn changed(stat: &Stat) -> Time {
    time(stat.st_ctime, stat.st_ctime_nsec)
}

fn size(stat: &Stat) -> u64 {
    stat.st_size.try_into().unwrap_or_default()
}
