//! What is rendered for a route and for its backends.

use std::collections::BTreeSet;
use std::ops::Range;

use berth_api::Reason;
use berth_api::gateway::{APP_ROUTE_ANNOTATION, AppRoute};
use berth_api::names::digest;
use berth_api::settings::Settings;
use berth_pki::KeyPair;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use serde_json::{Value, json};

use super::hosts::Grant;
use super::source::{Backend, Route, Rule};
use super::{SERVES_ANNOTATION, URL_ANNOTATION};
use crate::load_balancers::NODE_PORTS;
use crate::objects::{Key, Object, Typed, annotation, items, kind, listed, merged};
use crate::pool::WORKER;
use crate::render::secret;
use crate::tenant::{Home, services};
use crate::verdict::Cause;

/// Of the gateway's pod: above its own, and below those of outgoing connections.
const GATEWAY_PORTS: Range<u16> = 10_000..32_768;
const SERVICE_PORT: u16 = 80;
const PROTOCOLS: [&str; 2] = ["kubernetes.io/h2c", "kubernetes.io/ws"];

pub struct Renderer<'a> {
    pub grant: &'a Grant<'a>,
    pub settings: &'a Settings,
}

/// The gateway's port that a Service in Berth's namespace has.
pub fn gateway_port(service: &Value) -> Option<u16> {
    serde_json::from_str::<AppRoute>(annotation(service, APP_ROUTE_ANNOTATION)?).ok().map(|route| route.port)
}

/// Not the lowest, so that a port which was just given up does not lead to another tenant while a controller still uses it.
pub fn free_port(service: &Key, taken: &BTreeSet<u16>) -> Result<u16, Cause> {
    let start = usize::from_str_radix(&digest(&service.name, 7), 16).unwrap_or_default() % GATEWAY_PORTS.len();
    let free = GATEWAY_PORTS.cycle().skip(start).take(GATEWAY_PORTS.len()).find(|port| !taken.contains(port));
    free.ok_or_else(|| Cause::new(Reason::OverLimit, "the gateway has no port left for another backend"))
}

/// By its endpoints the gateway knows the virtual workers.
pub fn workers(home: &Home) -> Object {
    services::headless(home, home.name.workload("apps"), WORKER, &Value::Null)
}

/// A NodePort Service in the tenant for the same pods, and the protocol that they speak if it is on the allow-list.
pub fn stand_in(backend: &Backend, service: Option<&Service>) -> Result<(Object, Option<String>), Cause> {
    let unfit = |why: &str| Cause::new(Reason::ServiceUnfit, format!("{} {why}", backend.service));
    let service = service.ok_or_else(|| unfit("does not exist"))?;
    let spec = service.spec.clone().unwrap_or_default();
    let is_meant = |it: &&ServicePort| it.port.to_string() == backend.port || it.name.as_ref() == Some(&backend.port);
    let port = listed(spec.ports.as_ref()).iter().filter(|it| it.protocol.as_deref() == Some("TCP")).find(is_meant);
    let port = port.ok_or_else(|| unfit(&format!("has no TCP port {}", backend.port)))?;
    let body = json!({
        "metadata": { "ownerReferences": [{ "apiVersion": "v1", "kind": "Service", "name": service.name(), "uid": service.metadata.uid }] },
        "spec": {
            "type": "NodePort",
            "selector": spec.selector.as_ref().ok_or_else(|| unfit("has no selector"))?,
            "ports": [{ "port": port.port, "protocol": "TCP", "targetPort": port.target_port }],
            "publishNotReadyAddresses": spec.publish_not_ready_addresses,
            "ipFamilyPolicy": "PreferDualStack",
        },
    });
    let name = format!("berth-app{}", digest(&format!("{} {}", service.name(), backend.port), 10));
    let protocol = port.app_protocol.clone().filter(|it| PROTOCOLS.contains(&it.as_str()));
    Ok((Object::new(kind::SERVICE, service.namespace_name(), name, body), protocol))
}

/// Any port outside the usual range could be the kubelet's.
pub fn node_port(stand_in: &Service) -> Result<u16, Cause> {
    let port = stand_in.spec.as_ref().and_then(|spec| spec.ports.as_ref()?.first()?.node_port);
    let (first, last) = NODE_PORTS.into_inner();
    let port = port.filter(|port| NODE_PORTS.contains(port)).and_then(|port| port.try_into().ok());
    port.ok_or_else(|| {
        Cause::new(Reason::ServiceUnfit, format!("{} needs a node port from {first} to {last}", stand_in.key()))
    })
}

