//! Publishing through the sandbox's ingress controller. The manual's own example is in `onboarding`.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Machine, Run, Space, Tenant, eventually, step, tools};
use berth_pki::{Authority, Leaf};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

pub fn curl(url: &str, flags: &[&str]) -> Result<String> {
    Command::new("curl").args(["--noproxy", "*", "--fail", "--silent", "--show-error", url]).args(flags).run()
}

fn has_event(tenant: &Tenant, words: &str) -> Result<()> {
    eventually(|| {
        let events = tenant.kubectl.run("get events --field-selector=source=berth")?;
        ensure!(events.contains(words), "{events}");
        Ok(())
    })
}

#[test]
fn soak_ingresses_and_routes_are_published_under_a_granted_domain() -> Result<()> {
    Space::test_with_policies("ingress", "ingress", publish)
}

fn publish(space: &Space) -> Result<()> {
    let ([http, https], now) = (space.lab.ingress_ports()?, Timestamp::now());
    let tenant = space.create("demo", &json!({}), 1)?;
    tenant.serve_web("web", 1)?;
    let (pod, url) = (
        tenant.kubectl.run("get pods --output=jsonpath={.items[0].metadata.name}")?,
        format!("https://shop.apps.localhost:{https}"),
    );
    let authority = Authority::generate("ca", now)?;
    let ca = space.file("ca.crt", &authority.pair().public)?.display().to_string();
    let serves = |url: &str, flags: &[&str]| {
        let page = curl(url, flags)?;
        ensure!(page == pod, "{page}");
        Ok(())
    };
    let create = "create ingress web --rule=shop.apps.localhost/*=web:80,tls=shop";

    step("nothing until a domain is granted", || {
        tenant.kubectl.run(create)?;
        has_event(&tenant, "nothing is published until the platform's admin grants a domain")?;
        let grant =
            json!({ "domains": ["apps.localhost"], "className": "traefik", "httpPort": http, "httpsPort": https });
        let selector = json!({ "matchLabels": { "kubernetes.io/metadata.name": space.name() } });
        space.apply("TenantPolicy", "ingress", &json!({ "namespaceSelector": selector, "ingress": grant }))?;
        eventually(|| serves(&url, &["--insecure"]))
    })?;
    step("its own certificate", || {
        let pair = authority.issue(
            &Leaf::server("shop", ["shop.apps.localhost".into()]),
            SignedDuration::from_hours(1),
            now,
        )?;
        tenant
            .kubectl
            .put_secret("shop", &[("tls.crt".into(), pair.public), ("tls.key".into(), pair.private)].into())?;
        eventually(|| serves(&url, &["--cacert", &ca]))?;
        assert_eq!(tenant.wait_until(&["RoutesPublished"])?["status"]["urls"], json!([url]));
        assert_eq!(
            tenant.kubectl.get("ingress web")?["status"]["loadBalancer"]["ingress"][0]["hostname"],
            "shop.apps.localhost"
        );
        Ok(())
    })?;
    step("its node port is closed on a machine", || is_closed_on_a_machine(&tenant))?;
    // Before the steps that make the gateway dial anew.
    tenant.kubectl.apply(&json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": "only-the-port" },
        "spec": { "podSelector": {}, "ingress": [{ "ports": [{ "port": 8080 }] }] },
    }))?;
    step("a host has one owner", || {
        space.apply("WorkerPool", "other", &json!({ "cluster": "other", "replicas": 0 }))?;
        let other = space.create("other", &json!({}), 0)?;
        other.kubectl.run(create)?;
        has_event(&other, "shop.apps.localhost belongs to another")?;
        space.kubectl.run("delete tc other --wait=false").map(drop)
    })?;
    step("an HTTPRoute", || {
        an_http_route_is_served(&tenant, &|flags| serves(&format!("http://api.apps.localhost:{http}"), flags))
    })?;
    step("requests keep it awake, and wake it", || {
        tenant.edit(&json!({ "sleep": { "afterIdle": "20s" } }))?;
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(45) {
            serves(&url, &["--cacert", &ca])?;
            std::thread::sleep(Duration::from_secs(2));
        }
        assert_eq!(space.kubectl.get("tc demo")?["status"]["sleep"]["since"], Value::Null);
        tenant.wait_for_fault("Ready", "Asleep")?;
        space.kubectl.wait_until_gone("pods -l berth.dev/tenant=demo")?;
        serves(&url, &["--cacert", &ca])?;
        tenant.edit(&json!({ "sleep": null }))
    })?;
    step("the end of the grant", || {
        space.kubectl.patch("tenantpolicy ingress", &json!({ "spec": { "ingress": null } }))?;
        tenant.wait_for_fault("RoutesPublished", "NameNotGranted")?;
        assert_eq!(tenant.kubectl.get("ingress web")?["status"]["loadBalancer"], json!({}));
        let left =
            space.kubectl.run("get ingresses,httproutes,services,secrets --namespace=berth-system --output=name")?;
        ensure!(!left.contains("ingress-demo"), "{left}");
        Ok(())
    })
}

