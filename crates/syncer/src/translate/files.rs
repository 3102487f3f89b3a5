//! What a pod reads: ConfigMaps and Secrets, which are copied, and its tokens and its own fields, which are in a Secret of
//! its own.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::names::digest;
use berth_pki::{der_blocks, to_pem};
use berth_plan::objects::{annotation, items, text};
use berth_plan::render::flags::literal;
use serde_json::{Value, json};

use super::pod::CONTAINER_LISTS;
use super::{certificates, each, fields, labels};
use crate::item::namespace;
use crate::{Item, What};

/// In a pod's own Secret.
#[derive(Debug, PartialEq, serde::Serialize)]
pub enum File {
    Text(String),
    Token {
        audience: String,
        seconds: i64,
    },
    /// The source of a projected volume that chooses ClusterTrustBundles.
    TrustBundles(Value),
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
    used.extend(certificates::of(pod).into_keys());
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
fn own_field(pod: &Value, reference: &Value, node_address: &str) -> Option<String> {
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

/// Gives a variable that names a field of the tenant's pod its value. A container reads labels and annotations anew at each
/// start, so those go through the `files` of the pod's Secret.
pub(super) fn resolve(variable: &mut Value, pod: &Value, node_address: &str, files: &mut BTreeMap<String, File>) {
    let reference = variable["valueFrom"]["fieldRef"].clone();
    let Some(value) = own_field(pod, &reference, node_address).filter(|_| reference.is_object()) else { return };
    *variable = if text(&reference["fieldPath"]).ends_with(']') {
        let source = json!({ "name": What::Pod.of(pod).management_name(), "key": key(&reference) });
        files.insert(key(&reference), File::Text(value));
        json!({ "name": variable["name"], "valueFrom": { "secretKeyRef": source } })
    } else {
        json!({ "name": variable["name"], "value": literal(&value) })
    };
}

fn key(what: &Value) -> String {
    digest(&what.to_string(), 12)
}

/// What a kubelet would write for this `source`, given the tenant's ClusterTrustBundles. Without the file, the
/// volume cannot be mounted, as on any node.
pub fn trust_anchors(source: &Value, bundles: &[Value]) -> Option<String> {
    let is_chosen = |bundle: &&Value| match source.get("labelSelector") {
        _ if source["name"].is_string() => bundle["metadata"]["name"] == source["name"],
        Some(selector) => bundle["spec"]["signerName"] == source["signerName"] && labels::selects(selector, bundle),
        None => false,
    };
    let blocks: BTreeSet<_> =
        bundles.iter().filter(is_chosen).flat_map(|it| der_blocks(text(&it["spec"]["trustBundle"]))).collect();
    (!blocks.is_empty() || source["optional"] == true).then(|| blocks.iter().map(|block| to_pem(block)).collect())
}

/// Points the volumes that hold tokens or fields at the pod's `secret`. Returns the files of that.
pub(super) fn project(spec: &mut Value, pod: &Value, secret: &str, node_address: &str) -> BTreeMap<String, File> {
    let mut files = BTreeMap::new();
    let mut file = |asked: &Value, what: &Value, content: File| {
        let key = key(what);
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
            if let Some(bundles) = source.get("clusterTrustBundle") {
                translated.push(file(bundles, bundles, File::TrustBundles(bundles.clone())));
            }
            translated.extend(source.get("podCertificate").map(|it| certificates::source(pod, it)));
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
