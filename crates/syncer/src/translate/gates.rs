//! Fields that a management cluster drops without a word while their feature gates are off. The pod would run all the
//! same, with an empty directory in the place of an image, or as the node's own users.

use berth_plan::objects::items;
use serde_json::Value;

use super::Refusal;

/// Below a pod's spec. `[]` stands for any item of a list.
const GATED: [&str; 9] = [
    "hostUsers",
    "volumes[].image",
    "securityContext.supplementalGroupsPolicy",
    "containers[].lifecycle.stopSignal",
    "containers[].restartPolicyRules",
    "containers[].volumeMounts[].recursiveReadOnly",
    "initContainers[].lifecycle.stopSignal",
    "initContainers[].restartPolicyRules",
    "initContainers[].volumeMounts[].recursiveReadOnly",
];

fn has(value: &Value, path: &str) -> bool {
    let (field, rest) = path.split_once('.').unwrap_or((path, ""));
    match field.strip_suffix("[]") {
        _ if path.is_empty() => !value.is_null(),
        Some(list) => items(&value[list]).iter().any(|item| has(item, rest)),
        None => has(&value[field], rest),
    }
}

pub fn are_needed_by(pod: &Value) -> bool {
    GATED.iter().any(|path| has(&pod["spec"], path))
}

/// `stored` is what the management cluster would make of `asked`.
pub fn check(asked: &Value, stored: &Value) -> Result<(), Refusal> {
    let dropped = GATED.iter().find(|path| has(&asked["spec"], path) && !has(&stored["spec"], path));
    dropped.map_or(Ok(()), |path| {
        Err(Refusal::new(format!("spec.{path}"), "needs a feature gate that is off in the management cluster"))
    })
}
