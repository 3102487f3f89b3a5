//! Kubernetes, CoreDNS, Helm and Traefik, from conda-forge. Nothing is unpacked before its pinned hash has been checked.

use std::fs::OpenOptions;
use std::io::{Cursor, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use rattler_package_streaming::{read, seek};

use super::{download, fill};
use crate::linux::progress::step;
use crate::{Version, files, paths};

const CHANNEL: &str = "conda-forge";

pub struct Package {
    pub file: &'static str,
    pub size: usize,
    pub sha256: &'static str,
}

const COREDNS: Package = Package {
    file: "coredns-1.8.4-ha8f183a_0.tar.bz2",
    size: 13_820_267,
    sha256: "c08a38880c25d4e5ac2be81f308530d3be55a25b7ee6cbeea67552a449273c7e",
};

pub const HELM: Package = Package {
    file: "kubernetes-helm-4.2.0-h519d9b9_0.conda",
    size: 14_583_884,
    sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
};

pub(in crate::linux) const TRAEFIK_TAG: &str = "v3.7.1";
pub(super) const TRAEFIK: Package = Package {
    file: "traefik-3.7.1-h1266ff2_0.conda",
    size: 88_791_147,
    sha256: "3b807f754028a8c3df7e3f3abc88c441b33dc6d85601ec14faaca91b106a448a",
};

pub fn kubernetes(version: Version) -> Option<[Package; 3]> {
    Some(match version {
        Version::V1_34 => [
            Package {
                file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
                size: 26_335_888,
                sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
            },
            Package {
                file: "kubernetes-node-1.34.3-h6950dcc_0.conda",
                size: 41_702_021,
                sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
            },
            Package {
                file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
                size: 62_080_794,
                sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
            },
        ],
        Version::V1_33 => [
            Package {
                file: "kubernetes-client-1.33.4-hc050d84_0.conda",
                size: 26_160_218,
                sha256: "70e226ee1a834aa3d9d7010cdeebc5f51f52b0c370fb34e62a8ff1c8b4af32a1",
            },
            Package {
                file: "kubernetes-node-1.33.4-hc050d84_0.conda",
                size: 49_436_300,
                sha256: "9b18045f00f969cfd1691a7744bdd536e531c80b01178b73fadfc3fc181cb8aa",
            },
            Package {
                file: "kubernetes-server-1.33.4-hc050d84_0.conda",
                size: 73_267_196,
                sha256: "a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9",
            },
        ],
        _ => return None,
    })
}

pub fn fetch_all() -> Result<()> {
    fill(&paths::helm(), |root| fetch("Helm", &[HELM], &["helm"], root))?;
    fill(&paths::coredns(), |root| fetch("CoreDNS", &[COREDNS], &["coredns"], root))
}

/// Puts the packages' `programs` in `usr/bin` below `root`.
pub fn fetch(title: &str, packages: &[Package], programs: &[&str], root: &Path) -> Result<()> {
    let directory = root.join("usr/bin");
    files::directory(&directory)?;
    let channel = Channel::from_name(CHANNEL, &ChannelConfig::default_with_root_dir("/".into()));
    step(&format!("Downloading {title}"), |spinner| {
        for package in packages {
            let bytes = download::get(
                channel.platform_url(Subdir::Linux64).join(package.file)?.as_str(),
                package.size,
                spinner,
            )?;
            package.unpack(&bytes, programs, &directory).with_context(|| format!("cannot unpack {}", package.file))?;
        }
        Ok(())
    })
}

impl Package {
    fn unpack(&self, bytes: &[u8], programs: &[&str], directory: &Path) -> Result<()> {
        let found = berth_image::sha256(bytes);
        ensure!(found == self.sha256, "its SHA-256 is {found}, not the pinned {}", self.sha256);
        if self.file.ends_with(".tar.bz2") {
            for entry in read::stream_tar_bz2(bytes).entries()? {
                let entry = entry?;
                let path = entry.path()?.into_owned();
                keep_program(&path, entry, programs, directory)?;
            }
        } else {
            for entry in seek::stream_conda_content(Cursor::new(bytes))?.entries()? {
                let entry = entry?;
                let path = entry.path()?.into_owned();
                keep_program(&path, entry, programs, directory)?;
            }
        }
        Ok(())
    }
}

fn keep_program(path: &Path, mut content: impl Read, programs: &[&str], directory: &Path) -> Result<()> {
    if let Some(name) = programs.iter().find(|name| path == Path::new("bin").join(name)) {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o755).open(directory.join(name))?;
        std::io::copy(&mut content, &mut file)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_bytes_are_not_unpacked() {
        let directory = tempfile::tempdir().unwrap();
        let error = COREDNS.unpack(b"something else", &["coredns"], directory.path()).unwrap_err();
        assert!(error.to_string().contains("not the pinned"), "{error}");
    }

    #[test]
    fn packages_are_of_the_version_that_they_stand_for() {
        for version in Version::PACKAGED {
            assert!(
                kubernetes(version).unwrap().iter().all(|package| package.file.contains(&version.to_string()[1..]))
            );
        }
        assert!(HELM.file.contains(crate::HELM_TAG) && TRAEFIK.file.contains(&TRAEFIK_TAG[1..]));
        assert!(COREDNS.file.contains(&crate::COREDNS_TAG[1..]));
    }
}
