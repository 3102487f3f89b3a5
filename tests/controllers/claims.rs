//! TenantClaims, from a pool whose tenants are only said to be ready.

use anyhow::{Context, Result, ensure};
use berth_plan::objects::{condition, merged, name, text};
use berth_testkit::{Kubectl, eventually, refusal};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::test;

/// Pauses the pool's spare, so that a status which says `Ready` stays. Returns its name.
pub fn make_spare_ready(kubectl: &Kubectl) -> Result<String> {
    let spare = eventually(|| kubectl.list("tc -l berth.dev/spare-of=ci")?.pop().context("the pool has no spare"))?;
    let what = format!("tc {}", name(&spare));
    eventually(|| kubectl.get(&format!("secret {}-kubeconfig", name(&spare))))?;
    // The status is written after the Secret, and a pause in between would leave it without the address.
    eventually(|| kubectl.get(&what)?["status"]["endpoint"].as_str().map(drop).context("it has no address"))?;
    kubectl.patch(&what, &json!({ "spec": { "paused": true } }))?;
    let paused = kubectl.wait_until(&what, &["Paused"])?;
    let paused = condition(&paused, "Paused").context("it is not paused")?;
    let ready = merged(paused.clone(), json!({ "type": "Ready", "reason": "Ready" }));
    kubectl.patch_status(&what, &json!({ "conditions": [ready, paused] }))?;
    Ok(name(&spare).to_owned())
}

/// The claim that has the tenant, once the tenant runs on.
fn holder(kubectl: &Kubectl, tenant: &str) -> Result<Value> {
    let claim = eventually(|| {
        let mut claims = kubectl.list("tenantclaims")?;
        claims.retain(|claim| claim["status"]["cluster"] == tenant);
        assert!(claims.len() < 2, "{tenant} was handed out twice");
        claims.pop().with_context(|| format!("no claim has {tenant}"))
    })?;
    kubectl.patch(&format!("tc {tenant}"), &json!({ "spec": { "paused": false } }))?;
    kubectl.wait_until(&format!("tenantclaim {}", name(&claim)), &["Ready"])
}

#[test]
fn each_claim_gets_one_tenant_and_they_end_together() -> Result<()> {
    test("claims", |space| {
        let kubectl = &space.kubectl;
        for claim in ["a", "b"] {
            space.apply("TenantClaim", claim, &json!({ "pool": "ci" }))?;
        }
        kubectl.wait_for_fault("tenantclaim a", "Ready", "PoolMissing")?;
        let spec = json!({ "storage": { "etcd": { "volume": { "emptyDir": {} } } } });
        space.apply("TenantPool", "ci", &json!({ "template": { "spec": spec } }))?;
        kubectl.wait_for_fault("tenantclaim a", "Ready", "Waiting")?;

        let (began, first) = (Timestamp::now(), make_spare_ready(kubectl)?);
        let winner = holder(kubectl, &first)?;
        kubectl.get(&format!("secret {}", text(&winner["status"]["kubeconfigSecret"])))?;
        let handed_out = text(&winner["status"]["expiresAt"]).parse::<Timestamp>()? - SignedDuration::from_hours(1);
        assert!((began..=Timestamp::now() + SignedDuration::from_secs(1)).contains(&handed_out), "{winner}");

        // As after a restore of the management cluster. It must not take the next one.
        let winner = format!("tenantclaim {}", name(&winner));
        kubectl.run(&format!(r#"patch {winner} --subresource=status --type=merge --patch={{"status":null}}"#))?;
        let second = make_spare_ready(kubectl)?;
        let other = format!("tenantclaim {}", name(&holder(kubectl, &second)?));
        assert!(first != second && winner != other);
        assert_eq!(kubectl.wait_until(&winner, &["Ready"])?["status"]["cluster"], first);

        kubectl.run("delete tenantpool ci --timeout=4m")?;
        kubectl.run(&format!("delete {winner} --timeout=4m"))?;
        let left = kubectl.list("tc")?;
        ensure!(left.iter().map(name).eq([&*second]), "{left:?}");

        kubectl.run(&format!("annotate tc {second} --overwrite berth.dev/expires-at={began:.0}"))?;
        kubectl.wait_for_fault(&other, "Ready", "TenantDeleted")?;
        kubectl.patch(&other, &json!({ "spec": { "deleteWithTenant": true } }))?;
        kubectl.wait_until_gone("tenantclaims,tc")
    })
}

#[test]
fn bad_claims_and_changes_to_a_claim_are_refused() -> Result<()> {
    test("bad-claims", |space| {
        refusal(space.apply("TenantClaim", "bad", &json!({})), "spec.pool: Required value");
        refusal(space.apply("TenantClaim", "bad", &json!({ "pool": "ci", "ttl": "soon" })), "spec.ttl");
        space.apply("TenantClaim", "fixed", &json!({ "pool": "ci" }))?;
        let change = |spec: Value| space.kubectl.patch("tenantclaim fixed", &json!({ "spec": spec }));
        refusal(change(json!({ "pool": "other" })), "create another TenantClaim");
        refusal(change(json!({ "ttl": "2h" })), "berth.dev/expires-at");
        space.kubectl.run("delete tenantclaim fixed --timeout=4m").map(drop)
    })
}
