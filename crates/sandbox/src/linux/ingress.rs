//! The management cluster's ingress controller, Traefik. It also serves the Gateway API, once that is installed.

use anyhow::Result;
use serde_json::{Value, json};

use super::process::{self, LONG};
use super::progress::step;
use super::{cluster, parts};
use crate::addresses::{DOMAIN, INGRESS_PORTS};
use crate::images;
use crate::paths::Paths;
use crate::state::State;

const NAME: &str = "traefik";
const NAMESPACE: &str = cluster::SYSTEM;

pub fn install(paths: &Paths, state: &State) -> Result<()> {
    let (program, image) = (parts::traefik()?, format!("{NAME}:{}", parts::conda::TRAEFIK_TAG));
    step("Starting the ingress controller", |_| {
        let files = images::of_files(&[(program, format!("/{NAME}").into())], &[format!("/{NAME}")])?;
        process::runtime()?.block_on(images::sandbox_registry(state.ports.registry)?.push(&image, &files))?;
        cluster::apply(paths, &objects(&format!("{DOMAIN}/{image}")))?;
        cluster::run(paths, &["kubectl", "--namespace", NAMESPACE, "rollout", "status", "deployment", NAME], "", LONG)
    })
}

fn objects(image: &str) -> Value {
    let (labels, metadata) = (json!({ "app": NAME }), json!({ "name": NAME, "namespace": NAMESPACE }));
    let container = json!({
        "name": NAME,
        "image": image,
        "args": [
            "--entrypoints.web.address=:8000",
            "--entrypoints.websecure.address=:8443",
            "--entrypoints.websecure.http.tls=true",
            "--providers.kubernetesingress=true",
            "--providers.kubernetesgateway=true",
            "--global.checknewversion=false",
            "--ping=true",
        ],
        "readinessProbe": { "httpGet": { "port": 8080, "path": "/ping" }, "periodSeconds": 2, "timeoutSeconds": 10 },
    });
    let pod =
        json!({ "metadata": { "labels": labels }, "spec": { "serviceAccountName": NAME, "containers": [container] } });
    let ports = [("web", 8000, INGRESS_PORTS[0]), ("websecure", 8443, INGRESS_PORTS[1])];
    let ports = ports.map(|(name, port, node_port)| json!({ "name": name, "port": port, "nodePort": node_port }));
    let routes = ["networking.k8s.io", "gateway.networking.k8s.io"];
    let rules = json!([
        { "apiGroups": ["", "discovery.k8s.io"], "resources": ["*"], "verbs": ["list", "watch"] },
        { "apiGroups": routes, "resources": ["*"], "verbs": ["get", "list", "watch", "update"] },
    ]);
    let class = json!({ "name": NAME, "annotations": { "ingressclass.kubernetes.io/is-default-class": "true" } });
    let [account, role, binding] = cluster::account(NAME, &rules);
    json!([
        account,
        role,
        binding,
        { "apiVersion": "networking.k8s.io/v1", "kind": "IngressClass", "metadata": class, "spec": { "controller": "traefik.io/ingress-controller" } },
        { "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": { "type": "NodePort", "selector": labels, "ports": ports } },
        { "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": { "selector": { "matchLabels": labels }, "template": pod } },
    ])
}
