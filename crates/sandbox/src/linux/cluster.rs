//! The management cluster: a stock `kubeadm init` on the first machine.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::names::CONFINED_WORKERS_LABEL;
use kube::config::Kubeconfig;
use serde_json::{Value, json};

use super::daemon::volumes;
use super::machine::{self, disk};
use super::process::{self, LONG, SHORT};
use crate::addresses::{API_PORT, DOMAIN, FIRST_MACHINE, POD_RANGES, SERVICE_RANGES, families};
use crate::paths::{self, Paths};
use crate::state::State;
use crate::{COREDNS_TAG, ETCD_TAG, MachineName, Version, files, images};

pub const SYSTEM: &str = "kube-system";
pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";

/// No cache, so a name resolves as soon as it exists. kubeadm's own file is too new for the sandbox's CoreDNS.
const COREFILE: &str = "\
.:53 {
    errors
    health
    ready
    kubernetes cluster.local in-addr.arpa ip6.arpa {
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
        ttl 5
    }
    prometheus :9153
    forward . /etc/resolv.conf
    reload
    loadbalance
}
";

pub fn found(paths: &Paths, state: &State) -> Result<()> {
    const SETTINGS: &str = "/root/kubeadm.yaml";
    run(paths, &["tee", SETTINGS], &kubeadm_settings(state)?, SHORT)?;
    run(paths, &["kubeadm", "init", "--config", SETTINGS, "--skip-token-print"], "", LONG)?;

    let patch = |kind, patch: Value| {
        let words = ["kubectl", "--namespace=kube-system", "patch", kind, "coredns", "--patch", &patch.to_string()];
        process::retry("the API to take CoreDNS's settings", SHORT, || run(paths, &words, "", SHORT))
    };
    patch("configmap", json!({"data": {"Corefile": COREFILE}}))?;
    // Going to the API directly, CoreDNS cannot be left waiting on a connection made before kube-proxy had its rules.
    let container = json!({
        "name": "coredns",
        "env": [
            {"name": "KUBERNETES_SERVICE_HOST", "value": FIRST_MACHINE},
            {"name": "KUBERNETES_SERVICE_PORT", "value": API_PORT.to_string()},
        ],
        "readinessProbe": {"periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 10},
    });
    patch("deployment", json!({"spec": {"replicas": 1, "template": {"spec": {"containers": [container]}}}}))?;
    apply(paths, &json!([volumes::storage_class(state)]))
}

pub fn apply(paths: &Paths, objects: &Value) -> Result<()> {
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string();
    process::retry("the API to take the sandbox's objects", SHORT, || {
        run(paths, &["kubectl", "apply", "--server-side", "--force-conflicts", "--filename=-"], &list, SHORT)
    })
}

/// A ServiceAccount in [`SYSTEM`] that has these rights everywhere.
pub fn account(name: &str, rules: &Value) -> [Value; 3] {
    let rbac = "rbac.authorization.k8s.io";
    [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": name, "namespace": SYSTEM } }),
        json!({ "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": { "name": name }, "rules": rules }),
        json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": { "name": name },
            "roleRef": { "apiGroup": rbac, "kind": "ClusterRole", "name": name },
            "subjects": [{ "kind": "ServiceAccount", "name": name, "namespace": SYSTEM }],
        }),
    ]
}

/// kubeadm's `nodeRegistration`.
pub fn registration(state: &State, name: &MachineName) -> Result<Value> {
    let addresses: Vec<_> = state.machine(name)?.addresses(state.ipv6).iter().map(ToString::to_string).collect();
    Ok(json!({
        "taints": [],
        "kubeletExtraArgs": [
            {"name": "node-ip", "value": addresses.join(",")},
            {"name": "node-labels", "value": format!("{CONFINED_WORKERS_LABEL}=true")},
        ],
        // These judge the computer, which the sandbox has to take as it is.
        "ignorePreflightErrors": ["SystemVerification", "NumCPU", "Mem"],
    }))
}

