use berth_api::settings::Settings;
use berth_api::tenant::Exposure;
use berth_api::{TenantCluster, TenantPolicy, WorkerPool};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::effective::{self, Admitted};
use super::{fields, holding, lifecycle, namespaces};
use crate::objects::{Inventory, merged};
use crate::tenant::Home;
use crate::tests::api::typed;

/// Made on the `day` of one month.
fn made<R: DeserializeOwned>(name: &str, day: u8, spec: &Value, status: &Value) -> R {
    let metadata = json!({ "name": name, "uid": name, "creationTimestamp": format!("2030-01-{day:02}T00:00:00Z") });
    serde_json::from_value(json!({ "metadata": metadata, "spec": spec, "status": status })).unwrap()
}

fn policy(name: &str, spec: Value) -> TenantPolicy {
    made(name, 1, &merged(json!({ "namespaceSelector": {} }), spec), &Value::Null)
}

#[test]
fn priority_decides_then_the_name_and_system_namespaces_are_spared() {
    let gold = json!({ "priority": 1, "namespaceSelector": { "matchLabels": { "tier": "gold" } } });
    let policies = [policy("b", json!({})), policy("z", gold), policy("a", json!({}))];
    let winner = |name: &str, tier: &str| {
        let namespace = json!({ "metadata": { "name": name, "labels": { "tier": tier } } });
        holding(&policies, &typed(&namespace), &Settings::default()).map(ResourceExt::name_any)
    };
    assert_eq!([winner("team", "gold"), winner("team", "tin")], [Some("z".into()), Some("a".into())]);
    assert_eq!([winner("kube-system", "gold"), winner("berth-system", "gold")], [None, None]);
}

#[test]
fn a_forbidden_edit_is_held_back_and_the_rest_goes_through() {
    let rules = policy("p", json!({ "allowed": { "exposures": ["Gateway"], "versions": ["1.34", "v1.3"] } }));
    let before: TenantCluster = made("t", 1, &json!({ "version": "v1.34.3" }), &Value::Null);
    let (home, stored) = (Home::of(&before), Admitted::object(&before, None));
    let admitted = Admitted::find(&home, &Inventory([(stored.key, stored.body)].into()));
    assert_eq!(effective::tenant(&before, Some(&rules), None, &[]).allowed, Some(Ok(())));

    let edited = json!({ "version": "v1.35.0", "replicas": 3, "endpoint": { "type": "NodePort" } });
    let effective = effective::tenant(&made("t", 1, &edited, &Value::Null), Some(&rules), admitted.as_ref(), &[]);
    let spec = &effective.resource.spec;
    assert_eq!(
        (&*effective.resource.version().unwrap(), spec.endpoint.exposure, spec.replicas),
        ("v1.34.3", Exposure::Gateway, 3)
    );
    assert_eq!(effective.effect.unwrap().overridden, ["spec.version", "spec.endpoint"]);
    let message = effective.allowed.unwrap().unwrap_err().message;
    assert!(message.contains("endpoint.type NodePort is not allowed (use Gateway)"), "{message}");
}

#[test]
fn a_flag_is_no_way_around_the_tunnel() {
    let rules = policy("p", json!({ "allowed": { "tunnels": ["Builtin"] } }));
    let spec = json!({ "controlPlane": { "apiServer": { "extraArgs": ["--egress-selector-config-file-", "--v=2"] } } });
    let effective = effective::tenant(&made("t", 1, &spec, &Value::Null), Some(&rules), None, &[]);
    assert_eq!(effective.resource.spec.control_plane.api_server.extra_args, ["--v=2".into()]);
}

#[test]
fn running_tenants_come_before_older_ones_and_forbidden_ones_take_no_place() {
    let rules = policy("p", json!({ "limits": { "tenants": 2 }, "allowed": { "tunnels": ["Builtin"] } }));
    let record = json!({ "record": { "podCIDRs": [], "serviceCIDRs": [], "domain": "d", "etcdVersion": "e" } });
    let all: Vec<TenantCluster> = vec![
        made("forbidden", 1, &json!({ "tunnel": { "provider": "None" } }), &Value::Null),
        made("older", 2, &json!({}), &Value::Null),
        made("younger", 3, &json!({}), &Value::Null),
        made("running", 4, &json!({}), &record),
    ];
    let allowed = all.iter().map(|it| effective::tenant(it, Some(&rules), None, &all).allowed == Some(Ok(())));
    assert_eq!(allowed.collect::<Vec<_>>(), [false, true, false, true]);
}

