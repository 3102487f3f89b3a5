//! How upstream's programs are told to run: their flags and configuration files.

use berth_api::pod::Flag;
use berth_api::roles::port;
use berth_api::tenant::TunnelProvider;
use serde_json::json;

use super::credentials::{FRONT_PROXY_USER, path};
use super::ring::Ring;
use super::{Tenant, access, storage};
use crate::inside::konnectivity;
use crate::render::flags::{comma_separated, name, values, with_extra};
use crate::render::kubeconfig::yaml;

pub const SOCKET_DIRECTORY: &str = "/run/berth";
pub const EGRESS_SOCKET: &str = "/run/berth/egress.sock";
pub const KONNECTIVITY_HEALTH_PORT: u16 = 8092;
/// Upstream's default, on loopback.
pub const KONNECTIVITY_METRICS_PORT: u16 = 8095;

const AUTHORIZERS: &str = "Node,RBAC";
/// Lists whose defaults nodes, tokens and aggregated APIs rely on, so that a user's values add to them.
const LISTS: [&str; 7] = [
    "enable-admission-plugins",
    "service-account-issuer",
    "service-account-key-file",
    "requestheader-allowed-names",
    "requestheader-username-headers",
    "requestheader-group-headers",
    "requestheader-extra-headers-prefix",
];

pub fn api_server(tenant: &Tenant) -> Vec<String> {
    let issuer = format!("https://kubernetes.default.svc.{}", tenant.record.domain);
    let provider = tenant.spec.tunnel.provider;
    // Machines behind NAT can share an address, so Berth's tunnel is asked for nodes by name.
    let node_addresses = match provider {
        TunnelProvider::Builtin => "Hostname,InternalIP,ExternalIP",
        TunnelProvider::Konnectivity | TunnelProvider::None => "InternalIP,ExternalIP,Hostname",
    };
    let mut flags = flags! {
        "secure-port" => port::API,
        "advertise-address" => tenant.local_api_ip(),
        "endpoint-reconciler-type" => "none",
        "service-cluster-ip-range" => comma_separated(&tenant.record.service_cidrs),
        "allow-privileged" => true,
        "authorization-mode" => AUTHORIZERS,
        "enable-admission-plugins" => "NodeRestriction",
        "enable-bootstrap-token-auth" => true,
        "profiling" => false,
        // A large cluster takes long to load, and is alive meanwhile.
        "livez-grace-period" => "10m",
        "tls-min-version" => "VersionTLS12",
        "tls-cert-file" => path("apiserver.crt"),
        "tls-private-key-file" => path("apiserver.key"),
        "client-ca-file" => path("ca.crt"),
        "encryption-provider-config" => path("encryption.yaml"),
        "kubelet-certificate-authority" => path("ca.crt"),
        "kubelet-client-certificate" => path("kubelet-client.crt"),
        "kubelet-client-key" => path("kubelet-client.key"),
        "kubelet-preferred-address-types" => node_addresses,
        "enable-aggregator-routing" => true,
        "proxy-client-cert-file" => path("front-proxy-client.crt"),
        "proxy-client-key-file" => path("front-proxy-client.key"),
        "requestheader-client-ca-file" => path("front-proxy-ca.crt"),
        "requestheader-allowed-names" => FRONT_PROXY_USER,
        "requestheader-username-headers" => "X-Remote-User",
        "requestheader-group-headers" => "X-Remote-Group",
        "requestheader-extra-headers-prefix" => "X-Remote-Extra-",
        "service-account-issuer" => issuer,
        "service-account-jwks-uri" => format!("{issuer}/openid/v1/jwks"),
        "service-account-key-file" => path("sa.pub"),
        "service-account-signing-key-file" => path("sa.key"),
        // It serves on until the gateway and kube-proxy have heard, then sends clients elsewhere.
        "shutdown-delay-duration" => "5s",
        "shutdown-send-retry-after" => true,
        "shutdown-watch-termination-grace-period" => "2s",
    };
    flags.extend(access::flags(&tenant.spec.control_plane));
    flags.extend(storage::api_server_flags(tenant));
    if provider != TunnelProvider::None {
        flags.extend(flags! { "egress-selector-config-file" => path("egress.yaml") });
    }

    let extra = &tenant.spec.control_plane.api_server.extra_args;
    // The API server does not start with both of either pair.
    let has_authorizers = values(extra, "authorization-config").last().is_some_and(|file| !file.is_empty());
    if has_authorizers {
        flags.retain(|flag| name(flag) != "authorization-mode");
    }
    if values(extra, "disable-admission-plugins").any(|plugins| plugins.contains("NodeRestriction")) {
        flags.retain(|flag| name(flag) != "enable-admission-plugins");
    }
    let mut kept: Vec<_> = flags.iter().filter(|flag| LISTS.contains(&&*name(flag))).cloned().collect();
    // Tokens that pods already hold have this audience.
    kept.extend(flags! { "api-audiences" => issuer });
    let mut flags = adding_to(kept, flags, extra);
    // With neither, it would allow every request.
    if !has_authorizers && !flags.iter().any(|flag| name(flag) == "authorization-mode") {
        flags.extend(flags! { "authorization-mode" => AUTHORIZERS });
    }
    flags
}

