//! The etcd that Berth runs for a tenant. Members know each other by DNS name, so they survive new addresses.
//!
//! ```text
//! MemberConfig ─► StatefulSet ─► pods, and what etcd says ─► view ─► steps::next ─► a change of etcd, a pod or the config
//! ```
//!
//! Every cluster begins with one member, and every other joins as a learner. A member is known by its pod's ordinal.

pub mod first_objects;
mod member;
pub mod member_config;
#[cfg(test)]
mod simulation;
pub mod steps;
pub mod version;
pub mod view;
pub mod volume;

use berth_api::address::HostPort;
use serde_json::json;

pub use self::member::quota;
use self::member_config::MemberConfig;
use super::credentials::Credentials;
use super::services::{headless, named, unproxied_at_rest};
use super::{ETCD, Home, Stopped, Tenant};
use crate::objects::{Inventory, Key, Object, kind, merged};
use crate::render::pod;

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
/// Health and metrics, without TLS.
pub const HEALTH_PORT: u16 = 2381;
/// A name in every member's certificate, for those who dial its address.
pub const SERVER_NAME: &str = "localhost";
/// The common name of every member's certificate.
pub(super) const MEMBER_USER: &str = "etcd";

pub fn key(home: &Home) -> Key {
    home.key(kind::STATEFUL_SET, home.name.workload("etcd"))
}

pub fn pod_name(home: &Home, member: u8) -> String {
    format!("{}-{member}", key(home).name)
}

pub fn peer_url(home: &Home, member: u8) -> String {
    url(home, &pod_name(home, member), PEER_PORT)
}

/// For pods of the same namespace, in which a bare name takes the fewest lookups.
pub(crate) fn address(home: &Home) -> HostPort {
    HostPort::from_name(home.name.workload("etcd"), CLIENT_PORT)
}

pub(super) fn metrics_address(home: &Home, member: u8) -> HostPort {
    HostPort::from_name(member_host(home, &pod_name(home, member)), HEALTH_PORT)
}

/// What a member's certificate is for.
pub(super) fn names(home: &Home) -> Vec<String> {
    vec![address(home).host(), member_host(home, "*"), SERVER_NAME.to_owned(), "127.0.0.1".to_owned()]
}

fn member_host(home: &Home, pod: &str) -> String {
    format!("{pod}.{}.{}.svc", home.name.workload("peers"), home.namespace)
}

fn url(home: &Home, pod: &str, port: u16) -> String {
    HostPort::from_name(member_host(home, pod), port).https_url()
}

/// Nothing, for a tenant whose data is elsewhere.
pub fn objects(tenant: &Tenant, credentials: &Credentials, inventory: &Inventory) -> Vec<Object> {
    if !tenant.spec.storage.backend().is_managed_etcd() {
        return Vec::new();
    }
    let (home, member_config) = (&tenant.home, MemberConfig::read(tenant, inventory));
    let selector = json!({ "matchLabels": home.labels(ETCD) });
    let found = inventory.0.get(&key(home));
    let members = pod::keeping_berth_image(&tenant.settings.image, found, |berth| {
        let spec = json!({
            "replicas": if tenant.stopped == Stopped::All { 0 } else { member_config.size },
            "serviceName": home.name.workload("peers"),
            // No member is ready without a quorum, so none may wait for another.
            "podManagementPolicy": "Parallel",
            // Kubernetes would restart a member while another is down.
            "updateStrategy": { "type": "OnDelete" },
            "selector": selector,
            "template": member::template(tenant, credentials, &member_config, inventory, berth),
            "volumeClaimTemplates": [volume::claim_template(tenant, found)],
        });
        home.object(kind::STATEFUL_SET, key(home).name, json!({ "spec": spec }))
    });
    let clients = json!({
        "selector": home.labels(ETCD),
        "ports": [named("client", CLIENT_PORT)],
        // While there is no other member to send clients to, they need not wait for a probe.
        "publishNotReadyAddresses": member_config.size == 1,
    });
    let mut objects = vec![
        member_config.object(tenant),
        home.object(kind::SERVICE, address(home).host(), merged(unproxied_at_rest(tenant), json!({ "spec": clients }))),
        headless(home, home.name.workload("peers"), ETCD, &named("peer", PEER_PORT)),
        members,
    ];
    objects.extend(volume::claims(tenant, member_config.size));
    if member_config.size > 1 {
        let quorum = member_config.size / 2 + 1;
        let spec = json!({ "minAvailable": quorum, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector });
        objects.push(home.object(kind::DISRUPTION_BUDGET, key(home).name, json!({ "spec": spec })));
    }
    objects
}
