//! Kubernetes objects as Berth renders them, the sets that they are applied in, and how drift is told.
//!
//! What Berth writes is JSON in the shape of its manifest, which the API server checks strictly. What it decides on is
//! read as [`Typed`].

pub mod claim;
pub mod drift;
pub mod kind;
mod selection;
mod set;
mod typed;
mod workload;

use std::fmt;

use berth_api::without_empty_fields;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::kind::Kind;
pub use self::selection::{Filter, Selection};
pub use self::set::{Inventory, Set};
pub use self::typed::{HasFiles, NodeExt, PodExt, Typed, listed};
pub use self::workload::Workload;

/// Where an object is, or would be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

impl Key {
    /// `namespace` is ignored for a kind that has none.
    pub fn new(kind: Kind, namespace: &str, name: impl Into<String>) -> Self {
        Self { namespace: kind.namespaced.then(|| namespace.to_owned()), kind, name: name.into() }
    }

    /// Whether both name one object, perhaps through different versions of its API.
    pub fn is_same_object(&self, other: &Self) -> bool {
        (self.kind.group(), &self.kind.name, &self.namespace, &self.name)
            == (other.kind.group(), &other.kind.name, &other.namespace, &other.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(formatter, "{} {namespace}/{}", self.kind.name, self.name),
            None => write!(formatter, "{} {}", self.kind.name, self.name),
        }
    }
}

/// A whole object that should exist. It has no `Debug`, since it may be a Secret.
#[derive(Clone, PartialEq)]
pub struct Object {
    pub key: Key,
    pub body: Value,
    /// Holds what cannot be made again, so it has no owner that could take it along and is never replaced.
    pub durable: bool,
}

impl Object {
    /// Nulls and empty lists are dropped from `body`, so that optional parts need no branches.
    pub fn new(kind: Kind, namespace: &str, name: impl Into<String>, body: Value) -> Self {
        Self::verbatim(Key::new(kind, namespace, name), without_empty_fields(body))
    }

    /// For a kind that has no namespace.
    pub fn global(kind: Kind, name: impl Into<String>, body: Value) -> Self {
        Self::new(kind, "", name, body)
    }

    pub fn verbatim(key: Key, mut body: Value) -> Self {
        let identity = json!({
            "apiVersion": key.kind.api_version,
            "kind": key.kind.name,
            "metadata": { "name": key.name, "namespace": key.namespace },
        });
        merge(&mut body, without_empty_fields(identity));
        Self { key, body, durable: false }
    }

    pub fn durable(self) -> Self {
        Self { durable: true, ..self }
    }
}

/// Lays `over` on `base`, field by field. Lists are replaced whole.
pub fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (name, field) in over {
                merge(base.entry(name).or_insert(Value::Null), field);
            }
        }
        (base, over) => *base = over,
    }
}

pub fn merged(mut base: Value, over: Value) -> Value {
    merge(&mut base, over);
    base
}

/// The items of a list that may be missing.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn append(list: &mut Value, more: impl IntoIterator<Item = Value>) {
    *list = items(list).iter().cloned().chain(more).collect();
}

/// A string that may be missing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A count that is left out when it is zero.
pub fn count(value: &Value) -> i32 {
    value.as_i64().and_then(|count| count.try_into().ok()).unwrap_or_default()
}

pub fn annotation<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][name].as_str()
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub fn has_ended(pod: &Value) -> bool {
    matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
}

/// The condition of that type in an object's status.
pub fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == kind)
}

/// For pods and Nodes.
pub fn is_ready(object: &Value) -> bool {
    !is_terminating(object) && condition(object, "Ready").is_some_and(|ready| ready["status"] == "True")
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}
