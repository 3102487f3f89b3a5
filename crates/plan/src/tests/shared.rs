//! What the operator makes for shared workers.

use serde_json::json;

use super::api::typed;
use super::fixture::Fixture;
use super::pools;
use super::snapshots::manifests;
use crate::objects::{Inventory, kind};
use crate::pool::Pool;
use crate::shared::namespace::Workloads;
use crate::shared::{node, rival};
use crate::tenant::{Home, Management};

#[test]
fn the_namespace_and_a_node_of_two_workers_with_a_gpu() {
    let resource = pools::resource("demo", json!({ "replicas": 2, "shared": { "capacity": { "nvidia.com/gpu": 1 } } }));
    let (pool, workers) = (&Pool::of(&resource), resource.spec.shared.as_ref().unwrap());
    let (home, management) = (&Home::named("team", "demo"), &Management::default());
    let quotas = &[typed(&json!({ "metadata": { "name": "team" }, "spec": { "hard": { "pods": "50" } } }))];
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
        carries_volumes: false,
    };
    let objects =
        [vec![workloads.namespace()], workloads.limits(), workloads.permissions(), vec![node(pool, workers, 0)]];
    insta::assert_snapshot!(manifests(&objects.concat()));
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
