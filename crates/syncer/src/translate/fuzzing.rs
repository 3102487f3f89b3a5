//! What must hold of every translation, whatever a tenant writes. It is stated apart from the lists that bring it about.

use std::collections::BTreeMap;

use berth_api::gateway::GatewayNames;
use berth_api::pod::PullPolicy;
use berth_api::shared::{SharedWorkers, SyncerConfig};
use berth_plan::objects::{items, text};
use serde_json::{Value, json};

use super::pod::{self, CONTAINER_LISTS, Directory, Surroundings, Translated};
use super::{Refusal, fields, service};

const NEVER: [&str; 24] = [
    "csi",
    "ephemeral",
    "externalIPs",
    "host",
    "hostIP",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostPath",
    "hostPort",
    "level",
    "loadBalancerIP",
    "localhostProfile",
    "nfs",
    "nodeName",
    "nodePort",
    "priority",
    "priorityClassName",
    "privileged",
    "resourceClaims",
    "runtimeClassName",
    "serviceAccountName",
    "serviceAccountToken",
    "volumeDevices",
];

pub fn config() -> SyncerConfig {
    SyncerConfig {
        namespace: "berth-team-demo".into(),
        nodes: String::new(),
        workers: SharedWorkers::default(),
        api: [10, 96, 0, 7].into(),
        files: "/".into(),
        keys: String::new(),
        names: GatewayNames::new("team", "demo", "example.com"),
        tunnel: berth_api::address::HostPort::from_ip([10, 96, 0, 8].into(), 443),
        domain: "cluster.local".into(),
        service_ranges: Vec::new(),
        image: "registry.test/berth:1".into(),
        pull_policy: PullPolicy::IfNotPresent,
        pull_secrets: Vec::new(),
        enforces_policies: true,
        serves_metrics: true,
    }
}

pub fn translate_pod(asked: &Value, config: &SyncerConfig) -> Result<Translated, Refusal> {
    super::allowed::pod(&asked["spec"], "spec", &config.workers)?;
    let directories = &BTreeMap::from([("data".into(), Directory { name: "pvc-1".into(), is_for_one_node: true })]);
    pod::translate(
        asked,
        &Surroundings { config, dns: "10.96.0.9", node_address: "10.244.0.5", directories, is_open: [true, false] },
    )
}

/// A pod and a Service with much of what is allowed.
pub fn samples() -> [Value; 2] {
    let field = |path: &str| json!({ "fieldPath": path });
    let container = json!({
        "name": "app",
        "image": "app:1",
        "ports": [{ "name": "http", "containerPort": 80 }],
        "envFrom": [{ "secretRef": { "name": "login", "optional": true } }],
        "env": [
            { "name": "NOTE", "valueFrom": { "fieldRef": field("metadata.annotations['note']") } },
            { "name": "IP", "valueFrom": { "fieldRef": field("status.podIP") } },
            { "name": "MODE", "valueFrom": { "configMapKeyRef": { "name": "settings", "key": "mode" } } },
        ],
        "resources": { "limits": { "memory": "1Ti", "example.com/own": "1" }, "requests": { "cpu": "100m" } },
        "volumeMounts": [{ "name": "data", "mountPath": "/data", "subPath": "inner" }],
        "readinessProbe": { "httpGet": { "port": "http" } },
        "lifecycle": { "preStop": { "tcpSocket": { "port": 80 } } },
        "securityContext": { "privileged": false, "capabilities": { "add": ["CHOWN"] }, "seLinuxOptions": { "level": "s0" } },
    });
    let sources = json!([
        { "serviceAccountToken": { "path": "token", "expirationSeconds": 3607 } },
        { "configMap": { "name": "kube-root-ca.crt" } },
        { "downwardAPI": { "items": [{ "path": "namespace", "fieldRef": field("metadata.namespace") }] } },
    ]);
    let apart = json!({ "topologyKey": "kubernetes.io/hostname", "labelSelector": { "matchLabels": { "app": "db" } } });
    let spec = json!({
        "nodeName": "demo-worker-0",
        "serviceAccountName": "default",
        "priorityClassName": "system-node-critical",
        "subdomain": "db",
        "terminationGracePeriodSeconds": 604_800,
        "dnsConfig": { "options": [{ "name": "ndots", "value": "2" }] },
        "securityContext": { "fsGroup": 5 },
        "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [apart] } },
        "imagePullSecrets": [{ "name": "pull" }],
        "containers": [container],
        "volumes": [
            { "name": "data", "persistentVolumeClaim": { "claimName": "data" } },
            { "name": "access", "projected": { "sources": sources } },
            { "name": "labels", "downwardAPI": { "items": [{ "path": "labels", "fieldRef": field("metadata.labels") }] } },
        ],
    });
    let annotations = json!({ "note": "$(IP)", "k8s.v1.cni.cncf.io/networks": "storage" });
    let metadata = json!({ "namespace": "shop", "name": "db-0", "uid": "1", "generation": 1, "labels": { "app": "db" }, "annotations": annotations });
    let service = json!({ "type": "NodePort", "clusterIP": "10.96.0.1", "selector": { "app": "db" }, "ports": [{ "port": 80, "nodePort": 30080 }] });
    [json!({ "metadata": metadata, "spec": spec }), json!({ "metadata": metadata, "spec": service })]
}

