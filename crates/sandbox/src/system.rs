//! The cached Debian system, as a source of programs: to run on the computer, or to copy into images.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use berth_image::Files;

use crate::paths;

pub const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";
pub const LOADER: &str = "/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";

/// Where the system's absolute `path` is on the computer.
pub fn path(path: &str) -> PathBuf {
    paths::system().join(path.trim_start_matches('/'))
}

/// Runs one of the system's programs with the system's libraries, so the computer needs neither.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(path(LOADER));
    command.env_clear().arg("--library-path").arg(path(LIBRARIES)).arg(path(program));
    command
}

/// Adds the system's `program` at the same path, with its libraries.
pub fn copy_program(files: &mut Files, program: &str) -> Result<()> {
    let source = path(program);
    copy_libraries(files, &source)?;
    files.program(program, source);
    Ok(())
}

fn copy_libraries(files: &mut Files, program: &Path) -> Result<()> {
    let directory = path(LIBRARIES);
    for library in berth_image::shared_libraries(&path(LOADER), Some(&directory), program)? {
        let name = library.strip_prefix(&directory).with_context(|| {
            format!("{} needs {}, which the sandbox's system lacks", program.display(), library.display())
        })?;
        files.program(Path::new(LIBRARIES).join(name), &library);
    }
    Ok(())
}
