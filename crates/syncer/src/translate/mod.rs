//! From the tenant's objects to the management cluster's, and back. All of it is pure.
//!
//! The tenant is not trusted. Each object is first reduced to what [`allowed`] lists, and the result is built from that.

pub mod allowed;
pub mod certificates;
pub mod changes;
pub mod dns;
pub mod files;
mod filter;
#[doc(hidden)]
pub mod fuzzing;
pub mod gates;
pub mod labels;
pub mod network_policy;
pub mod pod;
pub mod service;
pub mod status;
#[cfg(test)]
mod tests;

use berth_api::shared::SharedWorkers;
use berth_api::volume::Shape;
use berth_plan::objects::{count, items, text};
use serde_json::{Value, json};

pub use self::filter::Refusal;
use crate::item::namespace;

/// The claim that holds a volume.
pub fn claim(shape: &Shape, workers: &SharedWorkers) -> Value {
    let extra = workers.extra_storage_classes.iter().find(|class| ***class == *shape.class);
    json!({ "spec": {
        // The tenant's scheduler keeps to ReadWriteOncePod, which here would shut out a backup.
        "accessModes": [if shape.is_for_many_nodes { "ReadWriteMany" } else { "ReadWriteOnce" }],
        "storageClassName": extra.or(workers.storage_class_name.as_ref()),
        "resources": { "requests": { "storage": shape.size } },
    } })
}

/// Of a PersistentVolume.
pub fn shape(volume: &Value) -> Shape {
    let spec = &volume["spec"];
    let modes = items(&spec["accessModes"]).iter().map(text);
    Shape::new(text(&spec["capacity"]["storage"]), text(&spec["storageClassName"]), modes)
}

/// As a number, since the management cluster does not know the pods' controllers. One that allows no disruption at all
/// lets one pod go, so that it does not hold up every drain of a management node.
pub fn disruption_budget(budget: &Value) -> Option<Value> {
    let (status, selector) = (&budget["status"], Some(&budget["spec"]["selector"]).filter(|it| it.is_object())?);
    let least = count(&status["desiredHealthy"]).min(count(&status["expectedPods"]).saturating_sub(1));
    let selector = labels::selector(selector, &[namespace(budget)]);
    (least > 0).then(|| json!({ "spec": { "minAvailable": least, "selector": selector, "unhealthyPodEvictionPolicy": "AlwaysAllow" } }))
}

/// The items of a list that may be missing.
fn each(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

/// The fields of an object that may be missing.
fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Of an object that may be missing.
fn retain(object: Option<&mut Value>, keep: impl FnMut(&String, &mut Value) -> bool) {
    if let Some(fields) = object.and_then(Value::as_object_mut) {
        fields.retain(keep);
    }
}
