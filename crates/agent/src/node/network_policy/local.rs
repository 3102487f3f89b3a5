//! Which pod has which of this node's addresses, by the node's own records.
//!
//! A pod's status tells of its address only after its containers have started. After a boot it even tells of an old one,
//! which another pod may have by now.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use berth_api::roles::POD_NETWORK as NETWORK;
use serde::Deserialize;

use crate::node::watch::Name;

#[derive(Clone, Copy)]
pub struct Records<'a> {
    /// The plugin host-local keeps a file for each address, with the id of a sandbox and the name of its interface.
    pub addresses: &'a Path,
    /// The runtime's CNI library keeps one for each of those, with the arguments that the kubelet gave.
    pub results: &'a Path,
}

/// The name and the uid of the pod that has each address.
pub type Owners = BTreeMap<IpAddr, (Name, String)>;

#[derive(Deserialize)]
struct CniResult {
    #[serde(rename = "cniArgs")]
    arguments: Vec<(String, String)>,
}

impl Records<'_> {
    /// It changes when a pod gets its addresses or gives them up.
    pub fn stamp(self) -> Vec<(u64, Option<SystemTime>)> {
        let files = fs::read_dir(self.results).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|it| (it.len(), it.modified().ok())).collect()
    }

    pub fn read(self) -> Result<Owners> {
        let directory = self.addresses.join(NETWORK);
        let files = match fs::read_dir(&directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Owners::new()),
            files => files.with_context(|| format!("cannot list {}", directory.display()))?,
        };
        let owner = |file: fs::DirEntry| Some((file.file_name().to_str()?.parse().ok()?, self.owner(&file.path())?));
        Ok(files.flatten().filter_map(owner).collect())
    }

    /// `None` while the pod is being set up or taken down.
    fn owner(self, address: &Path) -> Option<(Name, String)> {
        let holder = fs::read_to_string(address).ok()?.split_whitespace().collect::<Vec<_>>().join("-");
        let result: CniResult =
            serde_json::from_slice(&fs::read(self.results.join(format!("{NETWORK}-{holder}"))).ok()?).ok()?;
        let mut arguments = BTreeMap::from_iter(result.arguments);
        let [namespace, name, uid] =
            ["K8S_POD_NAMESPACE", "K8S_POD_NAME", "K8S_POD_UID"].map(|it| arguments.remove(it));
        Some(((namespace?, name?), uid?))
    }
}
