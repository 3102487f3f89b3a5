//! All that is read of a tenant's Ingress or HTTPRoute. Both become rules in the shape of an HTTPRoute's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_api::Reason;
use berth_api::names::BERTH;
use berth_api::tenant::Ingress as Settings;
use k8s_openapi::api::networking::v1::{IngressBackend, IngressSpec};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::objects::{Key, Kind, annotation, is_terminating, items, kind, listed, name, text};
use crate::verdict::Cause;

const MOST_HOSTS: usize = 16;
const MOST_RULES: usize = 64;
const LONGEST_TEXT: usize = 1024;
/// As JSON. The tenant defines the kind HTTPRoute, so no schema bounds it.
const LARGEST_SPEC: usize = 32 << 10;
/// An annotation with one of these in its name guards an app, which would be open to all without it.
const GUARDS: [&str; 12] = [
    "allow-list",
    "allowlist",
    "auth",
    "blacklist",
    "cidrs",
    "deny-list",
    "denylist",
    "middlewares",
    "plugins",
    "snippet",
    "source-range",
    "whitelist",
];
/// The fields within an HTTPRoute's matches, filters and timeouts that are copied.
const FIELDS: [&str; 25] = [
    "add",
    "backendRequest",
    "filters",
    "headers",
    "hostname",
    "matches",
    "method",
    "name",
    "path",
    "port",
    "queryParams",
    "remove",
    "replaceFullPath",
    "replacePrefixMatch",
    "request",
    "requestHeaderModifier",
    "requestRedirect",
    "responseHeaderModifier",
    "scheme",
    "set",
    "statusCode",
    "timeouts",
    "type",
    "urlRewrite",
    "value",
];

pub struct Source {
    pub key: Key,
    /// Only what ranks it and what a write of its status needs.
    pub metadata: Value,
    pub status: Value,
    /// Those of an HTTPRoute that name Berth.
    pub parents: Vec<Value>,
    pub has_no_class: bool,
    /// None, if it is not Berth's to serve.
    pub routes: Result<Vec<Route>, Cause>,
}

