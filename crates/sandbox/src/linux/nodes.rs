//! What `sandbox up --nodes` adds to the management cluster: further nodes, zones, and the enforcement of NetworkPolicies.

use anyhow::Result;
use berth_api::names::CONFINED_WORKERS_LABEL;
use berth_api::roles::{
    CNI_RESULT_DIRECTORY, CONFIG_VARIABLE, NODE_NAME_VARIABLE, POD_ADDRESS_DIRECTORY, PoliciesConfig,
};
use serde_json::{Value, json};

use super::cluster::{self, ADMIN_KUBECONFIG};
use super::machine::{self, disk};
use super::process::{LONG, SHORT};
use super::progress::step;
use crate::addresses::{API_PORT, DOMAIN, FIRST_MACHINE, families, pod_ranges};
use crate::paths::Paths;
use crate::state::State;
use crate::{MachineName, files, images};

const ZONES: [&str; 3] = ["zone-a", "zone-b", "zone-c"];
const ENFORCER: &str = "network-policies";

pub fn join(paths: &Paths, state: &State) -> Result<()> {
    let nodes = state.management_nodes().zip(ZONES.into_iter().cycle()).filter(|_| state.nodes.is_some());
    for (name, zone) in nodes {
        // Before its kubelet, so that it has the ranges that the switch routes to it.
        let spec = json!({ "podCIDRs": families(&pod_ranges(state.machine(&name)?.number), state.ipv6) });
        // A kubelet puts its own labels only on a Node that it makes.
        let metadata =
            json!({ "name": name, "labels": { "topology.kubernetes.io/zone": zone, CONFINED_WORKERS_LABEL: "true" } });
        cluster::apply(paths, &json!([{ "apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec }]))?;
        if name != MachineName::first() {
            step(&format!("Joining node {name}"), |_| join_one(paths, state, &name))?;
        }
    }
    Ok(())
}

fn join_one(paths: &Paths, state: &State, name: &MachineName) -> Result<()> {
    const KUBECONFIG: &str = "/root/admin.conf";
    const SETTINGS: &str = "/root/kubeadm.yaml";
    let settings = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": { "file": { "kubeConfigPath": KUBECONFIG } },
        "nodeRegistration": cluster::registration(state, name)?,
    });
    let kubeconfig = files::read(disk::written_file(paths, &MachineName::first(), ADMIN_KUBECONFIG))?;
    for (path, content) in [(KUBECONFIG, kubeconfig), (SETTINGS, settings.to_string())] {
        machine::run(paths, name, &["dd", &format!("of={path}")], &content, SHORT)?;
    }
    machine::run(paths, name, &["kubeadm", "join", "--config", SETTINGS], "", LONG)?;
    cluster::run(paths, &["kubectl", "wait", "--for=condition=Ready", "--timeout=10m", "node", name.as_str()], "", LONG)
}

/// With the enforcer of tenants' nodes, from the Berth of this `tag`.
pub fn enforce_policies(paths: &Paths, state: &State, tag: &str) -> Result<()> {
    if state.nodes.is_none() {
        return Ok(());
    }
    let (labels, config) = (json!({ "app": ENFORCER }), PoliciesConfig { api: (FIRST_MACHINE, API_PORT).into() });
    let directories = [("addresses", POD_ADDRESS_DIRECTORY), ("results", CNI_RESULT_DIRECTORY)];
    let container = json!({
        "name": ENFORCER,
        "image": format!("{DOMAIN}/{}", images::berth_name(tag)),
        "args": ["serve", "policies"],
        "env": [
            { "name": CONFIG_VARIABLE, "value": json!(config).to_string() },
            { "name": NODE_NAME_VARIABLE, "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
        ],
        "resources": { "requests": { "cpu": "500m" } },
        "securityContext": { "runAsUser": 0, "capabilities": { "add": ["NET_ADMIN"] } },
        "volumeMounts": directories.map(|(name, path)| json!({ "name": name, "mountPath": path, "readOnly": true })),
    });
    let spec = json!({
        "hostNetwork": true,
        "serviceAccountName": ENFORCER,
        "tolerations": [{ "operator": "Exists" }],
        "containers": [container],
        "volumes": directories.map(|(name, path)| json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } })),
    });
    let spec = json!({ "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": spec } });
    let resources = ["namespaces", "networkpolicies", "nodes", "pods"];
    let rules =
        json!([{ "apiGroups": ["", "networking.k8s.io"], "resources": resources, "verbs": ["get", "list", "watch"] }]);
    let metadata = json!({ "name": ENFORCER, "namespace": cluster::SYSTEM });
    let mut objects = cluster::account(ENFORCER, &rules).to_vec();
    objects.push(json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec }));
    cluster::apply(paths, &Value::from(objects))?;
    // It would wait for a node that is halted.
    if state.management_nodes().any(|node| state.machine(&node).is_ok_and(|it| it.halted)) {
        return Ok(());
    }
    cluster::run(
        paths,
        &["kubectl", "--namespace", cluster::SYSTEM, "rollout", "status", "daemonset", ENFORCER],
        "",
        LONG,
    )
}
