//! The directories on the worker's claim.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_api::volume::{WORKER_VOLUME_DIRECTORY, split_directory};
use berth_volume::protocol::{Claim, Directories};
use nix::sys::statvfs::statvfs;
use tokio::runtime::Handle;

use crate::files;
use crate::worker::disk::usage;

/// Of a directory that is not verified yet.
const DRAFT: &str = ".unverified";
/// Of one that is being moved, and that the kubelet must not find.
const HIDDEN: &str = ".moving";
/// Of one that has been moved. A kubelet may go on looking for it.
const RETIRED: &str = ".moved";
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
    path(directory).map(|_| renamed(root(), directory, DRAFT))
}

fn renamed(root: &Path, directory: &str, ending: &str) -> PathBuf {
    root.join(format!("{directory}{ending}"))
}

/// Where its data is, also while it is hidden.
pub fn find(root: &Path, directory: &str) -> Option<PathBuf> {
    split_directory(directory)?;
    // It may get its name back between two looks.
    ["", HIDDEN, ""].into_iter().map(|ending| renamed(root, directory, ending)).find(|path| path.exists())
}

pub fn is_retired(root: &Path, directory: &str) -> bool {
    renamed(root, directory, RETIRED).exists()
}

/// If it is hidden.
pub fn retire(directory: &str) -> Result<()> {
    let [hidden, retired] = [HIDDEN, RETIRED].map(|ending| renamed(root(), directory, ending));
    path(directory).and_then(|_| if hidden.exists() { Ok(fs::rename(hidden, retired)?) } else { Ok(()) })
}

/// Keeps pods from mounting a directory, until it is dropped.
pub struct Hidden(String);

impl Hidden {
    pub fn new(directory: &str) -> Result<Self> {
        fs::rename(path(directory)?, renamed(root(), directory, HIDDEN))
            .with_context(|| format!("cannot rename {directory}"))?;
        Ok(Self(directory.into()))
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        let outcome = fs::rename(renamed(root(), &self.0, HIDDEN), root().join(&self.0));
        if let Some(error) = outcome.err().filter(|_| !is_retired(root(), &self.0)) {
            tracing::warn!("cannot give {} its name back: {error}", self.0);
        }
    }
}

pub fn measure(directories: &Directories) -> Result<BTreeMap<String, u64>> {
    let found = directories.iter().filter_map(|(volume, directory)| Some((volume, find(root(), directory)?)));
    found.map(|(volume, path)| Ok((volume.clone(), Handle::current().block_on(usage::of(vec![path]))?))).collect()
}

pub fn describe() -> Result<Claim> {
    let has_data = |name: &String| path(name).is_ok_and(|it| fs::read_dir(it).is_ok_and(|mut it| it.next().is_some()));
    let mut directories: Vec<_> = names()?.into_iter().filter(has_data).collect();
    directories.sort_by_cached_key(|name| root().join(name).metadata().and_then(|it| it.created()).ok());
    let found = statvfs(root()).context("cannot find the size of the claim")?;
    Ok(Claim { free_bytes: found.blocks_available() * found.fragment_size(), directories })
}

pub fn sync() -> Result<()> {
    nix::unistd::syncfs(fs::File::open(root())?).context("cannot write the volumes to the disk")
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

/// Undoes or finishes what jobs had begun when the worker was last stopped.
pub fn tidy() -> Result<()> {
    let names = names()?;
    names.iter().filter_map(|name| name.strip_suffix(HIDDEN)).for_each(|directory| drop(Hidden(directory.into())));
    names.iter().filter(|name| name.ends_with(RETIRED)).try_for_each(|name| files::remove_tree(root().join(name)))?;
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