/// What it asks for one host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    pub host: Option<String>,
    pub rules: Arc<[Rule]>,
    pub has_tls: bool,
    pub secret: Option<Key>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// As in an HTTPRoute, without `backendRefs`.
    pub fields: Value,
    /// Each with its weight.
    pub backends: Vec<(Backend, Option<i64>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backend {
    pub service: Key,
    /// Its number or its name.
    pub port: String,
}

impl Source {
    pub fn read(kind: &Kind, found: &Value, settings: &Settings) -> Self {
        let (metadata, spec) = (&found["metadata"], &found["spec"]);
        let key = Key::new(kind.clone(), text(&metadata["namespace"]), name(found));
        let is_served = settings.enabled.0 && !is_terminating(found);
        let is_berth = |class: &str| is_served && (class == BERTH || settings.classes.iter().any(|it| **it == *class));
        let class = spec["ingressClassName"].as_str().or(annotation(found, "kubernetes.io/ingress.class"));
        let parents =
            items(&spec["parentRefs"]).iter().filter(|it| it["kind"] == "Gateway" && is_berth(text(&it["name"])));
        let (mut parents, is_ingress) = (parents.take(MOST_HOSTS).cloned().collect::<Vec<_>>(), *kind == kind::INGRESS);
        let is_berths = if is_ingress { is_berth(class.unwrap_or(BERTH)) } else { !parents.is_empty() };
        let is_small = |part: &Value| part.to_string().len() <= LARGEST_SPEC;
        let routes = match () {
            () if !is_berths => Ok(Vec::new()),
            () if !is_small(spec) => {
                parents.clear();
                Err(refusal(format!("its spec is larger than {} KiB", LARGEST_SPEC >> 10)))
            }
            () if is_ingress => of_ingress(&key, found),
            () => of_http_route(&key, spec),
        };
        let status = ["loadBalancer", "parents"].into_iter().map(|field| (field, &found["status"][field]));
        let kept = ["uid", "generation", "resourceVersion", "creationTimestamp"];
        Self {
            key,
            metadata: kept.into_iter().map(|field| (field, metadata[field].clone())).collect(),
            status: status.filter(|(_, part)| is_small(part)).map(|(field, part)| (field, part.clone())).collect(),
            parents,
            has_no_class: is_ingress && class.is_none(),
            routes: routes.and_then(within_limits),
        }
    }

    pub fn is_berths(&self) -> bool {
        !self.routes.as_ref().is_ok_and(Vec::is_empty)
    }

    pub fn backends(&self) -> BTreeSet<&Backend> {
        let rules = self.routes.iter().flatten().flat_map(|route| route.rules.iter());
        rules.flat_map(|rule| &rule.backends).map(|(backend, _)| backend).collect()
    }
}

fn refusal(why: impl Into<String>) -> Cause {
    Cause::new(Reason::RouteRefused, why)
}

fn within_limits(routes: Vec<Route>) -> Result<Vec<Route>, Cause> {
    if routes.len() > MOST_HOSTS || routes.iter().any(|route| route.rules.len() > MOST_RULES) {
        return Err(refusal(format!("it may have at most {MOST_HOSTS} hosts, with {MOST_RULES} paths each")));
    }
    Ok(routes)
}

fn of_ingress(key: &Key, found: &Value) -> Result<Vec<Route>, Cause> {
    let annotations = found["metadata"]["annotations"].as_object().into_iter().flat_map(|all| all.keys());
    if let Some(guard) = annotations.filter(|it| it.contains('/')).find(|it| is_guard(it)) {
        return Err(refusal(format!("Berth copies no annotation, and without {guard} the app would be open to all")));
    }
    let spec = IngressSpec::deserialize(&found["spec"]).map_err(|why| refusal(why.to_string()))?;
    let namespace = key.namespace.as_deref().unwrap_or_default();
    let rule = |path: &str, is_exact: bool, backend: &IngressBackend| {
        let service = backend.service.as_ref().ok_or_else(|| refusal("a backend must be a Service"))?;
        let port = service.port.clone().unwrap_or_default();
        let port = port.number.map(|number| number.to_string()).or(port.name).unwrap_or_default();
        let path = json!({ "type": if is_exact { "Exact" } else { "PathPrefix" }, "value": if path.is_empty() { "/" } else { path } });
        let backend = Backend { service: Key::new(kind::SERVICE, namespace, &service.name), port };
        Ok(Rule { fields: checked(json!({ "matches": [{ "path": path }] }))?, backends: vec![(backend, None)] })
    };
    let mut by_host = BTreeMap::<Option<String>, Vec<Rule>>::new();
    for of_host in listed(spec.rules.as_ref()) {
        let rules = by_host.entry(of_host.host.clone().filter(|host| !host.is_empty())).or_default();
        for it in of_host.http.iter().flat_map(|http| &http.paths) {
            rules.push(rule(it.path.as_deref().unwrap_or_default(), it.path_type == "Exact", &it.backend)?);
        }
    }
    if let Some(rest) = spec.default_backend.as_ref().map(|backend| rule("/", false, backend)).transpose()? {
        if by_host.is_empty() {
            by_host.insert(None, Vec::new());
        }
        for rules in by_host.values_mut().filter(|rules| rules.iter().all(|it| it.fields != rest.fields)) {
            rules.push(rest.clone());
        }
    }
    let route = |(host, rules): (Option<String>, Vec<Rule>)| {
        let wildcard = host.as_ref().and_then(|host| Some(format!("*.{}", host.split_once('.')?.1)));
        let covers = |names: &[String]| names.is_empty() || host.iter().chain(&wildcard).any(|it| names.contains(it));
        let tls = listed(spec.tls.as_ref()).iter().find(|tls| covers(listed(tls.hosts.as_ref())));
        let secret = tls.and_then(|tls| tls.secret_name.as_ref()).map(|name| Key::new(kind::SECRET, namespace, name));
        Route { host, rules: rules.into(), has_tls: tls.is_some(), secret }
    };
    let routes: Vec<_> = by_host.into_iter().filter(|(_, rules)| !rules.is_empty()).map(route).collect();
    if routes.is_empty() { Err(refusal("it has no path and no default backend")) } else { Ok(routes) }
}

fn is_guard(annotation: &str) -> bool {
    let name = annotation.rsplit('/').next().unwrap_or_default();
    !["author", "authors"].contains(&name) && GUARDS.iter().any(|word| name.contains(word))
}

fn of_http_route(key: &Key, spec: &Value) -> Result<Vec<Route>, Cause> {
    let namespace = key.namespace.as_deref().unwrap_or_default();
    let backend = |reference: &Value| {
        let is_own_service = reference["kind"] == "Service"
            && text(&reference["group"]).is_empty()
            && reference["namespace"].as_str().is_none_or(|it| it == namespace)
            && items(&reference["filters"]).is_empty();
        if !is_own_service {
            return Err(refusal("each of backendRefs must be a Service of the route's namespace, with no filters"));
        }
        let service = Key::new(kind::SERVICE, namespace, text(&reference["name"]));
        Ok((Backend { service, port: reference["port"].to_string() }, reference["weight"].as_i64()))
    };
    let rule = |rule: &Value| {
        let fields = rule
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !["backendRefs", "name"].contains(&name.as_str()));
        let fields = checked(fields.map(|(name, field)| (name.clone(), field.clone())).collect())?;
        Ok(Rule { fields, backends: items(&rule["backendRefs"]).iter().map(backend).collect::<Result<_, _>>()? })
    };
    let rules = items(&spec["rules"]).iter().map(rule).collect::<Result<Arc<[_]>, Cause>>()?;
    let mut hosts: BTreeSet<_> =
        items(&spec["hostnames"]).iter().take(MOST_HOSTS + 1).map(|it| Some(text(it).to_owned())).collect();
    if hosts.is_empty() {
        hosts.insert(None);
    }
    Ok(hosts.into_iter().map(|host| Route { host, rules: rules.clone(), ..Route::default() }).collect())
}

fn checked(fields: Value) -> Result<Value, Cause> {
    check("rules", &fields).map(|()| fields)
}

/// Controllers paste these values into their own configuration, so none may hold what could end a word there.
fn check(field: &str, value: &Value) -> Result<(), Cause> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-._~%=,:+@".contains(c);
    match value {
        Value::Object(fields) => match fields.keys().find(|name| !FIELDS.contains(&name.as_str())) {
            Some(name) => Err(refusal(format!("Berth does not publish {field}.{name:.63}"))),
            None => fields.iter().try_for_each(|(name, inner)| check(name, inner)),
        },
        Value::Array(all) => all.iter().try_for_each(|inner| check(field, inner)),
        Value::String(text) if field == "type" && text == "RegularExpression" => {
            Err(refusal("Berth does not publish matches by regular expression"))
        }
        Value::String(text) if text.len() > LONGEST_TEXT || !text.chars().all(is_plain) => Err(refusal(format!(
            "the {field} {:?} must be at most {LONGEST_TEXT} letters, digits and /-._~%=,:+@",
            format!("{text:.80}")
        ))),
        _ => Ok(()),
    }
}
