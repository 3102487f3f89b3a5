//! Takes a tenant and its workers to another version, one minor at a time.

use anyhow::{Context, Result, bail, ensure};
use berth_api::condition::{ALLOWED, Conditioned, MACHINES_UP_TO_DATE, READY, UP_TO_DATE};
use berth_api::minors::MINORS;
use berth_api::operation::Phase;
use berth_api::version::Version;
use berth_api::{GROUP, Reason, TenantCluster, WorkerPool};
use berth_plan::objects::{Typed, kind};
use berth_plan::tenant::planners::machines;
use berth_plan::tenant::upgrade;
use kube::ResourceExt;
use serde_json::json;

use crate::operation::{self, Handle};
use crate::wait::{Check, UNSEEN, why_not};
use crate::{Target, create, harmless, require_unmanaged};

pub struct Upgrade {
    pub version: Version,
    /// The patches for minors on the way, in place of those that Berth knows.
    pub via: Vec<Version>,
    /// Leaves alone the joined machines.
    pub skips_machines: bool,
}

/// The version that every API server has run.
pub fn reached(tenant: &TenantCluster) -> Option<Version> {
    tenant.status.as_ref()?.version.as_ref()?.parse().ok()
}

impl Upgrade {
    /// `check_path` can refuse the versions on the way, before any is asked for.
    pub async fn run(
        mut self,
        target: &Target,
        name: &str,
        check_path: impl FnOnce(&[Version]) -> Result<()>,
    ) -> Result<()> {
        let tenant = target.awake_tenant(name).await?;
        require_unmanaged(&tenant)?;
        ensure!(
            !(self.skips_machines && tenant.spec.upgrade_machines),
            "the machines of tenant {name} follow its version: to skip them, set spec.upgradeMachines to false first"
        );
        let reached = reached(&tenant)
            .with_context(|| format!("tenant {name} has not started yet: wait for it, or change its spec.version"))?;
        self.via.extend(MINORS.map(|minor| minor.version));
        let path = upgrade::path(reached, self.version, &self.via);
        check_path(&path)?;
        if !(self.skips_machines || tenant.spec.upgrade_machines || may_create_operations(target).await?) {
            target.reporter.note("Any joined machines stay as they are, since you may not create Operations.");
            self.skips_machines = true;
        }
        for version in path {
            let key = target.key(kind::TENANT_CLUSTER, name);
            target.cluster.patch(&key, &json!({ "spec": { "version": version.to_string() } })).await?;
            wait_for_control_plane(target, name, version).await?;
            for pool in target.pools_of(name).await? {
                if pool.spec.hosts.as_ref().is_some_and(|hosts| hosts.version.is_some()) {
                    let pinned = json!({ "spec": { "hosts": { "version": version.to_string() } } });
                    target.cluster.patch(&target.key(kind::WORKER_POOL, &pool.name_any()), &pinned).await?;
                    target.reporter.note(&format!("Pool {} now pins its hosts to {version}.", pool.name_any()));
                }
                wait_for_pool(target, name, &pool.name_any(), version).await?;
            }
            if tenant.spec.upgrade_machines {
                // A second Operation would compete with the operator's for the same nodes.
                wait_for_machines(target, name, version).await?;
            } else if !self.skips_machines {
                upgrade_machines(target, &tenant, version).await?;
            }
            target.reporter.note(&format!("Tenant {name} runs {version}."));
        }
        Ok(())
    }
}

async fn may_create_operations(target: &Target) -> Result<bool> {
    let right = json!({ "group": GROUP, "resource": "operations", "verb": "create", "namespace": target.namespace });
    Ok(target.cluster.may(&right).await?)
}

async fn upgrade_machines(target: &Target, tenant: &TenantCluster, version: Version) -> Result<()> {
    let wanted = machines::operation(tenant, "machines", version);
    create::resource(target, &wanted).await?;
    let key = wanted.key;
    let handle = Handle { target: target.clone(), key: key.clone() };
    // Most tenants have none, and their users need not hear of the Operation.
    let begun = async || {
        let operation = handle.read().await?;
        let is_pending = operation::phase(&operation) == Phase::Pending;
        Ok(if is_pending { Check::NotYet(operation::message(&operation)) } else { Check::Done(operation) })
    };
    let begun = target.wait_for("the check for joined machines", begun).await?;
    let operation = if begun.is(READY) { begun } else { handle.follow().await? };
    ensure!(operation.is(READY), "{key} is on hold: resume it, and run this command again");
    Ok(target.cluster.delete(&key, &json!(operation)).await?)
}

