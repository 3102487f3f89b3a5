//! The work of the platform's admin.

use anyhow::Result;
use berth_plan::objects::{merged, name};
use berth_testkit::{Browser, Namespace, Run};
use serde_json::json;

use super::visit;
use crate::access::identity;
use crate::claims::make_spare_ready;
use crate::policies::bind;
use crate::test;

#[test]
fn an_admin_claims_approves_and_pauses() -> Result<()> {
    test("console-platform", |space| {
        let (kubectl, own) = (&space.kubectl, space.name());
        bind(space, json!({ "limits": { "tenants": 9 } }))?;
        space.apply("TenantPool", "ci", &json!({ "template": {} }))?;
        space.apply("Host", own, &json!({ "key": "0".repeat(64) }))?;
        space.apply("DataStore", own, &json!({ "driver": "PostgreSQL", "connectionSecret": "none" }))?;
        space.apply("Operation", "reboot", &json!({ "cluster": "none", "reboot": {} }))?;
        let spare = make_spare_ready(kubectl)?;
        visit(kubectl, |browser, url| {
            let (section, row) =
                (|name: &str| browser.click(&format!(".side [href^='/{name}']")), format!("[id$='/{own}']"));
            section("pools")?;
            browser.press("Claim")?;
            browser.fill("ttl", "soon")?;
            browser.press("Claim")?;
            browser.wait_for("[role=alert]", "a length of time")?;
            browser.fill("ttl", "2h")?;
            browser.press("Claim")?;
            browser.press("Download its kubeconfig")?;
            assert_eq!(
                identity(&browser.downloaded(&format!("{spare}.kubeconfig"))?)?,
                "management:admin berth:admins 2h"
            );
            browser.wait_for_all("#buttons :is(a, button)", &["Go to the tenant"])?;
            browser.open(&format!("{url}/pools?tab=claims&namespace={own}"))?;
            browser.wait_for("tbody tr", name(&kubectl.list("tenantclaims")?[0]))?;

            pages(space, browser)?;

            section("datastores")?;
            browser.wait_for(&row, "SecretMissing")?;
            section("policies")?;
            browser.wait_for(&row, "tenants: 9")?;
            section("hosts")?;
            browser.click(&format!("{row} .button"))?;
            browser.press("Approve")?;
            browser.wait_for(".steps", "is approved")?;
            assert_eq!(kubectl.get(&format!("host {own}"))?["spec"]["approved"], true);

            browser.open(&format!("{url}/operations?namespace={own}"))?;
            browser.press("reboot")?;
            for (label, is_paused) in [("Pause", true), ("Resume", false)] {
                browser.press(label)?;
                browser.wait_for("[role=status]", "Done")?;
                assert_eq!(kubectl.get("operation reboot")?["spec"]["paused"], is_paused);
                browser.press("Go to the operation")?;
            }
            progress_by_node(space, browser)
        })?;
        kubectl.run(&format!("delete host/{own} datastore/{own} --timeout=4m")).map(drop)
    })
}

/// On the page of the Operation, whose tenant does not exist. So the operator has no news of its nodes.
fn progress_by_node(space: &Namespace, browser: &Browser) -> Result<()> {
    let steps = ["Drain", "Reboot", "Uncordon"];
    let group = json!({ "name": "workers", "steps": steps, "nodes": 3, "succeeded": 1, "skipped": 0, "next": ["c"] });
    let (task, time) = (json!({ "node": "a", "group": "workers", "phase": "Succeeded" }), "2020-01-01T00:00:00Z");
    let done = merged(task, json!({ "startedAt": time }));
    let running = json!({ "node": "b", "phase": "Running", "step": "Reboot", "stepNumber": 2, "message": "booting" });
    let status = json!({ "groups": [group], "tasks": [done, merged(done.clone(), running)] });
    space.kubectl.patch_status("operation reboot", &status)?;
    browser.wait_for("td[data-label=Progress]", "1 of 3")?;
    browser.wait_for_all("td[data-label=Phase]", &["Succeeded", "Running"])?;
    browser.wait_for("[id$='workers/b']", "Step 2 of 3")?;
    browser.wait_for("[id$='workers/b']", "booting")
}

/// On the list of claims, which has one so far.
fn pages(space: &Namespace, browser: &Browser) -> Result<()> {
    let claim = |number| {
        let metadata = json!({ "name": format!("waiting-{number:02}") });
        json!({ "apiVersion": "berth.dev/v1alpha1", "kind": "TenantClaim", "metadata": metadata, "spec": { "pool": "none" } })
    };
    let claims: String = (1..=50).map(|number| claim(number).to_string()).collect();
    space.kubectl.command("create --validate=false --filename=-").run_with(&claims)?;
    browser.wait_for(".pager", "1–50 of 51")?;
    browser.press("Next")?;
    browser.wait_for_all("tbody b", &["waiting-50"])
}
