//! What happens to a tenant at set times: its backups, and its end. Each returns when it is next due.

use berth_api::condition::{self, BACKED_UP, Conditioned, READY};
use berth_api::tenant_pool::EXPIRY_ANNOTATION;
use berth_api::{Backup, TenantCluster};
use berth_plan::objects::kind;
use berth_plan::tenant::Home;
use berth_plan::verdict::Cause;
use berth_plan::{backup, calendar};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::Report;
use crate::client::Query;
use crate::runtime::controller::Controlled;
use crate::{Operator, Result};

pub async fn expire(resource: &TenantCluster, operator: &Operator, now: Timestamp) -> Result<Timestamp> {
    let Some(text) = resource.annotations().get(EXPIRY_ANNOTATION) else { return Ok(Timestamp::MAX) };
    let unreadable =
        |_| Cause::new("BadExpiry", format!("{EXPIRY_ANNOTATION} must be a time such as 2030-01-31T12:00:00Z"));
    let end: Timestamp = text.parse().map_err(unreadable)?;
    if end <= now {
        // Its user may just have given it more time.
        operator.management.delete_unchanged(&resource.key(), &json!(resource)).await?;
    }
    Ok(end)
}

pub async fn back_up(resource: &TenantCluster, operator: &Operator, report: &mut Report) -> Result<Timestamp> {
    let Some((policy, schedule)) = resource.spec.backup.as_ref().and_then(|it| Some((it, it.schedule.as_ref()?)))
    else {
        report.conditions.remove(BACKED_UP);
        report.status.backup_scheduled_at = None;
        return Ok(Timestamp::MAX);
    };
    let times = calendar::around(schedule, policy.time_zone.as_ref(), report.now);
    let Ok((due, next)) = times.inspect_err(|cause| report.conditions.set(BACKED_UP, Err(cause.clone()))) else {
        return Ok(Timestamp::MAX);
    };
    let (home, management) = (Home::of(resource), &operator.management);
    let selector = backup::scheduled_selector(&home);
    let all: Vec<Backup> = management.list_as(&kind::BACKUP, Query::within(&home.namespace).labels(&selector)).await?;
    let last = all.iter().rfind(|it| it.has_ended() && !it.is_deleted());

    let is_due = report.status.backup_scheduled_at.is_some_and(|heard| heard < due);
    let is_running = !all.iter().all(Backup::has_ended);
    if is_due && !is_running {
        match management.create(&backup::scheduled(&home, policy, due)).await {
            Err(error) if !error.has_code(409) => return Err(error),
            _ => {}
        }
    }
    report.status.backup_scheduled_at = Some(due);
    for old in &all[..all.len().saturating_sub(usize::from(policy.keep) + usize::from(is_running))] {
        management.delete(&old.key(), &json!(old)).await?;
    }
    let failure =
        last.and_then(|it| Some((it, condition::find(it.conditions(), READY)?))).filter(|it| it.1.status != "True");
    let cause =
        failure.map(|(it, ready)| Cause::new("BackupFailed", format!("Backup {}: {}", it.name_any(), ready.message)));
    report.conditions.set(BACKED_UP, cause.map_or(Ok(()), Err));
    Ok(next)
}
