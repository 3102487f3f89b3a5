//! What `berth serve courier` is told and what it answers. A courier is a pod that carries a tenant's data, once.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::address::HostPort;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Errand {
    /// Without a `bucket`, the file goes to the command line.
    Backup {
        from: Depot,
        manifest: PathBuf,
        recipients: Vec<String>,
        bucket: Option<Shelf>,
    },
    /// Takes an unencrypted file from the command line. `key` is a mount of the tenant's encryption Secret.
    Load {
        to: Depot,
        key: PathBuf,
        origin: Origin,
    },
    /// With `margin`, the source still takes writes, and the revision is raised by that much more.
    Copy {
        from: Depot,
        to: Depot,
        margin: Option<i64>,
    },
    /// Moves the revision on, so that no watch from before can resume.
    Touch(Depot),
    Erase(Depot),
    /// Hands a file, or the newest of a tenant's, to the command line.
    Fetch {
        url: String,
        namespace: String,
        tenant: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// The tenant has run on this store, whose revision is therefore past all that clients have seen.
    SameStore,
    OtherStore,
    OtherTenant,
}

/// One tenant's keys in one store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Depot {
    /// Has `ca.crt`, `tls.crt` and `tls.key` as needed, and `url` unless the etcd is the tenant's own.
    pub files: PathBuf,
    pub prefix: String,
    pub access: DepotAccess,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DepotAccess {
    OwnEtcd(HostPort),
    SharedEtcd,
    /// `exclusive` if no other tenant can be in the same database.
    Kine {
        socket: PathBuf,
        exclusive: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shelf {
    /// Of the file.
    pub url: String,
    /// How many files beside it that are named as it is, but for their time, may stay.
    pub keep: Option<u16>,
}

/// A courier's termination message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Receipt {
    pub objects: i64,
    pub warning: Option<String>,
}

/// The start of a backup: all but the data that it takes to make the tenant again. It has no `Debug`, since it has keys.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Manifest {
    pub name: String,
    pub namespace: String,
    pub created_at: Timestamp,
    pub tenant_created_at: Timestamp,
    /// The store's revision at which the data was read.
    pub revision: i64,
    /// With the version and the network that the data is of.
    pub spec: Value,
    /// The specs of its pools, by name.
    pub pools: BTreeMap<String, Value>,
    /// The `data` of the Secrets `NAME-ca`, `NAME-encryption` and so on, by that last word.
    pub keys: BTreeMap<String, BTreeMap<String, String>>,
}
