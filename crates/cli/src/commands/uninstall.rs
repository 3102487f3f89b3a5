//! `berth uninstall`.

use anyhow::{Result, ensure};
use berth_client::wait::Check;
use berth_kube::Query;
use berth_plan::install;
use berth_plan::objects::{Key, Kind, kind, name, text};
use serde_json::{Value, json};

use crate::target::{Global, Target};

const MOST_NAMED: usize = 10;

pub async fn run(global: &Global) -> Result<()> {
    let target = global.bare_target().await?;
    crate::installation::refuse_under_helm(&target, "uninstall").await?;
    let tenants = everywhere(&target, kind::TENANT_CLUSTER).await?;
    let names: Vec<_> = tenants.iter().take(MOST_NAMED).map(|(key, _)| key.to_string()).collect();
    let has_pools = !everywhere(&target, kind::TENANT_POOL).await?.is_empty();
    let first = if has_pools { ", after the TenantPools that would replace them" } else { "" };
    ensure!(
        tenants.is_empty(),
        "tenants still exist ({}): delete them first, with `berth delete`{first}",
        names.join(", ")
    );
    // The operator must give the namespaces their own Pod Security levels back, and lift its cordons.
    let release_policies = async || {
        let policies =
            [everywhere(&target, kind::TENANT_POLICY).await?, everywhere(&target, kind::OPERATION).await?].concat();
        for (key, found) in &policies {
            target.cluster.delete(key, found).await?;
        }
        Ok(policies
            .first()
            .map_or(Check::Done(()), |(key, _)| Check::NotYet(format!("the operator has not released {key}"))))
    };
    target.wait_for("the removal of policies and Operations", release_policies).await?;
    // With no tenant these have made nothing, and once the operator is gone nobody would release them.
    let adapters = [kind::BERTH_CLUSTER, kind::BERTH_CONTROL_PLANE, kind::BERTH_MACHINE];
    let requests = [kind::TENANT_CLAIM, kind::RESTORE, kind::BACKUP];
    let own = [kind::TENANT_POOL, kind::WORKER_POOL, kind::JOIN_TOKEN, kind::DATA_STORE, kind::HOST];
    for kind in adapters.into_iter().chain(requests).chain(own) {
        for (key, found) in everywhere(&target, kind).await? {
            target.cluster.delete(&key, &found).await?;
            let released = target.cluster.patch(&key, &json!({ "metadata": { "finalizers": null } })).await;
            released.map(drop).or_else(|error| if error.has_code(404) { Ok(()) } else { Err(error) })?;
        }
    }
    let remove = async || {
        // The namespace may hold other things, such as retained data.
        let is_spared = |key: &Key| key.kind == kind::NAMESPACE;
        let left = target
            .cluster
            .sync_set(install::set(), Vec::new(), is_spared)
            .await?
            .0
            .into_keys()
            .find(|it| !is_spared(it));
        Ok(match left {
            Some(key) => Check::NotYet(format!("{key} is still there")),
            // Discovery follows the CRDs with a delay, and the next command would believe it.
            None if target.has_berth().await? => Check::NotYet("the API server still lists its kinds".into()),
            None => Check::Done(()),
        })
    };
    target.wait_for("the removal of Berth", remove).await?;
    eprintln!("Berth is removed. Its namespace, and data that tenants retained, are kept.");
    Ok(())
}

async fn everywhere(target: &Target, kind: Kind) -> Result<Vec<(Key, Value)>> {
    let all = match target.cluster.list(&kind, Query::default()).await {
        Err(error) if error.has_code(404) => Vec::new(),
        all => all?,
    };
    Ok(all.into_iter().map(|it| (Key::new(kind.clone(), text(&it["metadata"]["namespace"]), name(&it)), it)).collect())
}
