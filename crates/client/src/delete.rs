//! Deletes a tenant with its workers.

use anyhow::{Result, ensure};
use berth_api::TenantCluster;
use berth_api::condition::{self, Conditioned, READY};
use berth_plan::objects::Typed;
use berth_plan::render::flags::comma_separated;
use berth_plan::tenant::Home;
use kube::ResourceExt;
use serde_json::json;

use crate::wait::Check;
use crate::{Target, require_unmanaged};

pub fn require_deletable(tenant: &TenantCluster) -> Result<()> {
    let name = tenant.name();
    require_unmanaged(tenant)?;
    ensure!(!tenant.spec.deletion.protected, "tenant {name} is protected: set spec.deletion.protected to false first");
    ensure!(
        !tenant.spec.paused,
        "tenant {name} is paused, which holds back its deletion: set spec.paused to false first"
    );
    Ok(())
}

/// For whoever is asked to confirm it.
pub fn consequence(tenant: &TenantCluster) -> &'static str {
    if tenant.retains_data() { "Its data and keys are kept." } else { "All its data is lost." }
}

/// Deletes this very tenant, and not a later one of its name.
pub async fn begin(target: &Target, tenant: &TenantCluster) -> Result<()> {
    Ok(target.cluster.delete(&tenant.key(), &json!(tenant)).await?)
}

/// Until it is gone. Then it tells what is left.
pub async fn wait(target: &Target, tenant: &TenantCluster) -> Result<()> {
    let (name, key) = (tenant.name(), tenant.key());
    let gone = async || {
        let left = target.cluster.get_as::<TenantCluster>(&key).await?.filter(|left| left.uid() == tenant.uid());
        let Some(left) = left else { return Ok(Check::Done(())) };
        let reason =
            condition::find(left.conditions(), READY).filter(|it| it.observed_generation == left.metadata.generation);
        Ok(Check::NotYet(reason.map_or(crate::wait::UNSEEN, |it| &it.message).to_owned()))
    };
    target.wait_for(&format!("the deletion of {name}"), gone).await?;
    target.reporter.note(&format!("Tenant {name} is deleted."));
    if tenant.retains_data() {
        target.reporter.note("A new tenant of that name in this namespace will adopt its data and keys.");
        return Ok(());
    }
    // Whoever may delete a tenant may not be allowed to list these.
    let kept = target.cluster.inventory(&Home::of(tenant).set).await.unwrap_or_default().0;
    if !kept.is_empty() {
        let kept = comma_separated(&kept.keys().collect::<Vec<_>>());
        target.reporter.note(&format!("These are not known to be its own, and are kept: {kept}"));
    }
    Ok(())
}
