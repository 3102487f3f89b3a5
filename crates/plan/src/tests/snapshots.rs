//! What the plans render, to be read in review. Accept a change with `INSTA_UPDATE=always`.

use serde_json::{Value, json};

use super::fixture::Fixture;
use crate::install;
use crate::objects::{Object, kind};
use crate::render::kubeconfig::yaml;

/// Without keys and their digests, which differ in every run.
pub fn manifests<'a>(objects: impl IntoIterator<Item = &'a Object>) -> String {
    let steady = |object: &Object| {
        let mut body = object.body.clone();
        if object.key.kind == kind::SECRET {
            body["data"] = body["data"].as_object().unwrap().keys().cloned().collect();
        }
        for place in ["/metadata/annotations", "/spec/template/metadata/annotations"] {
            if let Some(Value::Object(annotations)) = body.pointer_mut(place) {
                annotations
                    .retain(|name, _| !["berth.dev/hash", "berth.dev/files", "berth.dev/template"].contains(&&**name));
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
    let planned = Fixture::new(&json!({})).plan().unwrap();
    insta::assert_snapshot!("outside", manifests(&planned.outside));
    insta::assert_snapshot!("inside", manifests(&planned.inside));
}

#[test]
fn the_installation() {
    let objects = install::objects(&Fixture::new(&json!({})).settings);
    insta::assert_snapshot!("install", manifests(objects.iter().filter(|object| object.key.kind != kind::CRD)));
}
