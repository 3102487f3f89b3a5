//! Finds out whether the management nodes can confine virtual workers.
//!
//! A pod with the runtime, the user namespace and the kinds of volumes of a confined worker says what it lacks. It has
//! none of a worker's capabilities, which Berth's namespace may forbid.

use berth_api::Reason;
use berth_api::names::{CONFINED_RUNTIME, CONFINED_WORKERS_LABEL};
use berth_api::settings::Settings;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use serde_json::json;

use crate::diagnosis::last_end;
use crate::objects::{HasFiles, Key, Object, PodExt, Typed, kind, merged};
use crate::render::pod;
use crate::verdict::{Cause, Verdict};

const ROLE: &str = "confinement-probe";
const NAME: &str = "berth-confinement-probe";
/// Empty if there is none.
const OBSTACLE: &str = "obstacle";

pub fn result_key(settings: &Settings) -> Key {
    Key::new(kind::CONFIG_MAP, &settings.namespace, NAME)
}

pub fn pod_key(settings: &Settings) -> Key {
    Key { kind: kind::POD, ..result_key(settings) }
}

pub fn result(settings: &Settings, obstacle: Option<&str>) -> Object {
    Object::verbatim(result_key(settings), json!({ "data": { OBSTACLE: obstacle.unwrap_or_default() } }))
}

/// From the ConfigMap at [`result_key`].
pub fn verdict(result: &ConfigMap) -> Verdict {
    let obstacle = result.file(OBSTACLE).filter(|it| !it.is_empty());
    obstacle.map_or(Ok(()), |it| Err(Cause::new(Reason::Forbidden, it)))
}

pub fn is_prepared(node: &Node) -> bool {
    node.label(CONFINED_WORKERS_LABEL) == Some("true")
}

/// The obstacle while no node [`is_prepared`].
pub fn no_nodes() -> String {
    format!("no management node has the label {CONFINED_WORKERS_LABEL}=true")
}

pub fn object(settings: &Settings, node: &str) -> Object {
    let on_node = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [node] }] });
    let mounts = json!({ "volumeMounts": [pod::mount("disk", "/disk"), pod::mount("memory", "/memory")] });
    let spec = json!({
        "runtimeClassName": CONFINED_RUNTIME,
        "hostUsers": false,
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [on_node] } } },
        // Nodes that are set aside for workers have taints, which the pools tolerate.
        "tolerations": [{ "operator": "Exists" }],
        // A worker has both, and with a kernel that cannot map their owners, the pod does not start.
        "volumes": [{ "name": "disk", "emptyDir": {} }, { "name": "memory", "emptyDir": { "medium": "Memory" } }],
    });
    let container = merged(pod::berth_role(ROLE, &settings.image, &json!({})), mounts);
    Object::new(kind::POD, &settings.namespace, NAME, super::pod(settings, ROLE, container, spec))
}

/// The obstacle if there is one, or why that is not known. `None` until the pod has ended.
pub fn outcome(pod: &Pod) -> Option<Result<Option<String>, String>> {
    let end = pod.container_statuses().find_map(last_end)?;
    let (node, words) = (pod.spec.as_ref()?.node_name.as_deref()?, end.message.as_deref().unwrap_or_default().trim());
    Some(match (end.exit_code, words.strip_prefix("error: ")) {
        (0, _) => Ok(None),
        (1, Some(obstacle)) => Ok(Some(format!("on management node {node}, {obstacle}"))),
        (code, _) => Err(format!("on management node {node}, the probe's pod ended with code {code}: {words}")),
    })
}
