//! Each worker's claims in the management cluster.
//!
//! A StatefulSet's claim templates cannot change, so Berth makes and grows the claims itself. Those for images are the
//! pool's. Those for the tenant's volumes are in a set of the tenant's, since they may outlast the pool.

use berth_api::names::{Name, POOL_LABEL, TENANT_LABEL};
use berth_api::pod::Claim;
use berth_api::roles::WORKER_IMAGE_DIRECTORY;
use berth_api::volume::WORKER_VOLUME_DIRECTORY;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};

use super::Pool;
use crate::objects::{Inventory, Key, Kind, Object, Set, claim, items, kind, merged, name};
use crate::render::pod;

const KINDS: &[Kind] = &[kind::CLAIM];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Images,
    Volumes,
}

/// The claims for the volumes of all of a tenant's pools.
pub fn volume_set(namespace: &str, tenant: &Name) -> Set {
    let mut set = Set::new("volumes", tenant, KINDS).labelled(TENANT_LABEL, tenant.short());
    set.namespace = Some(namespace.to_owned());
    set
}

impl Purpose {
    const ALL: [Self; 2] = [Self::Images, Self::Volumes];

    pub fn set(self, pool: &Pool) -> Set {
        match self {
            Self::Images => pool.set(),
            Self::Volumes => volume_set(&pool.namespace, &Name::new(&*pool.resource.spec.cluster))
                .labelled(POOL_LABEL, pool.name.short()),
        }
    }

    /// Those of the first `replicas` workers.
    pub fn objects(self, pool: &Pool, replicas: i32) -> Vec<Object> {
        let Some(claim) = self.claim(pool) else { return Vec::new() };
        let object = |ordinal| {
            let name = self.claim_name(&pool.worker_name(ordinal));
            Object::new(kind::CLAIM, &pool.namespace, name, json!({ "spec": spec(&claim) }))
        };
        (0..replicas).map(object).collect()
    }

    pub fn claim_name(self, worker: &str) -> String {
        format!("{}-{worker}", self.volume())
    }

    /// The number of the worker whose claim for this purpose `key` is.
    pub fn ordinal(self, pool: &Pool, key: &Key) -> Option<i32> {
        pool.ordinal(key.name.strip_prefix(self.volume())?.strip_prefix('-')?).filter(|_| key.kind == kind::CLAIM)
    }

    /// The class that the workers' claims for this purpose have for good.
    pub fn bound_class(self, pool: &Pool, inventory: &Inventory) -> Option<String> {
        claim::bound_class(self.found(pool, inventory))
    }

    pub(super) fn found(self, pool: &Pool, inventory: &Inventory) -> Vec<PersistentVolumeClaim> {
        let own = inventory.0.keys().filter(|key| self.ordinal(pool, key).is_some());
        own.filter_map(|key| inventory.get(key)).collect()
    }

    fn volume(self) -> &'static str {
        match self {
            Self::Images => "images",
            Self::Volumes => "volumes",
        }
    }

    fn claim(self, pool: &Pool) -> Option<Claim> {
        let settings = &pool.resource.spec.r#virtual;
        let volumes = &settings.volumes;
        match self {
            Self::Images => settings.image_claim.clone(),
            Self::Volumes => (volumes.enabled.0)
                .then(|| Claim { size: volumes.size.clone(), storage_class_name: volumes.storage_class_name.clone() }),
        }
    }
}

pub(super) fn mounts(pool: &Pool) -> impl Iterator<Item = Value> {
    let all = Purpose::ALL.into_iter().zip([WORKER_IMAGE_DIRECTORY, WORKER_VOLUME_DIRECTORY]);
    all.filter(|(purpose, _)| purpose.claim(pool).is_some()).map(|(purpose, path)| pod::mount(purpose.volume(), path))
}

/// `found` is the StatefulSet, which keeps the sizes that it was made with.
pub(super) fn templates(pool: &Pool, found: Option<&Value>) -> Vec<Value> {
    let existing = found.map_or(&[][..], |found| items(&found["spec"]["volumeClaimTemplates"]));
    let template = |purpose: Purpose| {
        let mut spec = spec(&purpose.claim(pool)?);
        if let Some(first) = existing.iter().find(|it| name(it) == purpose.volume()) {
            spec["resources"] = first["spec"]["resources"].clone();
        }
        Some(
            json!({ "metadata": merged(purpose.set(pool).marks(), json!({ "name": purpose.volume() })), "spec": spec }),
        )
    };
    Purpose::ALL.into_iter().filter_map(template).collect()
}

pub(crate) fn spec(claim: &Claim) -> Value {
    json!({
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": claim.storage_class_name,
        "resources": { "requests": { "storage": claim.size } },
    })
}
