//! `addons.manifests`.

use anyhow::{Result, ensure};
use berth_e2e::{Tenant, eventually};
use serde_json::{Value, json};

/// Each object comes before what it needs.
const WIDGETS: &str = "\u{feff}---
# Nothing here.
---
apiVersion: example.com/v1
kind: Widget
metadata: {name: first, namespace: shop}
spec: {size: 3}
---
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: listed, namespace: shop}, data: {word: harbour}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
";

use super::put;

const FAULTY: &str = "\
kind: [
---
{apiVersion: example.com/v1, kind: Gadget, metadata: {name: unknown}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: theirs}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: after-the-faults}}
";

pub fn are_applied(tenant: &Tenant) -> Result<()> {
    let (kubectl, shop) = (&tenant.kubectl, tenant.kubectl.within("shop"));
    tenant.edit(&json!({ "addons": { "manifests": [{ "configMap": "plain" }, { "secret": "private" }] } }))?;
    assert!(tenant.wait_for_fault("ManifestsApplied", "BadDocument")?.contains("plain does not exist"));
    store(tenant, "ConfigMap", "plain", &json!({ "widgets.yaml": WIDGETS.replace('\n', "\r\n") }))?;
    store(tenant, "Secret", "private", &password("\"4711\""))?;
    tenant.wait_until(&["ManifestsApplied"])?;
    assert_eq!(shop.get("widget first")?["spec"]["size"], 3);
    assert_eq!(kubectl.get("secret login")?["data"]["password"], "NDcxMQ==");

    shop.run("delete widget first")?;
    shop.patch("configmap listed", &json!({ "data": { "word": "edited" } }))?;
    eventually(|| {
        ensure!(shop.get("configmap listed")?["data"]["word"] == "harbour", "the edit is not undone");
        shop.get("widget first").map(drop)
    })
}

pub fn faults_are_named(tenant: &Tenant) -> Result<()> {
    tenant.kubectl.run("create configmap theirs --from-literal=owner=user")?;
    store(tenant, "Secret", "private", &password("4711"))?;
    store(tenant, "ConfigMap", "plain", &json!({ "faulty.yaml": FAULTY }))?;
    let expected = [
        "ConfigMap plain, key faulty.yaml, document 1 at line 1: ",
        "document 2 at line 3: the tenant has no kind Gadget in example.com/v1",
        "document 3 at line 5: ConfigMap default/theirs exists and was not made by Berth",
        "Secret private, key login.yaml, document 1 at line 1: Secret default/login was refused",
    ];
    eventually(|| {
        let message = tenant.wait_for_fault("ManifestsApplied", "BadDocument")?;
        assert!(!message.contains("4711"), "{message}");
        ensure!(expected.iter().all(|part| message.contains(part)), message);
        Ok(())
    })?;
    tenant.wait_until(&["Ready"])?;
    tenant.kubectl.get("configmap after-the-faults")?;
    // The document that cannot be read might have been this one.
    tenant.kubectl.within("shop").get("widget first").map(drop)
}

pub fn are_pruned(tenant: &Tenant) -> Result<()> {
    let kubectl = &tenant.kubectl;
    store(tenant, "Secret", "private", &password("kept"))?;
    store(tenant, "ConfigMap", "plain", &json!({}))?;
    kubectl.wait_until_gone("crd/widgets.example.com namespace/shop configmap/after-the-faults")?;
    kubectl.get("secret login")?;
    tenant.edit(&json!({ "addons": { "manifests": null } }))?;
    kubectl.wait_until_gone("secret login")?;
    kubectl.within("kube-system").wait_until_gone("configmap berth-manifests")?;
    assert_eq!(kubectl.get("configmap theirs")?["data"]["owner"], "user");
    Ok(())
}

fn password(value: &str) -> Value {
    json!({ "login.yaml": format!("apiVersion: v1\nkind: Secret\nmetadata:\n  name: login\nstringData:\n  password: {value}\n") })
}

fn store(tenant: &Tenant, kind: &str, name: &str, files: &Value) -> Result<()> {
    let field = if kind == "Secret" { "stringData" } else { "data" };
    put(&tenant.space.kubectl, &json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name }, field: files }))
}
