//! What a pod reads: ConfigMaps and Secrets, which are copied, and its tokens and its own fields, which are in a Secret of
//! its own.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::names::digest;
use berth_plan::objects::{annotation, items, text};
use serde_json::{Value, json};

use super::pod::CONTAINER_LISTS;
use super::{each, fields};
use crate::item::namespace;
use crate::{Item, What};

/// In a pod's own Secret.
#[derive(Debug, PartialEq, serde::Serialize)]
pub enum File {
    Text(String),
    Token { audience: String, seconds: i64 },
}

/// Gives each reference in `spec` the name of its copy. Returns what they were to.
pub(super) fn rename(spec: &mut Value, namespace: &str) -> BTreeSet<Item> {
    let mut used = BTreeSet::new();
    let mut rename = |holder: &mut Value, pointers: &[(What, &str)]| {
        for (what, pointer) in pointers {
            if let Some(name) = holder.pointer_mut(pointer) {
                let item = what.at(namespace, text(name));
                *name = item.management_name().into();
                used.insert(item);
            }
        }
    };
    each(spec.get_mut("imagePullSecrets")).for_each(|it| rename(it, &[(What::Secret, "/name")]));
    for volume in each(spec.get_mut("volumes")) {
        let pointers = [
            (What::ConfigMap, "/configMap/name"),
            (What::Secret, "/secret/name"),
            (What::Secret, "/secret/secretName"),
        ];
        each(volume.pointer_mut("/projected/sources")).for_each(|source| rename(source, &pointers));
        rename(volume, &pointers);
    }
    for list in CONTAINER_LISTS {
        for container in each(spec.get_mut(list)) {
            let whole = [(What::ConfigMap, "/configMapRef/name"), (What::Secret, "/secretRef/name")];
            each(container.get_mut("envFrom")).for_each(|it| rename(it, &whole));
            let single =
                [(What::ConfigMap, "/valueFrom/configMapKeyRef/name"), (What::Secret, "/valueFrom/secretKeyRef/name")];
            each(container.get_mut("env")).for_each(|it| rename(it, &single));
        }
    }
    used
}

pub(super) fn service_links(pod: &Value) -> Item {
    What::ServiceLinks.at(if pod["spec"]["enableServiceLinks"] == false { "" } else { namespace(pod) }, "")
}

/// Nothing, until the pod has a node.
pub fn used_by(pod: &Value) -> BTreeSet<Item> {
    if text(&pod["spec"]["nodeName"]).is_empty() {
        return BTreeSet::new();
    }
    let mut used = rename(&mut pod["spec"].clone(), namespace(pod));
    used.insert(service_links(pod));
    used
}

/// The body of the copy of a ConfigMap or a Secret.
pub fn copy(source: &Value) -> Value {
    // The management cluster would fill one of type service-account-token with a token of its own.
    let is_login = |kind: &&str| ["kubernetes.io/dockercfg", "kubernetes.io/dockerconfigjson"].contains(kind);
    let kind = source["type"].as_str().map(|kind| Some(kind).filter(is_login).unwrap_or("Opaque"));
    json!({ "type": kind, "data": source["data"], "binaryData": source["binaryData"] })
}

/// The value of a `fieldRef`. `None` for a field that is the same in the management cluster.
pub(super) fn own_field(pod: &Value, reference: &Value, node_address: &str) -> Option<String> {
    let path = text(&reference["fieldPath"]);
    let subscript = |map: &str| path.strip_prefix(map)?.strip_prefix("['")?.strip_suffix("']");
    // Each value is quoted, so that it stays on its line.
    let lines = |map: &Value| fields(map).map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("\n");
    Some(match path {
        "status.podIP" | "status.podIPs" => return None,
        "status.hostIP" | "status.hostIPs" => node_address.into(),
        "metadata.labels" => lines(&pod["metadata"]["labels"]),
        "metadata.annotations" => lines(&pod["metadata"]["annotations"]),
        _ => match (subscript("metadata.labels"), subscript("metadata.annotations")) {
            (Some(key), _) => text(&pod["metadata"]["labels"][key]).into(),
            (_, Some(key)) => annotation(pod, key).unwrap_or_default().into(),
            _ => text(path.split('.').fold(pod, |value, field| &value[field])).into(),
        },
    })
}

/// Points the volumes that hold tokens or fields at the pod's `secret`. Returns the files of that.
pub(super) fn project(spec: &mut Value, pod: &Value, secret: &str, node_address: &str) -> BTreeMap<String, File> {
    let mut files = BTreeMap::new();
    let mut file = |asked: &Value, what: &Value, content: File| {
        let key = digest(&what.to_string(), 12);
        files.insert(key.clone(), content);
        json!({ "secret": { "name": secret, "items": [{ "key": key, "path": asked["path"], "mode": asked["mode"] }] } })
    };
    for volume in each(spec.get_mut("volumes")) {
        if let Some(fields) = volume.as_object_mut().and_then(|volume| volume.remove("downwardAPI")) {
            let sources = json!([{ "downwardAPI": { "items": fields["items"] } }]);
            volume["projected"] = json!({ "defaultMode": fields["defaultMode"], "sources": sources });
        }
        let Some(sources) = volume.pointer_mut("/projected/sources") else { continue };
        let mut translated = Vec::new();
        for source in items(sources) {
            let token = &source["serviceAccountToken"];
            if token.is_object() {
                let seconds = token["expirationSeconds"].as_i64().unwrap_or(3600);
                translated.push(file(token, token, File::Token { audience: text(&token["audience"]).into(), seconds }));
            }
            for field in items(&source["downwardAPI"]["items"]) {
                let reference = &field["fieldRef"];
                translated.push(match own_field(pod, reference, node_address).filter(|_| reference.is_object()) {
                    Some(value) => file(field, reference, File::Text(value)),
                    None => json!({ "downwardAPI": { "items": [field] } }),
                });
            }
            translated
                .extend(["configMap", "secret"].iter().filter_map(|kind| Some(json!({ *kind: source.get(kind)? }))));
        }
        *sources = translated.into();
    }
    files
}
