//! Berth's image of itself.
//!
//! The C library that Berth was linked against may be newer than that of any base image. So it travels with the
//! binary, under `/berth`, and the entry point starts the binary through its own loader:
//!
//! ```text
//! /berth/lib/ld-linux-x86-64.so.2 --library-path /berth/lib /berth/berth ARGS...
//! ```
//!
//! In such a process `/proc/self/exe` is the loader, not Berth.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Error, Files, Image, Layer, sha256};

const PROGRAM: &str = "/berth/berth";
const LIBRARIES: &str = "/berth/lib";
/// Before version 2.34, the GNU C library opens these at run time to resolve names.
const RESOLVER_LIBRARIES: [&str; 3] = ["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"];

/// A Berth binary and all that it needs to run, as one layer.
#[derive(Clone, Debug)]
pub struct Executable {
    layer: Layer,
    entrypoint: Vec<String>,
    architecture: &'static str,
}

impl Executable {
    /// The running program. On Linux this holds even if its file has since been replaced.
    pub fn current() -> Result<Self, Error> {
        if cfg!(target_os = "linux") {
            Self::at(Path::new(&format!("/proc/{}/exe", std::process::id())))
        } else {
            Err(Error::NotLinux("this build of Berth".into()))
        }
    }

    pub fn at(path: &Path) -> Result<Self, Error> {
        let mut head = Vec::new();
        File::open(path).and_then(|file| file.take(1 << 16).read_to_end(&mut head)).map_err(Error::reading(path))?;
        let Elf { architecture, loader } = Elf::parse(&head).ok_or_else(|| Error::NotLinux(path.to_owned()))?;

        let mut files = Files::new();
        files.program(PROGRAM, path).directory("/tmp", 0o1777).text("/etc/nsswitch.conf", "hosts: files dns\n");
        let mut entrypoint = Vec::new();
        if let Some(loader) = loader {
            let mut libraries = shared_libraries(&loader, None, path)?;
            if let Some(libc) = libraries.iter().find(|library| library.ends_with("libc.so.6")).cloned() {
                libraries.extend(RESOLVER_LIBRARIES.iter().map(|it| libc.with_file_name(it)).filter(|it| it.exists()));
            }
            let packed = |library: &Path| Path::new(LIBRARIES).join(library.file_name().unwrap_or_default());
            for library in libraries.iter().chain([&loader]) {
                files.program(packed(library), library);
            }
            entrypoint = vec![packed(&loader).display().to_string(), "--library-path".into(), LIBRARIES.into()];
        }
        entrypoint.push(PROGRAM.into());
        Ok(Self { layer: files.seal()?, entrypoint, architecture })
    }

    /// `VERSION-HASH`, where the hash covers the binary, its libraries and the image's settings.
    pub fn tag(&self) -> String {
        format!("{}-{}", env!("CARGO_PKG_VERSION"), &sha256(&self.image().configuration())[..12])
    }

    /// Berth's own image. It runs as a user other than root unless the pod says otherwise.
    pub fn image(&self) -> Image {
        Image { user: Some("65532:65532".into()), ..self.on_top_of(Vec::new()) }
    }

    /// Writes the files of [`Self::image`] below `directory`.
    pub fn unpack(&self, directory: &Path) -> Result<(), Error> {
        let mut bytes = Vec::new();
        self.layer.files.pack(&mut bytes)?;
        let mut archive = tar::Archive::new(bytes.as_slice());
        archive.set_preserve_permissions(true);
        archive.unpack(directory).map_err(|source| Error::Write { path: directory.to_owned(), source })
    }

    /// An image that has `layers` below Berth, and runs Berth as root.
    pub fn on_top_of(&self, mut layers: Vec<Layer>) -> Image {
        layers.push(self.layer.clone());
        Image::new(self.architecture, layers).with_entrypoint(&self.entrypoint)
    }
}