fn effective_pool(
    pool: &WorkerPool,
    workers: i32,
    policy: &TenantPolicy,
    all: &[WorkerPool],
) -> effective::Effective<WorkerPool> {
    let settings = berth_api::settings::Settings { privileged_workers: true, ..Default::default() };
    effective::pool(
        pool,
        &effective::Existing { workers, pods: None },
        (&settings, Some(policy)),
        Some(&Err(crate::verdict::Cause::new(berth_api::Reason::Forbidden, "no nodes"))),
        &Namespace::default(),
        all,
    )
}

#[test]
fn older_pools_get_workers_first_and_none_loses_one() {
    let pool = |name, day, wanted: i32, running: i32| -> WorkerPool {
        made(name, day, &json!({ "cluster": "t", "replicas": wanted }), &json!({ "replicas": running }))
    };
    let all = [pool("old", 1, 9, 1), pool("young", 2, 3, 2), pool("new", 3, 1, 0)];
    let replicas = |rules: Value| {
        let rules = policy("p", rules);
        [(0, 1), (1, 2), (2, 0)]
            .map(|(index, existing)| effective_pool(&all[index], existing, &rules, &all).resource.spec.replicas)
    };
    assert_eq!(replicas(json!({ "limits": { "workers": 5 } })), [3, 2, 0]);
    assert_eq!(replicas(json!({ "allowed": { "workers": [] } })), [1, 2, 0]);
    assert_eq!(replicas(json!({ "podSecurity": "Baseline" })), [1, 2, 0]);
    let confined = json!({ "podSecurity": "Baseline", "overrides": { "workers": { "securityContext": {} } } });
    assert_eq!(replicas(confined), [9, 3, 1]);
}

#[test]
fn a_forbidden_pool_that_loses_a_pod_keeps_its_size() {
    let pool: WorkerPool = made("p", 1, &json!({ "cluster": "t", "replicas": 9 }), &json!({ "replicas": 2 }));
    let held = effective_pool(&pool, 3, &policy("p", json!({ "podSecurity": "Baseline" })), &[]);
    assert_eq!((held.resource.spec.replicas, held.is_irreplaceable), (3, true));
}

#[test]
fn a_host_path_must_be_allowed_by_name() {
    let storage = json!({ "storage": { "etcd": { "volume": { "hostPath": { "node": "n", "path": "/" } } } } });
    let rules = policy("p", json!({ "allowed": { "storage": ["Etcd"] } }));
    let verdict = effective::tenant(&made("t", 1, &storage, &Value::Null), Some(&rules), None, &[]).allowed;
    assert!(verdict.unwrap().unwrap_err().message.contains("storage HostPath is not allowed"));
}

#[test]
fn a_namespace_gets_its_own_level_back() {
    let own = json!({ "metadata": { "labels": { namespaces::POD_SECURITY_LABEL: "baseline" } } });
    let mut namespace = own.clone();
    for level in ["Restricted", "Privileged"] {
        let rules = policy("p", json!({ "podSecurity": level }));
        namespace =
            merged(namespace.clone(), namespaces::pod_security_patch(&typed(&namespace), Some(&rules)).unwrap());
        assert_eq!(namespaces::pod_security_patch(&typed(&namespace), Some(&rules)), None);
    }
    assert_eq!(
        namespaces::pod_security_patch(&typed(&namespace), None).unwrap()["metadata"]["labels"],
        own["metadata"]["labels"]
    );
}

#[test]
fn a_tenant_keeps_its_version_when_the_field_is_removed() {
    let before: TenantCluster = made("t", 1, &json!({ "version": "v1.33.4" }), &Value::Null);
    let stored = Admitted::object(&before, None);
    let admitted = Admitted::find(&Home::of(&before), &Inventory([(stored.key, stored.body)].into()));
    let effective = effective::tenant(&made("t", 1, &json!({}), &Value::Null), None, admitted.as_ref(), &[]);
    assert_eq!(&*effective.resource.version().unwrap(), "v1.33.4");
}

