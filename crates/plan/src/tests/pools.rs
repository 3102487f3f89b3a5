//! Virtual pools: their workers, their Nodes and the tenant's volumes on them.

use std::collections::BTreeMap;

use berth_api::roles::{ERASED_ANNOTATION, UNPREPARED_TAINT, WorkerOrders};
use berth_api::volume::MOST_PER_WORKER;
use berth_api::{WorkerPool, without_empty_fields};
use k8s_openapi::api::apps::v1::StatefulSet;
use serde_json::{Value, json};

use super::api::typed;
use super::fixture::Fixture;
use super::snapshots::manifests;
use crate::objects::{Inventory, Object, merge, merged, text};
use crate::pool::claims::Purpose;
use crate::pool::steps::Seen;
use crate::pool::volume_servers::{PoolPods, VolumeServers};
use crate::pool::volumes::{Answer, SELECTED_NODE, Volumes, Waiting, storage_class};
use crate::pool::{Pool, Workers, health, node};

pub(super) fn resource(name: &str, spec: Value) -> WorkerPool {
    let spec = merged(json!({ "cluster": "demo" }), spec);
    serde_json::from_value(json!({ "metadata": { "namespace": "team", "name": name }, "spec": spec })).unwrap()
}

pub(super) fn objects(resource: &WorkerPool, inventory: &Inventory) -> Vec<Object> {
    objects_under(&[], resource, inventory)
}

fn objects_under(limit_ranges: &[Value], resource: &WorkerPool, inventory: &Inventory) -> Vec<Object> {
    let (mut fixture, pool) = (Fixture::new(&json!({})), Pool::of(resource));
    let address = fixture.plan().unwrap().address;
    let tenant = fixture.tenant();
    let workers = Workers {
        pool: &pool,
        tenant: &tenant,
        address: &address,
        version: tenant.version,
        service_ip: None,
        agent_image: None,
        limit_ranges: &limit_ranges.iter().map(typed).collect::<Vec<_>>(),
    };
    let claims = [Purpose::Images, Purpose::Volumes].map(|purpose| purpose.objects(&pool, 1)).concat();
    [vec![workers.object(1, inventory)], claims].concat()
}

#[test]
fn a_pool_with_every_setting() {
    let containerd = json!({
        "registries": [{ "host": "docker.io", "mirrors": ["https://mirror.test"], "caSecret": "trust" }],
        "credentialSecrets": ["login"],
        "proxy": { "url": "http://proxy.test:3128", "noProxy": [".test"], "credentialSecret": "proxy" },
    });
    let workers = json!({
        "env": [{ "name": "GOGC", "value": "50" }],
        "podResources": { "limits": { "memory": "2Gi" } },
        "pod": { "priorityClassName": "low", "secretMounts": [{ "secret": "extra", "mountPath": "/etc/extra" }] },
        "images": { "registry": "mirror.test/k8s", "pullPolicy": "Always", "pullSecrets": ["pull"] },
        "kubelet": { "extraArgs": ["--max-pods=40"] },
        "containerd": containerd,
        "imageClaim": { "size": "20Gi", "storageClassName": "fast" },
    });
    insta::assert_snapshot!(manifests(&objects(
        &resource("full", json!({ "virtual": workers })),
        &Inventory::default()
    )));
}

/// An end-to-end test gives this snapshot to a real API server.
#[test]
fn confined_pools() {
    let kata = resource("kata", json!({ "virtual": { "runtimeClassName": "kata-qemu" } }));
    let mapped = resource("mapped", json!({ "virtual": { "hostUsers": false, "runtimeClassName": "berth-confined" } }));
    let [kata, mapped] = [kata, mapped].map(|pool| objects(&pool, &Inventory::default()));
    assert!(!manifests(&kata).contains("emptyDir") && !manifests(&mapped).contains("privileged"));
    insta::assert_snapshot!(manifests(kata.iter().chain(&mapped)));
}

/// The resources of a worker's container and of its pod, and how many MiB of disk it is told that it has.
fn allowance(settings: &Value, limit_ranges: &[Value]) -> [Value; 3] {
    let pool = resource("demo", json!({ "virtual": settings }));
    let pod = objects_under(limit_ranges, &pool, &Inventory::default())[0].body["spec"]["template"]["spec"].take();
    let config: Value = serde_json::from_str(text(&pod["containers"][0]["env"][0]["value"])).unwrap();
    [&pod["containers"][0]["resources"], &pod["resources"], &config["diskMebibytes"]].map(Value::clone)
}

