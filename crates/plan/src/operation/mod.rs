//! What an Operation does, and how far it has come.
//!
//! ```text
//! spec + Nodes ──► Itinerary (fixed once) ─┐
//!                  Ledger ◄── advance ◄────┴── what the steps that the Ledger names have done
//! ```
//!
//! Both are stored in ConfigMaps beside the Operation. A step is taken only once the stored progress says so, so an
//! operator that is killed repeats none. The status is drawn from the two, and nothing is read back from it.

pub mod agent;
pub mod node;
pub mod planner;
pub mod progress;
pub mod runbook;
mod skew;
pub mod status;
pub mod tasks;
#[cfg(test)]
mod tests;

use berth_api::names::Name;
use berth_api::{Operation, Reason};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::objects::{HasFiles, Inventory, Key, Object, Set, kind};
use crate::verdict::Cause;

pub const ROLE: &str = "operation";
const FILE: &str = "content.json";

pub fn set(operation: &Operation) -> Set {
    static KINDS: [crate::objects::Kind; 1] = [kind::CONFIG_MAP];
    Set::new(ROLE, &Name::new(operation.name_any()), &KINDS).owned_by(operation)
}

/// What an Operation keeps in a ConfigMap.
pub trait Stored: Serialize + DeserializeOwned {
    const SUFFIX: &'static str;

    fn key(operation: &Operation) -> Key {
        let name = Name::new(operation.name_any()).data(Self::SUFFIX);
        Key::new(kind::CONFIG_MAP, &operation.namespace().unwrap_or_default(), name)
    }

    fn read(operation: &Operation, inventory: &Inventory) -> Result<Option<Self>, Cause> {
        let key = Self::key(operation);
        let read = inventory.get::<ConfigMap>(&key).map(|it| serde_json::from_str(&it.file(FILE).unwrap_or_default()));
        read.transpose()
            .map_err(|_| Cause::new(Reason::RecordDamaged, format!("{key} is damaged: delete the Operation")))
    }

    fn object(&self, operation: &Operation) -> Object {
        Object::verbatim(Self::key(operation), json!({ "data": { FILE: json!(self).to_string() } })).durable()
    }
}
