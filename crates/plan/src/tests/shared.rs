//! What the operator makes for shared workers.

use berth_api::names::SET_LABEL;
use serde_json::{Value, json};

use super::api::typed;
use super::fixture::Fixture;
use super::pools;
use super::snapshots::manifests;
use crate::objects::{Inventory, kind, merged};
use crate::pool::Pool;
use crate::shared::namespace::Workloads;
use crate::shared::{node, quota, rival};
use crate::tenant::{Home, Management};

#[test]
fn the_namespace_and_a_node_of_two_workers_with_a_gpu() {
    let resource = pools::resource("demo", json!({ "replicas": 2, "shared": { "capacity": { "nvidia.com/gpu": 1 } } }));
    let (pool, workers) = (&Pool::of(&resource), resource.spec.shared.as_ref().unwrap());
    let (home, management) = (&Home::named("team", "demo"), &Management::default());
    let quotas =
        &[typed(&json!({ "metadata": { "name": "team", "namespace": "team" }, "spec": { "hard": { "pods": "50" } } }))];
    let limits =
        json!([{ "type": "Container", "default": { "memory": "1Gi" }, "defaultRequest": { "memory": "1Mi" } }]);
    let limit_ranges = &[typed(&json!({ "metadata": { "name": "team" }, "spec": { "limits": limits } }))];
    let workloads = Workloads {
        pool,
        workers,
        home,
        policy: None,
        quotas,
        limit_ranges,
        management,
        runs_pods: true,
        runs_syncer: true,
        carries_volumes: false,
    };
    let objects =
        [vec![workloads.namespace()], workloads.limits(), workloads.permissions(), vec![node(pool, workers, 0)]];
    insta::assert_snapshot!(manifests(&objects.concat()));

    // Kubernetes then deletes whatever pods a stopped syncer has left.
    let stopped = Workloads { runs_pods: false, runs_syncer: false, ..workloads }.permissions();
    let owners: Vec<_> = stopped.iter().filter(|it| it.key.kind == kind::CONFIG_MAP).map(|it| &it.key.name).collect();
    assert_eq!(owners, ["berth-objects"]);
}

#[test]
fn no_addon_needs_a_node_of_its_own() {
    let objects = Fixture::new(&json!({})).addons(&Inventory::default(), |inside| inside.is_shared = true);
    let workloads: Vec<_> =
        objects.iter().filter(|it| it.body["spec"]["template"].is_object()).map(|it| it.key.to_string()).collect();
    assert_eq!(workloads, ["Deployment kube-system/coredns"]);
    assert!(objects.iter().filter(|it| it.key.kind == kind::SERVICE).all(|it| it.body["spec"]["clusterIP"].is_null()));
}

#[test]
fn of_two_pools_that_came_at_once_one_runs_and_stays_the_one() {
    let mut all = ["a", "b"].map(|name| pools::resource(name, json!({ "shared": {} })));
    let refused = |all: &[_; 2]| all.each_ref().map(|pool| rival(pool, all).is_some());
    assert_eq!(refused(&all), [false, true]);
    all[1].status.get_or_insert_default().workload_namespace = Some("berth-team-demo".into());
    assert_eq!(refused(&all), [true, false]);
}

#[test]
fn shared_workers_get_what_their_namespace_and_its_other_tenants_leave_of_a_quota() {
    let hard = json!({ "pods": "10", "requests.memory": "2Gi", "services.loadbalancers": "1", "resourcequotas": "1" });
    let original = typed(&json!({ "metadata": { "name": "q", "namespace": "team" }, "spec": { "hard": hard } }));
    let (_, copy) = quota::copy(&original);
    let using = |body: &Value, namespace: &str, (pods, memory): (&str, &str)| {
        let used = json!({ "metadata": { "name": "q", "namespace": namespace }, "status": { "used": { "pods": pods, "requests.memory": memory } } });
        typed(&merged(body.clone(), used))
    };
    let quotas = [
        using(&json!(original), "team", ("4", "1Gi")),
        using(&copy, "berth-a", ("7", "256Mi")),
        using(&copy, "berth-b", ("1", "0")),
        using(&copy, "stranger", ("9", "9Gi")),
    ];
    let namespace = |name: &str| {
        let labels = name.starts_with("berth-").then(|| json!({ SET_LABEL: "workloads.x" }));
        Some(typed(&json!({ "metadata": { "name": name, "labels": labels } })))
    };
    let remainders = quota::remainders(&quotas.each_ref(), namespace);
    let left: Vec<_> =
        remainders.iter().map(|it| (it.key.namespace.as_deref().unwrap(), it.body["spec"]["hard"].clone())).collect();
    let hard = |pods, memory| json!({ "pods": pods, "requests.memory": memory, "services.loadbalancers": "1" });
    assert_eq!(left, [("berth-a", hard("5", "1Gi")), ("berth-b", hard("0", "768Mi"))]);
    assert!(quota::remainders(&[&quotas[0], &quotas[3]], namespace).is_empty());
}
