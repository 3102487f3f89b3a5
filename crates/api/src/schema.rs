//! The CustomResourceDefinitions, and the rules that several kinds share.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionSpec,
};
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::cluster_api::{
    BerthCluster, BerthClusterTemplate, BerthControlPlane, BerthControlPlaneTemplate, BerthMachine,
    BerthMachineTemplate, CONTRACT,
};
use crate::names::{BERTH, MANAGED_BY_LABEL};
use crate::{
    AccessRequest, Backup, DataStore, Host, JoinToken, Operation, Restore, TenantClaim, TenantCluster, TenantPolicy,
    TenantPool, WorkerPool,
};

/// The fields that hold Kubernetes' own types, which its documentation describes.
pub const UPSTREAM_FIELDS: &[&str] = &[
    "affinity",
    "allowEgress",
    "conditions",
    "dataSource",
    "dataSourceRef",
    "env",
    "limitRange",
    "namespaceSelector",
    "nodeAffinity",
    "resourceQuota",
    "resources",
    "securityContext",
    "tolerations",
    "topologySpreadConstraints",
];

/// The value of `x-kubernetes-validations`, from `RULE => MESSAGE` or `RULE => MESSAGE, at FIELD` entries.
macro_rules! rules {
    ($($rule:expr => $message:expr $(, at $field:expr)?);+ $(;)?) => {
        serde_json::json!([$({ "rule": $rule, "message": $message $(, "fieldPath": $field)? }),+])
    };
}

/// Declares a string with a rule. Only a named type can carry a rule into the items of a list.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $max:expr, $rule:expr => $message:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[schemars(extend("maxLength" = $max, "x-kubernetes-validations" = rules![$rule => $message]))]
        pub struct $name(pub String);

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }
    };
}

/// The CEL for the field at `path` below `root`, or `default` where it is unset. CEL's own `?.` would hide the
/// field's size limit from the API server, which would then refuse the rule as too costly.
pub(crate) fn field_or(root: &str, path: &str, default: &str) -> String {
    format!("({} ? {root}.{path} : {default})", is_set(root, path))
}

/// The CEL for whether the field at `path` below `root` is set.
pub(crate) fn is_set(root: &str, path: &str) -> String {
    let ends = path.match_indices('.').map(|(end, _)| end).chain([path.len()]);
    ends.map(|end| format!("has({root}.{})", &path[..end])).collect::<Vec<_>>().join(" && ")
}

/// The CEL that refuses to set or remove any of these fields.
pub(crate) fn stay_set_or_unset(paths: &[&str]) -> String {
    let same = |path: &&str| format!("({}) == ({})", is_set("self", path), is_set("oldSelf", path));
    paths.iter().map(same).collect::<Vec<_>>().join(" && ")
}

/// The CEL that refuses a change of a field, also by setting or removing it.
pub(crate) fn unchanged(path: &str, default: &str) -> String {
    format!("{} == {}", field_or("self", path, default), field_or("oldSelf", path, default))
}

/// The CEL that refuses to remove a field unless it has its default. The schema must have no default for it, since the
/// API server fills that in first, and a removal then looks like a choice.
pub(crate) fn not_removed(path: &str, default: &str) -> String {
    format!("({}) || {} == {default}", is_set("self", path), field_or("oldSelf", path, default))
}

/// A choice that is left at its default is not written out, so that it cannot clash with another.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Every kind's definition, ready to apply.
pub fn crds() -> Vec<Value> {
    vec![
        TenantCluster::crd(),
        WorkerPool::crd(),
        JoinToken::crd(),
        TenantPolicy::crd(),
        DataStore::crd(),
        Host::crd(),
        Operation::crd(),
        Backup::crd(),
        Restore::crd(),
        TenantPool::crd(),
        TenantClaim::crd(),
        AccessRequest::crd(),
        BerthControlPlane::crd(),
        BerthControlPlaneTemplate::crd(),
        BerthMachine::crd(),
        BerthMachineTemplate::crd(),
        BerthCluster::crd(),
        BerthClusterTemplate::crd(),
    ]
    .into_iter()
    .map(finish)
    .collect()
}

