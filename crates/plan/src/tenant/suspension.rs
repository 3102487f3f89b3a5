//! Light sleep: the control plane keeps its pods, and each pod's sidecar stops the processes beside it.
//!
//! ```text
//! status.sleep ─► an annotation of each pod ─► a file of the downward API ─► the sidecar ─► SIGSTOP, SIGCONT
//! ```

use berth_api::roles::{ELECTED, port};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Tenant;
use super::credentials::TUNNEL_USER;
use crate::inside::SYSTEM;
use crate::objects::{Object, Typed, append, merged};
use crate::reconcile::{Action, Api};
use crate::render::pod::{http, read_only_mount};
use crate::render::rbac;

const ANNOTATION: &str = "berth.dev/suspended";
const VOLUME: &str = "suspension";
const DIRECTORY: &str = "/etc/berth-suspension";
const FILE: &str = "suspended";

pub(super) fn file(tenant: &Tenant) -> Option<String> {
    tenant.spec.sleep.is_light().then(|| format!("{DIRECTORY}/{FILE}"))
}

pub(super) fn volume(tenant: &Tenant) -> Option<Value> {
    let annotation = json!({ "apiVersion": "v1", "fieldPath": format!("metadata.annotations['{ANNOTATION}']") });
    let files = json!({ "items": [{ "path": FILE, "fieldRef": annotation }] });
    tenant.spec.sleep.is_light().then(|| json!({ "name": VOLUME, "downwardAPI": files }))
}

/// The pod's containers must also share their processes.
pub(super) fn allow(sidecar: &mut Value) {
    append(&mut sidecar["volumeMounts"], [read_only_mount(VOLUME, DIRECTORY)]);
    // A stopped process does not heed SIGTERM.
    sidecar["lifecycle"]["preStop"] = http(port::HEALTH, "/neighbour/resume");
}

/// In the tenant. The sidecar stops each elected program just after it has renewed its Lease.
pub(crate) fn rights() -> [Object; 2] {
    let rule = merged(rbac::rule("coordination.k8s.io", &["leases"], &["get"]), json!({ "resourceNames": ELECTED }));
    rbac::grant_in(SYSTEM, "berth:light-sleep", &[rule], &[rbac::user(TUNNEL_USER)])
}

pub fn is_asked_of(pod: &Pod) -> bool {
    pod.annotation(ANNOTATION).is_some()
}

/// For those of `pods` that have been told otherwise.
pub(super) fn tell(pods: &[&Pod], is_suspended: bool) -> Vec<Action> {
    let patch = json!({ "metadata": { "annotations": { ANNOTATION: is_suspended.then_some("true") } } });
    let behind = pods.iter().filter(|pod| !pod.is_deleted() && is_asked_of(pod) != is_suspended);
    behind.map(|pod| Api::Management.patch(pod.key(), patch.clone())).collect()
}