/// Why the upgrade stands still, if somebody has stopped the tenant meanwhile.
fn interruption(tenant: &TenantCluster) -> Result<Option<Check<()>>> {
    ensure!(!tenant.is_deleted(), "tenant {} is being deleted", tenant.name_any());
    Ok(tenant.is_asleep().then(|| Check::NotYet("the tenant has fallen asleep: wake it to go on".into())))
}

async fn wait_for_control_plane(target: &Target, name: &str, version: Version) -> Result<()> {
    let check = async || {
        let tenant: TenantCluster = target.tenant(name).await?;
        if let Some(wait) = interruption(&tenant)? {
            return Ok(wait);
        }
        let faults = [ALLOWED, UP_TO_DATE, READY].into_iter().filter_map(|kind| tenant.current(kind));
        let mut faults = faults.filter(|condition| condition.status != "True");
        let has_reached = tenant.status.as_ref().is_some_and(|status| status.version == Some(version.to_string()));
        if has_reached && tenant.is(READY) && tenant.is(UP_TO_DATE) {
            return Ok(Check::Done(()));
        }
        let is_held = tenant
            .status
            .iter()
            .flat_map(|it| &it.policy)
            .any(|it| it.overridden.iter().any(|it| it == "spec.version"));
        match faults.find(|fault| fault.type_ != ALLOWED || is_held) {
            Some(fault) if fault.reason == Reason::UpgradeRefused || fault.type_ == ALLOWED => {
                bail!("{}", fault.message)
            }
            fault => Ok(Check::NotYet(fault.map_or(UNSEEN, |it| &it.message).to_owned())),
        }
    };
    target.wait_for(&format!("{version} in the control plane"), check).await
}

async fn wait_for_pool(target: &Target, tenant: &str, name: &str, version: Version) -> Result<()> {
    let check = async || {
        if let Some(wait) = interruption(&target.tenant(tenant).await?)? {
            return Ok(wait);
        }
        let Some(pool) = target.cluster.get_as::<WorkerPool>(&target.key(kind::WORKER_POOL, name)).await? else {
            return Ok(Check::Done(()));
        };
        if pool.status.as_ref().is_some_and(|status| status.version == Some(version.to_string())) {
            return Ok(Check::Done(()));
        }
        let fault =
            [UP_TO_DATE, READY].into_iter().filter_map(|kind| pool.current(kind)).find(|it| it.status != "True");
        if let Some(fault) = fault.filter(|fault| fault.reason == Reason::UpgradeFailed) {
            bail!("{}", harmless(&fault.message));
        }
        Ok(Check::NotYet(fault.map_or("its workers are about to be replaced", |it| &it.message).to_owned()))
    };
    target.wait_for(&format!("{version} in pool {name}"), check).await
}

/// For a tenant with `spec.upgradeMachines`, whose control plane has reached `version`.
async fn wait_for_machines(target: &Target, name: &str, version: Version) -> Result<()> {
    let check = async || {
        let tenant = target.tenant(name).await?;
        if let Some(wait) = interruption(&tenant)? {
            return Ok(wait);
        }
        match tenant.current(MACHINES_UP_TO_DATE) {
            _ if !tenant.spec.upgrade_machines => bail!("spec.upgradeMachines was turned off: run this command again"),
            Some(it) if it.status == "True" => Ok(Check::Done(())),
            Some(it) if it.reason == Reason::UpgradeFailed => bail!("{}", harmless(&it.message)),
            _ => Ok(Check::NotYet(why_not(&tenant, MACHINES_UP_TO_DATE))),
        }
    };
    target.wait_for(&format!("{version} on the machines"), check).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_tells_of_a_sleep_and_ends_with_a_deletion() {
        let time = jiff::Timestamp::UNIX_EPOCH;
        let found = |metadata, status| {
            interruption(
                &TenantCluster::from_json(&json!({ "metadata": metadata, "spec": {}, "status": status })).unwrap(),
            )
        };
        assert!(matches!(found(json!({}), json!({})), Ok(None)));
        let status = json!({ "sleep": { "state": "Asleep", "since": time } });
        assert!(matches!(found(json!({}), status), Ok(Some(Check::NotYet(why))) if why.contains("wake it")));
        assert!(found(json!({ "deletionTimestamp": time }), json!({})).is_err());
    }
}
