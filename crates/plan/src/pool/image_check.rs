//! A pod that pulls the workers' next image before any worker is drained for it.
//!
//! Each version of Kubernetes has an image of its own, which somebody may have forgotten to push.

use berth_api::Reason;
use berth_api::names::digest;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Pool;
use crate::diagnosis::Evidence;
use crate::objects::{Inventory, Object, PodExt, Typed, kind, text};
use crate::render::ids::PodIds;
use crate::render::pod;
use crate::verdict::{Cause, Verdict};

const PLACEMENT: [&str; 4] = ["imagePullSecrets", "nodeSelector", "priorityClassName", "tolerations"];

fn template(workers: &Value) -> &Value {
    &workers["spec"]["template"]["spec"]
}

/// `None` unless `wanted` would give existing workers another image.
pub fn pod(pool: &Pool, wanted: &Object, inventory: &Inventory, ids: PodIds) -> Option<Object> {
    let running = inventory.0.get(&wanted.key)?;
    let worker = &template(&wanted.body)["containers"][0];
    if worker["image"] == template(running)["containers"][0]["image"] {
        return None;
    }
    let container = json!({
        "name": "check",
        "image": worker["image"],
        "imagePullPolicy": worker["imagePullPolicy"],
        "args": ["--version"],
        "resources": pod::requests("10m", "8Mi"),
        "securityContext": pod::confined(&[]),
    });
    let mut spec = json!({
        "restartPolicy": "Never",
        "affinity": { "nodeAffinity": template(&wanted.body)["affinity"]["nodeAffinity"] },
        "automountServiceAccountToken": false,
        "securityContext": ids.security_context(),
        "containers": [container],
    });
    for field in PLACEMENT {
        spec[field] = template(&wanted.body)[field].clone();
    }
    let name = pool.name.workload(&format!("image{}", digest(&spec.to_string(), 6)));
    Some(Object::new(kind::POD, &pool.namespace, name, json!({ "spec": spec })))
}

pub fn verdict(wanted: &Object, found: Option<&Pod>) -> Verdict {
    if found.is_some_and(|pod| pod.container_statuses().any(|it| !it.image_id.is_empty())) {
        return Ok(());
    }
    let (image, name) = (text(&wanted.body["spec"]["containers"][0]["image"]), &wanted.key.name);
    let waiting =
        || Cause::new(Reason::RollingOut, format!("pod {name} is checking that the new image {image} can be pulled"));
    Err(Evidence::of_pod("the check of their next image", found, &[]).fault().map_or_else(waiting, held))
}

pub fn held(Cause { reason, message }: Cause) -> Cause {
    Cause::new(reason, format!("the workers stay as they are, since {message}"))
}

/// Such a pod is made anew, perhaps on another node.
pub fn is_stuck(pod: &Pod, now: Timestamp) -> bool {
    now.duration_since(pod.created_at()) > SignedDuration::from_mins(if pod.has_ended() { 1 } else { 10 })
}
