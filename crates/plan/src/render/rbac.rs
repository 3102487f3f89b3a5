//! Roles and bindings.

use serde_json::{Value, json};

use crate::objects::{Object, kind};

const GROUP: &str = "rbac.authorization.k8s.io";

pub const READ: &[&str] = &["get", "list", "watch"];
pub const MANAGE: &[&str] = &["get", "list", "watch", "create", "patch", "delete"];

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": resources, "verbs": verbs })
}

pub fn user(name: &str) -> Value {
    json!({ "apiGroup": GROUP, "kind": "User", "name": name })
}

pub fn group(name: &str) -> Value {
    json!({ "apiGroup": GROUP, "kind": "Group", "name": name })
}

pub fn service_account(namespace: &str, name: &str) -> Value {
    json!({ "kind": "ServiceAccount", "namespace": namespace, "name": name })
}

/// Binds a ClusterRole that exists already.
pub fn bind(name: &str, cluster_role: &str, subjects: &[Value]) -> Object {
    let role = json!({ "apiGroup": GROUP, "kind": "ClusterRole", "name": cluster_role });
    Object::global(kind::CLUSTER_ROLE_BINDING, name, json!({ "roleRef": role, "subjects": subjects }))
}

pub fn grant(name: &str, rules: &[Value], subjects: &[Value]) -> [Object; 2] {
    [Object::global(kind::CLUSTER_ROLE, name, json!({ "rules": rules })), bind(name, name, subjects)]
}

pub fn grant_in(namespace: &str, name: &str, rules: &[Value], subjects: &[Value]) -> [Object; 2] {
    let role = json!({ "apiGroup": GROUP, "kind": "Role", "name": name });
    [
        Object::new(kind::ROLE, namespace, name, json!({ "rules": rules })),
        Object::new(kind::ROLE_BINDING, namespace, name, json!({ "roleRef": role, "subjects": subjects })),
    ]
}
