//! The control-plane Deployment.
//!
//! ```text
//! sidecar ─► [kine] ─► [Konnectivity] ─► API server ─► controller manager, scheduler
//! ```
//!
//! All but the last two are native sidecars, so each starts once the one before it works, and stops after those that
//! need it. Nothing crash-loops while it waits.

use berth_api::pod::Component;
use berth_api::roles::{SidecarConfig, TUNNEL_HOSTS_FILE, TunnelServerConfig, port};
use berth_api::tenant::TunnelProvider;
use serde_json::{Value, json};

use super::address::Address;
use super::components::{self, EGRESS_SOCKET, SOCKET_DIRECTORY};
use super::credentials::{Credentials, DIRECTORY, FILES_ANNOTATION, Holder, path};
use super::{CONTROL_PLANE, Home, Stopped, Tenant, extras, monitoring, services, storage, suspension};
use crate::objects::{Inventory, Key, Object, append, kind, merged};
use crate::render::flags::with_extra;
use crate::render::pod::{self, confined, http, probe, read_only_mount, requests};

pub(super) const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const SCHEDULER: &str = "kube-scheduler";
const TUNNEL: &str = "tunnel";
const SOCKETS: &str = "sockets";

pub fn key(home: &Home) -> Key {
    home.key(kind::DEPLOYMENT, home.name.workload("api"))
}

