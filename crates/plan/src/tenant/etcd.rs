//! The etcd that Berth runs for a tenant. Members know each other by DNS name, so they survive new addresses.

use berth_api::address::HostPort;
use serde_json::{Value, json};

use super::credentials::{Credentials, DIRECTORY, FILES_ANNOTATION, Holder, path};
use super::services::{headless, named};
use super::{ETCD, Home, Tenant};
use crate::objects::{Inventory, Key, Object, kind};
use crate::render::flags::with_extra;
use crate::render::pod::{self, http, probe};

const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
const HEALTH_PORT: u16 = 2381;
const DATA: &str = "data";

pub fn key(home: &Home) -> Key {
    home.key(kind::STATEFUL_SET, home.name.workload("etcd"))
}

/// For pods of the same namespace, in which a bare name takes the fewest lookups.
pub(super) fn address(home: &Home) -> HostPort {
    HostPort::from_name(home.name.workload("etcd"), CLIENT_PORT)
}

/// What a member's certificate is for.
pub(super) fn names(home: &Home) -> Vec<String> {
    vec![address(home).host(), member_host(home, "*"), "localhost".to_owned(), "127.0.0.1".to_owned()]
}

fn member_host(home: &Home, pod: &str) -> String {
    format!("{pod}.{}.{}.svc", home.name.workload("peers"), home.namespace)
}

pub(super) fn services(tenant: &Tenant) -> [Object; 2] {
    let home = &tenant.home;
    let clients = json!({
        "selector": home.labels(ETCD),
        "ports": [named("client", CLIENT_PORT)],
        // There is no other member to send clients to, and they need not wait for a probe.
        "publishNotReadyAddresses": true,
    });
    [
        home.object(kind::SERVICE, address(home).host(), json!({ "spec": clients })),
        headless(home, home.name.workload("peers"), ETCD, &named("peer", PEER_PORT)),
    ]
}

pub fn objects(tenant: &Tenant, credentials: &Credentials, inventory: &Inventory) -> Vec<Object> {
    let (home, etcd) = (&tenant.home, &tenant.spec.storage.etcd);
    let (name, claim) = (key(home).name, &etcd.volume.claim);
    let claim_spec = |size: &Value| {
        json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": claim.storage_class_name,
            "resources": { "requests": { "storage": size } },
        })
    };
    // A StatefulSet's claim template cannot change, so Berth makes and grows the claims itself.
    let size = json!(claim.size);
    let found = inventory.0.get(&key(home));
    let first_size = found.and_then(|it| it.pointer("/spec/volumeClaimTemplates/0/spec/resources/requests/storage"));
    let mut claim_template = json!({ "metadata": home.set.marks(), "spec": claim_spec(first_size.unwrap_or(&size)) });
    claim_template["metadata"]["name"] = DATA.into();

    let spec = json!({
        "replicas": etcd.members,
        "serviceName": home.name.workload("peers"),
        // This also lets a new template replace a pod that never turned ready.
        "podManagementPolicy": "Parallel",
        "selector": { "matchLabels": home.labels(ETCD) },
        "template": template(tenant, credentials),
        "volumeClaimTemplates": [claim_template],
    });
    let claims = (0..etcd.members).map(|member| {
        home.object(kind::CLAIM, format!("{DATA}-{name}-{member}"), json!({ "spec": claim_spec(&size) })).durable()
    });
    claims.chain([home.object(kind::STATEFUL_SET, &name, json!({ "spec": spec }))]).collect()
}

fn template(tenant: &Tenant, credentials: &Credentials) -> Value {
    let (home, etcd) = (&tenant.home, &tenant.spec.storage.etcd);
    let mut mounts = vec![pod::read_only_mount(ETCD, DIRECTORY), pod::mount(DATA, "/var/lib/etcd")];
    mounts.extend(pod::secret_mounts(&etcd.pod));
    let container = json!({
        "name": ETCD,
        "image": tenant.images.etcd(&tenant.record.etcd_version),
        "command": ["etcd"],
        "args": with_extra(flags(home), &etcd.component.extra_args),
        "env": [pod::field("POD_NAME", "metadata.name")],
        "resources": pod::requests("50m", "64Mi"),
        "securityContext": pod::confined(&[]),
        "volumeMounts": mounts,
        "startupProbe": probe(http(HEALTH_PORT, "/livez"), 1, 1800),
        "readinessProbe": probe(http(HEALTH_PORT, "/readyz"), 5, 3),
        "livenessProbe": probe(http(HEALTH_PORT, "/livez"), 20, 6),
    });
    let spec = json!({
        "securityContext": pod::unprivileged(),
        "topologySpreadConstraints": pod::spread(&home.labels(ETCD)),
        "containers": [pod::container(container, &etcd.component.container, &tenant.images)],
        "volumes": [credentials.volume(home, ETCD, Holder::Etcd)],
    });
    let annotations = json!({ FILES_ANNOTATION: credentials.digest(Holder::Etcd) });
    pod::template(home.pod_metadata(ETCD, &annotations), spec, &etcd.pod, &tenant.images)
}

fn flags(home: &Home) -> Vec<String> {
    let url = |port| HostPort::from_name(member_host(home, "$(POD_NAME)"), port).https_url();
    flags! {
        "name" => "$(POD_NAME)",
        // Below the mount, because etcd wants to own the directory.
        "data-dir" => "/var/lib/etcd/data",
        "listen-client-urls" => format!("https://0.0.0.0:{CLIENT_PORT}"),
        "listen-peer-urls" => format!("https://0.0.0.0:{PEER_PORT}"),
        "listen-metrics-urls" => format!("http://0.0.0.0:{HEALTH_PORT}"),
        "advertise-client-urls" => url(CLIENT_PORT),
        "initial-advertise-peer-urls" => url(PEER_PORT),
        "initial-cluster" => format!("$(POD_NAME)={}", url(PEER_PORT)),
        "client-cert-auth" => true,
        "trusted-ca-file" => path("etcd-ca.crt"),
        "cert-file" => path("member.crt"),
        "key-file" => path("member.key"),
        "peer-client-cert-auth" => true,
        "peer-trusted-ca-file" => path("etcd-ca.crt"),
        "peer-cert-file" => path("member.crt"),
        "peer-key-file" => path("member.key"),
        "snapshot-count" => 10_000,
    }
}
