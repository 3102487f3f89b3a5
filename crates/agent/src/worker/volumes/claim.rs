//! The directories on the worker's claim.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_api::volume::{WORKER_VOLUME_DIRECTORY, split_directory};
use berth_volume::protocol::Claim;
use nix::sys::statvfs::statvfs;

use crate::files;

/// Of a directory that is not verified yet.
const DRAFT: &str = ".unverified";
/// Not on the claim, which may be full.
const SCRATCH: &str = "/var/lib/berth";

pub fn root() -> &'static Path {
    Path::new(WORKER_VOLUME_DIRECTORY)
}

pub fn scratch() -> &'static Path {
    Path::new(SCRATCH)
}

pub fn path(directory: &str) -> Result<PathBuf> {
    split_directory(directory).map(|_| root().join(directory)).context("that is no directory of a volume")
}

pub fn draft(directory: &str) -> Result<PathBuf> {
    path(directory).map(|_| root().join(format!("{directory}{DRAFT}")))
}

pub fn describe() -> Result<Claim> {
    let has_data = |name: &String| path(name).is_ok_and(|it| fs::read_dir(it).is_ok_and(|mut it| it.next().is_some()));
    let mut directories: Vec<_> = names()?.into_iter().filter(has_data).collect();
    directories.sort_by_cached_key(|name| root().join(name).metadata().and_then(|it| it.created()).ok());
    let found = statvfs(root()).context("cannot find the size of the claim")?;
    Ok(Claim { free_bytes: found.blocks_available() * found.fragment_size(), directories })
}

pub fn erase(directory: &str) -> Result<()> {
    files::remove_tree(draft(directory)?)?;
    files::remove_tree(path(directory)?)
}

pub fn discard(suffix: &str) -> Result<()> {
    let names = names()?;
    let directories = names.iter().map(|name| name.strip_suffix(DRAFT).unwrap_or(name));
    directories.filter(|it| split_directory(it).is_some_and(|(_, own)| own == Some(suffix))).try_for_each(erase)
}

pub fn erase_drafts() -> Result<()> {
    let names = names()?;
    names.iter().filter_map(|name| draft(name.strip_suffix(DRAFT)?).ok()).try_for_each(files::remove_tree)
}

fn names() -> Result<Vec<String>> {
    let entries = fs::read_dir(root()).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    Ok(entries
        .context("cannot list the claim")?
        .into_iter()
        .filter_map(|it| it.file_name().into_string().ok())
        .collect())
}
