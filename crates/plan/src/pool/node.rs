//! What Berth keeps on a worker's Node. Labels and taints that others put there stay.

use std::collections::BTreeMap;

use berth_api::roles::{ORDERS_ANNOTATION, UNPREPARED_TAINT, WorkerOrders};
use berth_api::shared::{VIRTUAL, WORKERS_LABEL};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Pool;
use super::volumes::HOLDER_LABEL;
use crate::objects::{NodeExt, PodExt, Typed};

/// On a Node of a WorkerPool: which labels and taints are the pool's, so that one which leaves the spec can be removed.
const OWNED_ANNOTATION: &str = "berth.dev/owned";

#[derive(Default, Serialize, Deserialize)]
struct Owned {
    labels: Vec<String>,
    taints: Vec<String>,
}

pub fn is_prepared(node: &Node) -> bool {
    node.taints().iter().all(|taint| taint.key != UNPREPARED_TAINT)
}

/// Whether the Node still has the address of an earlier pod. The next kubelet would ask for a serving certificate for
/// that, and wait a quarter of an hour for the approval that cannot come.
pub fn has_stale_address(node: &Node, pods: &[Pod]) -> bool {
    !node.addresses().is_empty() && !pods.iter().any(|pod| pod.name() == node.name() && has_address_of(node, pod))
}

/// A Node stays ready for a while after its pod has gone, so the address tells whether it speaks of this pod.
pub(crate) fn has_address_of(node: &Node, pod: &Pod) -> bool {
    node.addresses().iter().any(|it| Some(&*it.address) == pod.ip())
}

/// The merge patch that makes `node` what it should be, unless it is. It fails if the Node has changed meanwhile.
pub fn preparation(pool: &Pool, node: &Node, orders: &WorkerOrders) -> Option<Value> {
    let spec = &pool.resource.spec;
    let mut labels = json!(spec.node.labels);
    if spec.hosts.is_none() && spec.r#virtual.volumes.enabled.0 {
        labels[HOLDER_LABEL] = "true".into();
    }
    if spec.hosts.is_none() && spec.shared.is_none() {
        labels[WORKERS_LABEL] = VIRTUAL.into();
    }
    let own_taints: Vec<Taint> = serde_json::from_value(json!(spec.node.taints)).ok()?;
    let owned = Owned {
        labels: labels.as_object()?.keys().cloned().collect(),
        taints: own_taints.iter().map(identity).collect(),
    };
    let before: Owned =
        node.annotation(OWNED_ANNOTATION).and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
    for dropped in before.labels.iter().filter(|key| !owned.labels.contains(key)) {
        labels[dropped] = Value::Null;
    }

    let found = node.taints();
    let is_wanted = |taint: &Taint| own_taints.iter().any(|own| is_same(own, taint));
    let stays = |taint: &&Taint| {
        let is_ours = [&before, &owned].iter().any(|it| it.taints.contains(&identity(taint)));
        is_wanted(taint) || !(is_ours || taint.key == UNPREPARED_TAINT)
    };
    let missing = own_taints.iter().filter(|own| !found.iter().any(|taint| is_same(own, taint)));
    let taints: Vec<_> = found.iter().filter(stays).chain(missing).cloned().collect();

    let annotations =
        json!({ OWNED_ANNOTATION: json!(owned).to_string(), ORDERS_ANNOTATION: json!(orders).to_string() });
    let has = |found: &BTreeMap<String, String>, wanted: &Value| {
        wanted
            .as_object()
            .into_iter()
            .flatten()
            .all(|(key, value)| found.get(key).map(String::as_str) == value.as_str())
    };
    let is_current = taints == found && has(node.labels(), &labels) && has(node.annotations(), &annotations);
    let version = &node.metadata.resource_version;
    let metadata = json!({ "labels": labels, "annotations": annotations, "resourceVersion": version });
    (!is_current).then(|| json!({ "metadata": metadata, "spec": { "taints": taints } }))
}

fn identity(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

fn is_same(one: &Taint, other: &Taint) -> bool {
    identity(one) == identity(other)
        && one.value.as_deref().unwrap_or_default() == other.value.as_deref().unwrap_or_default()
}