fn kubeadm_settings(state: &State) -> Result<String> {
    let machine = state.machine(&MachineName::first())?;
    // With one replica an election only delays each start, and a busy computer would lose it.
    let alone = [("leader-elect", "false"), ("kube-api-qps", "200"), ("kube-api-burst", "400")];
    let alone = alone.map(|(name, value)| json!({"name": name, "value": value}));
    // A sandbox that is to be like a real cluster has what is on by default in today's.
    let has_image_volumes = state.management_nodes().count() > 1 && machine.version.0.minor < 35;
    let gates =
        Vec::from_iter(has_image_volumes.then(|| json!({"name": "feature-gates", "value": "ImageVolume=true"})));
    let documents = [
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": FIRST_MACHINE, "bindPort": API_PORT},
            "nodeRegistration": registration(state, &MachineName::first())?,
            "timeouts": {
                "controlPlaneComponentHealthCheck": "20m",
                "kubeletHealthCheck": "10m",
                "kubernetesAPICall": "5m",
            },
        }),
        json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "clusterName": "sandbox",
            "kubernetesVersion": machine.version,
            "imageRepository": DOMAIN,
            "encryptionAlgorithm": "ECDSA-P256",
            "apiServer": {"certSANs": [Ipv4Addr::LOCALHOST], "extraArgs": gates},
            "controllerManager": {"extraArgs": alone},
            "scheduler": {"extraArgs": alone},
            "etcd": {"local": {"imageTag": ETCD_TAG}},
            "dns": {"imageRepository": format!("{DOMAIN}/coredns"), "imageTag": COREDNS_TAG},
            "networking": {
                "podSubnet": families(&POD_RANGES, state.ipv6).join(","),
                "serviceSubnet": families(&SERVICE_RANGES, state.ipv6).join(","),
            },
        }),
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "featureGates": has_image_volumes.then(|| json!({"ImageVolume": true})),
            "maxPods": 250,
            "serializeImagePulls": false,
        }),
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            // Any other value makes kube-proxy resize the computer's connection table.
            "conntrack": {"maxPerCore": 0},
            "iptables": {"minSyncPeriod": "100ms"},
        }),
    ];
    // A stream that opens with a brace would be read as one JSON document.
    Ok(documents.map(|document| format!("---\n{document}\n")).concat())
}

/// The administrator's kubeconfig as the machine has it.
pub fn admin_kubeconfig(paths: &Paths) -> Result<Kubeconfig> {
    let path = disk::written_file(paths, &MachineName::first(), ADMIN_KUBECONFIG);
    Kubeconfig::read_from(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Gives the sandbox's owner a kubeconfig and kubectl.
pub fn share_access(paths: &Paths, state: &State) -> Result<()> {
    let mut kubeconfig = admin_kubeconfig(paths)?;
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.server = Some(format!("https://{}:{}", Ipv4Addr::LOCALHOST, state.ports.api));
    }
    let (draft, path) = (paths.private().join("kubeconfig"), paths.kubeconfig());
    files::replace(&draft, format!("{:#}\n", serde_json::to_value(&kubeconfig)?).as_bytes(), 0o600)?;
    std::os::unix::fs::chown(&draft, Some(state.owner), None)
        .and_then(|()| std::fs::rename(&draft, &path))
        .with_context(|| format!("cannot write {}", path.display()))?;

    let kubectl = paths.tools().join("kubectl");
    if !kubectl.exists() {
        files::directory(paths.tools())?;
        files::symlink(&kubectl, paths::kubernetes(Version::default()).join("usr/bin/kubectl"))?;
    }
    Ok(())
}

/// Pulls what a tenant of the default version needs, so that the first starts as quickly as the rest.
pub fn preload(paths: &Paths, state: &State, tag: &str) -> Result<()> {
    let version = Version::default();
    let control_plane = ["apiserver", "controller-manager", "scheduler"].map(|part| format!("kube-{part}:{version}"));
    let others = [images::berth_name(tag), images::node_name(version, tag), images::BUSYBOX.into()];
    for node in state.management_nodes().filter(|node| files::is_held(&paths.machine_alive(node))) {
        for name in control_plane.iter().chain(&others) {
            let reference = format!("{DOMAIN}/{name}");
            machine::run(
                paths,
                &node,
                &["ctr", "--namespace=k8s.io", "images", "pull", "--local", "--plain-http", &reference],
                "",
                LONG,
            )?;
        }
    }
    Ok(())
}

pub fn wait_until_ready(paths: &Paths) -> Result<()> {
    // After a boot the API still tells of the pods of before, so ask the cluster itself: an answer from CoreDNS at its
    // Service's address takes the API server, the kubelet, the pod network and kube-proxy.
    let lookup = ["busybox", "nslookup", "-type=a", "-timeout=1", "kubernetes.default.svc.cluster.local", "10.96.0.10"];
    process::retry("the management cluster's DNS", LONG / 3, || run(paths, &lookup, "", SHORT))?;
    process::retry("the management cluster's API", SHORT, || {
        run(paths, &["kubectl", "get", "--raw=/readyz"], "", SHORT)
    })
}

pub fn run(paths: &Paths, words: &[&str], input: &str, patience: Duration) -> Result<()> {
    machine::run(paths, &MachineName::first(), words, input, patience)
}
