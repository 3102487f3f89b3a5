//! What Berth keeps on a worker's Node. Labels and taints that others put there stay.

use berth_api::roles::{ORDERS_ANNOTATION, UNPREPARED_TAINT, WorkerOrders};
use berth_api::without_empty_fields;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Pool;
use super::volumes::HOLDER_LABEL;
use crate::objects::{annotation, items, name, text};

/// Which labels and taints are the pool's, so that one which leaves the spec can be removed.
const OWNED_ANNOTATION: &str = "berth.dev/owned";

#[derive(Default, Serialize, Deserialize)]
struct Owned {
    labels: Vec<String>,
    taints: Vec<String>,
}

pub fn is_prepared(node: &Value) -> bool {
    items(&node["spec"]["taints"]).iter().all(|taint| taint["key"] != UNPREPARED_TAINT)
}

/// Whether the Node still has the address of an earlier pod. The next kubelet would ask for a serving certificate for
/// that, and wait a quarter of an hour for the approval that cannot come.
pub fn has_stale_address(node: &Value, pods: &[Value]) -> bool {
    let (addresses, pod) = (items(&node["status"]["addresses"]), pods.iter().find(|pod| name(pod) == name(node)));
    let is_own = |address: &Value| pod.is_some_and(|pod| address["address"] == pod["status"]["podIP"]);
    !addresses.is_empty() && !addresses.iter().any(is_own)
}

/// The merge patch that makes `node` what it should be, unless it is. It fails if the Node has changed meanwhile.
pub fn preparation(pool: &Pool, node: &Value, orders: &WorkerOrders) -> Option<Value> {
    let spec = &pool.resource.spec;
    let mut labels = json!(spec.node.labels);
    if spec.hosts.is_none() && spec.r#virtual.volumes.enabled.0 {
        labels[HOLDER_LABEL] = "true".into();
    }
    let own_taints = without_empty_fields(json!(spec.node.taints));
    let owned = Owned {
        labels: labels.as_object()?.keys().cloned().collect(),
        taints: items(&own_taints).iter().map(identity).collect(),
    };
    let before: Owned =
        annotation(node, OWNED_ANNOTATION).and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
    for dropped in before.labels.iter().filter(|key| !owned.labels.contains(key)) {
        labels[dropped] = Value::Null;
    }

    let found = items(&node["spec"]["taints"]);
    let is_wanted = |taint: &Value| items(&own_taints).iter().any(|own| is_same(own, taint));
    let stays = |taint: &&Value| {
        let is_ours = [&before, &owned].iter().any(|it| it.taints.contains(&identity(taint)));
        is_wanted(taint) || !(is_ours || taint["key"] == UNPREPARED_TAINT)
    };
    let missing = items(&own_taints).iter().filter(|own| !found.iter().any(|taint| is_same(own, taint)));
    let taints: Vec<_> = found.iter().filter(stays).chain(missing).cloned().collect();

    let annotations =
        json!({ OWNED_ANNOTATION: json!(owned).to_string(), ORDERS_ANNOTATION: json!(orders).to_string() });
    let has = |part: &str, wanted: &Value| {
        wanted.as_object().into_iter().flatten().all(|(key, value)| node["metadata"][part][key] == *value)
    };
    let is_current = taints == found && has("labels", &labels) && has("annotations", &annotations);
    let version = &node["metadata"]["resourceVersion"];
    let metadata = json!({ "labels": labels, "annotations": annotations, "resourceVersion": version });
    (!is_current).then(|| json!({ "metadata": metadata, "spec": { "taints": taints } }))
}

fn identity(taint: &Value) -> String {
    format!("{}:{}", text(&taint["key"]), text(&taint["effect"]))
}

fn is_same(one: &Value, other: &Value) -> bool {
    identity(one) == identity(other) && text(&one["value"]) == text(&other["value"])
}
