//! What is published for a tenant's Ingresses and HTTPRoutes, and what is not.

use std::collections::BTreeSet;

use berth_api::condition::{self, ROUTES_PUBLISHED};
use berth_api::settings::Settings;
use berth_api::{TenantCluster, TenantPolicy};
use berth_pki::{Authority, Leaf};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::api::{carry_out, typed};
use super::fixture::resource;
use super::snapshots::manifests;
use crate::ingress::{self, ROUTE_KINDS};
use crate::objects::{Inventory, Key, Object, kind, merged};
use crate::reconcile::{Api, Pass};
use crate::render::secret;
use crate::tenant::planners::ingress::{Inside, Observed, plan};

struct World {
    tenant: TenantCluster,
    policy: Option<TenantPolicy>,
    /// The tenant's own objects.
    inside: Inventory,
    published: Inventory,
    /// Hosts that others have.
    taken: Vec<&'static str>,
    is_asleep: bool,
}

impl World {
    fn new(grant: Value) -> Self {
        let grant = merged(json!({ "domains": ["{namespace}.apps.test"] }), grant);
        let policy =
            typed(&json!({ "metadata": { "name": "p" }, "spec": { "namespaceSelector": {}, "ingress": grant } }));
        let (inside, published) = Default::default();
        let mut world = Self {
            tenant: resource("team", "demo", &json!({})),
            policy: Some(policy),
            inside,
            published,
            taken: Vec::new(),
            is_asleep: false,
        };
        let ports =
            json!([{ "name": "http", "port": 80, "targetPort": 8080, "protocol": "TCP", "appProtocol": "other" }]);
        world.put(kind::SERVICE, json!({ "spec": { "selector": { "app": "web" }, "ports": ports } }));
        world
    }

    fn put(&mut self, kind: crate::objects::Kind, body: Value) {
        let object = Object::new(kind, "shop", "web", body);
        self.inside.0.insert(object.key, object.body);
    }

    /// Returns the URLs, and the message of the condition.
    fn settle(&mut self) -> (Vec<String>, String) {
        let (settings, pass) = (Settings::default(), Pass::default());
        loop {
            let holder = |host: &&str| ((*host).to_owned(), Key::new(kind::INGRESS, "elsewhere", "theirs"));
            let mut observed = Observed {
                resource: &self.tenant,
                settings: &settings,
                pass: &pass,
                policy: self.policy.clone(),
                inventory: self.published.clone(),
                inside: None,
                has_virtual_pool: true,
                holders: self.taken.iter().map(holder).collect(),
                ports: BTreeSet::new(),
            };
            let mut inside = Inside::default();
            for (key, found) in self.inside.0.iter().filter(|(key, _)| ROUTE_KINDS.contains(&key.kind)) {
                observed.add_source(&mut inside, &key.kind, found);
            }
            inside.stand_ins = super::api::members(&self.inside, &ingress::stand_in_set());
            inside.named.0 = inside
                .named()
                .into_iter()
                .filter_map(|key| Some((key.clone(), self.inside.0.get(&key)?.clone())))
                .collect();
            observed.inside = (!self.is_asleep).then_some(Ok(inside));
            let plan = plan(&observed, Timestamp::UNIX_EPOCH);
            for action in plan.actions.iter().filter(|action| action.key.kind != kind::EVENT) {
                carry_out(if action.api == Api::Tenant { &mut self.inside } else { &mut self.published }, action);
            }
            for (_, stand_in) in self.inside.0.iter_mut().filter(|(key, _)| key.name.starts_with("berth-app")) {
                stand_in["spec"]["ports"][0]["nodePort"] = 30001.into();
            }
            if !plan.actions.is_cut_short() {
                let message =
                    condition::find(&plan.conditions.to_list(), ROUTES_PUBLISHED).map(|it| it.message.clone());
                return (plan.status.urls, message.unwrap_or_default());
            }
        }
    }

    fn shown(&self) -> String {
        manifests(
            &self
                .published
                .0
                .iter()
                .map(|(key, found)| Object::verbatim(key.clone(), found.clone()))
                .collect::<Vec<_>>(),
        )
    }
}

fn ingress(host: Option<&str>, path: &str) -> Value {
    let paths = json!([{ "path": path, "pathType": "Prefix", "backend": { "service": { "name": "web", "port": { "name": "http" } } } }]);
    json!({ "spec": { "rules": [{ "host": host, "http": { "paths": paths } }] } })
}

fn route(rule: Value) -> Value {
    let own = json!({ "matches": [{ "path": { "type": "PathPrefix", "value": "/" } }], "backendRefs": [{ "kind": "Service", "name": "web", "port": 80, "weight": 1 }] });
    json!({ "spec": { "parentRefs": [{ "kind": "Gateway", "name": "berth" }], "hostnames": ["api.team.apps.test"], "rules": [merged(own, rule)] } })
}

#[test]
fn only_what_is_on_the_allow_list_is_published() {
    let mut world = World::new(json!({ "className": "edge", "gateway": { "name": "edge", "namespace": "edge" } }));
    let mirror =
        json!({ "metadata": { "annotations": { "nginx.ingress.kubernetes.io/mirror-target": "http://a.test" } } });
    world.put(kind::INGRESS, merged(ingress(Some("shop.team.apps.test"), "/"), mirror));
    let filter =
        json!({ "type": "RequestHeaderModifier", "requestHeaderModifier": { "set": [{ "name": "a", "value": "b" }] } });
    world.put(kind::HTTP_ROUTE, route(json!({ "name": "main", "filters": [filter] })));
    assert_eq!(
        world.settle(),
        (vec!["http://api.team.apps.test".into(), "http://shop.team.apps.test".into()], String::new())
    );
    insta::assert_snapshot!("published", world.shown());
}

