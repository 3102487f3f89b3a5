//! What a user with few rights in a namespace can and cannot do through Berth.

use anyhow::Result;
use berth_kube::Cluster;
use berth_plan::objects::{Key, kind, merged};
use berth_testkit::{Kubectl, Namespace, Run, eventually, refusal};
use serde_json::{Value, json};

use crate::{berth, test};

/// They may write Berth's kinds, get the Secret `own`, act as the ServiceAccount `own`, and forward ports as kubectl does.
fn user(space: &Namespace) -> Result<Kubectl> {
    let rule = |group: &str, resource: &str, verb: &str, names: &[&str]| json!({ "apiGroups": [group], "resources": [resource], "verbs": [verb], "resourceNames": names });
    let rules = [
        rule("berth.dev", "*", "*", &[]),
        rule("", "secrets", "get", &["own"]),
        rule("", "serviceaccounts", "impersonate", &["own"]),
        rule("", "pods/portforward", "create", &[]),
    ];
    let (kubectl, metadata) = (&space.kubectl, json!({ "name": "user" }));
    kubectl.apply(
        &json!({ "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": metadata, "rules": rules }),
    )?;
    kubectl.run("create serviceaccount user")?;
    kubectl.run(&format!("create rolebinding user --role=user --serviceaccount={}:user", space.name()))?;
    let mut config: Value = serde_json::from_str(&kubectl.run("config view --raw --output=json")?)?;
    config["users"][0]["user"] = json!({ "token": kubectl.run("create token user")? });
    let user = kubectl.with_kubeconfig(space.file("user", &config.to_string())?).within(space.name());
    eventually(|| user.run("get tc")).map(|_| user)
}

fn resource(kind: &str, spec: &Value) -> Value {
    json!({ "apiVersion": "berth.dev/v1alpha1", "kind": kind, "metadata": { "name": "demo" }, "spec": spec })
}

/// Specs that name this Secret.
fn naming(secret: &str) -> Vec<Value> {
    let pod =
        json!({ "secretMounts": [{ "secret": "own", "mountPath": "/a" }, { "secret": secret, "mountPath": "/b" }] });
    let env = json!([{ "name": "A", "value": "a" }, { "name": "B", "valueFrom": { "secretKeyRef": { "name": secret, "key": "k" } } }]);
    let (tenant, workers) =
        (json!({ "controlPlane": { "pod": pod } }), json!({ "replicas": 1, "virtual": { "env": env } }));
    vec![
        resource("TenantCluster", &tenant),
        resource("TenantCluster", &json!({ "certificates": { "ca": secret } })),
        resource("TenantCluster", &json!({ "addons": { "manifests": [{ "configMap": "c" }, { "secret": secret }] } })),
        resource("TenantCluster", &json!({ "images": { "pullSecrets": [secret] } })),
        resource(
            "TenantCluster",
            &json!({ "controlPlane": { "extraVolumes": [{ "secret": secret, "mountPath": "/a" }] } }),
        ),
        resource(
            "TenantCluster",
            &json!({ "controlPlane": { "extraContainers": [{ "name": "a", "image": "a" }, { "name": "b", "image": "b", "env": env }] } }),
        ),
        resource(
            "TenantCluster",
            &json!({ "addons": { "charts": [{ "name": "a", "repository": "oci://r.test", "version": "1.0.0", "valuesSecret": secret }] } }),
        ),
        resource("BerthControlPlane", &tenant),
        resource("BerthControlPlaneTemplate", &json!({ "template": { "spec": tenant } })),
        resource("TenantPool", &json!({ "template": { "spec": tenant } })),
        resource("TenantPool", &json!({ "template": { "workers": workers } })),
        resource("WorkerPool", &merged(workers, json!({ "cluster": "demo" }))),
        resource("Backup", &json!({ "cluster": "demo", "target": { "url": "s3://b", "secret": secret } })),
        restore(&json!({ "url": "s3://b", "secret": secret }), &[]),
        restore(&json!({ "backup": "b", "keySecret": secret }), &[]),
        restore(&json!({ "cluster": "other" }), &[secret]),
    ]
}

fn restore(from: &Value, allowed_secrets: &[&str]) -> Value {
    resource("Restore", &json!({ "cluster": "demo", "from": from, "allowedSecrets": allowed_secrets }))
}

#[test]
fn a_spec_names_only_what_its_writer_could_use() -> Result<()> {
    test("rights", |space| {
        let user = user(space)?;
        let try_out = |object: &Value| {
            user.command("create --dry-run=server --validate=false --filename=-").run_with(&object.to_string())
        };
        for (allowed, refused) in naming("own").iter().zip(naming("other-ca")) {
            try_out(allowed)?;
            refusal(try_out(&refused), "names the Secret other-ca, which you may not get");
        }
        let mounts = |count| {
            let pod = json!({ "secretMounts": vec![json!({ "secret": "own", "mountPath": "/a" }); count] });
            resource("TenantCluster", &json!({ "controlPlane": { "pod": pod } }))
        };
        try_out(&mounts(24))?;
        refusal(try_out(&mounts(25)), "more than 24 places");
        let backup = |account| {
            resource("Backup", &json!({ "cluster": "demo", "target": { "url": "s3://b", "serviceAccount": account } }))
        };
        try_out(&backup("own"))?;
        refusal(try_out(&backup("default")), "ServiceAccount default, which you may not impersonate");
        let as_default = restore(&json!({ "url": "s3://b", "serviceAccount": "default" }), &[]);
        refusal(try_out(&as_default), "ServiceAccount default, which you may not impersonate");
        let unlimited = resource("Restore", &json!({ "cluster": "demo", "from": { "backup": "b" } }));
        refusal(try_out(&unlimited), "list in spec.allowedSecrets");

        // What an admin has mounted could be sent out by another image.
        space.apply(
            "TenantCluster",
            "demo",
            &merged(naming("other-ca")[0]["spec"].clone(), json!({ "paused": true })),
        )?;
        refusal(
            user.patch("tc demo", &json!({ "spec": { "controlPlane": { "apiServer": { "image": "a.test/b" } } } })),
            "other-ca",
        );
        user.run("label tc demo harmless=yes")?;

        let mut backup = berth(&user, "backup demo --no-encrypt --to");
        refusal(backup.arg(space.path("backup")).run(), "get and create on pods/portforward");
        a_late_status_write_is_refused(space)
    })
}

/// As of an operator that has lost the lead in the middle of its work.
fn a_late_status_write_is_refused(space: &Namespace) -> Result<()> {
    let read = serde_json::from_value(space.kubectl.wait_until("tc demo", &["Paused"])?["metadata"].take())?;
    space.kubectl.patch_status("tc demo", &json!({ "endpoint": "newer" }))?;
    let config = kube::config::Kubeconfig::read_from(&space.kubectl.kubeconfig)?;
    let write = async {
        let mut config =
            kube::Config::from_custom_kubeconfig(config, &kube::config::KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let (cluster, key) = (Cluster::new(config.try_into()?), Key::new(kind::TENANT_CLUSTER, space.name(), "demo"));
        anyhow::Ok(cluster.replace_status(&key, &read, &json!({ "endpoint": "older" })).await?)
    };
    refusal(tokio::runtime::Runtime::new()?.block_on(write), "the object has been modified");
    Ok(())
}
