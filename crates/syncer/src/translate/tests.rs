use std::net::{IpAddr, Ipv4Addr};

use berth_api::shared::Level;
use berth_plan::objects::{items, merged, text};
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::fuzzing::{config, feed, samples, translate_pod};
use super::*;

fn pod_with(pointer: &str, change: Value) -> Value {
    let [mut pod, _] = samples();
    berth_plan::objects::merge(pod.pointer_mut(pointer).unwrap(), change);
    pod
}

#[test]
fn a_pod_with_much_in_it() {
    let translated = translate_pod(&samples()[0], &config()).unwrap();
    insta::assert_snapshot!(format!("{:#}", json!([translated.body, translated.files])));
}

/// Each with the place in the sample where it is refused.
fn ways_out() -> Vec<(&'static str, &'static str, Value)> {
    let (container, context) = ("/spec/containers/0", "/spec/containers/0/securityContext");
    vec![
        ("/spec", "hostNetwork", true.into()),
        ("/spec", "hostPID", true.into()),
        ("/spec", "hostIPC", true.into()),
        ("/spec", "runtimeClassName", "other".into()),
        ("/spec", "resourceClaims", json!([{ "name": "a" }])),
        ("/spec", "fromALaterVersion", json!({})),
        ("/spec/securityContext", "sysctls", json!([{ "name": "kernel.msgmax", "value": "1" }])),
        ("/spec/securityContext", "seccompProfile", json!({ "type": "Unconfined" })),
        ("/spec/volumes/0", "hostPath", json!({ "path": "/" })),
        ("/spec/volumes/0", "csi", json!({ "driver": "a" })),
        ("/spec/volumes/0", "nfs", json!({ "server": "a" })),
        (container, "volumeDevices", json!([{ "name": "data" }])),
        ("/spec/containers/0/ports/0", "hostPort", 80.into()),
        ("/spec/containers/0/readinessProbe/httpGet", "host", "192.0.2.1".into()),
        ("/spec/containers/0/lifecycle/preStop/tcpSocket", "host", "192.0.2.1".into()),
        ("/spec/containers/0/volumeMounts/0", "mountPropagation", "Bidirectional".into()),
        (context, "privileged", true.into()),
        (context, "procMount", "Unmasked".into()),
        (context, "appArmorProfile", json!({ "type": "Unconfined" })),
        (context, "seLinuxOptions", json!({ "type": "spc_t" })),
        (context, "capabilities", json!({ "add": ["SYS_ADMIN"] })),
        (context, "capabilities", json!({ "add": ["NET_RAW"] })),
    ]
}

#[test]
fn each_way_out_is_refused_by_its_name() {
    for (pointer, field, value) in ways_out() {
        let refusal = translate_pod(&pod_with(pointer, json!({ field: value })), &config()).err().unwrap();
        let path = format!("{pointer}/{field}").replace("/0", "[0]").replace('/', ".");
        assert!(refusal.field.starts_with(&path[1..]), "{refusal} for {path}");
    }
    let check = |kind: &str, spec: Value| {
        allowed::check(&json!({ "kind": kind, "spec": spec }), &config().workers).unwrap_err().field
    };
    assert_eq!(check("Service", json!({ "externalIPs": ["192.0.2.1"] })), "spec.externalIPs");
    assert_eq!(check("Service", json!({ "loadBalancerIP": "192.0.2.1" })), "spec.loadBalancerIP");
    assert_eq!(check("PersistentVolume", json!({ "hostPath": { "path": "/" } })), "spec.hostPath");
    assert_eq!(check("PersistentVolumeClaim", json!({ "dataSource": { "name": "a" } })), "spec.dataSource");
    assert_eq!(
        check("DaemonSet", json!({ "template": { "spec": { "hostPID": true } } })),
        "spec.template.spec.hostPID"
    );
    let foreign = pod_with("/spec/volumes/0/persistentVolumeClaim", json!({ "claimName": "of-a-driver" }));
    assert_eq!(translate_pod(&foreign, &config()).err().unwrap().field, "spec.volumes[0]");
}