#[test]
fn what_is_refused_names_the_cause_and_leaves_nothing() {
    let own = Some("shop.team.apps.test");
    let guarded = json!({ "metadata": { "annotations": { "nginx.ingress.kubernetes.io/auth-secret": "users" } } });
    let matching = |matched: Value| route(json!({ "matches": [matched] }));
    for (kind, body, cause) in [
        (kind::INGRESS, ingress(Some("shop.other.apps.test"), "/"), "is not granted"),
        (kind::INGRESS, ingress(Some("team.apps.test"), "/"), "is not granted"),
        (kind::INGRESS, ingress(Some("shop.myteam.apps.test"), "/"), "is not granted"),
        (kind::INGRESS, ingress(Some("*.team.apps.test"), "/"), "is not granted"),
        (kind::INGRESS, ingress(Some("taken.team.apps.test"), "/"), "belongs to another"),
        (kind::INGRESS, ingress(own, "/a { return 200; }"), "must be at most 1024 letters"),
        (kind::INGRESS, merged(ingress(own, "/"), guarded), "would be open to all"),
        (
            kind::HTTP_ROUTE,
            matching(json!({ "headers": [{ "name": "a", "value": "`) || Host(`b" }] })),
            "must be at most",
        ),
        (
            kind::HTTP_ROUTE,
            matching(json!({ "path": { "type": "RegularExpression", "value": "/a" } })),
            "regular expression",
        ),
        (
            kind::HTTP_ROUTE,
            route(json!({ "filters": [{ "type": "ExtensionRef", "extensionRef": {} }] })),
            "filters.extensionRef",
        ),
        (
            kind::HTTP_ROUTE,
            route(json!({ "backendRefs": [{ "kind": "Service", "namespace": "other" }] })),
            "the route's namespace",
        ),
        (kind::HTTP_ROUTE, route(json!({ "name": "a".repeat(40_000) })), "larger than 32 KiB"),
        (kind::HTTP_ROUTE, matching(json!({ "method": "GET" })), "has no Gateway for it"),
    ] {
        let mut world = World::new(json!({}));
        world.taken.push("taken.team.apps.test");
        world.put(kind, body);
        let (urls, message) = world.settle();
        assert!(urls.is_empty() && message.contains(cause) && world.published.0.is_empty(), "{cause}: {message}");
    }
}

#[test]
fn another_class_is_left_alone_and_a_fork_or_a_missing_host_gets_a_name_of_its_own() {
    let mut world = World::new(json!({}));
    world.put(kind::INGRESS, merged(ingress(None, "/"), json!({ "spec": { "ingressClassName": "internal" } })));
    assert_eq!(world.settle(), (vec![], String::new()));
    world.tenant.spec.addons.ingress.classes.push("internal".into());
    let made = world.settle().0.remove(0);
    assert!(made.starts_with("http://web-demo-") && made.ends_with(".team.apps.test"), "{made}");
    world.tenant.spec.addons.ingress.unique_hosts = true;
    world.put(kind::INGRESS, ingress(Some(&format!("{}.team.apps.test", "a".repeat(63))), "/"));
    let unique = world.settle().0.remove(0);
    assert!(berth_api::address::is_dns_name(&unique["http://".len()..]) && unique.contains("a-"), "{unique}");
}

#[test]
fn a_certificate_is_copied_only_if_all_its_names_are_the_tenants() {
    let (now, host) = (Timestamp::now(), "shop.team.apps.test");
    let authority = Authority::generate("ca", now).unwrap();
    for (names, is_copied) in [
        (vec![host], true),
        (vec![host, "theirs.team.apps.test"], false),
        (vec![host, "api.team.apps.test"], false),
        (vec!["*.team.apps.test"], false),
    ] {
        let pair = authority
            .issue(&Leaf::server("shop", names.iter().map(|&it| it.into())), SignedDuration::from_hours(1), now)
            .unwrap();
        let mut world = World::new(json!({}));
        world.put(
            kind::SECRET,
            json!({ "data": secret::data([("tls.crt", &*pair.public), ("tls.key", &pair.private), ("other", "x")]) }),
        );
        world.put(
            kind::INGRESS,
            merged(ingress(Some(host), "/"), json!({ "spec": { "tls": [{ "hosts": [host], "secretName": "web" }] } })),
        );
        // It asks for the host api, and is refused.
        world.put(kind::HTTP_ROUTE, route(json!({ "matches": [{ "method": "GET" }] })));
        assert_eq!(world.settle().0, [format!("https://{host}")]);
        let keys: Vec<_> =
            world.published.of_kind(&kind::SECRET).map(|it| it["data"].as_object().unwrap().len()).collect();
        assert_eq!(keys, if is_copied { vec![2] } else { vec![] });
    }
}

#[test]
fn a_sleeper_stays_published_until_its_grant_ends() {
    let mut world = World::new(json!({}));
    world.put(kind::INGRESS, ingress(Some("shop.team.apps.test"), "/"));
    let (urls, before) = (world.settle().0, world.shown());
    world.is_asleep = true;
    assert_eq!((world.settle().0, world.shown()), (urls, before));
    world.policy = None;
    world.tenant.spec.paused = true;
    let (urls, message) = world.settle();
    assert!(urls.is_empty() && world.published.0.is_empty() && message.contains("grants a domain"), "{message}");
}
