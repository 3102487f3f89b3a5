//! The Services in front of a tenant's pods.

use berth_api::roles::port;
use berth_api::tenant::{Exposure, TunnelProvider};
use serde_json::{Value, json};

use super::{CONTROL_PLANE, Home, Stopped, Tenant};
use crate::objects::{Key, Object, kind, merged};

/// For the operator and the gateway. Its address stays when the exposure changes.
pub fn api_key(home: &Home) -> Key {
    home.key(kind::SERVICE, home.name.workload("api"))
}

/// For users and nodes, where they do not come through the gateway.
pub fn endpoint_key(home: &Home) -> Key {
    home.key(kind::SERVICE, home.name.workload("endpoint"))
}

/// The DNS name of all replicas, ready or not.
pub(super) fn replicas_name(home: &Home) -> String {
    home.name.workload("replicas")
}

pub fn objects(tenant: &Tenant) -> Vec<Object> {
    let home = &tenant.home;
    let ports = [("api", port::API), ("tunnel", port::TUNNEL), ("relay", port::RELAY)];
    let api = json!({ "selector": home.labels(CONTROL_PLANE), "ports": ports.map(|(name, port)| named(name, port)) });
    // Where there is no gateway, programs in the management cluster dial it, and should be refused at once.
    let metadata =
        if tenant.spec.endpoint.exposure == Exposure::Gateway { unproxied_at_rest(tenant) } else { json!({}) };
    let mut services = vec![Object::verbatim(api_key(home), merged(metadata, json!({ "spec": api })))];
    if tenant.spec.endpoint.exposure != Exposure::Gateway {
        services.push(endpoint(tenant));
        services.push(headless(home, replicas_name(home), CONTROL_PLANE, &named("tunnel", port::TUNNEL)));
    }
    services
}

/// kube-proxy then leaves a sleeper's Service out of its rules. Unlike one that is deleted, it keeps its address.
pub(super) fn unproxied_at_rest(tenant: &Tenant) -> Value {
    let labels = json!({ "metadata": { "labels": { "service.kubernetes.io/service-proxy-name": "berth-asleep" } } });
    if tenant.stopped == Stopped::All { labels } else { json!({}) }
}

pub(crate) fn named(name: &str, port: u16) -> Value {
    json!({ "name": name, "port": port, "targetPort": port, "protocol": "TCP" })
}

pub(crate) fn headless(home: &Home, name: String, component: &str, port: &Value) -> Object {
    let spec = json!({
        "clusterIP": "None",
        "publishNotReadyAddresses": true,
        "selector": home.labels(component),
        "ports": [port],
    });
    home.object(kind::SERVICE, name, json!({ "spec": spec }))
}

fn endpoint(tenant: &Tenant) -> Object {
    let (home, endpoint) = (&tenant.home, &tenant.spec.endpoint);
    let exposed = |name, target, chosen: Option<u16>| {
        let mut port = named(name, target);
        if let Some(chosen) = chosen {
            port[if endpoint.exposure == Exposure::NodePort { "nodePort" } else { "port" }] = chosen.into();
        }
        port
    };
    let has_tunnel = tenant.spec.tunnel.provider != TunnelProvider::None;
    let body = json!({
        "metadata": { "annotations": endpoint.load_balancer.annotations },
        "spec": {
            "type": endpoint.exposure,
            "selector": home.labels(CONTROL_PLANE),
            "ports": [
                exposed("api", port::API, endpoint.port),
                has_tunnel.then(|| exposed("tunnel", port::TUNNEL, endpoint.tunnel_port)),
            ],
            "ipFamilies": endpoint.ip_families,
            "ipFamilyPolicy": if endpoint.ip_families.len() > 1 { "RequireDualStack" } else { "SingleStack" },
            "loadBalancerClass": endpoint.load_balancer.class,
            "loadBalancerSourceRanges": endpoint.load_balancer.source_ranges,
        },
    });
    home.object(kind::SERVICE, endpoint_key(home).name, body)
}
