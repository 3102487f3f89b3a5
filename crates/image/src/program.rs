//! What a Linux program says of itself, read without running it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use elf::endian::LittleEndian;
use elf::{ElfStream, abi};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// As Go, Debian and registries name it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}

pub struct Program {
    path: PathBuf,
    pub architecture: Architecture,
    /// Absent from a static program.
    pub loader: Option<PathBuf>,
    /// The names of the libraries that it asks for itself.
    needed: Vec<String>,
}

impl Program {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::reading(path))?;
        Self::parse(path, &file).ok_or_else(|| Error::NotLinux(path.to_owned()))
    }

    fn parse(path: &Path, file: &File) -> Option<Self> {
        let mut elf = ElfStream::<LittleEndian, _>::open_stream(file).ok()?;
        let architecture = match elf.ehdr.e_machine {
            abi::EM_X86_64 => Architecture::Amd64,
            abi::EM_AARCH64 => Architecture::Arm64,
            _ => return None,
        };
        let mut loader = None;
        if let Some(segment) = elf.segments().iter().find(|segment| segment.p_type == abi::PT_INTERP) {
            let mut name = vec![0; usize::try_from(segment.p_filesz).ok().filter(|length| *length < 4096)?];
            file.read_exact_at(&mut name, segment.p_offset).ok()?;
            loader = Some(std::str::from_utf8(&name).ok()?.trim_end_matches('\0').into());
        }
        let entries = elf.dynamic().ok()?.into_iter().flatten().filter(|entry| entry.d_tag == abi::DT_NEEDED);
        let offsets: Vec<_> = entries.map(|entry| entry.d_val()).collect();
        let mut needed = Vec::new();
        if let Some(header) = elf.section_header_by_name(".dynstr").ok()?.copied() {
            let names = elf.section_data_as_strtab(&header).ok()?;
            for offset in offsets {
                needed.push(names.get(offset.try_into().ok()?).ok()?.to_owned());
            }
        }
        Some(Self { path: path.to_owned(), architecture, loader, needed })
    }

    /// All that it needs, also through other libraries, in `directory`.
    pub fn libraries_in(&self, directory: &Path) -> Result<Vec<PathBuf>, Error> {
        let (mut found, mut wanted) = (BTreeSet::new(), self.needed.clone());
        while let Some(name) = wanted.pop() {
            let library = directory.join(&name);
            if !library.is_file() {
                return Err(Error::Libraries { path: self.path.clone(), reason: format!("{name} is missing") });
            } else if found.insert(library.clone()) {
                wanted.extend(Self::read(&library)?.needed);
            }
        }
        Ok(found.into_iter().collect())
    }
}
