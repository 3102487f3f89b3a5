//! What a WorkerPool becomes.
//!
//! Workers are the pods of a StatefulSet, and each one's Node has its pod's name. So a worker that is killed comes back
//! as the same Node, and leaves no ghost.

pub mod claims;
pub mod confinement;
mod containerd;
pub mod health;
pub mod image_check;
pub mod node;
pub mod planner;
pub(crate) mod resources;
pub mod runtime_class;
pub mod steps;
pub mod token;
pub mod volume_servers;
pub mod volumes;
mod workers;

use berth_api::WorkerPool;
use berth_api::names::{COMPONENT_LABEL, Name, POOL_LABEL, TENANT_LABEL};
use kube::ResourceExt;
use serde_json::{Value, json};

pub use self::workers::Workers;
use crate::objects::{Key, Kind, Set, kind};

pub const ROLE: &str = "pool";
pub const WORKER: &str = "worker";
const KINDS: &[Kind] = &[kind::CLAIM, kind::DISRUPTION_BUDGET, kind::SECRET, kind::STATEFUL_SET];
const SHARED_KINDS: &[Kind] =
    &[kind::DEPLOYMENT, kind::NETWORK_POLICY, kind::SECRET, kind::SERVICE, kind::SERVICE_ACCOUNT];
const POD_KINDS: &[Kind] = &[kind::POD];

/// The values of the pools' label that mark a Node as a virtual or shared worker of one of these.
pub fn virtual_labels(pools: &[WorkerPool]) -> Vec<String> {
    pools.iter().filter(|pool| pool.spec.hosts.is_none()).map(|pool| Pool::of(pool).name.short()).collect()
}

/// What can be said of a pool without its tenant.
#[derive(Clone, Debug)]
pub struct Pool<'a> {
    pub resource: &'a WorkerPool,
    pub name: Name,
    pub namespace: String,
}

impl<'a> Pool<'a> {
    pub fn of(resource: &'a WorkerPool) -> Self {
        Self { resource, name: Name::new(resource.name_any()), namespace: resource.namespace().unwrap_or_default() }
    }

    pub fn set(&self) -> Set {
        Set::new(ROLE, &self.name, if self.resource.spec.shared.is_some() { SHARED_KINDS } else { KINDS })
            .owned_by(self.resource)
            .labelled(POOL_LABEL, self.name.short())
            .labelled(TENANT_LABEL, Name::new(&*self.resource.spec.cluster).short())
    }

    /// The backup job that moves a worker's volumes.
    pub fn move_set(&self) -> Set {
        Set::new("volume-move", &self.name, POD_KINDS).owned_by(self.resource)
    }

    /// The pod that tries a new image.
    pub fn image_check_set(&self) -> Set {
        Set::new("image-check", &self.name, POD_KINDS).owned_by(self.resource)
    }

    pub fn asked_replicas(&self) -> i32 {
        if self.resource.metadata.deletion_timestamp.is_some() { 0 } else { self.resource.spec.replicas }
    }

    pub fn workers_key(&self) -> Key {
        Key::new(kind::STATEFUL_SET, &self.namespace, self.name.workload(WORKER))
    }

    pub fn secret_key(&self) -> Key {
        Key::new(kind::SECRET, &self.namespace, self.name.data("bootstrap"))
    }

    /// Selects its pods in the management cluster, and its Nodes in the tenant.
    pub fn selector(&self) -> String {
        format!("{POOL_LABEL}={}", self.name.short())
    }

    pub(crate) fn labels(&self) -> Value {
        json!({ POOL_LABEL: self.name.short(), COMPONENT_LABEL: WORKER })
    }

    pub fn worker_name(&self, ordinal: i32) -> String {
        format!("{}-{ordinal}", self.workers_key().name)
    }

    /// The number of the worker whose pod or Node has this name.
    pub fn ordinal(&self, name: &str) -> Option<i32> {
        let digits = name.strip_prefix(&self.workers_key().name)?.strip_prefix('-')?;
        digits.parse::<u16>().ok().filter(|ordinal| ordinal.to_string() == digits).map(i32::from)
    }
}
