//! Writing files that other programs read at any moment, and checking files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::Context;
use aws_lc_rs::digest::{self, SHA256};

/// Readers see the old contents or the new. A file that is already right is left alone.
pub fn replace(path: impl AsRef<Path>, contents: &str) -> anyhow::Result<()> {
    let path = path.as_ref();
    if fs::read(path).is_ok_and(|old| old == contents.as_bytes()) {
        return Ok(());
    }
    let write = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        let draft = path.with_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(contents.as_bytes())?;
        file.sync_data()?;
        fs::rename(draft, path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Succeeds if there is no such file.
pub fn remove(path: impl AsRef<Path>) -> anyhow::Result<()> {
    match fs::remove_file(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.as_ref().display())),
    }
}

/// The same for a directory with all that it holds. Links are not followed.
pub fn remove_tree(path: impl AsRef<Path>) -> anyhow::Result<()> {
    let path = path.as_ref();
    if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return remove(path);
    }
    fs::remove_dir_all(path).with_context(|| format!("cannot remove {}", path.display()))
}

/// `None` if the file cannot be read.
pub fn sha256(path: &Path) -> Option<String> {
    let (mut file, mut sum, mut part) = (File::open(path).ok()?, digest::Context::new(&SHA256), vec![0; 16 << 10]);
    loop {
        match file.read(&mut part).ok()? {
            0 => return Some(hex::encode(sum.finish())),
            length => sum.update(&part[..length]),
        }
    }
}
