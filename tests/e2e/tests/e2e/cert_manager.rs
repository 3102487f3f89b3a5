//! cert-manager in a tenant, from its own chart. Its webhook judges every write of its kinds.

use std::process::Command;

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, Tenant, eventually, refusal, step, tools};
use berth_pki::Certificate;
use berth_plan::render::secret;
use serde_json::{Value, json};

#[test]
fn soak_cert_manager_issues_through_a_sleep_and_a_restore() -> Result<()> {
    Space::test("cert-manager", |space| {
        let tenant = space.create("demo", &json!({}), 1)?;
        install(&tenant)?;
        let apply = |kind, name, spec| eventually(|| tenant.kubectl.apply(&resource(kind, name, &spec)));
        apply("Issuer", "root", json!({ "selfSigned": {} }))?;
        apply(
            "Certificate",
            "ca",
            json!({ "isCA": true, "commonName": "ca", "secretName": "ca", "issuerRef": { "name": "root" } }),
        )?;
        apply("Issuer", "ca", json!({ "ca": { "secretName": "ca" } }))?;
        tenant.kubectl.wait_until("issuer ca", &["Ready"])?;
        let authority = certificate(&tenant, "ca")?;
        let works = |name| issues_and_refuses(&tenant, name, &authority);
        step("at first", || works("first"))?;
        step("after a sleep", || {
            space.berth("sleep demo").run()?;
            space.kubectl.wait_until_gone("pods -l berth.dev/tenant=demo")?;
            works("woken")
        })?;
        space.berth("backup demo --no-encrypt --to").arg(space.path("backup")).run()?;
        step("after a restore in place", || {
            tenant.kubectl.run("delete issuer/ca certificate/ca secret/ca")?;
            space.berth("restore demo --yes --from").arg(space.path("backup")).run()?;
            works("restored")
        })?;
        step("in a tenant that is made from the backup", || {
            space.berth("delete demo").run()?;
            space.berth("restore demo --from").arg(space.path("backup")).run()?;
            works("reborn")
        })
    })
}

fn resource(kind: &str, name: &str, spec: &Value) -> Value {
    json!({ "apiVersion": "cert-manager.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
}

fn certificate(tenant: &Tenant, name: &str) -> Result<Certificate> {
    let found = tenant.kubectl.get(&format!("secret {name}"))?;
    Ok(Certificate::parse(&secret::read(&found, "tls.crt").unwrap_or_default())?)
}

fn issues_and_refuses(tenant: &Tenant, name: &str, authority: &Certificate) -> Result<()> {
    let mut spec = json!({ "dnsNames": [format!("{name}.test")], "secretName": name, "issuerRef": { "name": "ca" } });
    eventually(|| tenant.kubectl.apply(&resource("Certificate", name, &spec)))?;
    tenant.kubectl.wait_until(&format!("certificate {name}"), &["Ready"])?;
    ensure!(certificate(tenant, name)?.is_signed_by(authority), "another CA has signed it");
    spec["duration"] = "1s".into();
    refusal(tenant.kubectl.apply(&resource("Certificate", "brief", &spec)), "\"webhook.cert-manager.io\" denied");
    Ok(())
}

fn install(tenant: &Tenant) -> Result<()> {
    let (space, program) = (tenant.space, tools::CERT_MANAGER.path()?);
    tools::CERT_MANAGER.vet()?;
    let image = |role: &str| {
        let mut push = space.lab.bare_berth(&format!("sandbox push cert-manager/{role}:test"));
        push.arg(format!("{}=/cert-manager", program.display())).args(["--", "/cert-manager", role]).run()?;
        anyhow::Ok(json!({ "repository": format!("sandbox.local/cert-manager/{role}"), "tag": "test" }))
    };
    let values = json!({
        "crds": { "enabled": true },
        "securityContext": { "runAsUser": 1000 },
        "image": image("controller")?,
        // The tests' own `main` does not serve it.
        "livenessProbe": { "enabled": false },
        "webhook": { "image": image("webhook")?, "securityContext": { "runAsUser": 1000 } },
        "cainjector": { "image": image("cainjector")?, "securityContext": { "runAsUser": 1000 } },
        "startupapicheck": { "enabled": false },
    });
    let (_, module) = tools::CERT_MANAGER.source("github.com/cert-manager/cert-manager")?;
    let mut helm = Command::new(tools::HELM.path()?);
    helm.env("KUBECONFIG", &tenant.kubectl.kubeconfig).env("NO_PROXY", "*");
    helm.args(["install", "cert-manager", "--namespace=cert-manager", "--create-namespace", "--wait", "--values"]);
    helm.arg(space.file("values.json", &values.to_string())?)
        .arg(module.join("deploy/charts/cert-manager"))
        .run()
        .map(drop)
}
