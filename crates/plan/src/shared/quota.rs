//! Makes one ResourceQuota hold for a namespace and the workload namespaces of its tenants together.
//!
//! A quota counts only its own namespace. So each workload namespace has a *copy*, which counts what is used there. Beside
//! the original and each copy stands a *remainder*: a quota of what the other namespaces have left over.

use std::collections::BTreeMap;

use berth_api::names::{Name, SET_LABEL};
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use serde_json::{Value, json};

use super::namespace::is_of_workloads;
use crate::objects::{Kind, Object, Set, Typed, kind};
use crate::render::quantity;

const KINDS: &[Kind] = &[kind::RESOURCE_QUOTA];
/// On a ResourceQuota in the workload namespace of shared workers: NAMESPACE/NAME of the quota that it is a copy of.
const ORIGINAL_ANNOTATION: &str = "berth.dev/copy-of";

/// All remainders of the cluster.
pub fn set() -> Set {
    Set::new("quota", &Name::new("remainders"), KINDS)
}

pub fn is_remainder(quota: &ResourceQuota) -> bool {
    quota.label(SET_LABEL) == Some(set().id())
}

/// Its name and body. A remainder has none.
pub fn copy(original: &ResourceQuota) -> Option<(String, Value)> {
    let metadata = json!({ "annotations": { ORIGINAL_ANNOTATION: path(original) } });
    (!is_remainder(original))
        .then(|| (Name::new(original.name()).data("copy"), json!({ "metadata": metadata, "spec": original.spec })))
}

/// `quotas` are all of the cluster, and `namespace` finds one by its name.
pub fn remainders(quotas: &[&ResourceQuota], namespace: impl Fn(&str) -> Option<Namespace>) -> Vec<Object> {
    let mut copies = BTreeMap::<&str, Vec<&ResourceQuota>>::new();
    for quota in quotas {
        // Anywhere else, a stranger could use the annotation to take a namespace's quota away.
        let is_trusted = || namespace(quota.namespace_name()).is_some_and(|it| is_of_workloads(&it));
        if let Some(original) = quota.annotation(ORIGINAL_ANNOTATION).filter(|_| is_trusted()) {
            copies.entry(original).or_default().push(quota);
        }
    }
    let mut remainders = Vec::new();
    for original in quotas {
        let Some(copies) = copies.get(&*path(original)) else { continue };
        let all = [&[*original], &copies[..]].concat();
        let living = all.iter().filter(|it| namespace(it.namespace_name()).is_some_and(|it| !it.is_deleted()));
        remainders.extend(living.filter_map(|own| remainder(original, own, &all)));
    }
    remainders.sort_by(|one, other| one.key.cmp(&other.key));
    remainders
}

/// `None` while the others use nothing.
fn remainder(original: &ResourceQuota, own: &ResourceQuota, all: &[&ResourceQuota]) -> Option<Object> {
    let (mut spec, mut is_lowered) = (original.spec.clone()?, false);
    for (resource, hard) in spec.hard.iter_mut().flatten() {
        let used = |quota: &&ResourceQuota| quantity::value(&quota.status.as_ref()?.used.as_ref()?.get(resource)?.0);
        let by_others: f64 = all.iter().filter(|it| it.namespace_name() != own.namespace_name()).filter_map(used).sum();
        if by_others > 0.0 {
            (hard.0, is_lowered) = (quantity::minus(&hard.0, by_others), true);
        }
    }
    let name = Name::new(original.name()).data("remainder");
    is_lowered.then(|| Object::new(kind::RESOURCE_QUOTA, own.namespace_name(), name, json!({ "spec": spec })))
}

fn path(quota: &ResourceQuota) -> String {
    format!("{}/{}", quota.namespace_name(), quota.name())
}
