//! A member's pod.

use berth_api::pod::{Component, Container, Flag};
use berth_api::roles::EtcdSeed;
use serde_json::{Value, json};

use super::member_config::{self, MemberConfig};
use super::{CLIENT_PORT, HEALTH_PORT, MEMBER_USER, PEER_PORT, url, version, volume};
use crate::objects::{Inventory, merged};
use crate::render::flags::{self, with_extra};
use crate::render::ids::PodIds;
use crate::render::pod::{self, http, probe};
use crate::tenant::credentials::{Credentials, DIRECTORY, FILES_ANNOTATION, Holder, path};
use crate::tenant::{ETCD, Tenant};

const HTTP_PORT: u16 = 2382;
const MOUNT: &str = "/var/lib/etcd";
/// Below the mount, because etcd wants to own the directory.
const DATA_DIRECTORY: &str = "/var/lib/etcd/data";

/// The size in bytes at which etcd stops taking writes.
pub fn quota(tenant: &Tenant, inventory: &Inventory) -> i64 {
    let extra = tenant.spec.storage.etcd.component.extra_args.iter();
    let chosen = extra.rev().find_map(|flag| flag.strip_prefix("--quota-backend-bytes=")?.parse().ok());
    chosen.filter(|bytes| *bytes > 0).unwrap_or_else(|| volume::room_for_data(tenant, inventory))
}

pub(super) fn template(
    tenant: &Tenant,
    credentials: &Credentials,
    member_config: &MemberConfig,
    inventory: &Inventory,
    berth: &str,
) -> Value {
    let (home, etcd) = (&tenant.home, &tenant.spec.storage.etcd);
    let tag = version::to_run(tenant, member_config).0;
    let mut mounts = vec![pod::read_only_mount(ETCD, DIRECTORY), pod::mount(volume::DATA, MOUNT)];
    mounts.extend(pod::secret_mounts(&etcd.pod));
    // Read at each start of the container, so that a change of the member config restarts nothing.
    let from_member_config = |name, key| json!({ "name": name, "valueFrom": { "configMapKeyRef": { "name": member_config::key(home).name, "key": key } } });
    let container = json!({
        "name": ETCD,
        "image": tenant.images.etcd(tag),
        "command": ["etcd"],
        "args": with_extra(flags(tenant, tag, inventory), &etcd.component.extra_args),
        "env": [
            pod::heap_limit(&etcd.component.container),
            pod::field("POD_NAME", "metadata.name"),
            from_member_config("ROSTER_STATE", member_config::STATE),
            from_member_config("ROSTER_PEERS", member_config::PEERS),
            (!sets_its_timing(&etcd.component)).then(|| from_member_config("ETCD_ELECTION_TIMEOUT", member_config::ELECTION_TIMEOUT)),
        ],
        "resources": pod::requests("50m", "64Mi"),
        "securityContext": pod::confined(&[]),
        "volumeMounts": mounts,
        "startupProbe": probe(http(HEALTH_PORT, "/livez"), 1, 1800),
        "readinessProbe": probe(http(HEALTH_PORT, "/readyz"), 5, 3),
        "livenessProbe": probe(http(HEALTH_PORT, "/livez"), 20, 6),
    });
    // No fsGroup reaches into a hostPath, so its owner must never change. Whoever may mount one may be any user.
    let ids = if etcd.volume.host_path.is_some() { PodIds::default() } else { tenant.ids };
    let spec = json!({
        "securityContext": ids.security_context(),
        "topologySpreadConstraints": pod::spread(&home.labels(ETCD)),
        "initContainers": [seeder(tenant, berth)],
        "containers": [pod::container(container, &etcd.component.container, &tenant.images)],
        "volumes": [credentials.volume(home, ETCD, Holder::Etcd), volume::in_pod(tenant)],
    });
    let annotations = json!({ FILES_ANNOTATION: credentials.digest(Holder::Etcd) });
    let mut template = pod::template(home.pod_metadata(ETCD, &annotations), spec, &etcd.pod, &tenant.images);
    if let Some(host_path) = &etcd.volume.host_path {
        volume::bind_to_node(&mut template["spec"], host_path);
    }
    template
}

/// etcd refuses a flag beside the variable for it, and a timeout of under five heartbeats.
fn sets_its_timing(component: &Component) -> bool {
    let timing = ["election-timeout", "heartbeat-interval"];
    component.extra_args.iter().any(|flag| timing.contains(&&*flags::name(flag)))
        || component.container.env.iter().any(|variable| variable.name == "ETCD_HEARTBEAT_INTERVAL")
}