#[test]
fn a_worker_has_limits_whatever_else_is_set() {
    let amounts = |memory: &str, disk: &str| json!({ "memory": memory, "ephemeral-storage": disk });
    let [container, _, disk] = allowance(&json!({}), &[]);
    assert_eq!((&container["limits"], disk), (&amounts("4Gi", "20Gi"), json!(20 * 1024)));

    let [container, ..] = allowance(&json!({ "resources": { "limits": { "cpu": "2" } } }), &[]);
    assert_eq!((&container["requests"], &container["limits"]["memory"]), (&amounts("256Mi", "1Gi"), &json!("4Gi")));

    let [container, _, disk] = allowance(&json!({ "resources": { "requests": amounts("8Gi", "50Gi") } }), &[]);
    assert_eq!((&container["limits"], disk), (&amounts("8Gi", "50Gi"), json!(50 * 1024)));

    let own = json!({ "limits": amounts("1Gi", "2Gi") });
    assert_eq!(allowance(&json!({ "resources": own }), &[]), [own, Value::Null, json!(2048)]);

    let [container, pod, _] = allowance(&json!({ "podResources": { "requests": { "memory": "64Mi" } } }), &[]);
    assert_eq!(pod, json!({ "requests": { "memory": "64Mi" }, "limits": { "memory": "4Gi" } }));
    assert_eq!(container["limits"], json!({ "ephemeral-storage": "20Gi" }));
}

