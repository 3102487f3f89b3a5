//! Restores that are refused, that wait, or whose pod does not bring the file.

use anyhow::{Context, Result, ensure};
use berth_plan::objects::{merged, name};
use berth_testkit::{Kubectl, Run, eventually, refusal};
use serde_json::{Value, json};

use crate::{berth, test};

const URL: &str = "s3://backups/all";

#[test]
fn bad_restores_are_refused_with_the_cause() -> Result<()> {
    test("bad-restores", |space| {
        let from = |source: Value| json!({ "cluster": "demo", "from": source });
        let fork = from(json!({ "cluster": "other" }));
        for (spec, cause) in [
            (json!({ "cluster": "demo" }), "spec.from: Required value"),
            (from(json!({})), "set one of backup, url and cluster"),
            (from(json!({ "backup": "b", "cluster": "other" })), "set one of backup, url and cluster"),
            (from(json!({ "url": URL })), "set secret, or serviceAccount"),
            (from(json!({ "url": "https://a.test/b", "secret": "s3" })), "must be s3://BUCKET/PATH"),
            (from(json!({ "cluster": "other", "keySecret": "key" })), "a fork reads no bucket"),
            (from(json!({ "cluster": "demo" })), "must be a new name for a fork"),
            (merged(fork.clone(), json!({ "replaceWithAnotherTenant": true })), "has no effect on a fork"),
        ] {
            refusal(space.apply("Restore", "bad", &spec), cause);
        }
        space.apply("Restore", "fixed", &fork)?;
        let change = json!({ "spec": { "cluster": "third" } });
        refusal(space.kubectl.patch("restore fixed", &change), "create another Restore");
        Ok(())
    })
}

#[test]
fn a_restore_waits_for_its_source_and_fails_with_its_backup() -> Result<()> {
    test("restore-sources", |space| {
        let kubectl = &space.kubectl;
        space.apply("Restore", "fork", &json!({ "cluster": "copy", "from": { "cluster": "none" } }))?;
        space.apply("Restore", "demo", &json!({ "cluster": "demo", "from": { "backup": "last" } }))?;
        let message = kubectl.wait_for_fault("restore fork", "Ready", "TenantMissing")?;
        assert!(message.contains("TenantCluster restore-sources/none"), "{message}");
        let message = kubectl.wait_for_fault("restore demo", "Ready", "Waiting")?;
        assert!(message.contains("there is no Backup restore-sources/last"), "{message}");

        space.apply("Backup", "last", &json!({ "cluster": "demo", "target": { "url": URL, "secret": "s3" } }))?;
        eventually(|| {
            let message = kubectl.wait_for_fault("restore demo", "Ready", "Waiting")?;
            ensure!(message.contains("is not made yet"), "{message}");
            Ok(())
        })?;
        kubectl.wait_for_fault("backup last", "Ready", "Waiting")?;
        kubectl.patch_status("backup last", &json!({ "finishedAt": "2020-01-01T00:00:00Z" }))?;
        let message = kubectl.wait_for_fault("restore demo", "Ready", "RestoreFailed")?;
        assert!(message.contains("has no file in a bucket"), "{message}");
        assert_eq!(kubectl.run("get tc,pods --output=name")?, "");
        kubectl.run("delete restores --all --timeout=4m").map(drop)
    })
}

/// As a kubelet would report of the Restore's only pod, once that is not `earlier`. Returns its name.
fn end_pod(kubectl: &Kubectl, earlier: &str, end: &Value) -> Result<String> {
    let pod = eventually(|| {
        let mut pods = kubectl.list("pods")?;
        pods.pop().filter(|pod| pods.is_empty() && name(pod) != earlier).context("there is no new pod, or an old one")
    })?;
    let container = json!({ "name": pod["spec"]["containers"][0]["name"], "state": { "terminated": end } });
    let status = json!({ "status": { "phase": "Failed", "containerStatuses": [container] } });
    let mut patch = kubectl.command("patch pod --subresource=status --type=merge");
    patch.args([name(&pod), "--patch", &status.to_string()]).run()?;
    Ok(name(&pod).to_owned())
}

#[test]
fn a_restore_begins_again_if_its_pod_is_killed_but_not_if_the_file_is_refused() -> Result<()> {
    test("restore-pods", |space| {
        let kubectl = &space.kubectl;
        kubectl.run(
            "create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=a --from-literal=AWS_SECRET_ACCESS_KEY=b",
        )?;
        space.apply("Restore", "demo", &json!({ "cluster": "demo", "from": { "url": URL, "secret": "s3" } }))?;
        let killed = end_pod(kubectl, "", &json!({ "exitCode": 137, "reason": "OOMKilled" }))?;
        end_pod(kubectl, &killed, &json!({ "exitCode": 1, "message": "the file is cut short" }))?;

        for condition in ["Ready", "Checked"] {
            let message = kubectl.wait_for_fault("restore demo", condition, "RestoreFailed")?;
            assert!(message.contains("the file is cut short"), "{message}");
        }
        let status = kubectl.get("restore demo")?["status"].take();
        assert!(status["retries"] == 1 && status["finishedAt"].is_string(), "{status}");
        kubectl.wait_until_gone("tc,pods,networkpolicies,secrets --field-selector=metadata.name!=s3")
    })
}

#[test]
fn the_pod_of_a_killed_listing_is_deleted_by_the_next_once_it_has_ended() -> Result<()> {
    test("killed-listing", |space| {
        let kubectl = &space.kubectl;
        let list = |flag: &str| berth(kubectl, &format!("backup list demo --from {URL} --secret s3 {flag}"));
        let mut killed = list("").start()?;
        let left = eventually(|| kubectl.list("pods")?.pop().context("there is no pod yet"))?;
        killed.kill();
        refusal(list("--timeout=1s").run(), "gave up waiting for the bucket");
        assert_eq!(kubectl.run("get pods --output=name")?, format!("pod/{}", name(&left)));
        kubectl.patch_status(&format!("pod {}", name(&left)), &json!({ "phase": "Failed" }))?;
        refusal(list("--timeout=1s").run(), "gave up waiting for the bucket");
        assert_eq!(kubectl.run("get pods --output=name")?, "");
        Ok(())
    })
}
