//! The status of a tenant's pod, from that of the pod which runs for it.

use berth_plan::objects::{annotation, condition, has_ended, is_terminating, items, text};
use serde_json::{Value, json};

use super::pod::{GENERATION_ANNOTATION, HOSTS};
use super::{each, retain};

/// Those that a kubelet sets. Others are the tenant's own.
const CONDITIONS: [&str; 7] = [
    "PodReadyToStartContainers",
    "Initialized",
    "Ready",
    "ContainersReady",
    "PodResizePending",
    "PodResizeInProgress",
    "AllContainersRestarting",
];
const STATUSES: [(&str, &str); 3] = [
    ("initContainerStatuses", "initContainers"),
    ("containerStatuses", "containers"),
    ("ephemeralContainerStatuses", "ephemeralContainers"),
];

/// The first of the pod's readiness gates that is not true.
pub fn closed_gate(pod: &Value) -> Option<&str> {
    let mut gates = items(&pod["spec"]["readinessGates"]).iter().map(|gate| text(&gate["conditionType"]));
    gates.find(|gate| condition(pod, gate).is_none_or(|it| it["status"] != "True"))
}

/// Whether it starts again when its pod in the management cluster is lost. Others may have done their work in part.
pub fn is_restarted(pod: &Value) -> bool {
    !["Never", "OnFailure"].contains(&text(&pod["spec"]["restartPolicy"]))
}

pub fn has_started(pod: &Value) -> bool {
    pod["status"]["startTime"].is_string()
}

pub fn of(pod: &Value, running: &Value, node_address: &str, now: &str) -> Value {
    let (mut status, theirs) = (pod["status"].clone(), &running["status"]);
    // Its containers were stopped from outside, and one that ends well then has not done its work.
    let is_interrupted = is_terminating(running) && !is_terminating(pod);
    if !is_interrupted {
        for field in ["phase", "reason", "message", "podIP", "podIPs"] {
            status[field] = theirs[field].clone();
        }
        for (list, of_spec) in STATUSES {
            let own = |found: &Value| {
                Some(container(found, items(&pod["spec"][of_spec]).iter().find(|it| it["name"] == found["name"])?))
            };
            status[list] = items(&theirs[list]).iter().filter_map(own).collect();
        }
    }
    if !has_started(pod) {
        status["startTime"] = theirs["startTime"].clone();
    }
    (status["hostIP"], status["hostIPs"]) = (node_address.into(), json!([{ "ip": node_address }]));
    let is_current = theirs["observedGeneration"].as_i64().is_none_or(|seen| running["metadata"]["generation"] == seen);
    let generation = annotation(running, GENERATION_ANNOTATION).and_then(|it| it.parse::<i64>().ok());
    if let Some(generation) = generation.filter(|_| is_current && has_started(running)) {
        status["observedGeneration"] = generation.into();
    }

    let mut conditions: Vec<_> = items(&theirs["conditions"]).iter().filter(|it| is_of_kubelets(it)).cloned().collect();
    let why_not =
        closed_gate(pod).map(|gate| ("ReadinessGatesNotReady", format!("the readiness gate {gate} is not true")));
    let why_not = why_not.or(is_interrupted.then(|| ("Disrupted", "the management cluster is stopping it".into())));
    let is_ready = conditions.iter().any(|it| it["type"] == "Ready" && it["status"] == "True");
    for own in &mut conditions {
        if let Some((reason, message)) = why_not.as_ref().filter(|_| is_ready && own["type"] == "Ready") {
            *own = json!({ "type": "Ready", "status": "False", "reason": reason, "message": message });
        }
        let before = condition(pod, text(&own["type"])).filter(|it| it["status"] == own["status"]);
        own["lastTransitionTime"] = before.map_or(now.into(), |it| it["lastTransitionTime"].clone());
        own["observedGeneration"] = status["observedGeneration"].clone();
    }
    let scheduled = json!({ "type": "PodScheduled", "status": "True", "lastTransitionTime": now });
    conditions.extend(items(&status["conditions"]).iter().filter(|it| !is_of_kubelets(it)).cloned());
    conditions.extend(condition(pod, "PodScheduled").is_none().then_some(scheduled));
    // As when its node runs short of memory.
    let disruption = condition(running, "DisruptionTarget").filter(|_| has_ended(running) && !is_interrupted);
    conditions.extend(disruption.filter(|_| condition(pod, "DisruptionTarget").is_none()).cloned());
    status["conditions"] = conditions.into();
    berth_api::without_empty_fields(status)
}

fn is_of_kubelets(condition: &Value) -> bool {
    CONDITIONS.contains(&text(&condition["type"]))
}

/// Without what the management cluster has added to `asked`.
fn container(found: &Value, asked: &Value) -> Value {
    let mut status = found.clone();
    for (pointer, list) in
        [("/resources/limits", "limits"), ("/resources/requests", "requests"), ("/allocatedResources", "requests")]
    {
        retain(status.pointer_mut(pointer), |name, _| !asked["resources"][list][name].is_null());
    }
    if let Some(Value::Array(mounts)) = status.get_mut("volumeMounts") {
        mounts.retain(|it| it["name"] != HOSTS);
    }
    // The API server stores no empty map.
    retain(status.get_mut("resources"), |_, amounts| *amounts != json!({}));
    retain(Some(&mut status), |name, value| name != "allocatedResources" || *value != json!({}));
    status
}

/// For a pod whose containers are gone, and have not told how they ended.
pub fn lost(pod: &Value, now: &str) -> Value {
    let mut status = pod["status"].clone();
    if has_ended(pod) {
        return status;
    }
    status["phase"] = "Failed".into();
    let end = json!({ "exitCode": 137, "reason": "ContainerStatusUnknown", "message": "its pod in the management cluster is gone" });
    for (list, _) in STATUSES {
        for container in each(status.get_mut(list)).filter(|it| it["state"]["terminated"].is_null()) {
            (container["state"], container["ready"], container["started"]) =
                (json!({ "terminated": end }), false.into(), false.into());
        }
    }
    let is_readiness = |it: &&mut Value| ["Ready", "ContainersReady"].contains(&text(&it["type"]));
    for condition in each(status.get_mut("conditions")).filter(is_readiness) {
        *condition =
            json!({ "type": condition["type"], "status": "False", "reason": "PodFailed", "lastTransitionTime": now });
    }
    if !is_terminating(pod) && condition(pod, "DisruptionTarget").is_none() {
        // A Job's podFailurePolicy can then tell it from a fault of its own.
        let disrupted = json!({ "type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet", "lastTransitionTime": now });
        berth_plan::objects::append(&mut status["conditions"], [disrupted]);
    }
    status
}