impl Renderer<'_> {
    pub fn backend_key(&self, backend: &Backend) -> Key {
        Key::new(kind::SERVICE, &self.settings.namespace, self.name(&format!("{} {}", backend.service, backend.port)))
    }

    pub fn backend(&self, backend: &Backend, port: u16, node_port: Option<u16>, protocol: Option<&str>) -> Object {
        let home = &self.grant.home;
        let (namespace, tenant, workers) = (home.namespace.clone(), home.name.as_str().into(), workers(home).key.name);
        let route = AppRoute { port, namespace, tenant, workers, node_port };
        let body = json!({
            "metadata": { "annotations": { APP_ROUTE_ANNOTATION: json!(route).to_string() } },
            "spec": {
                "selector": crate::install::labels("gateway"),
                "ports": [{ "name": "http", "protocol": "TCP", "port": SERVICE_PORT, "targetPort": port, "appProtocol": protocol }],
            },
        });
        Object::new(kind::SERVICE, &self.settings.namespace, self.backend_key(backend).name, body)
    }

    /// Whether `source` is published as an Ingress, which alone can have a certificate of its own.
    pub fn is_ingress(&self, source: &Key) -> bool {
        let rules = self.grant.rules;
        rules.gateway.is_none() || (source.kind == kind::INGRESS && rules.class_name.is_some())
    }

    /// The Ingress or the HTTPRoute, and then the Secret of `pair`.
    pub fn route(&self, source: &Key, route: &Route, host: &str, pair: Option<KeyPair>) -> Result<Vec<Object>, Cause> {
        let (rules, name) = (self.grant.rules, self.name(&format!("{source} {host}")));
        let (kind, spec, has_tls) = if let Some(gateway) = rules.gateway.as_ref().filter(|_| !self.is_ingress(source)) {
            if route.has_tls && !gateway.https {
                return Err(Cause::new(
                    Reason::RouteRefused,
                    "it asks for TLS, which the management cluster's Gateway does not serve",
                ));
            }
            let parent =
                json!({ "name": gateway.name, "namespace": gateway.namespace, "sectionName": gateway.section_name });
            let rules: Value = route.rules.iter().map(|rule| self.http_rule(rule)).collect();
            (kind::HTTP_ROUTE, json!({ "parentRefs": [parent], "hostnames": [host], "rules": rules }), gateway.https)
        } else {
            let paths = route.rules.iter().map(|rule| self.paths(rule)).collect::<Option<Vec<_>>>();
            let why =
                "the management cluster has no Gateway for it, so each rule must only match paths and have one backend";
            let paths = paths.ok_or_else(|| Cause::new(Reason::RouteRefused, why))?.concat();
            let tls = route.has_tls.then(|| json!({ "hosts": [host], "secretName": pair.as_ref().map(|_| &name) }));
            let spec = json!({ "ingressClassName": rules.class_name, "tls": [tls], "rules": [{ "host": host, "http": { "paths": paths } }] });
            (kind::INGRESS, spec, route.has_tls)
        };
        let (scheme, port) = if has_tls { ("https", rules.https_port) } else { ("http", rules.http_port) };
        let own = json!({
            SERVES_ANNOTATION: format!("{}/{}/{}", source.kind.name, source.namespace.as_deref().unwrap_or_default(), source.name),
            URL_ANNOTATION: format!("{scheme}://{host}{}", port.map(|port| format!(":{port}")).unwrap_or_default()),
        });
        let object = |kind, body| Object::new(kind, &self.settings.namespace, &name, body);
        let published =
            object(kind, json!({ "metadata": { "annotations": merged(json!(rules.annotations), own) }, "spec": spec }));
        let data = pair.map(|pair| secret::data([("tls.crt", pair.public), ("tls.key", pair.private)]));
        Ok([published]
            .into_iter()
            .chain(data.map(|data| object(kind::SECRET, json!({ "type": "kubernetes.io/tls", "data": data }))))
            .collect())
    }

    fn http_rule(&self, rule: &Rule) -> Value {
        let reference = |(backend, weight): &(Backend, _)| json!({ "name": self.backend_key(backend).name, "port": SERVICE_PORT, "weight": weight });
        merged(rule.fields.clone(), json!({ "backendRefs": rule.backends.iter().map(reference).collect::<Value>() }))
    }

    /// `None` if an Ingress cannot say what the rule does.
    fn paths(&self, rule: &Rule) -> Option<Vec<Value>> {
        let has_only = |fields: &Value, only: &str| fields.as_object().is_some_and(|all| all.keys().eq([only]));
        let [(backend, weight)] = &rule.backends[..] else { return None };
        let backend =
            json!({ "service": { "name": self.backend_key(backend).name, "port": { "number": SERVICE_PORT } } });
        let path = |matched: &Value| {
            let kind = if matched["path"]["type"] == "Exact" { "Exact" } else { "Prefix" };
            has_only(matched, "path")
                .then(|| json!({ "path": matched["path"]["value"], "pathType": kind, "backend": backend }))
        };
        (has_only(&rule.fields, "matches") && *weight != Some(0))
            .then(|| items(&rule.fields["matches"]).iter().map(path).collect())?
    }

    fn name(&self, part: &str) -> String {
        let tenant = self.grant.home.full_name();
        format!("{}-{}", tenant.short(), digest(&format!("{} {part}", tenant.as_str()), 16))
    }
}
