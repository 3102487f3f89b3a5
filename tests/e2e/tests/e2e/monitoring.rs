//! A real Prometheus scrapes a tenant and Berth, and is asked what the dashboard and the alerts ask.

use std::path::Path;

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, Tenant, eventually, refusal, tools};
use berth_plan::objects::{items, text};
use serde_json::{Value, json};

const PROMETHEUS: &str = "http://127.0.0.1:9090";
const TOKEN: &str = "/run/token/token";

#[test]
fn prometheus_finds_a_tenant_and_answers_the_dashboard() -> Result<()> {
    let image = push_prometheus()?;
    Space::test("monitoring", |space| {
        space.apply("TenantCluster", "demo", &json!({ "monitoring": { "enabled": true, "needsToken": true } }))?;
        run_prometheus(space, &image)?;
        space.kubectl.run("exec prometheus -- promtool test rules /monitoring/alerts.test.yaml")?;
        let tenant = space.tenant("demo")?;
        only_a_granted_token_may_scrape(&tenant)?;

        let parts = ["apiserver", "controller-manager", "etcd", "scheduler", "tunnel"];
        eventually(|| {
            let up = query(space, r#"berth_component_up{tenant="demo", tenant_namespace="monitoring"} == 1"#)?;
            let mut found: Vec<_> = up.iter().map(|series| text(&series["metric"]["tenant_component"])).collect();
            found.sort_unstable();
            ensure!(found == parts, "these answer: {found:?}");
            Ok(())
        })?;
        every_query_finds_series(space)?;
        a_pod_monitor_replaces_the_annotations(&tenant)
    })
}

fn push_prometheus() -> Result<String> {
    let (root, own) = (tools::debian("prometheus,promtool")?, Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    let programs = ["usr/bin/prometheus", "usr/bin/promtool"].map(|file| (root.join(file), file));
    let rules = ["monitoring/alerts.yaml", "monitoring/alerts.test.yaml"].map(|file| (own.join(file), file));
    let files = programs.into_iter().chain(rules).map(|(source, file)| format!("{}=/{file}", source.display()));
    berth_e2e::Lab::get()?.bare_berth("sandbox push prometheus:debian").args(files).run()
}

fn run_prometheus(space: &Space, image: &str) -> Result<()> {
    let (kubectl, account) = (&space.kubectl, "--serviceaccount=monitoring:default");
    for namespace in ["monitoring", "berth-system"] {
        let binding = format!("create rolebinding prometheus --clusterrole=view {account} --dry-run=client -o yaml");
        kubectl.within(namespace).apply_yaml(&kubectl.within(namespace).run(&binding)?)?;
    }
    let annotation = |name| format!("__meta_kubernetes_pod_annotation_prometheus_io_{name}");
    let job = json!({
        "job_name": "pods",
        "authorization": { "credentials_file": TOKEN },
        "kubernetes_sd_configs": [{ "role": "pod", "namespaces": { "names": ["monitoring", "berth-system"] } }],
        "relabel_configs": [
            { "source_labels": [annotation("scrape")], "regex": "true", "action": "keep" },
            { "source_labels": ["__meta_kubernetes_pod_ip", annotation("port")], "separator": ":", "target_label": "__address__" },
        ],
    });
    let settings = json!({ "global": { "scrape_interval": "8s" }, "rule_files": ["/monitoring/alerts.yaml"], "scrape_configs": [job] });
    let script =
        r#"echo "$SETTINGS" >/data/settings; exec prometheus --config.file=/data/settings --storage.tsdb.path=/data"#;
    let container = json!({
        "name": "prometheus",
        "image": image,
        "imagePullPolicy": "Always",
        "resources": { "requests": { "cpu": "100m" } },
        "command": ["sh", "-ec", script],
        "env": [{ "name": "SETTINGS", "value": settings.to_string() }],
        "volumeMounts": [{ "name": "data", "mountPath": "/data" }, { "name": "token", "mountPath": "/run/token" }],
    });
    let token = json!({ "sources": [{ "serviceAccountToken": { "audience": "berth-metrics", "path": "token" } }] });
    let volumes = json!([{ "name": "data", "emptyDir": {} }, { "name": "token", "projected": token }]);
    let spec = json!({ "containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1 });
    kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "prometheus" }, "spec": spec }))?;
    kubectl.wait_until("pod prometheus", &["Ready"]).map(drop)
}

