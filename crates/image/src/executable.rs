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

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Architecture, Error, Files, Image, Layer, Program, sha256};

const PROGRAM: &str = "/berth/berth";
const LIBRARIES: &str = "/berth/lib";
/// Before version 2.34, the GNU C library opens these at run time to resolve names.
const RESOLVER_LIBRARIES: [&str; 3] = ["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"];

/// A Berth binary and all that it needs to run, as one layer.
#[derive(Clone, Debug)]
pub struct Executable {
    layer: Layer,
    entrypoint: Vec<String>,
    architecture: Architecture,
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

    /// With the libraries that this computer would load for it.
    pub fn at(path: &Path) -> Result<Self, Error> {
        let Program { architecture, loader, .. } = Program::read(path)?;
        let mut libraries = loader.as_ref().map_or(Ok(Vec::new()), |loader| shared_libraries(loader, path))?;
        if let Some(libc) = libraries.iter().find(|library| library.ends_with("libc.so.6")).cloned() {
            libraries.extend(RESOLVER_LIBRARIES.iter().map(|it| libc.with_file_name(it)).filter(|it| it.exists()));
        }
        Self::of_parts(path, architecture, loader.as_deref(), &libraries)
    }

    /// With its loader and its libraries from `directory`, for a program that this computer cannot run.
    pub fn with_libraries_in(path: &Path, directory: &Path) -> Result<Self, Error> {
        let program = Program::read(path)?;
        let loader = program.loader.as_ref().and_then(|loader| Some(directory.join(loader.file_name()?)));
        Self::of_parts(path, program.architecture, loader.as_deref(), &program.libraries_in(directory)?)
    }

    /// The Berth in the image that this process runs in.
    pub fn of_this_image() -> Result<Self, Error> {
        Self::with_libraries_in(PROGRAM.as_ref(), LIBRARIES.as_ref())
    }

    fn of_parts(
        path: &Path,
        architecture: Architecture,
        loader: Option<&Path>,
        libraries: &[PathBuf],
    ) -> Result<Self, Error> {
        let mut files = Files::new();
        files.program(PROGRAM, path).directory("/tmp", 0o1777).text("/etc/nsswitch.conf", "hosts: files dns\n");
        let packed = |library: &Path| Path::new(LIBRARIES).join(library.file_name().unwrap_or_default());
        for library in libraries.iter().map(PathBuf::as_path).chain(loader) {
            files.program(packed(library), library);
        }
        let lead_in =
            loader.map(|loader| [packed(loader).display().to_string(), "--library-path".into(), LIBRARIES.into()]);
        let entrypoint = lead_in.into_iter().flatten().chain([PROGRAM.into()]).collect();
        Ok(Self { layer: files.seal()?, entrypoint, architecture })
    }

    pub fn architecture(&self) -> Architecture {
        self.architecture
    }

    /// `VERSION-HASH`, where the hash covers the binary, its libraries and the image's settings.
    pub fn tag(&self) -> String {
        Self::tag_of(std::slice::from_ref(self))
    }

    /// The same for an index of several.
    pub fn tag_of(all: &[Self]) -> String {
        let configurations: Vec<_> = all.iter().flat_map(|it| it.image().configuration()).collect();
        format!("{}-{}", env!("CARGO_PKG_VERSION"), &sha256(&configurations)[..12])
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

/// The libraries that `loader` would load for `program`.
fn shared_libraries(loader: &Path, program: &Path) -> Result<Vec<PathBuf>, Error> {
    let failure = |reason| Error::Libraries { path: program.to_owned(), reason };
    let mut command = Command::new(loader);
    command.env_remove("LD_PRELOAD");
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
