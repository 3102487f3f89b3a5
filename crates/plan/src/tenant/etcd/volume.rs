//! Where a member keeps its data.

use berth_api::pod::{Container, PodSettings};
use berth_api::tenant::{Backend, HostPath, MOST_ETCD_MEMBERS, StorageRecord};
use berth_api::without_empty_fields;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};

use super::pod_name;
use crate::objects::{Inventory, Key, Object, claim, items, kind, merge, merged};
use crate::render::ids::PodIds;
use crate::render::pod;
use crate::render::quantity::mebibytes;
use crate::tenant::{Home, Tenant};

pub(super) const DATA: &str = "data";
const MIB: i64 = 1 << 20;
/// etcd's own default, and the most that it recommends.
const USUAL_QUOTA: i64 = 2048 * MIB;
const LARGEST_QUOTA: i64 = 8192 * MIB;

pub fn claim_key(home: &Home, member: u8) -> Key {
    home.key(kind::CLAIM, format!("{DATA}-{}", pod_name(home, member)))
}

/// A StatefulSet's claim template cannot change, so Berth makes and grows the claims itself.
pub(super) fn claims(tenant: &Tenant, size: u8) -> Vec<Object> {
    let claim = &tenant.spec.storage.etcd.volume.claim;
    let body = json!({ "metadata": claim.metadata, "spec": claim_spec(tenant, &json!(claim.basics.size)) });
    let object =
        |member| Object::verbatim(claim_key(&tenant.home, member), without_empty_fields(body.clone())).durable();
    (0..size).filter(|_| has_claims(tenant)).map(object).collect()
}

/// The class that the members' claims have for good.
pub fn bound_class(home: &Home, inventory: &Inventory) -> Option<String> {
    claim::bound_class((0..MOST_ETCD_MEMBERS).filter_map(|member| inventory.get(&claim_key(home, member))))
}

pub(super) fn claim_template(tenant: &Tenant, found: Option<&Value>) -> Option<Value> {
    let size = json!(tenant.spec.storage.etcd.volume.claim.basics.size);
    let first_size = found.and_then(|it| it.pointer("/spec/volumeClaimTemplates/0/spec/resources/requests/storage"));
    let metadata = merged(tenant.home.set.marks(), json!({ "name": DATA }));
    has_claims(tenant).then(|| json!({ "metadata": metadata, "spec": claim_spec(tenant, first_size.unwrap_or(&size)) }))
}

fn has_claims(tenant: &Tenant) -> bool {
    tenant.spec.storage.backend() == Backend::Claim
}

fn claim_spec(tenant: &Tenant, size: &Value) -> Value {
    let claim = &tenant.spec.storage.etcd.volume.claim;
    let chosen = json!(claim.spec.clone().unwrap_or_default());
    let fixed = json!({ "storageClassName": claim.basics.storage_class_name, "resources": { "requests": { "storage": size } } });
    merged(merged(json!({ "accessModes": ["ReadWriteOnce"] }), chosen), fixed)
}

/// `None` for claims, which the StatefulSet adds.
pub(super) fn in_pod(tenant: &Tenant) -> Option<Value> {
    let volume = &tenant.spec.storage.etcd.volume;
    if let Some(host_path) = &volume.host_path {
        let path = format!("{}/{}", host_path.path.trim_end_matches('/'), tenant.record.storage.identity);
        return Some(json!({ "name": DATA, "hostPath": { "path": path, "type": "DirectoryOrCreate" } }));
    }
    let it = volume.empty_dir.as_ref()?;
    Some(
        json!({ "name": DATA, "emptyDir": { "medium": it.in_memory.then_some("Memory"), "sizeLimit": it.size_limit } }),
    )
}

/// Makes a pod fit for a hostPath: on its node, within any affinity that it has, and as root, who alone may write there.
pub(super) fn bind_to_node(pod: &mut Value, host_path: &HostPath) {
    let root = json!({ "runAsNonRoot": false, "runAsUser": 0, "runAsGroup": 0, "fsGroup": 0 });
    merge(&mut pod["securityContext"], root);
    let required = &mut pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let mut terms = items(&required["nodeSelectorTerms"]).to_vec();
    terms.extend(terms.is_empty().then(|| json!({})));
    for term in &mut terms {
        let name = json!({ "key": "metadata.name", "operator": "In", "values": [host_path.node] });
        term["matchFields"] = items(&term["matchFields"]).iter().cloned().chain([name]).collect();
    }
    required["nodeSelectorTerms"] = terms.into();
}

/// A third of the volume, which must also hold the log and, while defragmenting, a second copy. etcd then raises its
/// alarm before the disk is full.
pub(super) fn room_for_data(tenant: &Tenant, inventory: &Inventory) -> i64 {
    let volume = &tenant.spec.storage.etcd.volume;
    let asked = match &volume.empty_dir {
        Some(empty_dir) => empty_dir.size_limit.as_deref(),
        None => has_claims(tenant).then_some(&*volume.claim.basics.size),
    };
    // A claim that was asked to grow may not have.
    let claims = (0..MOST_ETCD_MEMBERS).filter_map(|member| inventory.get(&claim_key(&tenant.home, member)));
    let sizes = claims.filter_map(|claim: PersistentVolumeClaim| claim.status?.capacity?.remove("storage"));
    let sizes = sizes.map(|size| size.0).chain(asked.map(str::to_owned));
    sizes
        .filter_map(|size| mebibytes(&size))
        .min()
        .map_or(USUAL_QUOTA, |size| (size / 3).clamp(16, LARGEST_QUOTA / MIB) * MIB)
}

pub fn eraser_key(home: &Home, recorded: &StorageRecord) -> Key {
    home.key(kind::POD, format!("{}-sweeper", recorded.identity))
}

/// The pod that removes a deleted tenant's directory from its node.
pub fn eraser(tenant: &Tenant) -> Option<Object> {
    const MOUNT: &str = "/host";
    let (home, etcd) = (&tenant.home, &tenant.spec.storage.etcd);
    let host_path = etcd.volume.host_path.as_ref()?;
    let directory = format!("{MOUNT}/{}", tenant.record.storage.identity);
    let own = json!({
        "resources": pod::requests("10m", "8Mi"),
        "securityContext": pod::confined(&[]),
        "volumeMounts": [pod::mount(DATA, MOUNT)],
    });
    let container = merged(pod::berth_role("sweeper", &tenant.settings.image, &directory), own);
    let spec = json!({
        "restartPolicy": "Never",
        "securityContext": PodIds::default().security_context(),
        "containers": [pod::container(container, &Container::default(), &tenant.images)],
        "volumes": [{ "name": DATA, "hostPath": { "path": host_path.path, "type": "DirectoryOrCreate" } }],
    });
    let settings = PodSettings { tolerations: etcd.pod.tolerations.clone(), ..PodSettings::default() };
    let mut body = pod::template(json!(tenant.spec.common_metadata), spec, &settings, &tenant.images);
    bind_to_node(&mut body["spec"], host_path);
    Some(home.object(kind::POD, eraser_key(home, &tenant.record.storage).name, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form_of_size() {
        let sizes = ["2Gi", "1.5Gi", "2G", "2048Ki", "2e9", "3000k", "1Ei", "many"].map(mebibytes);
        assert_eq!(sizes[..7], [2048, 1536, 1907, 2, 1907, 2, 1 << 40].map(Some));
        assert_eq!(sizes[7], None);
    }
}
