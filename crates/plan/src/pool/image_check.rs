//! A pod that pulls the workers' next image before any worker is drained for it.
//!
//! Each version of Kubernetes has an image of its own, which somebody may have forgotten to push.

use berth_api::Reason;
use berth_api::names::digest;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Pool;
use crate::diagnosis::Evidence;
use crate::objects::{Inventory, Object, PodExt, kind, text};
use crate::render::ids::PodIds;
use crate::render::pod;
use crate::verdict::{Cause, Verdict};

const PLACEMENT: [&str; 5] = ["affinity", "imagePullSecrets", "nodeSelector", "priorityClassName", "tolerations"];

fn template(workers: &Value) -> &Value {
    &workers["spec"]["template"]["spec"]
}

/// `None` unless `wanted` would give running workers another image.
pub fn pod(pool: &Pool, wanted: &Object, inventory: &Inventory, ids: PodIds) -> Option<Object> {
    let running = inventory.0.get(&wanted.key).filter(|found| found["spec"]["replicas"] != 0)?;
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

/// Only a pull that fails or lasts holds workers back. Where the pod finds no room, a worker has its predecessor's.
pub fn verdict(wanted: &Object, found: Option<&Pod>) -> Verdict {
    let image = text(&wanted.body["spec"]["containers"][0]["image"]);
    let is_pulled = |pod: &Pod| pod.has_ended() || pod.container_statuses().any(|it| !it.image_id.is_empty());
    match Evidence::of_pod("the pool", found, &[]).fault() {
        _ if found.is_some_and(is_pulled) => Ok(()),
        Some(Cause { reason: reason @ Reason::ImageNotPulled, message }) => {
            Err(Cause::new(reason, format!("the workers stay as they are, since {message}")))
        }
        Some(_) => Ok(()),
        None => Err(Cause::new(Reason::RollingOut, format!("image {image} is being pulled"))),
    }
}
