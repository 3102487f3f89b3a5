//! Fills the download cache. With a full cache the sandbox needs no network and no package manager.

pub mod conda;
pub mod debian;
mod download;
pub mod kubernetes;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berth_image::Architecture;

use super::lock::Lock;
use crate::paths::{self, CACHE};
use crate::system::System;
use crate::{Source, Version, files, images};

const DRAFT_PREFIX: &str = "draft-";

pub fn prepare() -> Result<()> {
    if images::parts_are_cached() {
        return Ok(());
    }
    let _lock = Lock::cache()?;
    files::directory(CACHE)?;
    for name in files::list(Path::new(CACHE))?.iter().filter(|name| name.starts_with(DRAFT_PREFIX)) {
        // A program that outlived a killed run may still be writing here. The next run will try again.
        let _ = files::remove(&paths::cached(name));
    }
    std::thread::scope(|scope| {
        let system = scope.spawn(|| {
            debian::install_mmdebstrap()?;
            fill(&paths::system(), debian::bootstrap)?;
            fill(&paths::containerd(), |root| {
                debian::containerd(&System::cached(), debian::ExpiredIndex::Accepted, root)
            })
        });
        let programs = Version::PACKAGED.into_iter().try_for_each(|version| fill_kubernetes(version, &Source::Usual));
        let programs = programs.and_then(|()| conda::fetch_all());
        system.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(programs)
    })
}

pub fn add_kubernetes(version: Version, source: &Source) -> Result<()> {
    let _lock = Lock::cache()?;
    fill_kubernetes(version, source)
}

fn fill_kubernetes(version: Version, source: &Source) -> Result<()> {
    fill(&paths::kubernetes(version), |root| {
        kubernetes::fetch(version, source, Architecture::Amd64, &kubernetes::PROGRAMS, root)
    })
}

/// Fails unless the release is in the cache.
pub fn require(version: Version) -> Result<()> {
    let mend = format!("run `berth sandbox prepare --kubernetes {version}` first");
    paths::kubernetes(version)
        .exists()
        .then_some(())
        .with_context(|| format!("the sandbox lacks Kubernetes {version}: {mend}"))
}

/// The program, which only a sandbox with an ingress controller needs.
pub fn traefik() -> Result<PathBuf> {
    let (_lock, entry) = (Lock::cache()?, paths::cached(&format!("traefik-{}", conda::TRAEFIK_TAG)));
    fill(&entry, |root| conda::fetch("Traefik", &[conda::TRAEFIK], &["traefik"], root))?;
    Ok(entry.join("usr/bin/traefik"))
}

pub fn purge() -> Result<()> {
    let _lock = Lock::cache()?;
    for name in files::list(Path::new(CACHE)).unwrap_or_default() {
        // Renamed first, so that a crash leaves no half of an entry under the name of a whole one.
        std::fs::rename(paths::cached(&name), paths::cached(&format!("{DRAFT_PREFIX}{name}")))?;
    }
    files::remove(Path::new(CACHE))
}

/// Unless `entry` exists, has `build` make it under another name, and then gives it its own.
fn fill(entry: &Path, build: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if entry.exists() {
        return Ok(());
    }
    let name = entry.file_name().unwrap_or_default().display();
    let draft = paths::cached(&format!("{DRAFT_PREFIX}{}-{name}", std::process::id()));
    files::directory(&draft)?;
    if let Err(error) = build(&draft) {
        let _ = files::remove(&draft);
        return Err(error);
    }
    nix::unistd::syncfs(std::fs::File::open(&draft)?).context("cannot write the download cache to disk")?;
    std::fs::rename(&draft, entry).with_context(|| format!("cannot make {}", entry.display()))
}
