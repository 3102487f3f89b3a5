//! File operations that name the file when they fail, and that a crash cannot leave half done.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

pub fn read(path: impl AsRef<Path>) -> Result<String> {
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.as_ref().display()))
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(&path, content).with_context(|| format!("cannot write {}", path.as_ref().display()))
}

/// Readers see the old content or the new, even after a loss of power.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let draft = path.with_extension("draft");
    remove(&draft)?;
    let attempt = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// With its parents.
pub fn directory(path: impl AsRef<Path>) -> Result<()> {
    directory_with_mode(path.as_ref(), 0o755)
}

pub fn directory_with_mode(path: &Path, mode: u32) -> Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(mode)
        .create(path)
        .with_context(|| format!("cannot make {}", path.display()))
}

pub fn symlink(path: &Path, target: impl AsRef<Path>) -> Result<()> {
    remove(path)?;
    std::os::unix::fs::symlink(target, path).with_context(|| format!("cannot make the link {}", path.display()))
}

/// A file or a whole directory, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let remove = |it: fs::Metadata| if it.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match path.symlink_metadata().and_then(remove) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The names in a directory, in order.
pub fn list(path: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let names = fs::read_dir(path).and_then(|entries| entries.map(name).collect::<io::Result<Vec<_>>>());
    let mut names = names.with_context(|| format!("cannot list {}", path.display()))?;
    names.sort();
    Ok(names)
}

/// Makes [`is_held`] true of `path` until the result is dropped or this process dies, however it dies.
pub fn hold(path: &Path) -> Result<File> {
    // Locked before it has its name, so no reader's passing lock can be in the way.
    let draft = path.with_extension("draft");
    let attempt = || {
        let file = File::create(&draft)?;
        file.try_lock()?;
        fs::rename(&draft, path).map(|()| file)
    };
    attempt().with_context(|| format!("cannot lock {}", path.display()))
}

pub fn is_held(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