pub fn objects(tenant: &Tenant, address: &Address, credentials: &Credentials, inventory: &Inventory) -> Vec<Object> {
    let (home, replicas) = (&tenant.home, tenant.spec.replicas);
    let selector = json!({ "matchLabels": home.labels(CONTROL_PLANE) });
    let deployment = pod::keeping_berth_image(&tenant.settings.image, inventory.0.get(&key(home)), |berth| {
        let spec = json!({
            "replicas": if tenant.stopped == Stopped::None { replicas } else { 0 },
            "selector": selector,
            "revisionHistoryLimit": 2,
            "strategy": { "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 1, "maxUnavailable": 0 } },
            "template": template(tenant, address, credentials, berth),
        });
        home.object(kind::DEPLOYMENT, key(home).name, json!({ "spec": spec }))
    });
    // With one replica, a budget would only block the draining of its node.
    let budget = (replicas > 1).then(|| disruption_budget(home, key(home).name, CONTROL_PLANE));
    [deployment].into_iter().chain(budget).collect()
}

pub(super) fn disruption_budget(home: &Home, name: String, component: &str) -> Object {
    let selector = json!({ "matchLabels": home.labels(component) });
    let spec = json!({ "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector });
    home.object(kind::DISRUPTION_BUDGET, name, json!({ "spec": spec }))
}

fn template(tenant: &Tenant, address: &Address, credentials: &Credentials, berth: &str) -> Value {
    let (home, settings) = (&tenant.home, &tenant.spec.control_plane);
    let sockets = pod::mount(SOCKETS, SOCKET_DIRECTORY);
    let kine = storage::kine(tenant, &storage::Kine::BESIDE_THE_API, &sockets);
    let table = storage::table_mender(tenant, berth, &sockets);
    let mut spec = json!({
        "securityContext": tenant.ids.security_context(),
        "topologySpreadConstraints": pod::spread(&home.labels(CONTROL_PLANE)),
        "initContainers": [sidecar(tenant, address, berth), kine, table, konnectivity(tenant)],
        "containers": [
            kubernetes(tenant, CONTROLLER_MANAGER, &settings.controller_manager, &components::controller_manager(tenant), json!({
                "resources": requests("50m", "64Mi"),
                "livenessProbe": liveness(port::CONTROLLER_MANAGER),
            })),
            kubernetes(tenant, SCHEDULER, &settings.scheduler, &components::scheduler(tenant), json!({
                "resources": requests("20m", "32Mi"),
                "livenessProbe": liveness(port::SCHEDULER),
            })),
        ],
        "volumes": [
            { "name": SOCKETS, "emptyDir": { "medium": "Memory", "sizeLimit": "1Mi" } },
            credentials.volume(home, TUNNEL, Holder::Tunnel),
            credentials.volume(home, API_SERVER, Holder::ApiServer),
            credentials.volume(home, CONTROLLER_MANAGER, Holder::ControllerManager),
            credentials.volume(home, SCHEDULER, Holder::Scheduler),
            storage::volume(tenant, storage::Kine::BESIDE_THE_API.volume),
        ],
    });
    append(&mut spec["initContainers"], extras::containers(tenant, true).into_iter().chain([api_server(tenant)]));
    append(&mut spec["containers"], extras::containers(tenant, false));
    append(&mut spec["volumes"], extras::volumes(tenant, credentials));
    if tenant.spec.sleep.is_light() {
        suspension::allow(&mut spec);
    }
    let annotations = json!({
        FILES_ANNOTATION: credentials.digest(Holder::ApiServer),
        storage::LINK_ANNOTATION: storage::link_digest(tenant),
        "kubectl.kubernetes.io/default-container": API_SERVER,
    });
    pod::template(
        home.pod_metadata(CONTROL_PLANE, &merged(annotations, monitoring::annotations(tenant))),
        spec,
        &settings.pod,
        &tenant.images,
    )
}

fn sidecar(tenant: &Tenant, address: &Address, image: &str) -> Value {
    let config = SidecarConfig {
        datastores: storage::servers(tenant),
        certificate: path("tunnel.crt").into(),
        key: path("tunnel.key").into(),
        kubeconfig: path("tunnel-client.conf").into(),
        relay: address.route.is_some(),
        tunnel: (tenant.spec.tunnel.provider == TunnelProvider::Builtin).then(|| TunnelServerConfig {
            names: tenant.gateway_names.clone(),
            socket: EGRESS_SOCKET.into(),
            replicas: address.route.is_none().then(|| services::replicas_name(&tenant.home)),
        }),
        monitoring: monitoring::config(tenant),
        suspension: suspension::file(tenant).map(Into::into),
    };
    let own = json!({
        "ports": monitoring::ports(tenant),
        "resources": requests("10m", "8Mi"),
        "startupProbe": probe(http(port::HEALTH, "/startupz"), 1, 100_000),
        "readinessProbe": probe(http(port::HEALTH, "/readyz"), 1, 5),
        "livenessProbe": probe(http(port::HEALTH, "/livez"), 20, 3),
    });
    let defaults = merged(merged(pod::berth_role("sidecar", image, &config), tunnel_server()), own);
    pod::container(defaults, &tenant.spec.control_plane.sidecar, &tenant.images)
}

fn konnectivity(tenant: &Tenant) -> Option<Value> {
    let tunnel = Some(&tenant.spec.tunnel).filter(|tunnel| tunnel.provider == TunnelProvider::Konnectivity)?;
    let settings = &tunnel.konnectivity;
    let own = json!({
        "name": "konnectivity-server",
        "image": tenant.images.konnectivity("proxy-server", settings.version.as_deref()),
        "command": ["/proxy-server"],
        "args": with_extra(components::konnectivity_server(tenant), &settings.server.extra_args),
        "resources": requests("20m", "32Mi"),
        "livenessProbe": probe(http(components::KONNECTIVITY_HEALTH_PORT, "/healthz"), 20, 3),
    });
    Some(pod::container(merged(tunnel_server(), own), &settings.server.container, &tenant.images))
}

fn tunnel_server() -> Value {
    json!({
        "restartPolicy": "Always",
        "securityContext": confined(&[]),
        "volumeMounts": [read_only_mount(TUNNEL, DIRECTORY), pod::mount(SOCKETS, SOCKET_DIRECTORY)],
    })
}

fn api_server(tenant: &Tenant) -> Value {
    let settings = &tenant.spec.control_plane.api_server;
    let own = json!({
        "restartPolicy": "Always",
        "resources": requests("100m", "256Mi"),
        "ports": [{ "name": "api", "containerPort": port::API, "protocol": "TCP" }],
        // Upstream's binary has this as a file capability, and cannot be run without it.
        "securityContext": confined(&["NET_BIND_SERVICE"]),
        "startupProbe": probe(http(port::HEALTH, "/neighbour/startupz"), 1, 100),
        "readinessProbe": probe(http(port::HEALTH, "/neighbour/readyz"), 5, 2),
        "livenessProbe": liveness(port::API),
    });
    kubernetes(tenant, API_SERVER, settings, &components::api_server(tenant), own)
}

/// The sidecar asks for the kubelet, which has no credentials and cannot reach a program that listens on loopback.
fn liveness(program: u16) -> Value {
    probe(http(port::HEALTH, &format!("/neighbour/livez/{program}")), 20, 6)
}

fn kubernetes(tenant: &Tenant, program: &str, settings: &Component, flags: &[String], own: Value) -> Value {
    let mut mounts = vec![read_only_mount(program, DIRECTORY)];
    if program == API_SERVER {
        mounts.push(pod::mount(SOCKETS, SOCKET_DIRECTORY));
        mounts.extend(storage::api_server_mount(tenant));
        if tenant.spec.tunnel.provider == TunnelProvider::Builtin {
            mounts.push(merged(read_only_mount(SOCKETS, "/etc/hosts"), json!({ "subPath": TUNNEL_HOSTS_FILE })));
        }
    }
    mounts.extend(extras::mounts(tenant));
    let common = json!({
        "name": program,
        "image": tenant.images.kubernetes(program, tenant.version),
        "command": [program],
        "args": flags,
        "env": [pod::thrifty_heap(), (program != API_SERVER).then(pod::one_thread)],
        "securityContext": confined(&[]),
        "volumeMounts": mounts,
    });
    pod::container(merged(common, own), &settings.container, &tenant.images)
}
