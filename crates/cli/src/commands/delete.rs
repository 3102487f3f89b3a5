//! `berth delete`.

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use berth_api::TenantCluster;
use berth_api::condition::{self, Conditioned, READY};
use berth_client::require_unmanaged;
use berth_client::wait::Check;
use berth_plan::objects::kind;
use berth_plan::render::flags::comma_separated;
use berth_plan::tenant::Home;
use kube::ResourceExt;
use serde_json::json;

use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// Do not ask on a terminal
    #[arg(short, long)]
    yes: bool,
    /// Return once the deletion has begun
    #[arg(long)]
    no_wait: bool,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (target, name) = (global.target().await?, &self.name);
        let (tenant, key) = (target.tenant(name).await?, target.key(kind::TENANT_CLUSTER, name));
        require_unmanaged(&tenant)?;
        ensure!(
            !tenant.spec.deletion.protected,
            "tenant {name} is protected: set spec.deletion.protected to false first"
        );
        ensure!(
            !tenant.spec.paused,
            "tenant {name} is paused, which holds back its deletion: set spec.paused to false first"
        );
        let retains = tenant.retains_data();
        if !self.yes && std::io::stdin().is_terminal() {
            let data = if retains { "Its data and keys are kept." } else { "All its data is lost." };
            crate::output::confirm(&format!("Delete tenant {name} of namespace {}? {data}", target.namespace))?;
        }
        target.cluster.delete(&key, &json!(tenant)).await?;
        if self.no_wait {
            return Ok(());
        }
        let gone = async || {
            let left = target.cluster.get_as::<TenantCluster>(&key).await?.filter(|left| left.uid() == tenant.uid());
            let Some(left) = left else { return Ok(Check::Done(())) };
            let reason = condition::find(left.conditions(), READY)
                .filter(|it| it.observed_generation == left.metadata.generation);
            Ok(Check::NotYet(reason.map_or("the operator has not begun; is it running?", |it| &it.message).to_owned()))
        };
        target.wait_for(&format!("the deletion of {name}"), gone).await?;
        eprintln!("Tenant {name} is deleted.");
        if retains {
            eprintln!("A new tenant of that name in this namespace will adopt its data and keys.");
            return Ok(());
        }
        // Whoever may delete a tenant may not be allowed to list these.
        let kept = target.cluster.inventory(&Home::of(&tenant).set).await.unwrap_or_default().0;
        if !kept.is_empty() {
            eprintln!(
                "These are not known to be its own, and are kept: {}",
                comma_separated(&kept.keys().collect::<Vec<_>>())
            );
        }
        Ok(())
    }
}
