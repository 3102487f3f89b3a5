//! Berth's agent on every node, and what in the API goes with its jobs: `kubernetes.default`, the built-in tunnel,
//! the pod network, and closing Berth's own node ports on machines.

use berth_api::names::SET_LABEL;
use berth_api::roles::{
    AGENT_SERVICE_ACCOUNT, AgentConfig, CNI_RESULT_DIRECTORY, LocalApiConfig, POD_ADDRESS_DIRECTORY, PodNetworkConfig,
    TUNNEL_AUDIENCE, TUNNEL_LEASE_NAMESPACE, TunnelAgentConfig, port,
};
use berth_api::tenant::TunnelProvider;
use serde_json::{Value, json};

use super::{CA_FILE, Inside, SYSTEM, daemon_set, host_path, on_loopback, service_account, token_volume};
use crate::objects::{Object, kind, merged};
use crate::render::pod::{self, http, probe};
use crate::render::rbac::{self, MANAGE, READ, rule};
use crate::tenant::credentials::TUNNEL_USER;
use crate::{ingress, load_balancers};

pub const NAME: &str = AGENT_SERVICE_ACCOUNT;
/// Agents keep their image for as long as their template stays the same. Raise this for a mend that must reach them all.
const REVISION: &str = "3";
/// On the pods of Berth's node agent: a number that a release of Berth raises to have them all replaced.
const REVISION_ANNOTATION: &str = "berth.dev/revision";
const CNI_DIRECTORY: &str = "/etc/cni/net.d";
const TOKEN_DIRECTORY: &str = "/var/run/secrets/berth";

pub(super) fn lease_rights() -> [Object; 2] {
    let leases = [rule("coordination.k8s.io", &["leases"], MANAGE)];
    rbac::grant_in(TUNNEL_LEASE_NAMESPACE, "berth:tunnel", &leases, &[rbac::user(TUNNEL_USER)])
}

pub(super) fn objects(inside: &Inside) -> Vec<Object> {
    let tenant = inside.tenant;
    let found = inside.inventory.find(&kind::DAEMON_SET, NAME);
    let agents = pod::keeping_berth_image(&tenant.settings.image, found, |it| daemon_set(NAME, &template(inside, it)));
    let mut objects = vec![service_account(NAME)];
    objects.extend((!inside.is_shared).then_some(agents));
    objects.extend(local_api(inside));
    let mut rules = vec![rule("", &["nodes", "services"], READ)];
    if tenant.spec.addons.pod_network.enabled.0 && tenant.spec.addons.network_policy.enabled.0 {
        rules.extend([rule("", &["namespaces", "pods"], READ), rule("networking.k8s.io", &["networkpolicies"], READ)]);
    }
    objects.extend(rbac::grant("berth:agent", &rules, &[rbac::service_account(SYSTEM, NAME)]));
    if tenant.spec.tunnel.provider == TunnelProvider::Builtin {
        let server = [rbac::user(TUNNEL_USER)];
        let rules = [rule("", &["nodes"], READ), rule("authentication.k8s.io", &["tokenreviews"], &["create"])];
        objects.push(Object::global(kind::NAMESPACE, TUNNEL_LEASE_NAMESPACE, json!({})));
        objects.extend(rbac::grant("berth:tunnel", &rules, &server));
        objects.extend(lease_rights());
    }
    objects
}

fn config(inside: &Inside) -> AgentConfig {
    let Inside { tenant, address, .. } = inside;
    let network = &tenant.spec.addons.pod_network;
    let (apps, balancers) = (ingress::stand_in_set(), load_balancers::stand_in_set());
    AgentConfig {
        names: tenant.gateway_names.clone(),
        ca: CA_FILE.into(),
        local_api: LocalApiConfig {
            listen: (tenant.local_api_ip(), local_api_port(inside)).into(),
            second_port: port::LOCAL_API.into_iter().find(|port| *port != local_api_port(inside)),
            upstream: address.nodes.clone(),
            relay: address.route.is_some(),
        },
        tunnel: (tenant.spec.tunnel.provider == TunnelProvider::Builtin).then(|| TunnelAgentConfig {
            server: address.tunnel.clone(),
            token: format!("{TOKEN_DIRECTORY}/token").into(),
        }),
        pod_network: network.enabled.0.then(|| PodNetworkConfig {
            cidrs: tenant.record.pod_cidrs.clone(),
            cni_directory: CNI_DIRECTORY.into(),
            run_directory: POD_ADDRESS_DIRECTORY.into(),
            mtu: network.mtu,
            port: network.port.unwrap_or(port::VXLAN),
            enforces_policies: tenant.spec.addons.network_policy.enabled.0,
        }),
        services_for_virtual_workers: format!("{SET_LABEL} in ({},{})", apps.id(), balancers.id()),
    }
}

