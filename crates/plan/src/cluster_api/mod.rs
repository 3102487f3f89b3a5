//! Cluster API's kinds in terms of Berth's own.
//!
//! `clusterctl move` pauses the Cluster, waits until no object has [`BLOCK_MOVE`], copies all without their status, and
//! deletes the originals past their finalizers. So what Berth makes has that annotation until it is safe to move.

pub mod bootstrap;
pub mod control_plane;
pub mod core;
pub mod machine;
pub mod planners;
pub mod providers;
#[cfg(test)]
mod tests;

use berth_api::cluster_api::CLUSTER_NAME_LABEL;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use self::core::Cluster;
use crate::objects::{Key, Kind, items};

const BLOCK_MOVE: &str = "clusterctl.cluster.x-k8s.io/block-move";
/// `clusterctl move` puts it on an object before it deletes the original.
pub const MOVED_ANNOTATION: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
const PAUSED_ANNOTATION: &str = "cluster.x-k8s.io/paused";

/// The owner of that kind, once it has taken `resource`.
pub fn owner(resource: &impl Resource, kind: Kind) -> Option<Key> {
    let is_of_kind =
        |it: &&OwnerReference| it.kind == kind.name && it.api_version.split('/').next() == Some(kind.group());
    let name = &resource.owner_references().iter().find(is_of_kind)?.name;
    Some(Key::new(kind, &resource.namespace()?, name))
}

pub fn is_paused(resource: &impl Resource, cluster: Option<&Cluster>) -> bool {
    cluster.is_some_and(|it| it.spec.paused) || resource.annotations().contains_key(PAUSED_ANNOTATION)
}

/// By name, since a move or a restore gives the owner another uid.
pub fn is_made_for<K: Resource<DynamicType = ()>>(found: &Value, resource: &K) -> bool {
    let mut owners = items(&found["metadata"]["ownerReferences"]).iter();
    owners.any(|owner| owner["kind"] == *K::kind(&()) && owner["name"] == resource.name_any())
}

fn metadata(cluster: &str, may_move: bool) -> Value {
    json!({ "labels": { CLUSTER_NAME_LABEL: cluster }, "annotations": { BLOCK_MOVE: (!may_move).then_some("true") } })
}
