//! An app on shared workers, under the platform's ingress controller and quota.

use anyhow::{Result, ensure};
use berth_e2e::{BUSYBOX, Run, Space, eventually, step};
use serde_json::json;

use super::outside;
use crate::ingress::curl;

#[test]
fn soak_shared_workers_serve_an_ingress_and_keep_to_the_platforms_quota() -> Result<()> {
    Space::test_with_policies("shared-ingress", "shared-ingress", publish)
}

fn publish(space: &Space) -> Result<()> {
    let [http, https] = space.lab.ingress_ports()?;
    let grant =
        json!({ "domains": ["shared.localhost"], "className": "traefik", "httpPort": http, "httpsPort": https });
    let selector = json!({ "matchLabels": { "kubernetes.io/metadata.name": space.name() } });
    space.apply("TenantPolicy", "shared-ingress", &json!({ "namespaceSelector": selector, "ingress": grant }))?;
    space.kubectl.run("create quota team --hard=pods=7")?;
    space.berth("create demo --shared").run()?;
    let tenant = space.tenant("demo")?;
    tenant.serve_web("web", 1)?;
    step("an Ingress", || {
        tenant.kubectl.run("create ingress web --rule=shop.shared.localhost/*=web:80")?;
        let page = eventually(|| curl(&format!("http://shop.shared.localhost:{http}"), &[]))?;
        ensure!(page.starts_with("web-"), "{page}");
        Ok(())
    })?;
    step("the quota of the tenant's namespace", || {
        tenant.kubectl.run("scale deployment web --replicas=5")?;
        eventually(|| {
            let events = tenant.kubectl.run("get events --field-selector=reason=NotSynced")?;
            ensure!(events.contains("exceeded quota"), "{events}");
            Ok(())
        })?;
        // The control plane, etcd and the syncer count too.
        assert_eq!((space.kubectl.list("pods")?.len(), outside(&tenant)?.list("pods")?.len()), (3, 4));
        // The tenant's pods take no room from control planes.
        space.kubectl.run(&format!("run more --dry-run=server --image={BUSYBOX}"))?;
        space.kubectl.patch("quota team", &json!({ "spec": { "hard": { "pods": "12" } } }))?;
        tenant.kubectl.run("rollout status deployment/web --timeout=3m")?;
        space.kubectl.run("delete quota team")?;
        outside(&tenant)?.wait_until_gone("quota team-remainder")
    })
}
