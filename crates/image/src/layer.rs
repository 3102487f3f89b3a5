//! A set of files, and the tar archive that it always turns into.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tar::{Builder, EntryType, Header};

use crate::Error;
use crate::digest::{Blob, Measure};

#[derive(Clone, Debug)]
enum Entry {
    Directory { mode: u32 },
    Copy { source: PathBuf, mode: u32, capabilities: u32 },
    Text { text: String, mode: u32 },
    Symlink(PathBuf),
}

/// The content of a layer, by absolute path in the image. Parent directories are implied, and root owns everything.
#[derive(Clone, Debug, Default)]
pub struct Files(BTreeMap<PathBuf, Entry>);

impl Files {
    /// The bit for [`Files::capable_program`] that lets a program listen on low ports.
    pub const NET_BIND_SERVICE: u32 = 1 << 10;

    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of `source` that anyone may run.
    pub fn program(&mut self, path: impl Into<PathBuf>, source: impl Into<PathBuf>) -> &mut Self {
        self.capable_program(path, source, 0)
    }

    /// The same, with a mask of file capabilities that are permitted and effective.
    pub fn capable_program(&mut self, path: impl Into<PathBuf>, source: impl Into<PathBuf>, mask: u32) -> &mut Self {
        self.add(path, Entry::Copy { source: source.into(), mode: 0o755, capabilities: mask })
    }

    /// A copy of `source` that anyone may read.
    pub fn data(&mut self, path: impl Into<PathBuf>, source: impl Into<PathBuf>) -> &mut Self {
        self.add(path, Entry::Copy { source: source.into(), mode: 0o644, capabilities: 0 })
    }

    pub fn copy_with_mode(&mut self, path: impl Into<PathBuf>, source: impl Into<PathBuf>, mode: u32) -> &mut Self {
        self.add(path, Entry::Copy { source: source.into(), mode, capabilities: 0 })
    }

    pub fn text(&mut self, path: impl Into<PathBuf>, text: impl Into<String>) -> &mut Self {
        self.add(path, Entry::Text { text: text.into(), mode: 0o644 })
    }

    /// A text that anyone may run.
    pub fn script(&mut self, path: impl Into<PathBuf>, text: impl Into<String>) -> &mut Self {
        self.add(path, Entry::Text { text: text.into(), mode: 0o755 })
    }

    pub fn symlink(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) -> &mut Self {
        self.add(path, Entry::Symlink(target.into()))
    }

    pub fn directory(&mut self, path: impl Into<PathBuf>, mode: u32) -> &mut Self {
        self.add(path, Entry::Directory { mode })
    }

    fn add(&mut self, path: impl Into<PathBuf>, entry: Entry) -> &mut Self {
        let path = path.into();
        for parent in path.ancestors().skip(1).filter(|parent| parent.file_name().is_some()) {
            self.0.entry(parent.to_owned()).or_insert(Entry::Directory { mode: 0o755 });
        }
        self.0.insert(path, entry);
        self
    }

    /// Reads every file once, to learn the layer's digest. They are read again only if a registry lacks the layer.
    pub fn seal(&self) -> Result<Layer, Error> {
        let mut measure = Measure::new();
        self.pack(&mut measure)?;
        Ok(Layer { files: Arc::new(self.clone()), tar: measure.finish() })
    }

    pub(crate) fn pack(&self, output: impl Write) -> Result<(), Error> {
        let mut archive = Builder::new(output);
        for (path, entry) in &self.0 {
            let name = archive_name(path).ok_or_else(|| Error::Destination(path.clone()))?;
            append(&mut archive, name, entry).map_err(|source| match entry {
                Entry::Copy { source: path, .. } => Error::Pack { path: path.clone(), source },
                _ => Error::Pack { path: path.clone(), source },
            })?;
        }
        archive.finish().map_err(|source| Error::Pack { path: "/".into(), source })
    }
}

/// Files whose digest is known. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(crate) files: Arc<Files>,
    pub(crate) tar: Blob,
}

fn archive_name(path: &Path) -> Option<&Path> {
    let name = path.strip_prefix("/").ok()?;
    (name.file_name().is_some() && name.components().all(|part| matches!(part, Component::Normal(_)))).then_some(name)
}

fn append(archive: &mut Builder<impl Write>, name: &Path, entry: &Entry) -> io::Result<()> {
    let header = |kind, mode, size| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    };
    match entry {
        Entry::Directory { mode } => {
            archive.append_data(&mut header(EntryType::Directory, *mode, 0), name, io::empty())
        }
        Entry::Symlink(target) => archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), name, target),
        Entry::Text { text, mode } => {
            archive.append_data(&mut header(EntryType::Regular, *mode, text.len() as u64), name, text.as_bytes())
        }
        Entry::Copy { source, mode, capabilities } => {
            // Asked before opening, since opening a pipe would wait for ever.
            if !source.metadata()?.is_file() {
                return Err(io::Error::other("not a regular file"));
            }
            let file = File::open(source)?;
            let size = file.metadata()?.len();
            if *capabilities != 0 {
                let value = capability_attribute(*capabilities);
                archive.append_pax_extensions([("SCHILY.xattr.security.capability", value.as_slice())])?;
            }
            let content = io::BufReader::with_capacity(1 << 18, file).take(size);
            archive.append_data(&mut header(EntryType::Regular, *mode, size), name, content)
        }
    }
}

/// The kernel's `vfs_cap_data`: revision 2 with the effective flag, then permitted and inheritable, low words first.
fn capability_attribute(permitted: u32) -> Vec<u8> {
    [0x0200_0001, permitted, 0, 0, 0].into_iter().flat_map(u32::to_le_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_follows_content_alone() {
        let directory = tempfile::tempdir().unwrap();
        let (one, two) = (directory.path().join("one"), directory.path().join("two"));
        std::fs::write(&one, "same").unwrap();
        std::fs::write(&two, "same").unwrap();
        File::open(&two).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();

        let first = Files::new().program("/a/b", &one).text("/c", "c").seal().unwrap();
        assert_eq!(first.tar, Files::new().text("/c", "c").program("/a/b", &two).seal().unwrap().tar);
        std::fs::write(&two, "else").unwrap();
        assert_ne!(first.tar, Files::new().text("/c", "c").program("/a/b", &two).seal().unwrap().tar);
    }

    #[test]
    fn parents_come_first_and_keep_their_modes() {
        let mut bytes = Vec::new();
        Files::new().directory("/tmp", 0o1777).text("/tmp/a/b", "").pack(&mut bytes).unwrap();
        let mut archive = tar::Archive::new(bytes.as_slice());
        let entries = archive.entries().unwrap().map(Result::unwrap);
        let seen: Vec<_> = entries.map(|it| (it.path().unwrap().into_owned(), it.header().mode().unwrap())).collect();
        assert_eq!(seen, [("tmp".into(), 0o1777), ("tmp/a".into(), 0o755), (PathBuf::from("tmp/a/b"), 0o644)]);
    }

    #[test]
    fn paths_outside_the_image_are_refused() {
        for path in ["relative", "/a/../../b", "/"] {
            assert!(matches!(Files::new().text(path, "").seal(), Err(Error::Destination(_))), "{path}");
        }
    }
}
