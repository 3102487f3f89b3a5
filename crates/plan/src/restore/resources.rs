//! The resources that make a new tenant from a backup's manifest.

use berth_api::Restore;
use berth_api::backup_job::Manifest;
use berth_api::restore::DRILL_ANNOTATION;
use berth_api::without_empty_fields;
use serde_json::{Value, json};

use super::NewTenant;
use crate::objects::merge;
use crate::objects::{Key, Object, kind, merged};
use crate::tenant::Home;
use crate::tenant::authorities::{Purpose, cluster_api_secret};

/// Of a spec: what would make a fork the same cluster, or clash with the other.
const NOT_FOR_A_FORK: [&str; 11] = [
    "/argoCD",
    "/backup",
    "/certificates/ca",
    "/certificates/frontProxyCA",
    "/certificates/serviceAccountKey",
    "/deletion",
    "/endpoint/address",
    "/endpoint/extraNames",
    "/endpoint/gatewayDomain",
    "/endpoint/port",
    "/endpoint/tunnelPort",
];

pub struct Resources<'a> {
    pub manifest: &'a Manifest,
    pub namespace: &'a str,
    pub name: &'a str,
    pub is_fork: bool,
}

impl Resources<'_> {
    /// Its `annotations` ask for an upload. `absent` are pointers into the spec, to Secrets that are not there.
    pub fn tenant(&self, annotations: &Value, storage: Option<Value>, absent: &[&str]) -> Object {
        let mut spec = self.manifest.spec.clone();
        let of_fork = NOT_FOR_A_FORK.iter().filter(|_| self.is_fork);
        for pointer in of_fork.chain(absent).chain(&["/paused", "/sleep/asleep"]) {
            spec.pointer_mut(pointer).map(Value::take);
        }
        if self.is_fork {
            merge(&mut spec, json!({ "addons": { "ingress": { "uniqueHosts": true } } }));
        }
        if let (Some(storage), Some(spec)) = (storage, spec.as_object_mut()) {
            spec.insert("storage".into(), storage);
        }
        let body = json!({ "metadata": { "annotations": annotations }, "spec": spec });
        Object::verbatim(Key::new(kind::TENANT_CLUSTER, self.namespace, self.name), without_empty_fields(body))
    }

    /// As a deleted tenant would have retained them, so that the new one adopts them. A fork gets its own.
    pub fn keys(&self) -> Vec<Object> {
        let home = Home::named(self.namespace, self.name);
        let secret = |purpose: Purpose| {
            let (suffix, ..) = purpose.row();
            let secret = cluster_api_secret(&home, suffix, &json!(self.manifest.keys.get(suffix)?));
            Some(Object::verbatim(secret.key, merged(secret.body, json!({ "metadata": home.set.marks() }))))
        };
        Purpose::ALL.into_iter().filter(|_| !self.is_fork).filter_map(secret).collect()
    }

    /// Pools of hosts are only for the tenant itself.
    pub fn pools(&self) -> Vec<Object> {
        let pool = |(name, spec): (&String, &Value)| {
            let (name, new) = (self.manifest.pool_name(name, self.name), self.name);
            let spec = merged(spec.clone(), json!({ "cluster": new }));
            Object::verbatim(Key::new(kind::WORKER_POOL, self.namespace, name), json!({ "spec": spec }))
        };
        self.manifest.pools.iter().filter(|(_, spec)| !self.is_fork || spec["hosts"].is_null()).map(pool).collect()
    }
}

/// Makes a fork fit to be thrown away. Its workers stop once they have verified their volumes, and it offers nothing.
pub(super) fn for_drill(NewTenant { tenant, pools, .. }: &mut NewTenant, restore: &Restore) {
    pools.retain(|pool| pool.body["spec"]["virtual"]["volumes"]["enabled"] != false);
    merge(&mut tenant.body, json!({ "metadata": { "annotations": { DRILL_ANNOTATION: restore.metadata.uid } } }));
    let spec = &mut tenant.body["spec"];
    for pointer in ["/addons", "/endpoint", "/monitoring", "/sleep", "/upgradeMachines"] {
        spec.pointer_mut(pointer).map(Value::take);
    }
    // Berth never erases data in a database that a tenant has brought, so each drill would leave a copy there.
    if spec.pointer("/storage/connectionSecret").is_some_and(Value::is_string) {
        spec["storage"] = json!({});
    }
    merge(spec, json!({ "addons": { "ingress": { "enabled": false }, "loadBalancers": { "enabled": false } } }));
    *spec = without_empty_fields(spec.take());
}
