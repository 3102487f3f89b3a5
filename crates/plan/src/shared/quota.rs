//! Lets the tenants with shared workers use only what is left of their namespace's ResourceQuota.
//!
//! A quota counts only its own namespace. So each workload namespace has a *copy*, which counts what is used there. Beside
//! each copy stands a *remainder*: a quota of what the other namespaces have left over.
//!
//! The original has none, or a tenant's pods could take the room that every control plane there needs to roll or wake.

use std::collections::BTreeMap;

use berth_api::names::Name;
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota, ResourceQuotaSpec};
use serde_json::{Value, json};

use super::namespace::is_of_workloads;
use crate::objects::{Kind, Object, Set, Typed, kind};
use crate::render::quantity;

const KINDS: &[Kind] = &[kind::RESOURCE_QUOTA];
/// On a ResourceQuota in the workload namespace of shared workers: NAMESPACE/NAME of the quota that it is a copy of.
const ORIGINAL_ANNOTATION: &str = "berth.dev/copy-of";

/// The remainders in one namespace.
pub fn set(namespace: &str) -> Set {
    let mut set = Set::new("quota", &Name::new("remainders"), KINDS);
    set.namespace = Some(namespace.into());
    set
}

/// Whether an object whose set has this label is one.
pub fn is_remainder(set_label: Option<&str>) -> bool {
    set_label == Some(set("").id())
}

/// Its name and body.
pub fn copy(original: &ResourceQuota) -> (String, Value) {
    let metadata = json!({ "annotations": { ORIGINAL_ANNOTATION: path(original) } });
    (Name::new(original.name()).data("copy"), json!({ "metadata": metadata, "spec": for_workloads(original) }))
}

/// A limit on quotas themselves would keep the remainder out.
fn for_workloads(original: &ResourceQuota) -> ResourceQuotaSpec {
    let mut spec = original.spec.clone().unwrap_or_default();
    spec.hard.iter_mut().for_each(|hard| hard.retain(|resource, _| !resource.ends_with("resourcequotas")));
    spec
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
        let living = copies.iter().filter(|it| namespace(it.namespace_name()).is_some_and(|it| !it.is_deleted()));
        remainders.extend(living.filter_map(|own| remainder(original, own, &all)));
    }
    remainders.sort_by(|one, other| one.key.cmp(&other.key));
    remainders
}

/// `None` while the others use nothing.
fn remainder(original: &ResourceQuota, own: &ResourceQuota, all: &[&ResourceQuota]) -> Option<Object> {
    let (mut spec, mut is_lowered) = (for_workloads(original), false);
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
