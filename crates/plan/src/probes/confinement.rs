//! Finds out whether the management nodes can confine virtual workers.
//!
//! A pod starts as a confined worker does, and says what it lacks.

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

pub fn object(settings: &Settings) -> Object {
    let mounts = json!({ "volumeMounts": [pod::mount("disk", "/disk"), pod::mount("memory", "/memory")] });
    let spec = json!({
        "runtimeClassName": CONFINED_RUNTIME,
        "hostUsers": false,
        // Nodes that are set aside for workers have taints, which the pools tolerate.
        "tolerations": [{ "operator": "Exists" }],
        // A worker has both, and with a kernel that cannot map their owners, the pod does not start.
        "volumes": [{ "name": "disk", "emptyDir": {} }, { "name": "memory", "emptyDir": { "medium": "Memory" } }],
    });
    let container = merged(pod::berth_role(ROLE, &settings.image, &json!({})), mounts);
    Object::new(kind::POD, &settings.namespace, NAME, super::pod(settings, ROLE, container, spec))
}

/// The obstacle, if there is one. `None` until the pod has ended.
pub fn outcome(pod: &Pod) -> Option<Result<(), String>> {
    let end = pod.container_statuses().find_map(last_end)?;
    let node = pod.spec.as_ref()?.node_name.as_deref()?;
    let words = end.message.as_deref().unwrap_or_default().trim().trim_start_matches("error: ");
    Some(if end.exit_code == 0 { Ok(()) } else { Err(format!("on management node {node}, {words}")) })
}
