//! The programs of any release of Kubernetes.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_api::settings::UPSTREAM_RELEASES;
use berth_image::{Architecture, Program};

use super::{conda, download};
use crate::linux::progress::step;
use crate::{Source, Version, files};

pub const PROGRAMS: [&str; 7] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubectl", "kubelet"];
const LARGEST_PROGRAM: usize = 500 << 20;
const LARGEST_CHECKSUM: usize = 4096;

impl Source {
    /// A server is taken to have all.
    pub(crate) fn has(&self, architecture: Architecture, program: &str) -> Result<bool> {
        let Self::Folders(folders) = self else { return Ok(true) };
        Ok(find(folders, architecture, program)?.is_some())
    }
}

/// Puts the programs in `usr/bin` below `root`.
pub fn fetch(version: Version, source: &Source, architecture: Architecture, names: &[&str], root: &Path) -> Result<()> {
    let (title, directory) = (format!("Kubernetes {version}"), root.join("usr/bin"));
    let packages = conda::kubernetes(version).filter(|_| architecture == Architecture::Amd64);
    files::directory(&directory)?;
    let releases = match (source, packages) {
        (Source::Usual, Some([_, node, _])) if names == ["kubelet"] => {
            return conda::fetch(&title, &[node], names, root);
        }
        (Source::Usual, Some(packages)) => return conda::fetch(&title, &packages, names, root),
        (Source::Usual, None) => UPSTREAM_RELEASES,
        (Source::Releases(url), _) => url.trim_end_matches('/'),
        (Source::Folders(folders), _) => return copy(version, folders, architecture, names, &directory),
    };
    step(&format!("Downloading {title} for {}", architecture.as_str()), |spinner| {
        for name in names {
            let url = format!("{releases}/{version}/bin/linux/{}/{name}", architecture.as_str());
            let published = download::get(&format!("{url}.sha256"), LARGEST_CHECKSUM, spinner)?;
            let published =
                String::from_utf8_lossy(&published).split_whitespace().next().unwrap_or_default().to_owned();
            let program = download::get(&url, LARGEST_PROGRAM, spinner)?;
            let found = berth_image::sha256(&program);
            ensure!(
                found.eq_ignore_ascii_case(&published),
                "the SHA-256 of {url} is {found}, not the published {published:?}"
            );
            put(&directory.join(name), &program)?;
        }
        Ok(())
    })
}

fn copy(
    version: Version,
    folders: &[PathBuf],
    architecture: Architecture,
    names: &[&str],
    directory: &Path,
) -> Result<()> {
    for name in names {
        let places = || folders.iter().map(|it| it.display().to_string()).collect::<Vec<_>>().join(" or ");
        let source = find(folders, architecture, name)?;
        let source =
            source.with_context(|| format!("there is no {name} for {} in {}", architecture.as_str(), places()))?;
        let program = std::fs::read(&source).with_context(|| format!("cannot read {}", source.display()))?;
        put(&directory.join(name), &program)?;
        let reports = name.starts_with("kube-") || *name == "kubelet";
        if reports && Program::read("/proc/self/exe".as_ref())?.architecture == architecture {
            let said = Command::new("timeout").arg("1m").arg(directory.join(name)).arg("--version").output();
            let said = said.with_context(|| format!("cannot run {name}"))?.stdout;
            let said = String::from_utf8_lossy(&said);
            let reported = said.split_whitespace().last().and_then(berth_api::version::Version::reported);
            ensure!(
                reported == Some(version.0),
                "{} says {:?}, and {version} was asked for",
                source.display(),
                said.trim()
            );
        }
    }
    Ok(())
}

fn find(folders: &[PathBuf], architecture: Architecture, name: &str) -> Result<Option<PathBuf>> {
    for folder in folders {
        let path = folder.join(name);
        if files::list(folder)?.iter().any(|it| it == name) && Program::read(&path)?.architecture == architecture {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// A file that was downloaded by hand may have no right to be run.
fn put(path: &Path, program: &[u8]) -> Result<()> {
    files::write(path, program)?;
    Ok(std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755))?)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    const VERSION: Version = Version(berth_api::version::Version { minor: 37, patch: 9 });

    /// Serves one kubelet with this checksum, for a few requests.
    fn releases(checksum: String) -> Source {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/release/", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten().take(8) {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
                let (status, body) = match head[0].split(' ').nth(1) {
                    Some("/release/v1.37.9/bin/linux/arm64/kubelet") => (200, "program"),
                    Some("/release/v1.37.9/bin/linux/arm64/kubelet.sha256") => (200, &*checksum),
                    _ => (404, ""),
                };
                write!(stream, "HTTP/1.0 {status} -\r\n\r\n{body}").unwrap();
            }
        });
        Source::Releases(url)
    }

    fn fetched(source: &Source, architecture: Architecture) -> Result<Vec<u8>, String> {
        let root = tempfile::tempdir().unwrap();
        let outcome = fetch(VERSION, source, architecture, &["kubelet"], root.path());
        let kept = std::fs::read(root.path().join("usr/bin/kubelet")).unwrap_or_default();
        assert!(outcome.is_ok() || kept != b"program", "what was refused is kept");
        outcome.map(|()| kept).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_download_is_kept_only_with_its_published_checksum() {
        let sum = berth_image::sha256(b"program");
        for checksum in [sum.clone(), format!("{sum}  kubelet\n")] {
            assert_eq!(fetched(&releases(checksum), Architecture::Arm64).unwrap(), b"program");
        }
        for (checksum, architecture, words) in [
            (berth_image::sha256(b"other"), Architecture::Arm64, "not the published"),
            (String::new(), Architecture::Arm64, "not the published"),
            ("x".repeat(5000), Architecture::Arm64, "longer than"),
            (sum, Architecture::Amd64, "404"),
        ] {
            let error = fetched(&releases(checksum), architecture).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn a_folder_must_hold_the_programs_of_the_version() {
        let folder = tempfile::tempdir().unwrap();
        let own = Program::read("/bin/true".as_ref()).unwrap().architecture;
        let refusal = || fetched(&Source::Folders(vec![folder.path().into()]), own).unwrap_err();
        assert!(refusal().starts_with("there is no kubelet"));
        std::fs::write(folder.path().join("kubelet"), "<html>").unwrap();
        assert!(refusal().contains("is not a 64-bit Linux program"));
        std::fs::copy("/bin/true", folder.path().join("kubelet")).unwrap();
        assert!(refusal().ends_with("and v1.37.9 was asked for"));
    }
}
