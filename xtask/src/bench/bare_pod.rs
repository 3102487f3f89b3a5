//! The baseline: etcd on an emptyDir and the three Kubernetes programs as four containers of one pod, with ready-made
//! certificates and no flag that they can do without.

use anyhow::Result;
use berth_e2e::Space;
use berth_pki::{Authority, Leaf};
use berth_plan::render::kubeconfig::{Kubeconfig, Proof, Trust};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

/// Makes what the pod needs, under the names that a tenant of this name would have, and returns the pod.
pub fn prepare(space: &Space, name: &str) -> Result<Value> {
    let (now, day) = (Timestamp::now(), SignedDuration::from_hours(24));
    let authority = Authority::generate("kubernetes", now)?;
    let server = authority.issue(&Leaf::server("api", ["kubernetes".into(), "localhost".into()]), day, now)?;
    let admin = authority.issue(&Leaf::client("admin", Some("system:masters")), day, now)?;
    let bundle = &authority.pair().public;
    let (trust, proof) = (Trust::Bundle(bundle), Proof::Certificate(&admin));
    let kubeconfig =
        Kubeconfig { name, user: name, server: "https://localhost:6443".into(), server_name: None, trust, proof };
    let files = json!({
        "ca.crt": bundle,
        "tls.crt": admin.public,
        "tls.key": admin.private,
        "server.crt": server.public,
        "server.key": server.private,
        "value": kubeconfig.to_yaml(),
    });
    let (secret, labels) = (format!("{name}-kubeconfig"), json!({ "bare": name }));
    space
        .kubectl
        .apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": secret }, "stringData": files }))?;
    let service = json!({ "selector": labels, "ports": [{ "port": 6443 }] });
    space.kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": format!("{name}-api") }, "spec": service }))?;

    let access = &space.lab.access;
    let container = |program: &str, tag: &str, flags: &[&str]| {
        json!({
            "name": program,
            "image": format!("{}/{program}:{tag}", access.registry),
            "command": [program],
            "args": flags,
            "volumeMounts": [{ "name": "files", "mountPath": "/files" }, { "name": "data", "mountPath": "/data" }],
        })
    };
    let api_server = [
        "--etcd-servers=http://127.0.0.1:2379",
        "--authorization-mode=Node,RBAC",
        "--client-ca-file=/files/ca.crt",
        "--tls-cert-file=/files/server.crt",
        "--tls-private-key-file=/files/server.key",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=/files/server.crt",
        "--service-account-signing-key-file=/files/server.key",
        "--service-cluster-ip-range=10.211.0.0/16",
    ];
    let client = [
        "--kubeconfig=/files/value",
        "--authentication-kubeconfig=/files/value",
        "--authorization-kubeconfig=/files/value",
        "--authentication-skip-lookup",
    ];
    let accounts = ["--use-service-account-credentials", "--service-account-private-key-file=/files/server.key"];
    let version = berth_sandbox::Version::default().to_string();
    let spec = json!({
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 1,
        "containers": [
            container("etcd", &access.etcd_tag, &["--data-dir=/data/etcd"]),
            container("kube-apiserver", &version, &api_server),
            container("kube-controller-manager", &version, &[&client[..], &accounts].concat()),
            container("kube-scheduler", &version, &client),
        ],
        "volumes": [{ "name": "files", "secret": { "secretName": secret } }, { "name": "data", "emptyDir": {} }],
    });
    Ok(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "labels": labels }, "spec": spec }))
}