/// Gives a member that has no data the revision at which its cluster begins.
fn seeder(tenant: &Tenant, berth: &str) -> Option<Value> {
    let seed = EtcdSeed { data_directory: DATA_DIRECTORY.into(), revision: tenant.record.storage.first_revision? };
    let own = json!({
        "resources": pod::requests("10m", "8Mi"),
        "securityContext": pod::confined(&[]),
        "volumeMounts": [pod::mount(volume::DATA, MOUNT)],
    });
    // etcd's resources, which a quota may demand of every container.
    let resources = tenant.spec.storage.etcd.component.container.resources.clone();
    let container = merged(pod::berth_role("seeder", berth, &seed), own);
    Some(pod::container(container, &Container { resources, ..Container::default() }, &tenant.images))
}

/// At its start and after each compaction, a member compares its data with the others'.
fn corruption_checks(minor: u32, extra: &[Flag]) -> Vec<String> {
    let checks = [
        ("experimental-initial-corrupt-check", "InitialCorruptCheck"),
        ("experimental-compact-hash-check-enabled", "CompactHashCheck"),
    ];
    // etcd refuses a flag beside the gate that replaces it.
    let open = checks.into_iter().filter(|(flag, _)| !extra.iter().any(|it| flags::name(it) == *flag));
    if minor < 6 {
        return open.map(|(flag, _)| format!("--{flag}=true")).collect();
    }
    let gates: Vec<_> = open.map(|(_, gate)| format!("{gate}=true")).collect();
    if gates.is_empty() {
        Vec::new()
    } else {
        flags! { "feature-gates" => gates.join(",") }
    }
}

fn flags(tenant: &Tenant, tag: &str, inventory: &Inventory) -> Vec<String> {
    let own_url = |port| url(&tenant.home, "$(POD_NAME)", port);
    let mut flags = flags! {
        "name" => "$(POD_NAME)",
        "data-dir" => DATA_DIRECTORY,
        "listen-client-urls" => format!("https://0.0.0.0:{CLIENT_PORT}"),
        // Nothing uses it. But gRPC is slower on a port that it shares with HTTP.
        "listen-client-http-urls" => format!("https://127.0.0.1:{HTTP_PORT}"),
        "listen-peer-urls" => format!("https://0.0.0.0:{PEER_PORT}"),
        "listen-metrics-urls" => format!("http://0.0.0.0:{HEALTH_PORT}"),
        "advertise-client-urls" => own_url(CLIENT_PORT),
        "initial-advertise-peer-urls" => own_url(PEER_PORT),
        "initial-cluster" => "$(ROSTER_PEERS)",
        "initial-cluster-state" => "$(ROSTER_STATE)",
        "client-cert-auth" => true,
        "trusted-ca-file" => path("etcd-ca.crt"),
        "cert-file" => path("member.crt"),
        "key-file" => path("member.key"),
        "peer-client-cert-auth" => true,
        "peer-cert-allowed-cn" => MEMBER_USER,
        "peer-trusted-ca-file" => path("etcd-ca.crt"),
        "peer-cert-file" => path("member.crt"),
        "peer-key-file" => path("member.key"),
        "snapshot-count" => 10_000,
        "quota-backend-bytes" => volume::room_for_data(tenant, inventory),
    };
    let minor = version::parse(tag).map_or(0, |(minor, _)| minor);
    flags.extend(corruption_checks(minor, &tenant.spec.storage.etcd.component.extra_args));
    // A peer is known by its certificate. Looking its address up as well would fail whenever DNS lags behind a new pod.
    flags.extend(if minor > 6 {
        flags! { "peer-skip-client-san-verification" => true }
    } else {
        flags! { "experimental-peer-skip-client-san-verification" => true }
    });
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn corruption_is_checked_in_each_minors_own_words() {
        let own = ["--experimental-initial-corrupt-check=false".into()];
        assert_eq!(corruption_checks(5, &own), ["--experimental-compact-hash-check-enabled=true"]);
        assert_eq!(corruption_checks(6, &own), ["--feature-gates=CompactHashCheck=true"]);
        assert_eq!(corruption_checks(7, &[]), ["--feature-gates=InitialCorruptCheck=true,CompactHashCheck=true"]);
    }
}
