//! Upstream's tunnel agent.

use serde_json::json;

use super::{CA_FILE, Inside, daemon_set, on_loopback, service_account, token_volume};
use crate::objects::Object;
use crate::render::flags::with_extra;
use crate::render::ids::PodIds;
use crate::render::pod::{self, http, probe};
use crate::render::rbac;
use crate::tenant::credentials::TUNNEL_USER;

pub const AGENT: &str = "konnectivity-agent";
pub const AUDIENCE: &str = "system:konnectivity-server";
const HEALTH_PORT: u16 = 8093;

pub fn objects(inside: &Inside) -> Vec<Object> {
    let Inside { tenant, address, .. } = inside;
    let settings = &tenant.spec.tunnel.konnectivity;
    let flags = flags! {
        "proxy-server-host" => address.tunnel.host(),
        "proxy-server-port" => address.tunnel.port(),
        "ca-cert" => CA_FILE,
        "service-account-token-path" => "/var/run/secrets/tokens/token",
        "agent-identifiers" => "host=$(HOST_IP)",
        "health-server-host" => "127.0.0.1",
        "health-server-port" => HEALTH_PORT,
        // It finds the replicas by dialling again and again, and during a rollout there are more than they say.
        "sync-forever" => true,
        "sync-interval" => "2s",
        "sync-interval-cap" => "5s",
        "keepalive-time" => "30s",
        // By default it logs every packet.
        "v" => 1,
    };
    let check = |path| on_loopback(http(HEALTH_PORT, path));
    let container = json!({
        "name": AGENT,
        "image": tenant.images.konnectivity("proxy-agent", settings.version.as_deref()),
        "command": ["/proxy-agent"],
        "args": with_extra(flags, &settings.agent.extra_args),
        "env": [pod::field("HOST_IP", "status.hostIP")],
        "resources": pod::requests("20m", "32Mi"),
        "securityContext": pod::confined(&[]),
        "volumeMounts": [pod::read_only_mount("token", "/var/run/secrets/tokens")],
        "readinessProbe": probe(check("/readyz"), 2, 3),
        "livenessProbe": probe(check("/healthz"), 20, 3),
    });
    let spec = json!({
        // For the node's /etc/hosts, and so that it works before any pod network does.
        "hostNetwork": true,
        "securityContext": PodIds::default().security_context(),
        "containers": [pod::container(container, &settings.agent.container, &tenant.images)],
        "volumes": [token_volume("token", AUDIENCE)],
    });
    vec![
        service_account(AGENT),
        daemon_set(AGENT, &inside.template(AGENT, AGENT, spec)),
        rbac::bind("berth:konnectivity", "system:auth-delegator", &[rbac::user(TUNNEL_USER)]),
    ]
}
