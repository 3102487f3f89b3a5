//! What real clusters and machines have, and the sandbox has not.

use berth_api::host::Inventory as HostInventory;
use berth_api::roles::INOTIFY_ANNOTATION;
use berth_api::settings::Settings;
use berth_api::tenant::Exposure;
use serde_json::{Value, json};

use super::api::typed;
use super::fixture::Fixture;
use super::pools;
use crate::cluster_api::control_plane::{default_exposure, exposed};
use crate::inside::SYSTEM;
use crate::objects::{Inventory, Key, kind};
use crate::pool::{Pool, Workers, health};
use crate::{host, load_balancers};

#[test]
fn a_tenant_keeps_the_port_of_its_local_api_and_agents_serve_both() {
    let (slice, agents) =
        (Key::new(kind::ENDPOINT_SLICE, "default", "kubernetes"), Key::new(kind::DAEMON_SET, SYSTEM, "berth-agent"));
    for (found, expected) in [(None, 6443), (Some(7443), 7443), (Some(6443), 6443), (Some(22), 6443)] {
        let found = found.map(|port| (slice.clone(), json!({ "ports": [{ "port": port }] })));
        let objects = Fixture::new(&json!({})).addons(&Inventory(found.into_iter().collect()), |_| {});
        let body = |key: &Key| &objects.iter().find(|object| object.key == *key).unwrap().body;
        assert_eq!(body(&slice)["ports"][0]["port"], expected);
        assert!(["6443", "7443"].iter().all(|port| body(&agents).to_string().contains(port)));
    }
}

#[test]
fn workers_reach_a_balancer_with_a_host_name_by_its_service() {
    let mut fixture = Fixture::new(&json!({}));
    let (mut address, resource) = (fixture.plan().unwrap().address, pools::resource("demo", json!({})));
    let tenant = &fixture.tenant();
    let by_name = json!([{ "ip": "10.96.0.9", "hostnames": ["internal.elb.test"] }]);
    for (host, expected) in [("internal.elb.test", by_name), ("10.1.2.3", Value::Null)] {
        [address.nodes, address.tunnel] = [6443, 8132].map(|port| format!("{host}:{port}").parse().unwrap());
        address.route = None;
        let workers = Workers {
            pool: &Pool::of(&resource),
            tenant,
            address: &address,
            version: tenant.version,
            service_ip: Some("10.96.0.9"),
            agent_image: None,
            limit_ranges: &[],
        };
        assert_eq!(workers.object(1, &Inventory::default()).body["spec"]["template"]["spec"]["hostAliases"], expected);
    }
}

#[test]
fn stored_defaults_give_way_to_todays_and_choices_stay() {
    let tags = |stored| Settings::from_stored(stored).map(|it| [it.etcd_version, it.core_dns_version]).unwrap();
    let (mut stored, old) = (json!(Settings::default()), ["3.6.5-0", "v1.12.1"]);
    for (field, tag) in ["etcdVersion", "coreDnsVersion"].into_iter().zip(old) {
        stored[field] = tag.into();
    }
    assert_eq!(tags(stored.clone()), old);
    stored.as_object_mut().unwrap().remove("kubernetesVersion");
    assert_eq!(tags(stored.clone()), ["", ""]);
    stored["etcdVersion"] = "3.6.9-0".into();
    assert_eq!(tags(stored), ["3.6.9-0", ""]);
}

#[test]
fn a_balancer_that_proxies_is_not_bypassed() {
    let entries = json!([{ "ip": "192.0.2.1", "ipMode": "Proxy" }, { "ip": "192.0.2.2", "ipMode": "VIP" }]);
    let copied = load_balancers::ingress(&typed(&json!({ "status": { "loadBalancer": { "ingress": entries } } })));
    assert_eq!(copied, [entries[0].clone(), json!({ "ip": "192.0.2.2" })]);
}

#[test]
fn too_few_inotify_instances_are_reported_with_the_management_node() {
    let pods = [typed(&json!({ "metadata": { "name": "w" }, "spec": { "nodeName": "ubuntu", "containers": [] } }))];
    let reported = |limit: &str| {
        let node = typed(&json!({ "metadata": { "name": "w", "annotations": { INOTIFY_ANNOTATION: limit } } }));
        health::low_limit(&[node], &pods).map(|cause| cause.message)
    };
    assert!(reported("128").unwrap().contains("is 128 on management node ubuntu"));
    assert_eq!([reported("512"), reported("")], [None, None]);
}

#[test]
fn a_host_on_cgroup_v1_serves_new_minors_only_with_a_setting() {
    let (plain, allowing) = (json!({}), json!({ "kubelet": { "config": { "failCgroupV1": false } } }));
    for (version, spec, allows_cgroup_v1, is_refused) in [
        ("1.34.3", &plain, false, false),
        ("1.35.4", &plain, false, true),
        ("1.35.4", &plain, true, false),
        ("1.35.4", &allowing, false, false),
    ] {
        let inventory = HostInventory { has_cgroup_v1: true, allows_cgroup_v1, ..HostInventory::default() };
        let obstacle = host::health::obstacle(&inventory, &typed(spec), version.parse().unwrap());
        assert_eq!(obstacle.is_some(), is_refused, "{version} {spec} {allows_cgroup_v1}");
    }
}

#[test]
fn a_hosts_cgroup_driver_must_be_the_tenants() {
    let inventory = HostInventory { has_other_cgroup_driver: true, ..HostInventory::default() };
    let obstacle = |spec| host::health::obstacle(&inventory, &typed(&spec), "1.34.3".parse().unwrap());
    assert!(obstacle(json!({})).unwrap().contains("SystemdCgroup"));
    assert_eq!(obstacle(json!({ "kubelet": { "config": { "cgroupDriver": "cgroupfs" } } })), None);
}

#[test]
fn a_new_cluster_of_cluster_api_gets_an_address_that_needs_no_dns() {
    let mut settings = Settings::default();
    let only_gateway =
        typed(&json!({ "metadata": {}, "spec": { "namespaceSelector": {}, "allowed": { "exposures": ["Gateway"] } } }));
    assert_eq!(default_exposure(&settings, None), Exposure::LoadBalancer);
    assert_eq!(default_exposure(&settings, Some(&only_gateway)), Exposure::Gateway);
    settings.gateway.domain = Some("k8s.test".into());
    assert_eq!(default_exposure(&settings, None), Exposure::Gateway);

    let with = |kind: &str| json!({ "endpoint": { "type": kind } });
    let chosen = |spec, found: Option<Value>| {
        exposed(spec, Exposure::LoadBalancer, found.map(|it| json!({ "spec": it })).as_ref())
    };
    assert_eq!(chosen(json!({}), None), with("LoadBalancer"));
    assert_eq!(chosen(with("Gateway"), None), with("Gateway"));
    assert_eq!(chosen(json!({}), Some(json!({}))), json!({}));
    assert_eq!(chosen(json!({}), Some(with("NodePort"))), with("NodePort"));
}