/// Returns whether `bytes` were accepted, as a pod or as a Service. Panics if the result could leave the tenant.
pub fn feed(bytes: &[u8]) -> bool {
    let Ok(asked) = serde_json::from_slice::<Value>(bytes) else { return false };
    let pod = translate_pod(&asked, &config()).ok().filter(|_| asked["spec"]["containers"].is_array());
    let service = service::translate(&asked, &config()).ok().filter(|_| asked["spec"]["ports"].is_array());
    pod.as_ref().inspect(|pod| assert_pod_is_confined(&pod.body));
    service.as_ref().inspect(|service| assert_service_is_confined(&service["spec"], &asked));
    pod.is_some() || service.is_some()
}

fn assert_has_no_way_out(value: &Value) {
    items(value).iter().for_each(assert_has_no_way_out);
    for (name, field) in fields(value) {
        let is_open = [("type", "Unconfined"), ("mountPropagation", "Bidirectional"), ("procMount", "Unmasked")]
            .contains(&(name, text(field)));
        assert!(!NEVER.contains(&name.as_str()) && !is_open, "{name}: {field}");
        if is_structure(name) {
            assert_has_no_way_out(field);
        }
    }
}

/// The fields whose own fields can give a pod powers.
fn is_structure(name: &str) -> bool {
    ["Containers", "containers", "Probe", "Profile", "Context", "Options", "Mounts"]
        .iter()
        .any(|end| name.ends_with(end))
        || ["httpGet", "lifecycle", "ports", "postStart", "preStop", "projected", "sources", "tcpSocket", "volumes"]
            .contains(&name)
}

fn assert_pod_is_confined(pod: &Value) {
    let spec = &pod["spec"];
    assert_has_no_way_out(spec);
    assert!(fields(&pod["metadata"]["labels"]).all(|(key, _)| key.starts_with("berth.dev/")));
    assert!(
        fields(&pod["metadata"]["annotations"])
            .all(|(key, _)| key.starts_with("berth.dev/") || key.ends_with("safe-to-evict"))
    );
    assert_eq!([&spec["automountServiceAccountToken"], &spec["enableServiceLinks"]], [false; 2]);
    assert!(spec["tolerations"].is_null() && spec["affinity"]["nodeAffinity"].is_null());
    for container in CONTAINER_LISTS.iter().flat_map(|list| items(&spec[list])) {
        let capabilities = &container["securityContext"]["capabilities"];
        assert!(
            items(&capabilities["add"])
                .iter()
                .all(|it| !["ALL", "NET_ADMIN", "NET_RAW", "SYS_ADMIN"].contains(&text(it)))
        );
        assert!(items(&capabilities["drop"]).iter().any(|it| it == "NET_RAW" || it == "ALL"));
    }
    for volume in items(&spec["volumes"]) {
        assert!(volume["persistentVolumeClaim"].is_null() || volume["persistentVolumeClaim"]["claimName"] == "pvc-1");
        let sources = items(&volume["projected"]["sources"]).iter().chain([volume]);
        let names =
            sources.flat_map(|it| [&it["secret"]["name"], &it["secret"]["secretName"], &it["configMap"]["name"]]);
        // Those of Berth's own objects have no digest of this length.
        assert!(
            names.filter(|it| !it.is_null()).all(|it| text(it).rsplit('-').next().is_some_and(|end| end.len() == 16))
        );
    }
}

fn assert_service_is_confined(spec: &Value, asked: &Value) {
    assert_has_no_way_out(spec);
    assert!(spec["type"] == "ClusterIP" && spec["clusterIP"].is_null() && spec["clusterIPs"].is_null());
    assert!(
        spec["selector"].is_null()
            || spec["selector"][berth_api::shared::workloads::NAMESPACE_LABEL] == crate::item::namespace(asked)
    );
}
