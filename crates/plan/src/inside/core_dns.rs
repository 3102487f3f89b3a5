//! The cluster's DNS.

use berth_api::names::digest;
use serde_json::{Value, json};

use super::{APP_LABEL, Inside, SYSTEM, movable, service_account, workload};
use crate::objects::{Object, kind, merge};
use crate::render::flags::with_extra;
use crate::render::ids::PodIds;
use crate::render::pod::{self, http, probe};
use crate::render::rbac::{self, rule};
use crate::tenant::credentials::FILES_ANNOTATION;

const NAME: &str = "coredns";
/// The name by which tools look for a cluster's DNS.
pub const SERVICE: &str = "kube-dns";

pub fn objects(inside: &Inside) -> Vec<Object> {
    let (tenant, settings) = (inside.tenant, &inside.tenant.spec.addons.core_dns);
    let corefile = settings.corefile.clone().unwrap_or_else(|| corefile(&tenant.record.domain));
    let mut template = template(inside);
    template["metadata"]["annotations"] = json!({ FILES_ANNOTATION: digest(&corefile, 16) });
    let surging = json!({ "type": "RollingUpdate", "rollingUpdate": { "maxSurge": "34%", "maxUnavailable": 0 } });
    let replicas = settings.replicas.or(inside.is_shared.then_some(1));
    let servers = if let Some(replicas) = replicas {
        merge(&mut template["spec"], movable(SERVICE));
        workload(kind::DEPLOYMENT, NAME, &template, json!({ "replicas": replicas, "strategy": surging }))
    } else {
        workload(kind::DAEMON_SET, NAME, &template, json!({ "updateStrategy": surging }))
    };

    let port =
        |name, port: u16, protocol| json!({ "name": name, "port": port, "targetPort": port, "protocol": protocol });
    let service = json!({
        "metadata": { "labels": { APP_LABEL: SERVICE, "kubernetes.io/cluster-service": "true", "kubernetes.io/name": "CoreDNS" } },
        "spec": {
            "clusterIP": (!inside.is_shared).then(|| tenant.dns_service_ip()),
            "internalTrafficPolicy": if replicas.is_some() { "Cluster" } else { "Local" },
            "selector": { APP_LABEL: SERVICE },
            "ports": [port("dns", 53, "UDP"), port("dns-tcp", 53, "TCP"), port("metrics", 9153, "TCP")],
        },
    });
    let rules = [
        rule("", &["endpoints", "services", "pods", "namespaces"], &["list", "watch"]),
        rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"]),
    ];
    let mut objects = vec![
        service_account(NAME),
        Object::new(kind::CONFIG_MAP, SYSTEM, NAME, json!({ "data": { "Corefile": corefile } })),
        Object::new(kind::SERVICE, SYSTEM, SERVICE, service),
        servers,
    ];
    objects.extend(rbac::grant("berth:coredns", &rules, &[rbac::service_account(SYSTEM, NAME)]));
    objects
}

/// `domain` is a DNS name, so it cannot leave its place.
fn corefile(domain: &str) -> String {
    format!(
        ".:53 {{
    errors
    health {{
        lameduck 5s
    }}
    ready
    kubernetes {domain} in-addr.arpa ip6.arpa {{
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
        ttl 30
    }}
    prometheus :9153
    forward . /etc/resolv.conf
    cache 30 {{
        denial 9984 5
    }}
    loop
    loadbalance
}}
"
    )
}

fn template(inside: &Inside) -> Value {
    let (tenant, settings) = (inside.tenant, &inside.tenant.spec.addons.core_dns.component);
    let container = json!({
        "name": NAME,
        "image": tenant.images.core_dns(tenant.settings.core_dns_tag(inside.version)),
        "args": with_extra(flags! { "conf" => "/etc/coredns/Corefile" }, &settings.extra_args),
        "env": inside.local_api_variables(),
        "resources": pod::requests("20m", "32Mi"),
        "securityContext": pod::confined(&["NET_BIND_SERVICE"]),
        "volumeMounts": [pod::read_only_mount("config", "/etc/coredns")],
        "startupProbe": probe(http(8181, "/ready"), 1, 300),
        "readinessProbe": probe(http(8181, "/ready"), 5, 3),
        "livenessProbe": probe(http(8080, "/health"), 20, 5),
    });
    let spec = json!({
        "dnsPolicy": "Default",
        "securityContext": PodIds::default().security_context(),
        "containers": [pod::container(container, &settings.container, &tenant.images)],
        "volumes": [{ "name": "config", "configMap": { "name": NAME } }],
    });
    inside.template(SERVICE, NAME, spec)
}
