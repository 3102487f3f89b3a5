//! `addons.charts`, with real Helm and both kinds of repository.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Run, Space, Tenant, eventually, step, tools};
use berth_plan::objects::{is_ready, name, text};
use serde_json::{Value, json};

const SETTINGS: &str = "apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  text: {{ .Chart.Version }} {{ .Values.plain }} {{ .Values.hidden }}
";
/// With no worker, Helm waits for it.
const HOOK: &str = "{{ if .Values.hangs }}
apiVersion: batch/v1
kind: Job
metadata: {name: hook, annotations: {helm.sh/hook: pre-upgrade}}
spec: {template: {spec: {restartPolicy: Never, containers: [{name: main, image: none}]}}}
{{ end }}";

/// Puts two versions of a chart in the sandbox's registry, and on a web server that needs a password. Returns its URL.
fn publish(space: &Space) -> Result<String> {
    let helm = |words: &str| {
        let mut helm = Command::new(tools::HELM.path()?);
        helm.current_dir(space.path("")).env("HOME", space.path("")).env("NO_PROXY", "*").args(words.split(' ')).run()
    };
    fs::create_dir_all(space.path("shop/templates"))?;
    space.file("shop/Chart.yaml", "{apiVersion: v2, name: shop, version: 0.0.0}")?;
    space.file("shop/values.yaml", "plain: a\nhidden: b\n")?;
    space.file("shop/templates/settings.yaml", SETTINGS)?;
    space.file("shop/templates/hook.yaml", HOOK)?;
    for version in ["1.0.0", "2.0.0"] {
        helm(&format!("package shop --destination=served --version={version}"))?;
        helm(&format!(
            "push served/shop-{version}.tgz oci://{}/charts --plain-http",
            space.lab.access.registry_address
        ))?;
    }
    helm("repo index served")?;
    space.file("served/httpd.conf", "/:reader:open-sesame\n")?;
    space.kubectl.command("create configmap served --from-file").arg(space.path("served")).run()?;
    let container = json!({
        "name": "web", "image": BUSYBOX, "command": ["httpd", "-f", "-h", "/served", "-c", "/served/httpd.conf"],
        "volumeMounts": [{ "name": "served", "mountPath": "/served" }],
    });
    let spec = json!({ "containers": [container], "volumes": [{ "name": "served", "configMap": { "name": "served" } }], "terminationGracePeriodSeconds": 0 });
    space
        .kubectl
        .apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "served" }, "spec": spec }))?;
    let pod = eventually(|| Some(space.kubectl.get("pod served")?).filter(is_ready).context("it is not ready"))?;
    Ok(format!("http://{}", text(&pod["status"]["podIP"])))
}

fn installed(tenant: &Tenant, release: &str, expected: &str) -> Result<()> {
    eventually(|| {
        let text = tenant.kubectl.within("apps").get(&format!("configmap {release}"))?["data"]["text"].take();
        ensure!(text == expected, "{release} has {text}");
        Ok(())
    })
}

#[test]
fn charts_are_installed_and_upgraded_and_a_failure_is_named() -> Result<()> {
    Space::test("charts", |space| {
        space.apply("TenantCluster", "demo", &json!({}))?;
        let url = publish(space)?;
        let put = |name, files: &[(&str, &str)]| {
            space.kubectl.put_secret(name, &files.iter().map(|(key, it)| ((*key).into(), (*it).into())).collect())
        };
        let oci = |version: &str, values: &str| {
            json!({
                "name": "shop", "namespace": "apps", "repository": "oci://sandbox.local/charts", "plainHTTP": true,
                "version": version, "values": values,
            })
        };
        let http = json!({
            "name": "second", "chart": "shop", "namespace": "apps", "repository": url, "version": "1.0.0",
            "values": "plain: c\nhidden: d", "valuesSecret": "values", "repositorySecret": "login",
        });
        let tenant = space.tenant("demo")?;
        let set = |charts: &[&Value]| tenant.edit(&json!({ "addons": { "charts": charts } }));

        step("a wrong password holds up no other chart", || {
            put("values", &[("values.yaml", "hidden: $(HOME)")])?;
            put("login", &[("username", "reader"), ("password", "wrong")])?;
            set(&[&http, &oci("1.0.0", "plain: e")])?;
            installed(&tenant, "shop", "1.0.0 e b")?;
            let message = tenant.wait_for_fault("ChartsApplied", "ChartFailed")?;
            assert!(message.starts_with("apps/second: ") && message.contains("401"), "{message}");
            put("login", &[("username", "reader"), ("password", "open-sesame\n")])?;
            tenant.wait_until(&["ChartsApplied", "Ready"])?;
            installed(&tenant, "second", "1.0.0 c $(HOME)")
        })?;
        step("Helm is killed in an upgrade", || {
            set(&[&oci("2.0.0", "hangs: true")])?;
            eventually(|| tenant.kubectl.within("apps").get("job hook"))?;
            eventually(|| space.lab.kill(space.name(), name(&tenant.pods("helm")?[0]), "helm"))?;
            tenant.wait_for_fault("ChartsApplied", "ChartFailed")?;
            set(&[&oci("2.0.0", "")])?;
            tenant.wait_until(&["ChartsApplied"])?;
            installed(&tenant, "shop", "2.0.0 a b")?;
            // It was dropped from the list.
            installed(&tenant, "second", "1.0.0 c $(HOME)")
        })?;
        space.kubectl.wait_until_gone("pods,secrets -l berth.dev/set=helm.demo")
    })
}
