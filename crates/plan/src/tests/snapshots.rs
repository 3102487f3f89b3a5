//! What the plans render, to be read in review. Accept a change with `INSTA_UPDATE=always`.

use serde_json::{Value, json};

use super::fixture::Fixture;
use crate::install;
use crate::objects::{Inventory, Object, kind};
use crate::render::kubeconfig::yaml;

/// In the order in which they are best read.
const MAIN_OBJECTS: &[&str] = &[
    "Secret demo-ca",
    "Secret demo-proxy",
    "Secret demo-etcd",
    "Secret demo-sa",
    "Secret demo-encryption",
    "ConfigMap demo-record",
    "Service demo-api",
    "Secret demo-certs",
    "Secret demo-etcdcerts",
    "Secret demo-kubeconfig",
    "ConfigMap demo-roster",
    "Service demo-etcd",
    "Service demo-peers",
    "StatefulSet demo-etcd",
    "PersistentVolumeClaim data-demo-etcd-0",
    "Deployment demo-api",
];

/// Without keys and their digests, which differ in every run.
pub fn manifests<'a>(objects: impl IntoIterator<Item = &'a Object>) -> String {
    let steady = |object: &Object| {
        let mut body = object.body.clone();
        if object.key.kind == kind::SECRET {
            body["data"] = body["data"].as_object().unwrap().keys().cloned().collect();
        }
        for place in ["/metadata/annotations", "/spec/template/metadata/annotations"] {
            if let Some(Value::Object(annotations)) = body.pointer_mut(place) {
                annotations.retain(|name, _| {
                    !["berth.dev/hash", "berth.dev/files", "berth.dev/rendered", "berth.dev/template"]
                        .contains(&&**name)
                });
            }
        }
        yaml(&body)
    };
    let all = objects.into_iter().map(steady).collect::<Vec<_>>().join("---\n");
    let mark = all.split_whitespace().find(|word| word.starts_with("encryption-"));
    mark.map_or_else(|| all.clone(), |mark| all.replace(mark, "encryption-DIGEST"))
}

#[test]
fn an_empty_spec() {
    let outside = Fixture::new(&json!({})).plan().unwrap().outside;
    let place = |object: &Object| MAIN_OBJECTS.iter().position(|it| object.key.to_string().replace("team/", "") == *it);
    let (mut main, others): (Vec<_>, Vec<_>) = outside.iter().partition(|object| place(object).is_some());
    main.sort_by_key(|object| place(object));
    insta::assert_snapshot!("outside", manifests(main));
    insta::assert_snapshot!("outside_others", manifests(others));
}

#[test]
fn the_addons_of_an_empty_spec() {
    insta::assert_snapshot!("inside", manifests(&Fixture::new(&json!({})).addons(&Inventory::default(), |_| {})));
}

#[test]
fn the_installation() {
    let objects = install::objects(&Fixture::new(&json!({})).settings);
    insta::assert_snapshot!("install", manifests(objects.iter().filter(|object| object.key.kind != kind::CRD)));
}
