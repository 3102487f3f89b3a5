//! `berth upgrade`.

use anyhow::{Context, Result, ensure};
use berth_api::TenantCluster;
use berth_api::condition::{Conditioned, READY};
use berth_api::minors::MINORS;
use berth_api::version::Version;
use berth_client::upgrade::{wait_for_control_plane, wait_for_machines, wait_for_pool};
use berth_client::{create, require_unmanaged};
use berth_plan::objects::kind;
use berth_plan::tenant::planners::machines;
use berth_plan::tenant::upgrade;
use kube::ResourceExt;
use serde_json::json;

use super::operation::Handle;
use crate::target::{Global, Target};

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// The Kubernetes version to reach
    #[arg(long)]
    version: Version,
    /// The patch to use for a minor on the way; can be repeated [default: the one that `berth image push` builds]
    #[arg(long, value_name = "VERSION")]
    via: Vec<Version>,
    /// Leave alone the machines that joined by themselves, and are in no pool
    #[arg(long)]
    skip_machines: bool,
}

impl Options {
    pub async fn run(mut self, global: &Global) -> Result<()> {
        let (target, name) = (global.target().await?, &self.name);
        let tenant = target.awake_tenant(name).await?;
        require_unmanaged(&tenant)?;
        ensure!(
            !(self.skip_machines && tenant.spec.upgrade_machines),
            "the machines of tenant {name} follow its version: to skip them, set spec.upgradeMachines to false first"
        );
        let reached = tenant.status.as_ref().and_then(|status| status.version.as_ref()?.parse().ok());
        let reached: Version =
            reached.with_context(|| format!("tenant {name} has never run: change its spec.version"))?;
        self.via.extend(MINORS.map(|minor| minor.version));
        let path = upgrade::path(reached, self.version, &self.via);
        target.require_images(path.iter().copied())?;
        for version in path {
            let key = target.key(kind::TENANT_CLUSTER, name);
            target.cluster.patch(&key, &json!({ "spec": { "version": version.to_string() } })).await?;
            wait_for_control_plane(&target, name, version).await?;
            for pool in target.pools_of(name).await? {
                if pool.spec.hosts.as_ref().is_some_and(|hosts| hosts.version.is_some()) {
                    let pinned = json!({ "spec": { "hosts": { "version": version.to_string() } } });
                    target.cluster.patch(&target.key(kind::WORKER_POOL, &pool.name_any()), &pinned).await?;
                    eprintln!("Pool {} now pins its hosts to {version}.", pool.name_any());
                }
                wait_for_pool(&target, &pool.name_any(), version).await?;
            }
            if tenant.spec.upgrade_machines {
                // A second Operation would compete with the operator's for the same nodes.
                wait_for_machines(&target, name, version).await?;
            } else if !self.skip_machines {
                upgrade_machines(&target, &tenant, version).await?;
            }
            eprintln!("Tenant {name} runs {version}.");
        }
        Ok(())
    }
}

async fn upgrade_machines(target: &Target, tenant: &TenantCluster, version: Version) -> Result<()> {
    let wanted = machines::operation(tenant, "machines", version);
    create::resource(target, &wanted).await?;
    let key = wanted.key;
    let operation = Handle { target: target.clone(), key: key.clone() }.follow().await?;
    ensure!(operation.is(READY), "{key} is on hold: resume it, and run this command again");
    Ok(target.cluster.delete(&key, &json!(operation)).await?)
}
