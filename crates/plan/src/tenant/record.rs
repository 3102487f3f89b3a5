//! What is settled when a tenant is created, and where its data is.

use berth_api::TenantCluster;
use berth_api::names::Name;
use berth_api::settings::Settings;
use berth_api::tenant::{Cidr, RESTORE_ANNOTATION, Record};
use ipnet::IpNet;
use kube::ResourceExt;
use serde_json::json;

use super::{Home, Management, storage};
use crate::objects::{Inventory, Key, Object, kind, text};
use crate::policy::effective::Admitted;
use crate::verdict::Cause;

const FILE: &str = "record.json";

/// Away from what kubeadm, the usual CNIs and the clouds choose, and in all three private blocks.
const POD_RANGES: [&str; 8] = [
    "10.210.0.0/16",
    "10.212.0.0/16",
    "10.214.0.0/16",
    "172.26.0.0/16",
    "100.90.0.0/16",
    "192.168.128.0/18",
    "fd62:6572:7468:100::/56",
    "fd62:6572:7468:200::/56",
];
const SERVICE_RANGES: [&str; 8] = [
    "10.211.0.0/16",
    "10.213.0.0/16",
    "10.215.0.0/16",
    "172.27.0.0/16",
    "100.91.0.0/16",
    "192.168.192.0/18",
    "fd62:6572:7468:1::/112",
    "fd62:6572:7468:2::/112",
];

pub fn name(tenant: &Name) -> String {
    tenant.data("record")
}

pub fn key(home: &Home) -> Key {
    home.key(kind::CONFIG_MAP, name(&home.name))
}

pub fn object(home: &Home, record: &Record) -> Object {
    Object::verbatim(key(home), json!({ "data": { FILE: json!(record).to_string() } })).durable()
}

/// The record of a tenant that has one. The status mends a changed ConfigMap, and the ConfigMap a lost status.
pub fn existing(resource: &TenantCluster, inventory: &Inventory) -> Result<Option<Record>, Cause> {
    if let Some(record) = resource.status.as_ref().and_then(|status| status.record.clone()) {
        return Ok(Some(record));
    }
    let key = key(&Home::of(resource));
    let Some(found) = inventory.0.get(&key) else { return Ok(None) };
    let record: Record = serde_json::from_str(text(&found["data"][FILE]))
        .map_err(|error| Cause::new("RecordDamaged", format!("{key} cannot be read ({error}): restore it")))?;
    let network = &resource.spec.network;
    let agrees = |asked: &[Cidr], kept: &[IpNet]| asked.is_empty() || parse(asked) == kept;
    if agrees(&network.pod_cidrs, &record.pod_cidrs)
        && agrees(&network.service_cidrs, &record.service_cidrs)
        && *network.domain == record.domain
    {
        return Ok(Some(record));
    }
    let advice = "create the tenant again with those, or under another name";
    Err(Cause::new("DataMismatch", format!("the retained data has other network settings, kept in {key}: {advice}")))
}

/// Whether an earlier tenant retained data that this one could not adopt, and so must not delete.
pub fn is_unadopted(resource: &TenantCluster, inventory: &Inventory) -> bool {
    match existing(resource, inventory) {
        Ok(record) => record.is_some_and(|it| {
            storage::is_elsewhere(&resource.spec.storage, &it.storage) && !is_own(resource, &it, inventory)
        }),
        Err(cause) => cause.reason == "DataMismatch",
    }
}

/// Whether this tenant has run on the data, or there is none. Only then does other storage in its spec mean a move.
pub fn is_own(resource: &TenantCluster, record: &Record, inventory: &Inventory) -> bool {
    let has_run = resource.status.as_ref().is_some_and(|status| status.version.is_some());
    has_run || record.version.is_none() || Admitted::find(&Home::of(resource), inventory).is_some()
}

pub fn choose(resource: &TenantCluster, settings: &Settings, management: &Management) -> Result<Record, Cause> {
    let network = &resource.spec.network;
    let (pods, services) = (parse(&network.pod_cidrs), parse(&network.service_cidrs));
    let given = if pods.is_empty() { &services } else { &pods };
    let mut families: Vec<bool> = given.iter().map(|range| range.addr().is_ipv6()).collect();
    if families.is_empty() {
        families.push(management.is_ipv6_only());
    }
    let taken = [&management.ranges[..], &pods, &services].concat();
    let fill = |given: Vec<IpNet>, candidates: &[&str], field: &str| {
        if !given.is_empty() {
            return Ok(given);
        }
        let free = |ipv6: &bool| {
            let mut candidates = candidates.iter().filter_map(|range| range.parse::<IpNet>().ok());
            candidates.find(|range| range.addr().is_ipv6() == *ipv6 && !taken.iter().any(|it| overlap(it, range)))
        };
        let all_taken = || format!("every default range is in use: create the tenant with network.{field}");
        families.iter().map(free).collect::<Option<_>>().ok_or_else(|| Cause::new("NoFreeRange", all_taken()))
    };
    Ok(Record {
        pod_cidrs: fill(pods, &POD_RANGES, "podCIDRs")?,
        service_cidrs: fill(services, &SERVICE_RANGES, "serviceCIDRs")?,
        domain: network.domain.0.clone(),
        version: None,
        etcd_version: resource.spec.storage.etcd.version.as_deref().unwrap_or(&settings.etcd_version).to_owned(),
        storage: storage::first_record(resource),
        awaits_data: resource.annotations().contains_key(RESTORE_ANNOTATION),
        transfer: None,
        last_move: None,
        last_restore: None,
    })
}

pub fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(other) || other.contains(one)
}

fn parse(ranges: &[Cidr]) -> Vec<IpNet> {
    ranges.iter().filter_map(|range| range.parse().ok()).collect()
}
