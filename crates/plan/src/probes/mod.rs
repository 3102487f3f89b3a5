//! Pods that find out what the management cluster can do, where its API does not tell.

pub mod confinement;
pub mod network;

use berth_api::names::Name;
use berth_api::pod::{Container, PodSettings};
use berth_api::settings::Settings;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use crate::install;
use crate::objects::{Kind, Set, kind, merged};
use crate::render::images::ImageSource;
use crate::render::{ids, pod};

const KINDS: &[Kind] = &[kind::CONFIG_MAP, kind::NETWORK_POLICY, kind::POD];

/// They belong to the ConfigMap of Berth's `settings`, so that they go with Berth however it is removed.
pub fn set(settings: &ConfigMap) -> Set {
    Set::new("probe", &Name::new("berth"), KINDS).owned_by(settings)
}

/// The body of a pod that runs `container` once, within the `restricted` Pod Security level.
fn pod(settings: &Settings, role: &str, container: Value, spec: Value) -> Value {
    let images = ImageSource::new(settings);
    let own = json!({ "resources": pod::requests("10m", "8Mi"), "securityContext": pod::confined(&[]) });
    let common = json!({
        "restartPolicy": "Never",
        // So that it can be deleted from a node that is gone.
        "terminationGracePeriodSeconds": 0,
        "securityContext": ids::as_the_image_says(),
        "containers": [pod::container(merged(container, own), &Container::default(), &images)],
    });
    pod::template(json!({ "labels": install::labels(role) }), merged(common, spec), &PodSettings::default(), &images)
}