#[test]
fn a_foreign_image_or_an_extra_container_is_held_back() {
    let rules = policy("p", json!({ "allowed": { "registries": ["r.test/team"], "extraContainers": false } }));
    let with_image = |image: &str| json!({ "controlPlane": { "apiServer": { "image": image } } });
    let before: TenantCluster = made("t", 1, &with_image("r.test/team/api:1"), &Value::Null);
    let (home, stored) = (Home::of(&before), Admitted::object(&before, None));
    let admitted = Admitted::find(&home, &Inventory([(stored.key, stored.body)].into()));
    assert_eq!(effective::tenant(&before, Some(&rules), None, &[]).allowed, Some(Ok(())));
    let extra = json!({ "controlPlane": { "extraContainers": [{ "name": "a", "image": "r.test/team/a" }] } });
    let edited = made("t", 1, &merged(with_image("r.test/teammate/api:1"), extra), &Value::Null);
    let held = effective::tenant(&edited, Some(&rules), admitted.as_ref(), &[]);
    assert_eq!(held.resource.spec.control_plane, before.spec.control_plane);
    assert_eq!(
        held.effect.unwrap().overridden,
        ["spec.controlPlane.extraContainers", "spec.controlPlane.apiServer.image"]
    );
}

#[test]
fn holding_back_brings_back_no_secret_that_the_spec_has_dropped() {
    let rules = policy("p", json!({ "allowed": { "extraContainers": false } }));
    let [secret, shared] = [json!({ "mountPath": "/a", "secret": "s" }), json!({ "mountPath": "/b", "emptyDir": {} })];
    let with = |volumes: &[&Value]| -> TenantCluster {
        made("t", 1, &json!({ "controlPlane": { "extraVolumes": volumes } }), &Value::Null)
    };
    let (before, edited) = (with(&[&secret, &shared]), with(&[&shared]));
    let stored = Admitted::object(&before, None);
    let admitted = Admitted::find(&Home::of(&before), &Inventory([(stored.key, stored.body)].into()));
    for asked in [before, edited] {
        let held = effective::tenant(&asked, Some(&rules), admitted.as_ref(), &[]);
        assert_eq!(held.resource.spec.control_plane, asked.spec.control_plane);
    }
}

#[test]
fn every_field_that_names_an_image_is_judged() {
    fn sources(path: &str, schema: &Value, found: &mut Vec<String>) {
        schema.get("items").inspect(|items| sources(&format!("{path}[]"), items, found));
        found.extend(
            [".image", ".registry", ".repository"]
                .iter()
                .filter(|it| path.ends_with(*it))
                .map(|_| path[1..].to_owned()),
        );
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            sources(&format!("{path}.{name}"), field, found);
        }
    }
    for (crd, judged) in berth_api::crds().iter().zip([&fields::SOURCES_OF_A_TENANT[..], &fields::SOURCES_OF_WORKERS]) {
        let mut found = Vec::new();
        sources("", &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"], &mut found);
        found.sort();
        assert_eq!(found, judged);
    }
}

#[test]
fn an_expiry_counts_from_when_it_first_holds_and_only_an_imposed_one_beats_the_tenants_own() {
    let day = |day: u8| format!("2030-02-{day:02}T00:00:00Z").parse::<jiff::Timestamp>().unwrap();
    let end = |part: &str, own: Option<u8>, spec: Value, status: Value| {
        let mut tenant: TenantCluster = made("t", 1, &spec, &status);
        tenant.annotations_mut().extend(own.map(|it| ("berth.dev/expires-at".to_owned(), day(it).to_string())));
        lifecycle::expiry(&tenant, Some(&policy("p", json!({ part: { "expireAfter": "48h" } }))), day(10)).unwrap().at
    };
    let plain = |part, own| end(part, own, json!({}), Value::Null);
    assert_eq!([plain("defaults", None), plain("defaults", Some(20))], [Some(day(12)), Some(day(20))]);
    assert_eq!([plain("overrides", Some(11)), plain("overrides", Some(20))], [Some(day(11)), Some(day(12))]);
    // It has counted since day 1, by the same span or by a longer one.
    for (known, due) in [(3, 3), (11, 11), (28, 12)] {
        let status = json!({ "expiryCountsFrom": day(1), "expiresAt": day(known) });
        assert_eq!(end("overrides", None, json!({}), status), Some(day(due)));
    }
    let mut of_a_cluster: TenantCluster = made("t", 1, &json!({}), &Value::Null);
    let owner = json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "BerthControlPlane", "name": "t", "uid": "1" });
    of_a_cluster.owner_references_mut().push(serde_json::from_value(owner).unwrap());
    let rules = policy("p", json!({ "defaults": { "expireAfter": "48h" } }));
    assert_eq!(lifecycle::expiry(&of_a_cluster, Some(&rules), day(10)).unwrap().at, None);
    assert_eq!(end("overrides", None, json!({ "deletion": { "protected": true } }), Value::Null), None);
}

