//! Backups and their keys, as files on the user's computer.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_api::Backup;
use berth_backup::keys::Keys;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{Reporter, Target, backup};

const LONGEST_KEY_FILE: u64 = 1 << 20;

/// A file that only its owner can read, beside `path`, to be renamed when it is whole.
pub fn draft_of(path: &Path) -> Result<NamedTempFile> {
    let directory = std::path::absolute(path)?.with_file_name("");
    ensure!(directory.is_dir(), "there is no directory {}", directory.display());
    NamedTempFile::new_in(&directory).with_context(|| format!("cannot write in {}", directory.display()))
}

pub fn read_keys(path: &Path) -> Result<Keys> {
    let read = || Keys::parse(&std::io::read_to_string(File::open(path)?.take(LONGEST_KEY_FILE))?);
    read().with_context(|| format!("cannot use {}", path.display()))
}

pub fn read_or_make_keys(path: &Path, reporter: &dyn Reporter) -> Result<Keys> {
    if !path.exists() {
        let mut draft = draft_of(path)?;
        draft.write_all(Keys::generate().to_file().as_bytes()).and_then(|()| draft.as_file().sync_all())?;
        draft.persist_noclobber(path).with_context(|| format!("cannot write {}", path.display()))?;
        let path = path.display();
        reporter.note(&format!(
            "A new key is in {path}. You cannot restore without it. Keep it safe, and apart from the backups."
        ));
    }
    read_keys(path)
}

/// `spec` is as for [`backup::start`]. A file at `path` is replaced, once the new one is whole.
pub async fn save_backup(target: &Target, tenant: &str, spec: Value, path: &Path) -> Result<Backup> {
    let draft = draft_of(path)?;
    let mut file = draft.reopen()?;
    let made =
        backup::download(target, tenant, spec, |parts| Box::pin(async move { backup::write(parts, &mut file).await }))
            .await?;
    draft.as_file().sync_all()?;
    draft.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(made)
}
