//! The image of virtual workers for a real cluster. It takes no root and no sandbox, and fetches Debian's packages
//! anew each time.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_image::{Architecture, Executable, Files, Image, Layer, Program};
use tempfile::TempDir;

use super::parts::{debian, kubernetes};
use super::progress::{say, step};
use crate::system::System;
use crate::{Source, Version, images};

/// Its images read from its temporary files, so it must outlast them.
pub struct NodeImages {
    work: TempDir,
    /// This executable, and then those for other architectures.
    pub executables: Vec<Executable>,
    /// For each executable, once it is needed.
    bases: Vec<Option<Vec<Layer>>>,
}

impl NodeImages {
    /// `others` are builds of the same Berth for other architectures.
    pub fn new(others: &[PathBuf]) -> Result<Self> {
        let mut this =
            Self { work: tempfile::tempdir()?, executables: vec![Executable::current()?], bases: Vec::new() };
        for path in others {
            let architecture = Program::read(path)?.architecture;
            let is_new = this.executables.iter().all(|it| it.architecture() != architecture);
            ensure!(is_new, "{} is a second Berth for {}", path.display(), architecture.as_str());
            let system = this.system(architecture)?;
            this.executables.push(Executable::with_libraries_in(path, &system.path(system.libraries()))?);
        }
        this.bases = vec![None; this.executables.len()];
        Ok(this)
    }

    pub fn name(&self, version: Version) -> String {
        images::node_name(version, &Executable::tag_of(&self.executables))
    }

    /// One for each architecture that has both a Berth and a kubelet.
    pub fn build(&mut self, version: Version, source: &Source) -> Result<Vec<Image>> {
        let mut built = Vec::new();
        for (index, berth) in self.executables.clone().iter().enumerate() {
            let architecture = berth.architecture();
            let programs = self.place(&version.to_string(), architecture);
            if !source.has(architecture, "kubelet")? && index > 0 {
                say(&format!(
                    "No folder has a kubelet for {}, so the workers' image is without it.",
                    architecture.as_str()
                ));
                continue;
            }
            kubernetes::fetch(version, source, architecture, &["kubelet"], &programs)?;
            let base = self.bases[index].take().map_or_else(|| self.base(architecture, (version, source)), Ok)?;
            built.push(images::node(&base, berth, &programs.join("usr/bin"))?);
            self.bases[index] = Some(base);
        }
        Ok(built)
    }

    fn base(&self, architecture: Architecture, (version, source): (Version, &Source)) -> Result<Vec<Layer>> {
        let (system, containerd) = (self.system(architecture)?, self.place("containerd", architecture));
        if matches!(source, Source::Folders(_)) && source.has(architecture, "containerd")? {
            kubernetes::fetch(version, source, architecture, &images::CONTAINERD_PROGRAMS, &containerd)?;
        } else {
            debian::containerd(&system, debian::ExpiredIndex::Refused, &containerd)
                .context("there is no containerd; a folder of `--from` can also hold its programs")?;
        }
        images::node_base(&system, &containerd.join("usr/bin"), Files::new())
    }

    fn system(&self, architecture: Architecture) -> Result<System> {
        let root = self.place("debian", architecture);
        if !Path::new(&root).exists() {
            step(&format!("Downloading Debian's packages for {}", architecture.as_str()), |_| {
                debian::extract(debian::SUITE, architecture, images::NODE_PACKAGES, &root)
            })?;
        }
        Ok(System { root, architecture })
    }

    fn place(&self, what: &str, architecture: Architecture) -> PathBuf {
        self.work.path().join(format!("{what}-{}", architecture.as_str()))
    }
}
