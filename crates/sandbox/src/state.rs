//! What a sandbox remembers. One file, replaced whole, with no secret in it.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::paths::Paths;
use crate::{MachineName, Version, addresses, files};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub ports: Ports,
    /// The user who may read the kubeconfig and push images.
    pub owner: u32,
    pub ipv6: bool,
    pub uplink: bool,
    /// Whether the management cluster was ever complete. Until then its machine holds nothing worth keeping.
    pub founded: bool,
    /// How many management nodes were asked for. With any count, volumes wait for their pods and policies are enforced.
    #[serde(default)]
    pub nodes: Option<u8>,
    pub machines: BTreeMap<MachineName, Machine>,
    /// The oldest first.
    pub builds: Vec<Build>,
}

/// An executable of Berth whose images are in the registry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub fingerprint: String,
    pub tag: String,
    /// The releases of Kubernetes that it has images for.
    #[serde(default)]
    pub versions: Vec<Version>,
}

/// On the computer's loopback address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ports {
    pub api: u16,
    pub gateway: u16,
    pub registry: u16,
    /// For HTTP and for HTTPS, once it has an ingress controller.
    #[serde(default)]
    pub ingress: Option<[u16; 2]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The last part of its addresses.
    pub number: u8,
    pub nat: bool,
    /// What was installed when it was added.
    pub version: Version,
    /// The cache entry that its disk is laid over.
    pub system: String,
    /// Halted on purpose, so `up` leaves it off.
    pub halted: bool,
}

impl Machine {
    /// IPv4 first. The network behind NAT has no IPv6.
    pub fn addresses(&self, ipv6: bool) -> Vec<IpAddr> {
        if self.nat {
            return vec![addresses::behind_nat(self.number).into()];
        }
        let both = [addresses::ordinary_v4(self.number).into(), addresses::ordinary_v6(self.number).into()];
        addresses::families(&both, ipv6).to_vec()
    }
}

impl State {
    pub fn load(paths: &Paths) -> Result<Option<Self>> {
        let path = paths.record();
        match std::fs::read(&path) {
            Ok(json) => serde_json::from_slice(&json)
                .with_context(|| format!("{} is damaged; `berth sandbox down` clears it", path.display())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn require(paths: &Paths) -> Result<Self> {
        Self::load(paths)?.context("there is no sandbox; start one with `berth sandbox up`")
    }

    pub fn save(&self, paths: &Paths) -> Result<()> {
        files::replace(&paths.record(), &serde_json::to_vec_pretty(self)?, 0o644)
    }

    pub fn machine(&self, name: &MachineName) -> Result<&Machine> {
        self.machines.get(name).with_context(|| {
            let names: Vec<_> = self.machines.keys().map(MachineName::as_str).collect();
            format!("the sandbox has no machine {name}; it has {}", names.join(", "))
        })
    }

    /// The tag of the images that were pushed for `program`, unless the cache has a release that they lack.
    pub fn tag_of(&self, program: &Path) -> Result<Option<&str>> {
        let fingerprint = fingerprint(program)?;
        let cached = crate::paths::cached_versions();
        // A build that lists none has only the packaged versions, and can get no other.
        let is_whole = |build: &Build| build.versions.is_empty() || build.versions == cached;
        Ok(self.builds.iter().find(|it| it.fingerprint == fingerprint && is_whole(it)).map(|it| it.tag.as_str()))
    }

    /// The nodes of the management cluster, from the first.
    pub fn management_nodes(&self) -> impl Iterator<Item = MachineName> + use<> {
        [MachineName::first()].into_iter().chain((2..=self.nodes.unwrap_or(1)).map(MachineName::of_node))
    }

    pub fn is_management_node(&self, name: &MachineName) -> bool {
        self.management_nodes().any(|node| node == *name)
    }

    pub fn free_number(&self) -> Result<u8> {
        (addresses::FIRST_NUMBER + 1..u8::MAX)
            .find(|number| self.machines.values().all(|machine| machine.number != *number))
            .context("the sandbox's network has no address left; remove a machine")
    }
}

/// Tells one build of a program from another without reading it.
pub fn fingerprint(program: &Path) -> Result<String> {
    let file = program.metadata().with_context(|| format!("cannot inspect {}", program.display()))?;
    Ok(format!("{}-{}-{}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}
