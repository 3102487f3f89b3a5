//! The NetworkPolicies around a tenant's pods.
//!
//! Many networks give pods and nodes addresses that no object tells of, so every private range is closed, and with
//! them whatever public addresses the management cluster is known to have.

use berth_api::names::{COMPONENT_LABEL, TENANT_LABEL};
use berth_api::policy::Isolation;
use berth_api::roles::port;
use berth_api::settings::Settings;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::address::Address;
use super::{CONTROL_PLANE, ETCD, Management, Tenant, etcd};
use crate::backup::snapshots::SNAPSHOT;
use crate::backup_job::BACKUP_JOB;
use crate::charts::HELM;
use crate::objects::{Object, kind};
use crate::pool::WORKER;
use crate::restore;

const CLOSED: [&str; 7] =
    ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fe80::/10"];

/// `next` is the tenant as it will be after a move.
pub fn objects(
    (tenant, next): (&Tenant, Option<&Tenant>),
    address: &Address,
    management: &Management,
    isolation: &Isolation,
) -> Vec<Object> {
    if !isolation.enabled.0 {
        return Vec::new();
    }
    let home = &tenant.home;
    let own = |component| json!({ "podSelector": { "matchLabels": home.labels(component) } });
    let all_own = json!({ "podSelector": { "matchLabels": { TENANT_LABEL: home.name.short() } } });
    let berth = |role| berth_pods(tenant.settings, role);
    let ports = tcp(&[port::API, port::TUNNEL, port::RELAY]);
    let outward = |rules: Vec<Value>| [rules, outward(management, isolation)].concat();
    let policy = |suffix, component, ingress: Value, egress: Vec<Value>| {
        let spec = json!({ "podSelector": own(component)["podSelector"], "policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress });
        home.object(kind::NETWORK_POLICY, home.name.workload(suffix), json!({ "spec": spec }))
    };

    let callers = address.route.is_some().then(|| [berth("gateway"), berth("operator"), all_own.clone()]);
    // A policy cannot hold a name, so a DataStore is known by its port alone. A port that the spec chose opens nothing
    // beyond the namespace.
    let database = |tenant: &Tenant| {
        let neighbours = tenant.spec.storage.data_store.is_none().then(|| [json!({ "podSelector": {} })]);
        json!(tenant.link.as_ref().map(|link| json!({ "to": neighbours, "ports": tcp(&link.ports()) })))
    };
    let monitoring = &tenant.spec.monitoring;
    let scrapes = monitoring.enabled.then(|| json!({ "ports": tcp(&[port::METRICS]) }));
    let reviews = (monitoring.enabled && monitoring.needs_token)
        .then(|| json!({ "to": [berth("operator")], "ports": tcp(&[port::REVIEW]) }));
    let to_api = if address.route.is_some() {
        Some(json!({ "to": [berth("gateway")], "ports": tcp(&[port::GATEWAY]) }))
    } else {
        // On their way to a node port or a load balancer, packets may be judged by that address. One that the spec
        // chose could be anything, and opens nothing.
        let found = address.nodes.ip().filter(|_| tenant.spec.endpoint.address.is_none());
        let ports = tcp(&[address.nodes.port(), address.tunnel.port()]);
        found.map(|ip| json!({ "to": [{ "ipBlock": { "cidr": IpNet::from(ip) } }], "ports": ports }))
    };
    let to_restores = json!({ "to": [{ "podSelector": { "matchLabels": restore::pod_labels(&home.name) } }], "ports": tcp(&[port::BACKUP_JOB]) });
    let to_workers = vec![
        json!({ "from": [own(CONTROL_PLANE), own(WORKER)] }),
        json!({ "from": [own(BACKUP_JOB)], "ports": tcp(&[port::VOLUMES]) }),
        json!({ "ports": node_ports() }),
    ];
    let mut policies = vec![
        policy(
            "api",
            CONTROL_PLANE,
            json!([{ "from": callers, "ports": ports }, scrapes]),
            outward(vec![json!({ "to": [all_own] }), database(tenant), json!(reviews)]),
        ),
        policy(
            "etcd",
            ETCD,
            json!([{ "from": [own(CONTROL_PLANE), own(ETCD), own(BACKUP_JOB)] }, { "from": [berth("operator")], "ports": tcp(&[etcd::CLIENT_PORT]) }]),
            [dns(), vec![json!({ "to": [own(ETCD)] })], as_json(&isolation.allow_egress)].concat(),
        ),
        policy(
            "couriers",
            BACKUP_JOB,
            json!([]),
            outward(vec![
                json!({ "to": [own(ETCD)] }),
                database(tenant),
                json!(next.map(database)),
                to_restores,
                json!({ "to": [own(WORKER), own(SNAPSHOT)], "ports": tcp(&[port::VOLUMES]) }),
            ]),
        ),
        policy(
            "workers",
            WORKER,
            json!([to_workers, as_json(&isolation.allow_ingress)].concat()),
            outward(vec![
                json!({ "to": [own(WORKER)] }),
                json!({ "to": [own(CONTROL_PLANE)], "ports": ports }),
                json!(to_api),
            ]),
        ),
    ];
    if !tenant.spec.addons.charts.is_empty() {
        let to_api = json!({ "to": [own(CONTROL_PLANE)], "ports": tcp(&[port::API]) });
        policies.push(policy(HELM, HELM, json!([]), outward(vec![to_api])));
    }
    let has_etcd = [tenant].into_iter().chain(next).any(|it| it.link.is_none());
    policies.retain(|policy| has_etcd || policy.key.name != etcd::key(home).name);
    policies
}

/// What a tenant may reach beyond its own pods.
pub(crate) fn outward(management: &Management, isolation: &Isolation) -> Vec<Value> {
    [dns(), vec![json!({ "to": public(management) })], as_json(&isolation.allow_egress)].concat()
}

/// Resolvers can be pods, nodes or link-local addresses. Many networks judge a packet by the port of the pod that it
/// ends at, and OpenShift's resolvers listen on 5353.
fn dns() -> Vec<Value> {
    let on = |port: u16| ["UDP", "TCP"].map(|protocol| json!({ "protocol": protocol, "port": port }));
    let system =
        json!({ "key": "kubernetes.io/metadata.name", "operator": "In", "values": ["kube-system", "openshift-dns"] });
    vec![
        json!({ "ports": on(53) }),
        json!({ "to": [{ "namespaceSelector": { "matchExpressions": [system] } }], "ports": on(5353) }),
    ]
}

pub(crate) fn as_json(rules: &[impl serde::Serialize]) -> Vec<Value> {
    rules.iter().map(|rule| json!(rule)).collect()
}

/// Those of `operator` or `gateway`.
pub(crate) fn berth_pods(settings: &Settings, role: &str) -> Value {
    json!({
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": settings.namespace } },
        "podSelector": { "matchLabels": { COMPONENT_LABEL: role } },
    })
}

pub(crate) fn node_ports() -> [Value; 3] {
    ["TCP", "UDP", "SCTP"].map(|it| json!({ "protocol": it, "port": 30000, "endPort": 32767 }))
}

pub(crate) fn tcp(ports: &[u16]) -> Value {
    ports.iter().map(|port| json!({ "protocol": "TCP", "port": port })).collect()
}

fn public(management: &Management) -> [Value; 2] {
    let private = CLOSED.iter().filter_map(|range| range.parse().ok());
    let closed = IpNet::aggregate(&private.chain(management.ranges.iter().copied()).collect());
    [("0.0.0.0/0", false), ("::/0", true)].map(|(everything, ipv6)| {
        let except: Vec<_> = closed.iter().filter(|range| range.addr().is_ipv6() == ipv6).collect();
        json!({ "ipBlock": { "cidr": everything, "except": except } })
    })
}
