//! What is dropped from an object before it is cached. No planner reads it, and a change of it is no change.

use berth_api::names::{CONFINED_WORKERS_LABEL, SET_LABEL};
use berth_plan::ingress::ROUTE_KINDS;
use berth_plan::objects::{Kind, items, kind};
use berth_plan::shared::quota;
use serde_json::{Map, Value, json};

/// Those whose warnings say why a workload does not run.
const DIAGNOSED: [&str; 4] = ["Deployment", "PersistentVolumeClaim", "Pod", "StatefulSet"];

/// `None` if nothing of it is needed.
pub(super) fn trim(kind: &Kind, mut object: Value) -> Option<Value> {
    if *kind == kind::NODE {
        let ready = items(&object["status"]["conditions"]).iter().filter(|it| it["type"] == "Ready");
        let conditions: Vec<_> = ready.map(|it| only(it, &["type", "status"])).collect();
        let mut metadata = only(&object["metadata"], &["name", "deletionTimestamp"]);
        metadata["labels"] = only(&object["metadata"]["labels"], &[CONFINED_WORKERS_LABEL]);
        return Some(json!({
            "metadata": metadata,
            "spec": only(&object["spec"], &["podCIDRs"]),
            "status": {
                "addresses": object["status"]["addresses"],
                "capacity": only(&object["status"]["capacity"], &["cpu"]),
                "conditions": conditions,
                "nodeInfo": only(&object["status"]["nodeInfo"], &["bootID"]),
            },
        }));
    } else if *kind == kind::EVENT && !DIAGNOSED.iter().any(|it| object["involvedObject"]["kind"] == *it) {
        return None;
    } else if *kind == kind::POD {
        let mut spec = only(&object["spec"], &["hostUsers", "nodeName", "runtimeClassName"]);
        for list in ["initContainers", "containers"] {
            spec[list] = items(&object["spec"][list]).iter().map(|it| only(it, &["name", "image"])).collect();
        }
        object["spec"] = spec;
    } else if ROUTE_KINDS.contains(kind) && object["metadata"]["labels"][SET_LABEL].is_null() {
        let rules: Value = items(&object["spec"]["rules"]).iter().map(|rule| only(rule, &["host"])).collect();
        return Some(json!({
            "metadata": only(&object["metadata"], &["name", "namespace", "uid"]),
            "spec": { "rules": rules, "hostnames": object["spec"]["hostnames"] },
        }));
    } else if *kind == kind::RESOURCE_QUOTA {
        if quota::is_remainder(object["metadata"]["labels"][SET_LABEL].as_str()) {
            return None;
        }
        object["status"].take();
    } else if [kind::CLUSTER, kind::MACHINE].contains(kind) {
        object["metadata"] =
            only(&object["metadata"], &["name", "namespace", "uid", "labels", "annotations", "deletionTimestamp"]);
        object["status"].take();
    }
    // That of a claim tells who has chosen its class. Of others, only who has written which part counts.
    let managers = object["metadata"].get_mut("managedFields").filter(|_| *kind != kind::CLAIM);
    for manager in managers.and_then(Value::as_array_mut).into_iter().flatten() {
        *manager = only(manager, &["manager", "operation", "subresource", "fieldsV1"]);
        for part in manager["fieldsV1"].as_object_mut().into_iter().flat_map(Map::values_mut) {
            *part = json!({});
        }
    }
    Some(object)
}

fn only(object: &Value, fields: &[&str]) -> Value {
    Value::Object(fields.iter().filter_map(|name| Some(((*name).to_owned(), object.get(name)?.clone()))).collect())
}
