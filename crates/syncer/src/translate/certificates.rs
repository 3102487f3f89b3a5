//! A pod's projected certificates. Each has a Secret of its own, since its signer says when it is renewed.

use std::collections::BTreeMap;

use berth_api::names::digest;
use berth_pki::{der_blocks, to_pem};
use berth_plan::objects::{items, name, text};
use serde_json::{Value, json};

use crate::item::{namespace, uid};
use crate::{Item, What};

pub(super) const MOST_FOR_A_POD: usize = 16;
/// The fields of the projection that name files, which are also the keys of the Secret.
const FILES: [&str; 3] = ["credentialBundlePath", "keyPath", "certificateChainPath"];

fn item(pod: &Value, projection: &Value) -> Item {
    let asked = ["signerName", "keyType", "maxExpirationSeconds"].iter().chain(&FILES).map(|field| &projection[field]);
    let notes = projection["userAnnotations"].as_object().filter(|it| !it.is_empty());
    let unique = digest(&json!([uid(pod), asked.collect::<Vec<_>>(), notes]).to_string(), 12);
    What::PodCertificate.at(namespace(pod), &format!("{}/{unique}", name(pod)))
}

pub fn pod_of(item: &Item) -> Item {
    What::Pod.at(&item.namespace, item.name.split('/').next().unwrap_or_default())
}

pub(super) fn projections(spec: &Value) -> impl Iterator<Item = &Value> {
    let sources = items(&spec["volumes"]).iter().flat_map(|volume| items(&volume["projected"]["sources"]));
    sources.filter_map(|source| source.get("podCertificate"))
}

/// Each with its projection.
pub fn of(pod: &Value) -> BTreeMap<Item, &Value> {
    projections(&pod["spec"]).take(MOST_FOR_A_POD).map(|it| (item(pod, it), it)).collect()
}

/// What stands for `projection` in the management cluster.
pub(super) fn source(pod: &Value, projection: &Value) -> Value {
    let file = |key: &&str| Some(json!({ "key": key, "path": projection[key].as_str().filter(|it| !it.is_empty())? }));
    let files: Vec<_> = FILES.iter().filter_map(file).collect();
    json!({ "secret": { "name": item(pod, projection).management_name(), "items": files } })
}

/// The body of a PodCertificateRequest. `account` and `node` are the pod's.
pub fn request(pod: &Value, projection: &Value, [account, node]: [&Value; 2], stub: &str) -> Value {
    let owner = json!({ "apiVersion": "v1", "kind": "Pod", "name": name(pod), "uid": uid(pod) });
    let spec = json!({
        "signerName": projection["signerName"],
        "maxExpirationSeconds": projection["maxExpirationSeconds"],
        "unverifiedUserAnnotations": projection["userAnnotations"],
        "podName": name(pod),
        "podUID": uid(pod),
        "serviceAccountName": name(account),
        "serviceAccountUID": uid(account),
        "nodeName": name(node),
        "nodeUID": uid(node),
        "stubPKCS10Request": stub,
    });
    json!({ "metadata": { "ownerReferences": [owner] }, "spec": spec })
}

/// Those of the Secret, for a request that has been granted.
pub fn files(request: &Value, key: &str) -> impl Iterator<Item = (&'static str, String)> {
    let chain: String = der_blocks(text(&request["status"]["certificateChain"])).iter().map(|it| to_pem(it)).collect();
    FILES.into_iter().zip([format!("{key}{chain}"), key.into(), chain])
}