#[test]
fn restricted_workers_name_what_a_container_lacks() {
    let mut config = config();
    config.workers.pod_security = Level::Restricted;
    let fit = json!({ "allowPrivilegeEscalation": false, "runAsNonRoot": true, "capabilities": { "drop": ["ALL"], "add": [] } });
    let refused = |change: Value| {
        let refusal =
            translate_pod(&pod_with("/spec/containers/0/securityContext", merged(fit.clone(), change)), &config).err();
        refusal.map(|it| it.field.replace("spec.containers[0].securityContext.", ""))
    };
    assert_eq!(refused(json!({})), None);
    for (field, value) in
        [("allowPrivilegeEscalation", Value::Null), ("runAsNonRoot", false.into()), ("runAsUser", 0.into())]
    {
        assert_eq!(refused(json!({ field: value })).unwrap(), field);
    }
    assert_eq!(refused(json!({ "capabilities": { "add": ["CHOWN"] } })).unwrap(), "capabilities.add");
}

#[test]
fn a_copy_of_a_secret_never_asks_the_management_cluster_for_a_token() {
    let source = json!({ "type": "kubernetes.io/service-account-token", "metadata": { "annotations": { "a": "b" } }, "data": {} });
    assert_eq!(berth_api::without_empty_fields(files::copy(&source)), json!({ "type": "Opaque", "data": {} }));
}

#[test]
fn only_endpoints_that_are_own_pods_are_kept() {
    let slice = json!({ "endpoints": [{ "addresses": ["10.0.0.1", "10.0.0.2"] }, { "addresses": ["10.0.0.2"] }] });
    let is_own = |address: IpAddr| address == Ipv4Addr::new(10, 0, 0, 1);
    assert_eq!(
        service::slice(&slice, is_own).unwrap()["endpoints"],
        json!([{ "addresses": ["10.0.0.1"], "conditions": null }])
    );
    assert!(service::check_endpoints(&slice, is_own).unwrap_err().why.contains("10.0.0.2"));
}

#[test]
fn a_service_between_two_addresses_loses_nothing() {
    let [_, asked] = samples();
    assert_eq!(service::as_written(asked.clone()), (asked.clone(), false));
    let (found, is_between) = service::as_written(service::without_address(asked.clone()));
    let moved = service::with_address(found, "10.96.0.3", &config());
    assert!(is_between && !service::as_written(moved.clone()).1);
    assert_eq!(moved["spec"], merged(asked["spec"].clone(), service::address_fields("10.96.0.3", &config())));
}

#[test]
fn a_pod_that_the_management_cluster_stops_has_not_succeeded() {
    let conditions = json!([{ "type": "Ready", "status": "True" }]);
    let pod = merged(
        pod_with("/spec", json!({ "restartPolicy": "Never" })),
        json!({ "status": { "phase": "Running", "conditions": conditions } }),
    );
    let ended = json!({ "metadata": {}, "status": { "phase": "Succeeded", "conditions": conditions } });
    assert_eq!(status::of(&pod, &ended, "", "now")["phase"], "Succeeded");
    let evicted = status::of(&pod, &merged(ended, json!({ "metadata": { "deletionTimestamp": "now" } })), "", "now");
    assert_eq!([&evicted["phase"], &evicted["conditions"][0]["status"]], ["Running", "False"]);
    assert_eq!(status::lost(&pod, "now")["phase"], "Failed");
}

#[test]
fn a_budget_always_lets_one_pod_go() {
    let least = |desired: u8, expected: u8| {
        let budget =
            json!({ "spec": { "selector": {} }, "status": { "desiredHealthy": desired, "expectedPods": expected } });
        disruption_budget(&budget).map(|it| it["spec"]["minAvailable"].clone())
    };
    assert_eq!([least(2, 5), least(3, 3), least(1, 1)], [Some(2.into()), Some(2.into()), None]);
}

#[test]
fn the_hosts_file_has_the_whole_name_first() {
    let file = dns::hosts_file("127.0.0.1\tlocalhost\n10.0.0.5\tdb-0\n", "db-0.db.shop.svc.cluster.local");
    assert_eq!(file, "127.0.0.1\tlocalhost\n10.0.0.5\tdb-0.db.shop.svc.cluster.local\tdb-0\n");
}

