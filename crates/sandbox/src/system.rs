//! A Debian system as a source of programs: to copy into images, or to run on the computer.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use berth_image::{Architecture, Files, Program};

use crate::paths;

pub struct System {
    pub root: PathBuf,
    pub architecture: Architecture,
}

impl System {
    /// That of the sandbox's machines.
    pub fn cached() -> Self {
        Self { root: paths::system(), architecture: Architecture::Amd64 }
    }

    /// Where the system's absolute `path` is on the computer.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    /// Their directory in the system.
    pub fn libraries(&self) -> &'static Path {
        Path::new(match self.architecture {
            Architecture::Amd64 => "/usr/lib/x86_64-linux-gnu",
            Architecture::Arm64 => "/usr/lib/aarch64-linux-gnu",
        })
    }

    /// The link by which programs find their loader, and its file.
    pub fn loader(&self) -> (PathBuf, PathBuf) {
        let (directory, name) = match self.architecture {
            Architecture::Amd64 => ("/usr/lib64", "ld-linux-x86-64.so.2"),
            Architecture::Arm64 => ("/usr/lib", "ld-linux-aarch64.so.1"),
        };
        (Path::new(directory).join(name), self.libraries().join(name))
    }

    /// Adds `source` at `path`, with the system's libraries that it needs.
    pub fn add_program(&self, files: &mut Files, path: impl Into<PathBuf>, source: &Path) -> Result<()> {
        for library in Program::read(source)?.libraries_in(&self.path(self.libraries()))? {
            files.program(self.libraries().join(library.file_name().unwrap_or_default()), library);
        }
        files.program(path, source);
        Ok(())
    }

    /// Adds the system's own `program` at the same path.
    pub fn copy_program(&self, files: &mut Files, program: &str) -> Result<()> {
        self.add_program(files, program, &self.path(program))
    }

    /// Runs the computer's file `program` with the system's libraries.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(self.path(self.loader().1));
        command.env_clear().arg("--library-path").arg(self.path(self.libraries())).arg(program);
        command
    }
}

/// Runs one of the cached system's programs with the system's libraries, so the computer needs neither.
pub fn command(program: &str) -> Command {
    let system = System::cached();
    system.command(&system.path(program))
}
