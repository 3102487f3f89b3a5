//! `berth claim`, `fork`, `restore` and `upgrade`, as far as they come with no running pod.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_plan::objects::{condition, merged};
use berth_testkit::{Run, eventually, refusal};
use serde_json::json;

use crate::access::with_role;
use crate::claims::make_spare_ready;
use crate::{berth, test};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/fixtures");

#[test]
fn a_claim_that_nobody_waits_for_is_withdrawn() -> Result<()> {
    test("claim-command", |space| {
        let kubectl = &space.kubectl;
        refusal(berth(kubectl, "claim ci").run(), "there is no TenantPool");
        space.apply("TenantPool", "ci", &json!({ "template": {} }))?;
        refusal(berth(kubectl, "claim ci --timeout 2s").run(), "gave up waiting for a tenant of ci");
        kubectl.wait_until_gone("tenantclaims")?;
        let waiting = berth(kubectl, "claim ci").start()?;
        eventually(|| kubectl.list("tenantclaims")?.pop().context("there is no claim"))?;
        Command::new("kill").arg(waiting.id().to_string()).run()?;
        refusal(waiting.finish(), "143");
        kubectl.wait_until_gone("tenantclaims")?;

        let spare = make_spare_ready(kubectl)?;
        let file = kubectl.kubeconfig.with_file_name("claimed");
        assert_eq!(berth(kubectl, "claim ci --timeout 1m --save-kubeconfig").arg(&file).run()?, spare);
        assert!(std::fs::read_to_string(file)?.contains("client-key-data"));
        Ok(())
    })
}

#[test]
fn a_fork_that_is_under_way_is_not_begun_again() -> Result<()> {
    test("fork-command", |space| {
        let kubectl = &space.kubectl;
        refusal(berth(kubectl, "fork demo copy").run(), "there is no tenant demo");
        for tenant in ["demo", "taken"] {
            berth(kubectl, &format!("create {tenant} --no-wait")).run()?;
        }
        refusal(berth(kubectl, "fork demo taken").run(), "tenant taken exists");
        for _ in 0..2 {
            refusal(berth(kubectl, "fork demo copy --own-etcd --timeout 2s").run(), "goes on without this command");
        }
        let restores = kubectl.list("restores")?;
        ensure!(restores.len() == 1 && restores[0]["spec"]["storage"] == json!({}), "{restores:?}");
        Ok(())
    })
}

#[test]
fn a_restore_from_a_file_can_be_repeated() -> Result<()> {
    test("restore-command", |space| {
        let kubectl = &space.kubectl;
        let restore = |words: &str| {
            let mut command = berth(kubectl, &format!("restore {words} --timeout 2s"));
            command
                .args([format!("--from={FIXTURES}/format-1.berth.age"), format!("--key={FIXTURES}/format-1.key")])
                .run()
        };
        refusal(restore("Bad_Name"), "Bad_Name");
        assert_eq!(kubectl.run("get tc,workerpools,secrets --output=name")?, "");
        for _ in 0..2 {
            refusal(restore("demo"), "gave up waiting for the restore to begin");
        }
        kubectl.get("secret demo-ca")?;
        refusal(restore("demo --datastore other"), "waits for its data in other storage");
        refusal(restore("twin"), "may still have the backup's keys");
        Ok(())
    })
}

#[test]
fn machines_that_follow_the_spec_cannot_be_skipped() -> Result<()> {
    test("upgrade-command", |space| {
        space.apply("TenantCluster", "demo", &json!({ "upgradeMachines": true }))?;
        refusal(berth(&space.kubectl, "upgrade demo --version 1.34.3 --skip-machines").run(), "spec.upgradeMachines");
        Ok(())
    })
}

#[test]
fn an_editor_upgrades_without_the_right_to_create_operations() -> Result<()> {
    test("editors-upgrade", |space| {
        space.apply("TenantCluster", "demo", &json!({ "version": "v1.34.3", "paused": true }))?;
        let tenant = space.kubectl.wait_until("tc demo", &["Paused"])?;
        let paused = condition(&tenant, "Paused").context("it is not paused")?;
        let conditions = ["Paused", "Ready", "UpToDate"].map(|it| merged(paused.clone(), json!({ "type": it })));
        space.kubectl.patch_status("tc demo", &json!({ "version": "v1.34.3", "conditions": conditions }))?;
        let editor = with_role(space, "ada", "berth-edit")?;
        let said = berth(&editor, "upgrade demo --version 1.34.3").start()?.finish_for_messages()?;
        assert!(said.contains("machines stay as they are") && said.contains("runs v1.34.3"), "{said}");
        Ok(())
    })
}

#[test]
fn a_list_of_all_contexts_shows_each_tenant_once_and_names_those_that_do_not_answer() -> Result<()> {
    test("all-contexts", |space| {
        space.apply("TenantCluster", "demo", &json!({}))?;
        let view = space.kubectl.run("config view --raw --flatten --output=json")?;
        let kubectl = space.kubectl.with_kubeconfig(space.file("contexts", &view)?).within(space.name());
        let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
        kubectl.run(&format!("config set-cluster silent --server=http://{}", silent.local_addr()?))?;
        for (context, cluster) in [("twin", "test"), ("silent", "silent")] {
            kubectl.run(&format!("config set-context {context} --cluster={cluster} --user=test"))?;
        }
        let mut list = berth(&kubectl, "list --all-contexts --timeout 5s").start()?;
        eventually(|| list.has_ended()?.then_some(()).context("it still runs"))?;
        let table = list.stdout()?;
        assert_eq!(table.lines().filter(|line| line.contains("all-contexts   demo")).count(), 1, "{table}");
        refusal(list.finish(), "the list lacks the tenants of silent");
        Ok(())
    })
}

#[test]
fn the_gateway_believes_no_route_from_a_config_map() -> Result<()> {
    test("forged-route", |space| {
        let kubectl = &space.kubectl;
        space.apply("TenantCluster", "demo", &json!({}))?;
        let route = kubectl.wait_until("tc demo", &["EndpointReady"])?["status"]["gateway"].take();
        kubectl.patch("tc demo", &json!({ "spec": { "endpoint": { "type": "LoadBalancer" } } }))?;
        kubectl.wait_for_fault("tc demo", "EndpointReady", "AddressPending")?;
        let stored = kubectl.get("configmap demo-address")?["data"]["address.json"].take();
        let mut forged: serde_json::Value = serde_json::from_str(stored.as_str().unwrap_or_default())?;
        forged["route"]["forwardTo"] = "10.96.0.1:443".into();
        forged["route"]["names"]["stem"] = "another".into();
        forged["users"] = "forged.example:443".into();
        kubectl.patch("configmap demo-address", &json!({ "data": { "address.json": forged.to_string() } }))?;
        let status = eventually(|| {
            let status = kubectl.get("tc demo")?["status"].take();
            ensure!(status["endpoint"] == "https://forged.example:443", "it is not read yet");
            Ok(status)
        })?;
        assert_eq!(status["gateway"], route);
        Ok(())
    })
}
