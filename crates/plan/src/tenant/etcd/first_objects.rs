//! What a new tenant's etcd holds before its API server starts.
//!
//! An API server sleeps for a second and then writes its default roles and priority classes, one by one. Where they
//! are there already, it can serve at once, and only checks them afterwards.
//!
//! The files in `defaults` are what Kubernetes (Apache-2.0) writes, an object to a line. An end-to-end test compares
//! them with a tenant's, and rewrites them under `INSTA_UPDATE=always`.

use berth_api::names::digest;
use berth_api::version::Version;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::inside;
use crate::objects::{merged, name, text};
use crate::tenant::{Tenant, storage};

pub const DEFAULTS: [(Version, &str); 2] = [
    (Version { minor: 34, patch: 3 }, include_str!("defaults/v1.34.3.jsonl")),
    (Version { minor: 37, patch: 2 }, include_str!("defaults/v1.37.2.jsonl")),
];

/// `None` unless the tenant is new and would write exactly these. An API server never takes back a right that it finds,
/// and its flags and its image can change which it grants.
pub fn defaults_of(tenant: &Tenant) -> Option<&'static str> {
    let (record, api_server) = (&tenant.record, &tenant.spec.control_plane.api_server);
    let is_new = !tenant.has_run && !record.awaits_data && record.version.is_none();
    let is_plain = api_server.extra_args.is_empty() && api_server.container.image.is_none();
    DEFAULTS.into_iter().find(|(version, _)| is_new && is_plain && *version == tenant.version).map(|(_, lines)| lines)
}

/// Keys and values for etcd. The objects' UIDs follow from `tenant_uid`, so no two tenants share one.
pub fn entries(tenant: &Tenant, defaults: &str, tenant_uid: &str, now: Timestamp) -> Vec<(String, String)> {
    let upstream = defaults.lines().filter_map(|line| serde_json::from_str(line).ok());
    let own = inside::first_objects(tenant).map(|object| object.body);
    let entry = |object: Value| {
        let resource = text(&object["kind"]).to_lowercase();
        let plural = if resource.ends_with('s') { "es" } else { "s" };
        let namespace = object["metadata"]["namespace"].as_str().map(|it| format!("{it}/")).unwrap_or_default();
        let prefix = storage::prefix(&tenant.record.storage, None);
        let key = format!("{prefix}/{resource}{plural}/{namespace}{}", name(&object));
        let metadata = json!({ "uid": uid(&[tenant_uid, &key].concat()), "creationTimestamp": format!("{now:.0}") });
        (key, merged(object, json!({ "metadata": metadata })).to_string())
    };
    upstream.chain(own).map(entry).collect()
}

fn uid(source: &str) -> String {
    let digits = digest(source, 30);
    format!("{}-{}-4{}-8{}-{}", &digits[..8], &digits[8..12], &digits[12..15], &digits[15..18], &digits[18..])
}