fn pointers(value: &Value, path: &str, all: &mut Vec<String>) {
    all.push(path.into());
    items(value).iter().enumerate().for_each(|(index, item)| pointers(item, &format!("{path}/{index}"), all));
    fields(value)
        .filter(|(name, _)| !name.contains('/'))
        .for_each(|(name, it)| pointers(it, &format!("{path}/{name}"), all));
}

fn blocks_rule() -> impl Strategy<Value = Value> {
    let range =
        (0..16_u8, 28..=32_u8).prop_map(|(last, length)| IpNet::new([10, 0, 0, last].into(), length).unwrap().trunc());
    let block = (range.clone(), prop::option::of(range)).prop_map(|(cidr, except)| {
        json!({ "ipBlock": { "cidr": cidr, "except": Vec::from_iter(except.filter(|it| cidr.contains(it) && *it != cidr)) } })
    });
    let port = (1..6_u16, 0..3_u16)
        .prop_map(|(port, more)| json!({ "protocol": "TCP", "port": port, "endPort": port + more }));
    (prop::collection::vec(block, 0..3), prop::collection::vec(port, 0..3))
        .prop_map(|(to, ports)| json!({ "to": to, "ports": ports }))
}

fn lets_through(policy: &Value, address: IpAddr, port: u64) -> bool {
    let has = |range: &Value| text(range).parse::<IpNet>().unwrap().contains(&address);
    let is_peer = |peer: &Value| has(&peer["ipBlock"]["cidr"]) && !items(&peer["ipBlock"]["except"]).iter().any(has);
    let is_port =
        |it: &Value| (it["port"].as_u64()..=it["endPort"].as_u64().or(it["port"].as_u64())).contains(&Some(port));
    let any = |list: &Value, test: &dyn Fn(&Value) -> bool| items(list).is_empty() || items(list).iter().any(test);
    items(&policy["spec"]["egress"]).iter().any(|rule| any(&rule["to"], &is_peer) && any(&rule["ports"], &is_port))
}

#[test]
fn a_peer_that_selects_no_namespace_opens_nothing() {
    let rule = json!({ "from": [{ "namespaceSelector": { "matchLabels": { "team": "none" } } }] });
    let open = json!({ "spec": { "ingress": [{}] } });
    let policy = network_policy::translate(
        &json!({ "spec": { "ingress": [rule] } }),
        &[open.clone(), open],
        &samples(),
        config().api,
    );
    assert_eq!(policy["spec"]["ingress"], json!([]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..ProptestConfig::default() })]

    #[test]
    fn whatever_is_put_wherever_is_refused_or_harmless(sample in 0..2_usize, edits in prop::collection::vec((any::<Index>(), select(ways_out())), 1..4)) {
        let mut asked = samples()[sample].clone();
        for (place, (_, field, value)) in edits {
            let mut all = Vec::new();
            pointers(&asked, "", &mut all);
            match asked.pointer_mut(place.get::<String>(&all)).unwrap() {
                Value::Object(fields) => drop(fields.insert(field.into(), value)),
                other => *other = value,
            }
        }
        feed(asked.to_string().as_bytes());
    }

    #[test]
    fn a_policy_allows_just_what_the_platform_allows_too(rules in prop::array::uniform2(prop::collection::vec(blocks_rule(), 0..3))) {
        let [asked, open] = rules.map(|rules| json!({ "spec": { "egress": rules } }));
        let translated = network_policy::translate(&asked, &[Value::Null, open.clone()], &[], config().api);
        for (address, port) in (0..17).flat_map(|last| (1..9).map(move |port| (IpAddr::from([10, 0, 0, last]), port))) {
            let [by_tenant, by_platform, by_both] = [&asked, &open, &translated].map(|it| lets_through(it, address, port.into()));
            prop_assert_eq!(by_both, by_tenant && by_platform);
            prop_assert_eq!(network_policy::is_open(&open, address, port), by_platform);
        }
    }
}