#[test]
fn a_larger_worker_may_have_more_processes() {
    let processes = |memory: &str| {
        let pool = resource("demo", json!({ "virtual": { "resources": { "limits": { "memory": memory } } } }));
        crate::pool::resources::Resources::of(&pool.spec.r#virtual, &[]).max_processes
    };
    assert_eq!(["1Gi", "64Gi"].map(processes), [4096, 65536]);
}

#[test]
fn the_defaults_of_the_namespace_come_before_berths() {
    let limits = json!([{ "type": "Container", "default": { "memory": "2Gi", "ephemeral-storage": "5Gi" } }]);
    let [container, _, disk] = allowance(&json!({}), &[json!({ "spec": { "limits": limits } })]);
    assert_eq!((&container["limits"], disk), (&Value::Null, json!(5 * 1024)));
}

#[test]
fn a_worker_that_does_not_join_is_named_with_what_it_lacks() {
    let resource = resource("demo", json!({}));
    let message = |nodes: &[Value]| {
        let pod =
            json!({ "metadata": { "name": "demo-worker-0" }, "status": { "phase": "Running", "podIP": "10.0.0.1" } });
        let nodes = &nodes.iter().map(typed).collect::<Vec<_>>();
        let seen = Seen { stateful_set: None, pods: &[typed(&pod)], nodes, evictable: &BTreeMap::new() };
        seen.why_not_ready(&Pool::of(&resource), 0)
    };
    assert_eq!(message(&[]), "demo-worker-0 has not registered its Node");
    let not_ready = |why: &str| {
        let ready = json!({ "type": "Ready", "status": "False", "message": why });
        let status = json!({ "addresses": [{ "address": "10.0.0.1" }], "conditions": [ready] });
        message(&[json!({ "metadata": { "name": "demo-worker-0" }, "status": status })])
    };
    let starting = "[Network plugin returns error: cni plugin not initialized, CSINode is not yet initialized]";
    assert_eq!(not_ready(starting), "demo-worker-0 is setting up its kubelet and its pod network");
    let broken = "[container runtime is down, CSINode is not yet initialized]";
    assert_eq!(not_ready(broken), format!("demo-worker-0 is not a ready Node: {broken}"));
}

#[test]
fn a_larger_size_changes_only_the_claims() {
    let first = objects(&resource("demo", json!({})), &Inventory::default());
    let inventory = Inventory([(first[0].key.clone(), first[0].body.clone())].into());
    let grown = objects(&resource("demo", json!({ "virtual": { "volumes": { "size": "20Gi" } } })), &inventory);
    assert_eq!(grown[0].body, first[0].body);
    assert_eq!(grown[1].body["spec"]["resources"]["requests"]["storage"], "20Gi");
}

#[test]
fn a_setting_that_the_api_server_drops_is_reported() {
    let resource = resource("demo", json!({ "virtual": { "podResources": { "limits": { "cpu": "1" } } } }));
    let mut stored = objects(&resource, &Inventory::default()).remove(0).body;
    assert_eq!(health::settings_kept(&Pool::of(&resource), &typed::<StatefulSet>(&stored).into()), Ok(()));
    stored["spec"]["template"]["spec"]["resources"].take();
    assert!(
        health::settings_kept(&Pool::of(&resource), &typed::<StatefulSet>(&stored).into())
            .unwrap_err()
            .message
            .contains("PodLevelResources")
    );
}

#[test]
fn a_node_is_changed_once_and_keeps_what_others_set() {
    let theirs = json!({ "key": "theirs", "effect": "NoExecute", "timeAdded": "2030-01-01T00:00:00Z" });
    let mut found = json!({ "spec": { "taints": [{ "key": UNPREPARED_TAINT, "effect": "NoSchedule" }, theirs] } });
    let taint = |value: &str| json!({ "key": "ours", "value": value, "effect": "NoSchedule" });
    for (settings, label, taints) in [
        (json!({ "labels": { "a": "1" }, "taints": [taint("1")] }), json!("1"), json!([theirs, taint("1")])),
        (json!({ "labels": { "a": "2" }, "taints": [taint("2")] }), json!("2"), json!([theirs, taint("2")])),
        (json!({}), Value::Null, json!([theirs])),
    ] {
        let resource = resource("demo", json!({ "node": settings }));
        let patch = |found: &Value| {
            node::preparation(
                &Pool::of(&resource),
                &typed(&without_empty_fields(found.clone())),
                &WorkerOrders::default(),
            )
        };
        let change = patch(&found).unwrap();
        merge(&mut found, change);
        assert_eq!((&found["metadata"]["labels"]["a"], &found["spec"]["taints"]), (&label, &taints));
        assert_eq!(patch(&found), None);
    }
}

fn claim(number: usize, worker: i32) -> Value {
    let annotations = json!({ SELECTED_NODE: format!("demo-worker-{worker}") });
    json!({ "metadata": { "namespace": "app", "name": "data", "uid": format!("{number:036}"), "annotations": annotations } })
}

fn volume(pool: &Pool, number: usize, worker: i32) -> Value {
    let Answer::Make(volume) = Volumes::default().answer(pool, &typed(&claim(number, worker)), None, i32::MAX) else {
        panic!()
    };
    volume.body
}

#[test]
fn volumes_hold_workers_that_exist_and_call_for_no_more() {
    let (keeps, deletes) =
        (resource("demo", json!({})), resource("demo", json!({ "virtual": { "volumes": { "onRemoval": "Delete" } } })));
    let (pool, mut volumes) = (Pool::of(&keeps), Volumes::default());
    volumes.add(&pool, &typed(&volume(&pool, 1, 1)));
    volumes.add(&pool, &typed(&merged(volume(&pool, 2, 2), json!({ "status": { "phase": "Released" } }))));
    volumes.add(&pool, &typed(&volume(&pool, 3, 900)));
    assert_eq!(volumes.last_holder(&pool, 0, 4), Some(1));
    assert_eq!(volumes.last_holder(&pool, 2, 4), None);
    assert_eq!(volumes.last_holder(&Pool::of(&deletes), 0, 4), None);
}

#[test]
fn only_a_released_volume_that_is_to_be_deleted_is_erased() {
    let resource = resource("demo", json!({}));
    let (pool, mut volumes) = (Pool::of(&resource), Volumes::default());
    for (number, (phase, policy)) in
        [("Bound", "Delete"), ("Released", "Retain"), ("Released", "Delete")].iter().enumerate()
    {
        let state = json!({ "spec": { "persistentVolumeReclaimPolicy": policy }, "status": { "phase": phase } });
        volumes.add(&pool, &typed(&merged(volume(&pool, number, 0), state)));
    }
    let WorkerOrders { make, erase, .. } = volumes.orders(0, true);
    assert_eq!((make.len(), &erase[..]), (2, &[format!("pvc-{:036}", 2)][..]));
    assert_eq!(volumes.erased(0, &typed(&json!({}))).count(), 0);
    let node = json!({ "metadata": { "annotations": { ERASED_ANNOTATION: format!("{},{}", make[0], erase[0]) } } });
    assert_eq!(volumes.erased(0, &typed(&node)).map(|it| &it.name).collect::<Vec<_>>(), [&erase[0]]);
}

#[test]
fn volumes_go_only_to_a_pool_that_keeps_them_and_welcomes_their_pods() {
    let from = resource("demo", json!({ "node": { "labels": { "team": "a" } } }));
    let takes = |spec: Value| {
        let pool = resource("other", merged(json!({ "replicas": 1, "node": { "labels": { "team": "a" } } }), spec));
        let servers =
            VolumeServers(vec![PoolPods { pool, stateful_set: None, pods: Vec::new(), move_jobs: Vec::new() }]);
        servers.destinations(&from).count() == 1
    };
    assert!(takes(json!({ "node": { "labels": { "more": "b" } } })));
    assert!(!takes(json!({ "node": { "labels": { "team": "b" } } })));
    assert!(!takes(json!({ "node": { "taints": [{ "key": "gpu", "effect": "NoSchedule" }] } })));
    assert!(!takes(json!({ "virtual": { "volumes": { "onRemoval": "Delete" } } })));
}

#[test]
fn a_volume_grows_only_for_its_own_claim() {
    let resource = resource("demo", json!({}));
    let (pool, mut volumes, name) = (Pool::of(&resource), Volumes::default(), format!("pvc-{:036}", 1));
    volumes.add(&pool, &typed(&merged(volume(&pool, 1, 0), json!({ "spec": { "capacity": { "storage": "1Gi" } } }))));
    assert_eq!(volumes.orders(0, true).mebibytes, [(name.clone(), 1024)].into());
    let grows = |namespace: &str, size: &str| {
        let spec = json!({ "volumeName": name, "resources": { "requests": { "storage": size } } });
        let state = json!({ "metadata": { "namespace": namespace }, "spec": spec, "status": { "capacity": { "storage": "1Gi" } } });
        volumes.growth(&typed(&merged(claim(1, 0), state))).is_some()
    };
    assert_eq!([grows("app", "2Gi"), grows("app", "1024Mi"), grows("other", "2Gi")], [true, false, false]);
}

#[test]
fn a_claim_that_a_worker_cannot_take_is_turned_away() {
    let resource = resource("demo", json!({}));
    let (pool, mut volumes) = (Pool::of(&resource), Volumes::default());
    (0..MOST_PER_WORKER).for_each(|number| volumes.add(&pool, &typed(&volume(&pool, number, 0))));
    let answer = |claim: Value| volumes.answer(&pool, &typed(&claim), None, 2);
    assert!(matches!(answer(claim(0, 0)), Answer::Wait));
    assert!(matches!(answer(claim(999, 0)), Answer::ChooseAgain));
    assert!(matches!(answer(claim(999, 2)), Answer::ChooseAgain));
    assert!(matches!(answer(merged(claim(999, 1), json!({ "spec": { "volumeMode": "Block" } }))), Answer::Refuse(_)));
}

#[test]
fn claims_that_are_refused_hold_up_no_other() {
    let resource = resource("demo", json!({}));
    let mut waiting = Waiting::default();
    for number in 0..=500 {
        let change = json!({
            "metadata": { "annotations": { "volume.kubernetes.io/storage-provisioner": "berth.dev/worker" } },
            "spec": { "volumeMode": if number < 500 { "Block" } else { "Filesystem" } },
        });
        waiting.add(&Pool::of(&resource), &Volumes::default(), typed(&merged(claim(number, 0), change)));
    }
    assert_eq!(json!(waiting.claims().next())["spec"]["volumeMode"], "Filesystem");
}

#[test]
fn the_storage_class_is_the_default_unless_another_is() {
    let first = storage_class(&[]).unwrap().body;
    assert!(storage_class(&[typed(&first)]).is_none());
    let beside =
        storage_class(&[typed(&merged(first.clone(), json!({ "metadata": { "name": "own" } })))]).unwrap().body;
    let is_default =
        |class: &Value| class["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"] == "true";
    assert!(is_default(&first) && !is_default(&beside));
}