/// The libraries that `loader` would load for `program`, looking first in `directory`.
pub fn shared_libraries(loader: &Path, directory: Option<&Path>, program: &Path) -> Result<Vec<PathBuf>, Error> {
    let failure = |reason| Error::Libraries { path: program.to_owned(), reason };
    let mut command = Command::new(loader);
    command.env_remove("LD_PRELOAD");
    if let Some(directory) = directory {
        command.arg("--library-path").arg(directory);
    }
    let output = command.arg("--list").arg(program).output();
    let output = output.map_err(|error| failure(format!("cannot run {}: {error}", loader.display())))?;
    if !output.status.success() {
        return Err(failure(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }
    parse_listing(&String::from_utf8_lossy(&output.stdout)).map_err(failure)
}

/// Lines are `NAME => PATH (ADDRESS)`. The loader itself, whose name is a path, is left out.
fn parse_listing(listing: &str) -> Result<Vec<PathBuf>, String> {
    listing
        .lines()
        .filter_map(|line| line.trim().split_once(" => "))
        .filter(|(name, _)| !name.starts_with('/'))
        .map(|(name, rest)| rest.rsplit_once(" (").map(|(path, _)| path.into()).ok_or(format!("{name} is missing")))
        .collect()
}

struct Elf {
    architecture: &'static str,
    /// Absent from a static program.
    loader: Option<PathBuf>,
}

impl Elf {
    fn parse(head: &[u8]) -> Option<Self> {
        const INTERPRETER: usize = 3;
        let bytes = |at: usize, length: usize| head.get(at..at.checked_add(length)?);
        let number = |at, length| {
            usize::try_from(bytes(at, length)?.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))).ok()
        };
        if !head.starts_with(b"\x7fELF\x02\x01") {
            return None;
        }
        let architecture = match number(18, 2)? {
            62 => "amd64",
            183 => "arm64",
            _ => return None,
        };
        let (table, entry_size, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
        for index in 0..entries {
            let entry = table.checked_add(index * entry_size)?;
            if number(entry, 4)? == INTERPRETER {
                let name = std::str::from_utf8(bytes(number(entry + 8, 8)?, number(entry + 32, 8)?)?).ok()?;
                return Some(Self { architecture, loader: Some(name.trim_end_matches('\0').into()) });
            }
        }
        Some(Self { architecture, loader: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_gives_libraries_and_names_a_missing_one() {
        let listing =
            "\tlinux-vdso.so.1 (0x1)\n\tlibc.so.6 => /a (b)/libc.so.6 (0x2)\n\t/lib64/ld.so => /c/ld.so (0x3)\n";
        assert_eq!(parse_listing(listing).unwrap(), [Path::new("/a (b)/libc.so.6")]);
        assert_eq!(parse_listing("\tlibz.so.1 => not found\n").unwrap_err(), "libz.so.1 is missing");
    }

    #[test]
    fn other_files_are_refused() {
        assert!(matches!(Executable::at(Path::new("Cargo.toml")), Err(Error::NotLinux(_))));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn the_entry_point_runs_from_the_layer_alone() {
        let executable = Executable::current().unwrap();
        let root = tempfile::tempdir().unwrap();
        executable.unpack(root.path()).unwrap();
        let rooted = |word: &String| word.strip_prefix('/').map_or(word.into(), |path| root.path().join(path));
        let words: Vec<PathBuf> = executable.entrypoint.iter().map(rooted).collect();
        let output = Command::new(&words[0]).args(&words[1..]).arg("--list").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("the_entry_point_runs_from_the_layer_alone"));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn the_dockerfile_starts_berth_as_this_image_does() {
        let (executable, work) = (Executable::current().unwrap(), tempfile::tempdir().unwrap());
        let dockerfile = std::fs::read_to_string("../../Dockerfile").unwrap();
        let last = |instruction| dockerfile.lines().rev().find_map(|line| line.strip_prefix(instruction)).unwrap();
        let root = work.path().join("image");
        executable.unpack(&root).unwrap();
        let after_export = last("RUN ").replace("/image", "image");
        assert!(Command::new("sh").current_dir(&work).args(["-c", &after_export]).status().unwrap().success());

        let resolved = |words: &[String]| -> Vec<PathBuf> {
            let file = |path| root.join(path).canonicalize().unwrap();
            words.iter().map(|word| word.strip_prefix('/').map_or(word.into(), file)).collect()
        };
        let entrypoint: Vec<String> = serde_json::from_str(last("ENTRYPOINT ")).unwrap();
        assert_eq!(resolved(&entrypoint), resolved(&executable.entrypoint));
        let own: serde_json::Value = serde_json::from_slice(&executable.image().configuration()).unwrap();
        assert_eq!(own["config"]["User"], last("USER "));
        assert_eq!(own["config"]["Env"], serde_json::json!([last("ENV ")]));
    }
}