fn template(inside: &Inside, image: &str) -> Value {
    let (tenant, config) = (inside.tenant, config(inside));
    let check = |path| on_loopback(http(port::AGENT_HEALTH, path));
    let has_tunnel = config.tunnel.is_some();
    // Under SELinux, an ordinary container may not write the node's CNI settings.
    let as_root = json!({ "runAsUser": 0, "seLinuxOptions": { "type": "spc_t" } });
    let own = json!({
        "resources": pod::requests("20m", "16Mi"),
        "securityContext": merged(pod::confined(&["NET_ADMIN"]), as_root),
        "volumeMounts": [
            pod::mount("cni", CNI_DIRECTORY),
            pod::mount("addresses", POD_ADDRESS_DIRECTORY),
            pod::read_only_mount("cni-results", CNI_RESULT_DIRECTORY),
            has_tunnel.then(|| pod::read_only_mount("token", TOKEN_DIRECTORY)),
        ],
        "readinessProbe": probe(check("/readyz"), 2, 3),
        "livenessProbe": probe(check("/livez"), 20, 3),
    });
    let container = merged(pod::berth_role("agent", image, &config), own);
    let spec = json!({
        "hostNetwork": true,
        "containers": [pod::container(container, &tenant.spec.tunnel.agent, &tenant.images)],
        // Also with the pod network off, so that the agent can remove what it wrote while it was on.
        "volumes": [
            host_path("cni", CNI_DIRECTORY, Some("DirectoryOrCreate")),
            host_path("addresses", POD_ADDRESS_DIRECTORY, Some("DirectoryOrCreate")),
            host_path("cni-results", CNI_RESULT_DIRECTORY, Some("DirectoryOrCreate")),
            has_tunnel.then(|| token_volume("token", TUNNEL_AUDIENCE)),
        ],
    });
    merged(
        inside.template(NAME, NAME, spec),
        json!({ "metadata": { "annotations": { REVISION_ANNOTATION: REVISION } } }),
    )
}

/// The Berth image of the agents among `objects`.
pub fn image(objects: &[Object]) -> Option<String> {
    let agents = objects.iter().find(|it| it.key.kind == kind::DAEMON_SET && it.key.name == NAME)?;
    // A name that was kept was read from the tenant.
    pod::berth_image_of(&agents.body).filter(|name| name.len() <= 512).map(Into::into)
}

/// A tenant keeps the one that it has, which its firewalls and NetworkPolicies may name.
pub fn local_api_port(inside: &Inside) -> u16 {
    let slice = inside.inventory.find(&kind::ENDPOINT_SLICE, "kubernetes");
    let kept = slice.and_then(|slice| port::LOCAL_API.into_iter().find(|port| slice["ports"][0]["port"] == *port));
    kept.unwrap_or(port::LOCAL_API[0])
}

/// Points `kubernetes.default` at the address that every agent binds.
fn local_api(inside: &Inside) -> [Object; 2] {
    let ip = inside.tenant.local_api_ip();
    let ports = json!([{ "name": "https", "port": local_api_port(inside), "protocol": "TCP" }]);
    let endpoints = json!({
        "metadata": { "labels": { "endpointslice.kubernetes.io/skip-mirror": "true" } },
        "subsets": [{ "addresses": [{ "ip": ip }], "ports": ports }],
    });
    let slice = json!({
        "metadata": { "labels": { "kubernetes.io/service-name": "kubernetes" } },
        "addressType": if ip.is_ipv6() { "IPv6" } else { "IPv4" },
        "endpoints": [{ "addresses": [ip], "conditions": { "ready": true } }],
        "ports": ports,
    });
    [
        Object::new(kind::ENDPOINTS, "default", "kubernetes", endpoints),
        Object::new(kind::ENDPOINT_SLICE, "default", "kubernetes", slice),
    ]
}
