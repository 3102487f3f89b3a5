//! The console as it is installed. Its pod is a process here, and the browser sends the header that a proxy would.

use std::process::Command;

use anyhow::{Context, Result};
use berth_api::roles::{CONFIG_VARIABLE, port};
use berth_api::settings::{CONSOLE, DEFAULT_NAMESPACE};
use berth_plan::objects::{items, text};
use berth_testkit::{Background, Browser, Http, Namespace, Run, eventually, refusal};
use serde_json::{Value, json};

use crate::{berth, test};

fn start(space: &Namespace, url: &str) -> Result<Background> {
    let system = space.kubectl.within(DEFAULT_NAMESPACE);
    let install =
        |url: &str| berth(&system, "install --dry-run --image=b:1 --output=json --console-url").arg(url).run();
    for unsound in ["http://console.test", "https://console.test/path", "https://user@console.test"] {
        refusal(install(unsound), "must be an https URL with no path");
    }
    let all: Value = serde_json::from_str(&install(url)?)?;
    let own: Vec<_> = items(&all["items"]).iter().filter(|it| it.to_string().contains(CONSOLE)).collect();
    // So no binding names its account.
    assert_eq!(own.iter().map(|it| text(&it["kind"])).collect::<Vec<_>>(), ["ServiceAccount", "Deployment", "Service"]);
    for object in &own {
        system.command("create --dry-run=server --filename=-").run_with(&object.to_string())?;
    }
    let pod = &own[1]["spec"]["template"]["spec"];
    assert_eq!(pod["automountServiceAccountToken"], false);
    assert_eq!(pod["containers"][0]["resources"]["limits"]["memory"], "1Gi");

    let (container, ca_file) = (&pod["containers"][0], space.kubectl.kubeconfig.with_file_name("ca.crt"));
    let config =
        items(&container["env"]).iter().find(|it| it["name"] == CONFIG_VARIABLE).context("it has no settings")?;
    let mut config: Value = serde_json::from_str(text(&config["value"]))?;
    config["caFile"] = json!(ca_file);
    let api = space.kubectl.run("config view --output=jsonpath={.clusters[0].cluster.server}")?;
    let (host, port) = api.trim_start_matches("https://").split_once(':').context("the API has no port")?;
    let mut console = Command::new(env!("CARGO_BIN_EXE_berth"));
    console.args(items(&container["args"]).iter().map(text)).env(CONFIG_VARIABLE, config.to_string());
    // It must not fall back on a kubeconfig that it finds.
    console.env("KUBECONFIG", &space.kubectl.kubeconfig);
    console.envs([("KUBERNETES_SERVICE_HOST", host), ("KUBERNETES_SERVICE_PORT", port)]).start()
}

/// kubectl's flags for the user of an `Authorization` header.
fn by_token(space: &Namespace, header: &str) -> Result<String> {
    let server = space.kubectl.run("config view --output=jsonpath={.clusters[0].cluster.server}")?;
    let ca = space.kubectl.kubeconfig.with_file_name("ca.crt");
    Ok(format!("--server={server} --certificate-authority={} --token={}", ca.display(), &header["Bearer ".len()..]))
}

#[test]
fn each_request_has_only_the_rights_of_its_own_token() -> Result<()> {
    test("console-tokens", |space| {
        let (kubectl, http, url) = (&space.kubectl, Http::new()?, format!("http://127.0.0.1:{}", port::CONSOLE));
        let console = start(space, &url)?;
        eventually(|| http.get(&format!("{url}/healthz"), &[("host", "10.0.0.1")]))
            .with_context(|| console.last_messages())?;
        space.apply("TenantCluster", "demo", &json!({ "sleep": { "asleep": true } }))?;
        let account = |name: &str| {
            kubectl.run(&format!("create serviceaccount {name}"))?;
            anyhow::Ok(format!("Bearer {}", kubectl.run(&format!("create token {name}"))?))
        };
        let (renewed, stranger) = (account("editor")?, account("stranger")?);
        kubectl.run("create secret generic first")?;
        let editor = kubectl.run("create token editor --bound-object-kind=Secret --bound-object-name=first")?;
        let editor = format!("Bearer {editor}");
        kubectl.run("create rolebinding editor --clusterrole=berth-edit --serviceaccount=console-tokens:editor")?;
        let list = format!("{url}/?namespace={}", space.name());
        assert_eq!(http.get(&list, &[])?.status, 401);
        assert_eq!(http.get(&list, &[("authorization", "Bearer unknown")])?.status, 401);

        let browser = Browser::start()?;
        browser.devtools("Network.enable", &json!({}))?;
        browser.devtools("Network.setExtraHTTPHeaders", &json!({ "headers": { "Authorization": editor } }))?;
        browser.open(&url)?;
        browser.wait_for(".empty", "may not list tenantclusters in namespace default")?;
        browser.fill("namespace", space.name())?;
        browser.press("demo")?;
        browser.wait_for(".user", "system:serviceaccount:console-tokens:editor")?;
        browser.press("Wake")?;
        browser.wait_for(".steps", "Wait for demo to wake")?;
        assert_ne!(kubectl.get("tc demo")?["spec"]["sleep"]["asleep"], true);

        let (task, as_stranger) =
            (browser.evaluate("return location.href", &[])?, [("authorization", &*stranger), ("origin", &url)]);
        assert!(!http.get(&list, &as_stranger)?.body.contains("demo"));
        assert_eq!(http.get(text(&task), &as_stranger)?.status, 404);
        let form = format!("confirmation=demo&uid={}", text(&kubectl.get("tc demo")?["metadata"]["uid"]));
        assert_eq!(
            http.post_form(&format!("{url}/tenants/console-tokens/demo/delete"), &as_stranger, &form)?.status,
            403
        );
        assert!(kubectl.get("tc demo")?["metadata"]["deletionTimestamp"].is_null());

        let to_disk = "place=A+file+on+this+computer&file=%2Ftmp%2Fplanted&key-file=%2Ftmp%2Fplanted.key";
        let as_editor = [("authorization", &*editor), ("origin", &url)];
        let answer = http.post_form(&format!("{url}/tenants/console-tokens/demo/back-up"), &as_editor, to_disk)?;
        assert!(answer.body.contains("has no files of yours"), "{}", answer.body);

        // The task sees the tenant go, although the token that began it has ended.
        browser.devtools("Network.setExtraHTTPHeaders", &json!({ "headers": { "Authorization": renewed } }))?;
        browser.reload()?;
        kubectl.run("delete secret first")?;
        let ask_the_api = || kubectl.run(&format!("auth whoami --kubeconfig=/dev/null {}", by_token(space, &editor)?));
        eventually(|| {
            ask_the_api().err().filter(|it| format!("{it:#}").contains("Unauthorized")).context("it still works")
        })?;
        kubectl.run("delete tc demo --wait=false")?;
        browser.wait_for("[role=alert]", "demo")?;
        assert!(!browser.texts("[role=alert]")?.concat().to_lowercase().contains("unauthorized"));

        kubectl.run("delete serviceaccount editor")?;
        browser.wait_for("h1", "does not accept your credentials")?;
        assert!(!(console.stdout()? + &console.stderr()?).contains(&editor["Bearer ".len()..]));
        Ok(())
    })
}
