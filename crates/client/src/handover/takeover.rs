//! `berth move --force`: a tenant whose management cluster is lost starts in another, from a backup.
//!
//! Nothing can record a handover then, so only the user's word keeps two copies from running. If the old cluster
//! returns, the same command stops the copy there.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_api::TenantCluster;
use berth_api::condition::READY;
use berth_api::tenant::{
    ARRIVAL_MARK, HANDED_OVER_ANNOTATION, RESTORE_ANNOTATION, TAKEN_FROM_ANNOTATION, TransferStage,
};
use berth_plan::objects::{Typed, kind, merge};
use berth_plan::restore::{Request, Way, key_secrets};
use serde_json::json;

use super::arrival::{Arrival, awaits_data, has_taken_over, is_forced};
use super::relocation::{Moved, Relocation, identity, keep_its_names};
use crate::restore::{self, CheckedFile};
use crate::{harmless, port_forward, unique};

const TIME_TO_ANSWER: Duration = Duration::from_secs(20);

pub enum Takeover {
    /// The tenant as it was at that time, and which volumes it lacks.
    Restored(TenantCluster, jiff::Timestamp, Vec<String>),
    /// By an earlier run. The old cluster still does not answer.
    Running(TenantCluster),
    /// The old cluster is back, and its copy has stopped for good.
    OldCopyStopped(Moved),
}

/// `backup` is read only if it is needed.
pub async fn run(
    relocation: &Relocation<'_>,
    backup: Option<impl Future<Output = Result<CheckedFile>>>,
) -> Result<Takeover> {
    let Relocation { from, to, name, .. } = *relocation;
    let key = to.key(kind::TENANT_CLUSTER, name);
    to.require_berth().await?;
    let new = to.cluster.find::<TenantCluster>(&key).await?;
    match (tokio::time::timeout(TIME_TO_ANSWER, from.cluster.find::<TenantCluster>(&key)).await, &new) {
        (Ok(Ok(Some(old))), Some(new)) if Box::pin(is_replaced(relocation, &old, new)).await? => {
            return Box::pin(relocation.give_way(identity(new))).await.map(Takeover::OldCopyStopped);
        }
        (Ok(Ok(Some(_))), _) => bail!("the old cluster answers, so {name} is not lost: leave out --force"),
        (Ok(Ok(None)), _) => {
            bail!("the old cluster answers, and has no {key}: `berth restore` brings a deleted one back")
        }
        // A refusal comes from a cluster that runs.
        (Ok(Err(error)), _) if error.status().is_some_and(|status| status.code < 500) => return Err(error.into()),
        _ => {}
    }
    if let Some(new) = new {
        let is_own_try = new.annotation(TAKEN_FROM_ANNOTATION).is_some();
        let is_moved = new.annotation(RESTORE_ANNOTATION).is_some_and(|id| id.starts_with(ARRIVAL_MARK));
        let whole = new.record().and_then(|it| it.transfer.as_ref()).filter(|it| it.stage == TransferStage::Sealed);
        ensure!((is_own_try || is_moved) && !new.is_handed_over(), "the other cluster has another {key}: delete that");
        if !awaits_data(&new) {
            return to.wait_until(&key, &[READY]).await.map(Takeover::Running);
        } else if let Some(time) = whole.map(|transfer| transfer.since) {
            let choice = "if the backup is newer, delete that copy; if not, leave out --from";
            ensure!(backup.is_none(), "an interrupted move has copied {name} there as it was at {time:.0}: {choice}");
            let arrival = Arrival::with_uid(to, name, identity(&new)).await?.context("it was deleted")?;
            arrival.tell(HANDED_OVER_ANNOTATION).await?;
            return Ok(Takeover::Restored(to.wait_until(&key, &[READY]).await?, time, Vec::new()));
        }
        ensure!(is_own_try, "an interrupted move has left a part of {name} in the other cluster: delete it there");
    }
    let backup = backup.context("the old cluster does not answer, so this needs a backup: add --from")?;
    port_forward::require_right(&to.cluster, &to.namespace).await?;
    Box::pin(restore_from(relocation, &backup.await?)).await
}

/// The backup may be from before `old` was itself moved or restored, and then only the keys tell.
async fn is_replaced(relocation: &Relocation<'_>, old: &TenantCluster, new: &TenantCluster) -> Result<bool> {
    if has_taken_over(new, identity(old)) {
        return Ok(true);
    } else if !is_forced(new) {
        return Ok(false);
    }
    for key in key_secrets(&relocation.to.namespace, relocation.name) {
        let (one, other) = tokio::try_join!(relocation.from.cluster.get(&key), relocation.to.cluster.get(&key))?;
        if one.zip(other).is_some_and(|(one, other)| one["data"] == other["data"]) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn restore_from(relocation: &Relocation<'_>, backup: &CheckedFile) -> Result<Takeover> {
    let (&Relocation { to, name, .. }, mut summary) = (relocation, backup.summary.clone());
    let original = berth_plan::restore::original_key(&summary.manifest);
    let whose = harmless(&original.to_string());
    ensure!(original == to.key(kind::TENANT_CLUSTER, name), "the backup is of another tenant: {whose}");
    keep_its_names(&mut summary.manifest, &to.settings().await?.context("Berth's settings are gone")?);
    let request = Request {
        summary: &summary,
        namespace: &to.namespace,
        name,
        id: &unique()?,
        storage: relocation.storage.clone(),
        is_same_store: false,
        replaces_another_tenant: false,
        volumes: None,
        is_fork: false,
    };
    let around = Box::pin(restore::surroundings(&to.cluster, &request)).await?;
    let mut decision = request.decide(&around).map_err(|why| anyhow!(harmless(&why)))?;
    let (Way::Anew(new), None, false) = (&mut decision.way, &decision.question, decision.is_fork) else {
        bail!("the cluster that it goes to has its keys, or retained data of its name: delete those");
    };
    let source = summary.manifest.tenant_uid.clone().unwrap_or_default();
    merge(&mut new.tenant.body, json!({ "metadata": { "annotations": { TAKEN_FROM_ANNOTATION: source } } }));
    let notes = [decision.notes.clone(), backup.restore(to, name, &decision).await?].concat();
    Ok(Takeover::Restored(to.tenant(name).await?, summary.manifest.created_at, notes))
}
