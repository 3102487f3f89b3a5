//! The NetworkPolicies around a tenant's pods.
//!
//! Many networks give pods and nodes addresses that no object tells of, so every private range is closed, and with
//! them whatever public addresses the management cluster is known to have.

use std::net::IpAddr;

use berth_api::address::HostPort;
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

const PRIVATE: [&str; 5] = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];
const LINK_LOCAL: [&str; 2] = ["169.254.0.0/16", "fe80::/10"];
/// Those of EKS Pod Identity and of GKE's Workload Identity. Not 169.254.169.254, where most clouds give out the node's
/// own credentials.
const IDENTITY_AGENTS: [(&str, u16); 3] =
    [("169.254.170.23/32", 80), ("fd00:ec2::23/128", 80), ("169.254.169.252/32", 988)];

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
    // An address that the spec chose opens nothing beyond the namespace.
    let database = |tenant: &Tenant| {
        json!(tenant.link.as_ref().map(|link| {
            let to = if tenant.spec.storage.data_store.is_some() {
                data_store(link.servers(), management)
            } else {
                vec![json!({ "podSelector": {} })]
            };
            json!({ "to": to, "ports": tcp(&link.ports()) })
        }))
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
        found.map(|ip| json!({ "to": [at(ip)], "ports": ports }))
    };
    let to_restores = json!({ "to": [{ "podSelector": { "matchLabels": restore::pod_labels(&home.name) } }], "ports": tcp(&[port::BACKUP_JOB]) });
    let to_workers = vec![
        json!({ "from": [own(CONTROL_PLANE), own(WORKER)] }),
        json!({ "from": [own(BACKUP_JOB)], "ports": tcp(&[port::VOLUMES]) }),
        json!({ "ports": node_ports() }),
    ];
    let to_data = vec![
        json!({ "to": [own(ETCD)] }),
        database(tenant),
        json!(next.map(database)),
        to_restores,
        json!({ "to": [own(WORKER), own(SNAPSHOT)], "ports": tcp(&[port::VOLUMES]) }),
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
            [dns(management), vec![json!({ "to": [own(ETCD)] })], as_json(&isolation.allow_egress)].concat(),
        ),
        policy("couriers", BACKUP_JOB, json!([]), [to_data, to_buckets(management, isolation)].concat()),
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
    [dns(management), vec![json!({ "to": all_but(&PRIVATE, management) })], as_json(&isolation.allow_egress)].concat()
}

/// The same for a pod that opens a bucket, perhaps with a workload identity.
pub(crate) fn to_buckets(management: &Management, isolation: &Isolation) -> Vec<Value> {
    let agent = |(cidr, port)| json!({ "to": [{ "ipBlock": { "cidr": cidr } }], "ports": tcp(&[port]) });
    [outward(management, isolation), IDENTITY_AGENTS.map(agent).into()].concat()
}

/// A resolver's address is that of a Service, or of a cache on each node. Many networks judge a packet by the pod and the
/// port that it ends at, and OpenShift's resolvers listen on 5353.
fn dns(management: &Management) -> Vec<Value> {
    let on = |port: u16| ["UDP", "TCP"].map(|protocol| json!({ "protocol": protocol, "port": port }));
    let system = in_namespaces(&["kube-system", "openshift-dns"]);
    let resolvers: Vec<_> = management.resolvers.iter().map(|ip| at(*ip)).chain([system.clone()]).collect();
    vec![json!({ "to": resolvers, "ports": on(53) }), json!({ "to": [system], "ports": on(5353) })]
}

/// A policy cannot hold a name, and a name's address changes at a failover. So a name opens every address outside the
/// management cluster, and the namespace that it would name as a Service's.
fn data_store(servers: &[HostPort], management: &Management) -> Vec<Value> {
    let mut peers = Vec::new();
    for server in servers {
        let outside = || all_but(&[], management).to_vec();
        let more = match server.ip() {
            Some(ip) if management.service_ranges.iter().any(|it| it.contains(&ip)) => {
                [outside(), vec![json!({ "namespaceSelector": {} })]].concat()
            }
            Some(ip) => vec![at(ip)],
            None => outside().into_iter().chain(namespace_of(&server.host()).map(|it| in_namespaces(&[it]))).collect(),
        };
        peers.extend(more.into_iter().filter(|peer| !peers.contains(peer)).collect::<Vec<_>>());
    }
    peers
}

/// From `SERVICE.NAMESPACE` or `POD.SERVICE.NAMESPACE`, each with or without `.svc` and the cluster's domain.
fn namespace_of(host: &str) -> Option<&str> {
    let labels: Vec<_> = host.split('.').collect();
    let end = (2..=3).find(|place| labels.get(*place) == Some(&"svc")).unwrap_or(labels.len());
    (2..=3).contains(&end).then(|| labels[end - 1])
}

fn in_namespaces(names: &[&str]) -> Value {
    let rule = json!({ "key": "kubernetes.io/metadata.name", "operator": "In", "values": names });
    json!({ "namespaceSelector": { "matchExpressions": [rule] } })
}

fn at(ip: IpAddr) -> Value {
    json!({ "ipBlock": { "cidr": IpNet::from(ip) } })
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

/// Every address but `ranges`, the link-local ones and the management cluster's.
fn all_but(ranges: &[&str], management: &Management) -> [Value; 2] {
    let fixed = ranges.iter().chain(&LINK_LOCAL).filter_map(|range| range.parse().ok());
    let closed = IpNet::aggregate(&fixed.chain(management.ranges.iter().copied()).collect());
    [("0.0.0.0/0", false), ("::/0", true)].map(|(everything, ipv6)| {
        let except: Vec<_> = closed.iter().filter(|range| range.addr().is_ipv6() == ipv6).collect();
        json!({ "ipBlock": { "cidr": everything, "except": except } })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn management() -> Management {
        let mut management = Management::default();
        management
            .add_service_range(&serde_json::from_value(json!({ "spec": { "cidrs": ["10.96.0.0/12"] } })).unwrap());
        management.add_resolvers("search a.b\nnameserver 169.254.20.10\n# nameserver 10.0.0.1\n");
        management
    }

    #[test]
    fn dns_is_open_only_towards_the_clusters_resolvers() {
        let system = in_namespaces(&["kube-system", "openshift-dns"]);
        assert_eq!(dns(&management())[0]["to"], json!([{ "ipBlock": { "cidr": "169.254.20.10/32" } }, system]));
    }

    #[test]
    fn a_data_store_opens_no_more_of_the_management_cluster_than_its_address_can_mean() {
        let outside = [
            json!({ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["10.96.0.0/12", "169.254.0.0/16"] } }),
            json!({ "ipBlock": { "cidr": "::/0", "except": ["fe80::/10"] } }),
        ];
        let with = |peer: Value| [&outside[..], &[peer]].concat();
        for (hosts, expected) in [
            (&["10.1.2.3", "10.1.2.4"][..], vec![at([10, 1, 2, 3].into()), at([10, 1, 2, 4].into())]),
            (&["db.abc.eu-west-1.rds.example.com"], outside.to_vec()),
            (&["db.data"], with(in_namespaces(&["data"]))),
            (&["db.data.svc", "db-0.db.data", "db-1.db.data.svc.cluster.local"], with(in_namespaces(&["data"]))),
            (&["10.96.0.7"], with(json!({ "namespaceSelector": {} }))),
        ] {
            let servers: Vec<_> = hosts.iter().map(|host| HostPort::new(host, 5432).unwrap()).collect();
            assert_eq!(data_store(&servers, &management()), expected, "{hosts:?}");
        }
    }
}