/// As [`with_extra`], and then each of `kept` whose flag the user gives without its value and does not remove.
/// They come last, since the first issuer signs and the first word on a controller counts.
fn adding_to(kept: Vec<String>, defaults: Vec<String>, extra: &[Flag]) -> Vec<String> {
    let is_lacking = |flag: &String| {
        let (name, own) = (name(flag), flag.split_once('=').unwrap_or_default().1);
        let given: Vec<_> = values(extra, &name).flat_map(|list| list.split(',')).collect();
        !given.is_empty() && !given.contains(&own) && !extra.iter().any(|flag| flag.0 == format!("--{name}-"))
    };
    with_extra(defaults, extra).into_iter().chain(kept.into_iter().filter(is_lacking)).collect()
}

/// Webhooks that are given by URL use the `controlplane` selection, which would otherwise dial from the pod.
pub fn egress_selector(tenant: &Tenant) -> Option<String> {
    let protocol = match tenant.spec.tunnel.provider {
        TunnelProvider::Builtin => "HTTPConnect",
        TunnelProvider::Konnectivity => "GRPC",
        TunnelProvider::None => return None,
    };
    let connection = json!({ "proxyProtocol": protocol, "transport": { "uds": { "udsName": EGRESS_SOCKET } } });
    Some(yaml(&json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [
            { "name": "cluster", "connection": connection },
            { "name": "controlplane", "connection": connection },
        ],
    })))
}

/// `secretbox`, because the other providers bind a value to its place in the datastore, and data must be able to move.
pub fn encryption(ring: &Ring) -> String {
    let keys: Vec<_> = ring.trusted().map(|key| json!({ "name": key.public, "secret": key.private })).collect();
    let providers = json!([{ "secretbox": { "keys": keys } }, { "identity": {} }]);
    let resources = json!([{ "resources": ["secrets"], "providers": providers }]);
    json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources })
        .to_string()
}

pub fn controller_manager(tenant: &Tenant) -> Vec<String> {
    let own = flags! {
        "controllers" => "*,bootstrapsigner,tokencleaner",
        "cluster-name" => tenant.home.name.short(),
        "allocate-node-cidrs" => true,
        "cluster-cidr" => comma_separated(&tenant.record.pod_cidrs),
        "service-cluster-ip-range" => comma_separated(&tenant.record.service_cidrs),
        "cluster-signing-cert-file" => path("signer.crt"),
        "cluster-signing-key-file" => path("signer.key"),
        "root-ca-file" => path("ca.crt"),
        "service-account-private-key-file" => path("sa.key"),
        "use-service-account-credentials" => true,
        // At the default rate, making its controllers' accounts takes seconds.
        "kube-api-qps" => 200,
        "kube-api-burst" => 400,
    };
    adding_to(
        flags! { "controllers" => "bootstrapsigner", "controllers" => "tokencleaner" },
        [beside_api_server("controller-manager.conf", port::CONTROLLER_MANAGER), own].concat(),
        &tenant.spec.control_plane.controller_manager.extra_args,
    )
}

pub fn scheduler(tenant: &Tenant) -> Vec<String> {
    with_extra(beside_api_server("scheduler.conf", port::SCHEDULER), &tenant.spec.control_plane.scheduler.extra_args)
}

fn beside_api_server(kubeconfig: &str, port: u16) -> Vec<String> {
    flags! {
        "kubeconfig" => path(kubeconfig),
        "authentication-kubeconfig" => path(kubeconfig),
        "authorization-kubeconfig" => path(kubeconfig),
        "authentication-skip-lookup" => true,
        "client-ca-file" => path("ca.crt"),
        "requestheader-client-ca-file" => path("front-proxy-ca.crt"),
        "secure-port" => port,
        "tls-cert-file" => path("loopback.crt"),
        "tls-private-key-file" => path("loopback.key"),
        "leader-elect" => true,
        "profiling" => false,
    }
}

pub fn konnectivity_server(tenant: &Tenant) -> Vec<String> {
    flags! {
        "mode" => "grpc",
        "uds-name" => EGRESS_SOCKET,
        "delete-existing-uds-file" => true,
        "server-port" => 0,
        "agent-port" => port::TUNNEL,
        "health-port" => KONNECTIVITY_HEALTH_PORT,
        "cluster-cert" => path("tunnel.crt"),
        "cluster-key" => path("tunnel.key"),
        "kubeconfig" => path("tunnel-client.conf"),
        "agent-namespace" => "kube-system",
        "agent-service-account" => konnectivity::AGENT,
        "authentication-audience" => konnectivity::AUDIENCE,
        "server-count" => tenant.spec.replicas,
        "proxy-strategies" => "destHost,default",
        "v" => 1,
    }
}