#[test]
fn a_running_pod_changes_only_as_the_tenants_does() {
    let [asked, _] = samples();
    let changed = |running: &Value, asked: &Value| {
        let (mut changed, wanted) = (running.clone(), translate_pod(asked, &config()).unwrap().body);
        for (_, change) in changes::ALL {
            change(&mut changed, &wanted);
        }
        changed["spec"].take()
    };
    let debugged = merged(asked.clone(), json!({ "spec": { "ephemeralContainers": [{ "name": "old" }] } }));
    let mut running = translate_pod(&debugged, &config()).unwrap().body;
    changes::leave_out_ephemeral_containers(&mut running);
    running["spec"]["containers"][0]["image"] = "mirror.test/app:1".into();
    assert_eq!(changed(&running, &debugged), running["spec"]);

    let mut edited =
        merged(asked, json!({ "spec": { "ephemeralContainers": [{ "name": "old" }, { "name": "new" }] } }));
    edited["spec"]["containers"][0]["image"] = "app:2".into();
    let spec = changed(&running, &edited);
    assert_eq!([&spec["containers"][0]["image"], &spec["ephemeralContainers"][0]["name"]], ["app:2", "new"]);
}

#[test]
fn trust_bundles_are_chosen_by_name_or_by_signer_and_labels() {
    let anchor = |byte: u8| berth_pki::to_pem(&[byte]);
    let bundle = |name: &str, signer: &str, anchors: &[u8]| {
        let spec =
            json!({ "signerName": signer, "trustBundle": anchors.iter().copied().map(anchor).collect::<String>() });
        json!({ "metadata": { "name": name, "labels": { "own": name } }, "spec": spec })
    };
    let bundles = [bundle("a", "x/y", &[1, 2]), bundle("b", "x/y", &[2, 3]), bundle("c", "x/z", &[4])];
    for (source, expected) in [
        (json!({ "name": "c" }), Some(&[4][..])),
        (json!({ "signerName": "x/y", "labelSelector": {} }), Some(&[1, 2, 3])),
        (json!({ "signerName": "x/y", "labelSelector": { "matchLabels": { "own": "b" } } }), Some(&[2, 3])),
        (json!({ "signerName": "x/y", "optional": true }), Some(&[])),
        (json!({ "name": "d" }), None),
    ] {
        let expected = expected.map(|anchors| anchors.iter().copied().map(anchor).collect());
        assert_eq!(super::files::trust_anchors(&source, &bundles), expected, "{source}");
    }
}

#[test]
fn a_projected_certificate_comes_from_a_secret_of_that_very_pod() {
    let projection = json!({ "signerName": "x/y", "keyType": "ED25519", "keyPath": "k", "userAnnotations": {} });
    let volumes = json!([{ "name": "own", "projected": { "sources": [{ "podCertificate": projection }] } }]);
    let pod = pod_with("/spec", json!({ "volumes": volumes }));
    let translated = translate_pod(&pod, &config()).unwrap().body;
    let secrets = |pod| certificates::of(pod).into_keys().map(|it| it.management_name()).collect::<Vec<_>>();
    let expected = json!({ "name": secrets(&pod)[0], "items": [{ "key": "keyPath", "path": "k" }] });
    assert_eq!(translated["spec"]["volumes"][0]["projected"]["sources"], json!([{ "secret": expected }]));
    assert_ne!(secrets(&merged(pod.clone(), json!({ "metadata": { "uid": "successor" } }))), secrets(&pod));
}

#[test]
fn a_field_that_the_management_cluster_drops_is_named() {
    let with = |source: Value| json!({ "spec": { "volumes": [{ "name": "a", "secret": {} }, source] } });
    let (asked, stored) = (with(json!({ "image": { "reference": "a" } })), with(json!({ "emptyDir": {} })));
    assert!(gates::are_needed_by(&asked) && !gates::are_needed_by(&stored));
    assert_eq!(gates::check(&asked, &asked), Ok(()));
    assert!(gates::check(&asked, &stored).unwrap_err().to_string().starts_with("spec.volumes[].image needs"));
}
