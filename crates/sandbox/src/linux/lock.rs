//! One change at a time, with no file left behind.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{process, progress};
use crate::files;
use crate::paths::{Paths, RUN_ROOT};

pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    pub fn sandbox(paths: &Paths) -> Result<Self> {
        Self::acquire(paths.run.with_extension("lock"), "the sandbox")
    }

    /// Taken after a sandbox's lock, never before.
    pub fn cache() -> Result<Self> {
        // No sandbox's name has an underscore.
        Self::acquire(Path::new(RUN_ROOT).join("_cache.lock"), "the download cache")
    }

    fn acquire(path: PathBuf, what: &str) -> Result<Self> {
        let what = format!("another command to finish with {what}");
        let file = match attempt(&path)? {
            Some(file) => file,
            None => progress::step(&format!("Waiting for {what}"), |_| {
                process::wait_for(&what, process::LONG * 2, || attempt(&path))
            })?,
        };
        Ok(Self { path, _file: file })
    }
}

fn attempt(path: &Path) -> Result<Option<File>> {
    files::directory(RUN_ROOT)?;
    let file = match OpenOptions::new().append(true).create(true).mode(0o600).open(path) {
        // The last holder has just removed the directory.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened.with_context(|| format!("cannot open {}", path.display()))?,
    };
    match file.try_lock() {
        // A holder removes the file before it lets go, and a lock on a removed file keeps nobody out.
        Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        let _ = fs::remove_dir(RUN_ROOT);
    }
}
