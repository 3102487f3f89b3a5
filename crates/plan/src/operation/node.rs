//! What an Operation writes on a Node, and what it reads from one. Each patch fails if the Node has changed meanwhile.

use berth_api::version::Version;
use serde_json::{Value, json};

use crate::inside::SYSTEM;
use crate::objects::{annotation, has_ended, is_ready, is_terminating, name, text};

/// Names the one Operation that may work on the Node.
const HOLDER_ANNOTATION: &str = "berth.dev/operation";
/// The cordon is the holder's own, and may be lifted.
const CORDONED_ANNOTATION: &str = "berth.dev/cordoned-for-operation";

pub fn holder(node: &Value) -> Option<&str> {
    annotation(node, HOLDER_ANNOTATION)
}

fn patch(node: &Value, annotations: &Value, spec: &Value) -> Value {
    let version = &node["metadata"]["resourceVersion"];
    json!({ "metadata": { "resourceVersion": version, "annotations": annotations }, "spec": spec })
}

pub fn claim(node: &Value, operation: &str) -> Value {
    patch(node, &json!({ HOLDER_ANNOTATION: operation }), &json!({}))
}

/// `None` if it is cordoned, by anybody.
pub fn cordon(node: &Value) -> Option<Value> {
    let change = || patch(node, &json!({ CORDONED_ANNOTATION: "true" }), &json!({ "unschedulable": true }));
    (node["spec"]["unschedulable"] != true).then(change)
}

/// `None` unless the cordon is the holder's.
pub fn uncordon(node: &Value) -> Option<Value> {
    annotation(node, CORDONED_ANNOTATION).map(|_| lift_any_cordon(node))
}

pub fn lift_any_cordon(node: &Value) -> Value {
    patch(node, &json!({ CORDONED_ANNOTATION: null }), &json!({ "unschedulable": null }))
}

/// A cordon that stays is the user's from then on.
pub fn release(node: &Value, lifts_cordon: bool) -> Value {
    let lifted = uncordon(node).filter(|_| lifts_cordon).map_or(json!({}), |mut it| it["spec"].take());
    patch(node, &json!({ HOLDER_ANNOTATION: null, CORDONED_ANNOTATION: null }), &lifted)
}

/// Static pods, and those of the system without which a node serves no other.
pub fn is_vital(pod: &Value) -> bool {
    let is_static = annotation(pod, "kubernetes.io/config.mirror").is_some();
    let is_critical =
        pod["spec"]["priorityClassName"] == "system-node-critical" && pod["metadata"]["namespace"] == SYSTEM;
    (is_static || is_critical) && !has_ended(pod) && !is_terminating(pod)
}

/// What the health gate still waits for. The boot id and the version tell a fresh status from that of before.
pub fn ailment(node: &Value, boot: Option<&str>, version: Option<Version>) -> Option<String> {
    let info = &node["status"]["nodeInfo"];
    if boot.is_some_and(|boot| info["bootID"] != boot) {
        Some("the kubelet has not reported since the reboot".into())
    } else if version.is_some_and(|it| Version::reported(text(&info["kubeletVersion"])) != Some(it)) {
        Some(format!("the kubelet still reports {}", text(&info["kubeletVersion"])))
    } else {
        (!is_ready(node)).then(|| format!("Node {} is not ready", name(node)))
    }
}
