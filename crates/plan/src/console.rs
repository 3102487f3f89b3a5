//! The console in the management cluster. Its pod has no token, and nothing is bound to its account.

use berth_api::pod::{Container, PodSettings};
use berth_api::roles::{ConsoleConfig, port};
use berth_api::settings::{CONSOLE, Settings};
use serde_json::json;

use crate::install::labels;
use crate::objects::{Object, kind, merged};
use crate::render::ids;
use crate::render::images::ImageSource;
use crate::render::pod::{self, http, probe};

const ROLE: &str = "console";

pub fn objects(settings: &Settings) -> Vec<Object> {
    let Some(url) = settings.console_url.clone() else { return Vec::new() };
    let (images, config) = (ImageSource::new(settings), ConsoleConfig { url, ..ConsoleConfig::default() });
    let own = json!({
        // Users decide how much it holds, by what they look at.
        "resources": merged(pod::requests("20m", "64Mi"), json!({ "limits": { "memory": "1Gi" } })),
        "securityContext": pod::confined(&[]),
        "ports": [{ "name": "http", "containerPort": port::CONSOLE, "protocol": "TCP" }],
        // No liveness probe: whoever can hold its connections could have it restarted, and all tasks lost.
        "readinessProbe": probe(http(port::CONSOLE, "/healthz"), 2, 3),
        "volumeMounts": [pod::read_only_mount("ca", ConsoleConfig::CA_DIRECTORY)],
    });
    let container = merged(pod::berth_role(ROLE, &settings.image, &config), own);
    let spec = json!({
        "serviceAccountName": CONSOLE,
        "securityContext": ids::as_the_image_says(),
        "containers": [pod::container(container, &Container::default(), &images)],
        "volumes": [{ "name": "ca", "configMap": { "name": "kube-root-ca.crt" } }],
    });
    let deployment = json!({
        // A task's progress is in the memory of the pod that runs it.
        "replicas": 1,
        "selector": { "matchLabels": labels(ROLE) },
        "revisionHistoryLimit": 2,
        "template": pod::template(json!({ "labels": labels(ROLE) }), spec, &PodSettings::default(), &images),
    });
    let ports = [json!({ "name": "http", "port": 80, "targetPort": port::CONSOLE, "protocol": "TCP" })];
    let object = |kind, body| Object::new(kind, &settings.namespace, CONSOLE, body);
    vec![
        object(kind::SERVICE_ACCOUNT, json!({})),
        object(kind::DEPLOYMENT, json!({ "spec": deployment })),
        object(kind::SERVICE, json!({ "spec": { "selector": labels(ROLE), "ports": ports } })),
    ]
}