#[test]
fn sleep_and_backups_come_from_overrides_then_the_spec_then_defaults() {
    let settings = |idle: &str, bucket: &str, keep: u8| {
        let target = json!({ "url": format!("s3://{bucket}"), "secret": "s" });
        json!({ "sleep": { "afterIdle": idle }, "backup": { "schedule": "0 3 * * *", "keep": keep, "target": target, "encryption": { "disabled": true } } })
    };
    let result = |part: &str, spec: Value| {
        let rules = policy("p", json!({ part: settings("1h", "platform", 3) }));
        let spec = effective::tenant(&made("t", 1, &spec, &Value::Null), Some(&rules), None, &[]).resource.spec;
        let backup = spec.backup.unwrap();
        format!(
            "{} {} {}",
            spec.sleep.after_idle.as_deref().unwrap_or("never"),
            &*backup.target.unwrap().url,
            backup.keep
        )
    };
    assert_eq!(result("defaults", json!({})), "1h s3://platform 3");
    assert_eq!(result("defaults", settings("9h", "own", 30)), "9h s3://own 30");
    assert_eq!(result("overrides", settings("9h", "own", 30)), "1h s3://platform 30");
    assert_eq!(result("overrides", json!({ "endpoint": { "type": "NodePort" } })), "never s3://platform 3");
}

/// If its key does not open the policy's files, the drill fails and says so.
#[test]
fn a_drill_goes_on_under_a_policys_encryption() {
    let backup = |key: &str| {
        let target = json!({ "url": "s3://all", "secret": "s" });
        json!({ "schedule": "0 3 * * *", "target": target, "encryption": { "recipients": [format!("age1{}", key.repeat(58))] } })
    };
    let rules = policy("p", json!({ "overrides": { "backup": backup("p") } }));
    let mut spec = json!({ "backup": backup("q") });
    spec["backup"]["drill"] = json!({ "keySecret": "own" });
    let backup = super::lifecycle::backup(&made("t", 1, &spec, &Value::Null), Some(&rules)).unwrap();
    assert_eq!(
        json!([backup.drill.unwrap().key_secret, backup.encryption]),
        json!(["own", rules.spec.overrides.lifecycle.backup.unwrap().encryption])
    );

    let mut plain = spec["backup"].clone();
    plain["encryption"] = json!({ "disabled": true });
    let rules = policy("p", json!({ "overrides": { "backup": plain } }));
    let backup = super::lifecycle::backup(&made("t", 1, &spec, &Value::Null), Some(&rules)).unwrap();
    assert_eq!(backup.drill.unwrap().key_secret, None);
}

#[test]
fn a_new_tenant_gets_the_default_version_or_the_newest_that_is_allowed() {
    let settings = berth_api::settings::Settings { kubernetes_version: "1.36.1".into(), ..Default::default() };
    for (allowed, expected) in [
        (json!(null), "v1.36.1"),
        (json!(["1.36", "1.37"]), "v1.36.1"),
        (json!(["1.33", "v1.34"]), "v1.34.3"),
        (json!(["1.33", "1.35.9"]), "v1.35.9"),
    ] {
        let rules = policy("p", json!({ "allowed": { "versions": allowed } }));
        assert_eq!(effective::default_version(&settings, Some(&rules)).to_string(), expected);
    }
}
