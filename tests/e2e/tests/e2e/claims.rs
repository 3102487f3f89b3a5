//! Pools of tenants that stand ready.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use berth_e2e::{Run, Space, eventually, refusal};
use berth_plan::objects::condition;
use serde_json::json;

fn spares(space: &Space) -> Result<String> {
    space.kubectl.run("get tc -l berth.dev/spare-of=ci --output=name")
}

#[test]
fn a_claimed_tenant_has_its_worker_is_replaced_and_ends() -> Result<()> {
    Space::test("claim", |space| {
        refusal(space.berth("claim ci").run(), "there is no");
        space.apply("TenantPool", "ci", &json!({ "template": { "workers": { "replicas": 1 } } }))?;
        let name = space.berth("claim ci --ttl 40s --save-kubeconfig").arg(space.path("config")).run()?;
        let nodes = space.kubectl.with_kubeconfig(space.path("config")).list("nodes")?;
        assert_eq!(condition(&nodes[0], "Ready").unwrap()["status"], "True");

        eventually(|| {
            let spares = spares(space)?;
            ensure!(spares.lines().count() == 1 && !spares.ends_with(&name), "{spares}");
            Ok(())
        })?;
        space.kubectl.run("scale tenantpool ci --replicas=0")?;
        space.kubectl.wait_until_gone("tc,workerpools,pvc")
    })
}

#[test]
fn soak_ten_claims_at_once_get_ten_tenants() -> Result<()> {
    Space::test("claims", |space| {
        // Fewer than the claims, so that they race for each one.
        space.apply("TenantPool", "ci", &json!({ "replicas": 3 }))?;
        space.kubectl.wait_until("tenantpool ci", &["Ready"])?;
        let claims = (0..10).map(|_| space.berth("claim ci").start()).collect::<Result<Vec<_>>>()?;
        let names = claims.into_iter().map(berth_e2e::Background::finish).collect::<Result<BTreeSet<_>>>()?;
        assert_eq!(names.len(), 10);
        for name in &names {
            space.tenant(name)?.kubectl.run("create configmap first-user")?;
        }
        space.kubectl.run("delete tenantpool ci --timeout=4m")?;
        assert_eq!((spares(space)?, space.kubectl.list("tc")?.len()), (String::new(), 10));
        Ok(())
    })
}