/// The machine has a pod of its own, so that only the agent stands in the way.
fn is_closed_on_a_machine(tenant: &Tenant) -> Result<()> {
    let (kubectl, machine) = (&tenant.kubectl, Machine::add(tenant.space.lab, "ingress-edge", "")?);
    tenant.join(&machine)?;
    let overrides = json!({ "spec": { "nodeName": machine.name, "terminationGracePeriodSeconds": 0 } });
    kubectl.run(&format!("run edge --image={BUSYBOX} --overrides={overrides} -- httpd -f -p 8080 -h /etc"))?;
    kubectl.run("expose pod edge --type=NodePort --port=8080")?;
    kubectl.run("create ingress edge --rule=edge.apps.localhost/*=edge:8080")?;
    let fetch = |service: &Value| {
        let url = format!("http://{}:{}/hostname", machine.address()?, service["spec"]["ports"][0]["nodePort"]);
        tenant.space.lab.shell("management", &format!("curl -fsS -m 3 {url}"))
    };
    let added = eventually(|| {
        let mut services = kubectl.list("services --selector=berth.dev/set")?.into_iter();
        services.find(|it| it["spec"]["selector"]["run"] == "edge").context("Berth has added no Service")
    })?;
    assert_eq!(eventually(|| fetch(&kubectl.get("service edge")?))?, "edge");
    berth_e2e::refusal(fetch(&added), "timed out");
    // Without the label that the agent selects by, the same port answers.
    tenant.edit(&json!({ "paused": true }))?;
    eventually(|| {
        kubectl.run(&format!("label service {} berth.dev/set-", berth_plan::objects::name(&added)))?;
        fetch(&added)
    })?;
    kubectl.run(&format!("delete ingress/edge service/edge pod/edge node/{} --wait=false", machine.name))?;
    tenant.edit(&json!({ "paused": false }))
}

fn an_http_route_is_served(tenant: &Tenant, serves: &dyn Fn(&[&str]) -> Result<()>) -> Result<()> {
    let (outside, definitions) =
        (&tenant.space.kubectl, tools::definitions("sigs.k8s.io/gateway-api")?.join("config/crd/standard"));
    outside.command("apply --server-side --filename").arg(&definitions).run()?;
    tenant
        .kubectl
        .command("apply --server-side --filename")
        .arg(definitions.join("gateway.networking.k8s.io_httproutes.yaml"))
        .run()?;
    let object = |kind: &str, name: &str, spec: Value| json!({ "apiVersion": "gateway.networking.k8s.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    let listener = json!({ "name": "web", "port": 8000, "protocol": "HTTP", "allowedRoutes": { "namespaces": { "from": "All" } } });
    eventually(|| {
        outside.apply(&object("GatewayClass", "traefik", json!({ "controllerName": "traefik.io/gateway-controller" })))
    })?;
    eventually(|| {
        outside.apply(&object("Gateway", "edge", json!({ "gatewayClassName": "traefik", "listeners": [listener] })))
    })?;
    outside.patch(
        "tenantpolicy ingress",
        &json!({ "spec": { "ingress": { "gateway": { "name": "edge", "namespace": outside.namespace } } } }),
    )?;
    let rule = json!({ "matches": [{ "headers": [{ "name": "tier", "value": "gold" }] }], "backendRefs": [{ "name": "web", "port": 80 }] });
    let route = json!({ "parentRefs": [{ "name": "berth" }], "hostnames": ["api.apps.localhost"], "rules": [rule] });
    eventually(|| tenant.kubectl.apply(&object("HTTPRoute", "api", route.clone())))?;
    eventually(|| serves(&["--header", "tier: gold"]))?;
    berth_e2e::refusal(serves(&[]), "404");
    assert_eq!(tenant.kubectl.get("httproute api")?["status"]["parents"][0]["conditions"][0]["status"], "True");
    Ok(())
}