fn only_a_granted_token_may_scrape(tenant: &Tenant) -> Result<()> {
    let (space, ip) = (tenant.space, text(&tenant.pods("control-plane")?[0]["status"]["podIP"]).to_owned());
    let scrape = |token: &str| space.lab.fetch_with(&format!("http://{ip}:9090/metrics"), token);
    let bound = space.kubectl.run(&format!("exec prometheus -- cat {TOKEN}"))?;
    refusal(space.lab.fetch(&format!("http://{ip}:9090/metrics")), "401");
    refusal(space.lab.fetch(&format!("http://{ip}:8080/metrics")), "401");
    refusal(scrape(&tenant.kubectl.run("create token default")?), "401");
    refusal(scrape(&space.kubectl.run("create token default --audience=other")?), "401");
    space.kubectl.run("create role other --verb=get --resource=tenantclusters/metrics --resource-name=other")?;
    space.kubectl.run("create rolebinding other --role=other --serviceaccount=monitoring:default")?;
    refusal(scrape(&bound), "403");

    space.kubectl.run("create role demo --verb=get --resource=tenantclusters/metrics --resource-name=demo")?;
    space.kubectl.run("create rolebinding demo --role=demo --serviceaccount=monitoring:default")?;
    eventually(|| scrape(&bound))?;
    let page = scrape(&space.kubectl.run("create token default")?)?;
    assert!(page.lines().all(|line| line.starts_with('#') || line.contains(r#"{tenant="demo","#)));
    // Its strict parser fails with 1. Upstream's names earn advice, which ends with 3.
    let check = "promtool check metrics >/dev/null 2>/data/advice || [ $? = 3 ] || { head /data/advice; exit 1; }";
    space.kubectl.command("exec -i prometheus -- sh -c").arg(check).run_with(&(page + "\n")).map(drop)
}

fn query(space: &Space, expression: &str) -> Result<Vec<Value>> {
    let mut command = space.kubectl.command(&format!("exec prometheus -- promtool query instant -o json {PROMETHEUS}"));
    Ok(items(&serde_json::from_str(&command.arg(expression).run()?)?).to_vec())
}

/// A misspelt metric or label would leave a panel empty, and an alert silent for ever.
fn every_query_finds_series(space: &Space) -> Result<()> {
    let target = json!({ "url": "s3://backups", "secret": "none" });
    let backup = json!({ "schedule": "0 3 * * *", "target": target, "encryption": { "disabled": true }, "drill": {} });
    space.kubectl.patch("tc demo", &json!({ "spec": { "backup": backup } }))?;
    let dashboard: Value = serde_json::from_str(include_str!("../../../../monitoring/dashboard.json"))?;
    let panels = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let filled = |target: &Value| {
        let variables = [("$namespace", "monitoring"), ("$tenant", "demo"), ("$__rate_interval", "2m")];
        variables.iter().fold(text(&target["expr"]).to_owned(), |it, (name, value)| it.replace(name, value))
    };
    let rules: Value = serde_saphyr::from_str(include_str!("../../../../monitoring/alerts.yaml"))?;
    let rules = items(&rules["groups"]).iter().flat_map(|group| items(&group["rules"]));
    let words = rules.flat_map(|rule| text(&rule["expr"]).split(|it: char| it != '_' && !it.is_alphanumeric()));
    let metrics = words.filter(|word| ["berth_", "etcd_", "apiserver_"].iter().any(|lead| word.starts_with(lead)));
    let queries: Vec<_> = panels.map(filled).chain(metrics.map(str::to_owned)).collect();
    assert!(queries.len() > 20, "{queries:?}");
    for expression in queries {
        eventually(|| {
            ensure!(!query(space, &expression)?.is_empty(), "{expression} finds nothing");
            Ok(())
        })?;
    }
    Ok(())
}

fn a_pod_monitor_replaces_the_annotations(tenant: &Tenant) -> Result<()> {
    let (kubectl, crd) = (&tenant.space.kubectl, "crd podmonitors.monitoring.coreos.com");
    kubectl.run(&format!("delete {crd} --ignore-not-found"))?;
    let monitor = json!({ "labels": { "release": "x" }, "interval": "1m", "tokenSecret": "scraper" });
    tenant.edit(&json!({ "monitoring": { "podMonitor": monitor } }))?;
    tenant.wait_for_fault("UpToDate", "KindMissing")?;

    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    kubectl.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": "podmonitors.monitoring.coreos.com" },
        "spec": {
            "group": "monitoring.coreos.com",
            "names": { "kind": "PodMonitor", "plural": "podmonitors" },
            "scope": "Namespaced",
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        },
    }))?;
    let made = eventually(|| kubectl.get("podmonitor demo-api"))?;
    assert_eq!(made["metadata"]["labels"]["release"], "x");
    let token = json!({ "credentials": { "name": "scraper", "key": "token" } });
    assert_eq!(
        made["spec"]["podMetricsEndpoints"],
        json!([{ "port": "metrics", "interval": "60s", "authorization": token }])
    );
    let template = kubectl.get("deployment demo-api")?["spec"]["template"].take();
    assert!(template["metadata"]["annotations"]["prometheus.io/scrape"].is_null());
    assert_eq!(template["spec"]["containers"][0]["ports"][0]["name"], "metrics");

    tenant.edit(&json!({ "monitoring": { "enabled": false } }))?;
    kubectl.wait_until_gone("podmonitor demo-api")?;
    kubectl.run(&format!("delete {crd}")).map(drop)
}