fn finish(definition: CustomResourceDefinition) -> Value {
    let (mut crd, CustomResourceDefinitionSpec { names, scope, .. }) = (json!(definition), definition.spec);
    let (kind, labels) = (names.kind.as_str(), &mut crd["metadata"]["labels"]);
    *labels = json!({ MANAGED_BY_LABEL: BERTH });
    if scope == "Namespaced" {
        // `clusterctl move` sees only the kinds that have it.
        labels["clusterctl.cluster.x-k8s.io"] = "".into();
    }
    if names.categories.iter().flatten().any(|it| it == "cluster-api") {
        labels[format!("cluster.x-k8s.io/{CONTRACT}")] = "v1alpha1".into();
    }
    let root = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    tidy(root, false);
    match kind {
        "TenantCluster" => {
            let rules = [crate::version::upgrade_rules(), crate::tenant::bound_claim_rules()];
            root["x-kubernetes-validations"] = rules.iter().filter_map(Value::as_array).flatten().cloned().collect();
        }
        "BerthControlPlane" => root["x-kubernetes-validations"] = crate::version::upgrade_rules(),
        "WorkerPool" => root["x-kubernetes-validations"] = crate::pool::status_rules(),
        "TenantPool" => allow_changes(root),
        "BerthControlPlaneTemplate" => {
            allow_changes(root);
            let fields = &mut root["properties"]["spec"]["properties"]["template"]["properties"]["spec"]["properties"];
            fields.as_object_mut().map(|fields| fields.remove("version"));
        }
        _ => {}
    }
    // An Operation requires no one field, but a choice among several.
    if root["properties"]["spec"].get("required").is_none() && kind != "Operation" {
        root["properties"]["spec"]["default"] = json!({});
        root.as_object_mut().map(|root| root.remove("required"));
    }
    crd
}

/// What a tenant may not change, a template of tenants may.
fn allow_changes(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    if let Some(Value::Array(rules)) = fields.get_mut("x-kubernetes-validations") {
        // One whose `oldSelf` is optional also judges what is new.
        rules
            .retain(|it| it["optionalOldSelf"] == true || it["rule"].as_str().is_none_or(|it| !it.contains("oldSelf")));
        // The API server stores no empty list, and copies must compare equal.
        if rules.is_empty() {
            fields.remove("x-kubernetes-validations");
        }
    }
    fields.values_mut().for_each(allow_changes);
}

/// Drops the defaults that say nothing, which the API server would otherwise write into every user's spec, and lets
/// it drop nulls, so that no rule has to allow for them.
fn tidy(schema: &mut Value, is_upstream: bool) {
    let Some(fields) = schema.as_object_mut() else { return };
    fields.remove("nullable");
    if fields.get("default").is_some_and(|default| !(default.is_string() || default.is_number() || default == true)) {
        fields.remove("default");
    }
    if let Some(Value::Array(choices)) = fields.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if fields.get("format").and_then(Value::as_str).is_some_and(|format| format.starts_with("uint")) {
        fields.insert("format".into(), "int32".into());
    }
    // As the API server and Helm write them, so that copies compare equal.
    for bound in ["minimum", "maximum"] {
        let whole = fields.get(bound).and_then(|it| it.as_f64()?.to_string().parse::<i64>().ok());
        fields.extend(whole.map(|whole| (bound.to_owned(), whole.into())));
    }
    if let Some(Value::String(description)) = fields.get_mut("description") {
        *description = description.replace("\n\n", "\0").replace('\n', " ").replace('\0', "\n\n");
        // In full, they make a definition too large for `kubectl apply`.
        if is_upstream && let Some(end) = description.find(". ") {
            description.truncate(end + 1);
        }
    }
    if let Some(Value::Object(properties)) = fields.get_mut("properties") {
        let holds_upstream = |name: &str| is_upstream || UPSTREAM_FIELDS.contains(&name);
        for (name, property) in properties {
            let own = property.get("description").filter(|_| !is_upstream).cloned();
            tidy(property, holds_upstream(name));
            if let Some(Value::String(own)) = own.filter(|_| holds_upstream(name)) {
                property["description"] = own.replace('\n', " ").into();
            }
        }
    }
    for nested in ["items", "additionalProperties"] {
        if let Some(nested) = fields.get_mut(nested) {
            tidy(nested, is_upstream);
        }
    }
}

/// `value` without its null fields and empty lists, as a person would write it.
pub fn without_empty_fields(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().filter(|item| !item.is_null()).map(without_empty_fields).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, field)| (key, without_empty_fields(field)))
            .filter(|(_, field)| !field.is_null() && field.as_array().is_none_or(|items| !items.is_empty()))
            .collect(),
        scalar => scalar,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(path: &str, schema: &Value, found: &mut Vec<String>) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            if field["description"].as_str().is_none_or(str::is_empty) {
                found.push(path.clone());
            }
            undescribed(&path, field.get("items").unwrap_or(field), found);
        }
    }

    /// The API server stores a CRD with a name that is taken, but never serves it.
    #[test]
    fn no_two_kinds_share_a_short_name() {
        let crds = crds();
        let names: Vec<_> =
            crds.iter().filter_map(|crd| crd["spec"]["names"]["shortNames"].as_array()).flatten().collect();
        assert!(names.iter().enumerate().all(|(index, name)| !names[..index].contains(name)), "{names:?}");
    }

    #[test]
    fn every_field_has_a_description() {
        let mut found = Vec::new();
        for crd in crds() {
            let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
            undescribed(kind, &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &mut found);
        }
        assert_eq!(found, Vec::<String>::new());
    }
}
