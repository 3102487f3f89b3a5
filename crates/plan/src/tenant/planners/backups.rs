//! Makes and removes the Backups of a tenant's schedule.

use berth_api::Restore;
use berth_api::condition::BACKED_UP;
use berth_api::condition::BACKUP_RESTORABLE;
use berth_api::{Backup, Reason, TenantCluster};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{Plan, is_managed};
use crate::Result;
use crate::backup::check_target;
use crate::backup::drill;
use crate::backup::schedule::Schedule;
use crate::objects::kind;
use crate::reconcile::{Api, Next, Pass};
use crate::tenant::Home;
use crate::verdict::Cause;

pub struct Observed<'a> {
    pub resource: &'a TenantCluster,
    pub pass: &'a Pass,
    /// The one that its target names.
    pub secret: Option<Secret>,
    /// Those that name it, if it has a schedule.
    pub backups: Vec<Backup>,
    /// Those into its [`drill::throwaway_name`].
    pub restores: Vec<Restore>,
}

pub fn inputs(resource: &TenantCluster) -> Value {
    json!([has_data(resource), resource.is_handed_over()])
}

fn has_data(resource: &TenantCluster) -> bool {
    resource.record().is_some_and(|record| record.version.is_some())
}

pub fn plan(Observed { resource, pass, secret, backups, restores }: &Observed, now: Timestamp) -> Plan {
    Plan::for_concern(*resource, pass, now, |plan| {
        if !is_managed(resource) {
            return Ok(Next::DORMANT);
        }
        let next_drill = plan_drill(resource, backups, restores, plan)?;
        let (policy, this_second, status) = (resource.spec.backup.as_ref(), plan.this_second(), &mut plan.status);
        let unfit = policy.and_then(|it| check_target(it.target.as_ref()?, secret.as_ref()).err());
        let Some((policy, cron)) = policy.and_then(|it| Some((it, it.schedule.as_ref()?))) else {
            plan.conditions.set_if_relevant(BACKED_UP, unfit.map(Err));
            (status.backup_scheduled_at, status.last_backup_at, status.backup_due_at) = (None, None, None);
            return Ok(Next::DORMANT);
        };
        let never_ran = (!has_data(resource)).then(|| Cause::new(Reason::NoBackupYet, "the tenant has never run"));
        let home = &Home::of(resource);
        let due = Schedule { home, policy, cron, backups, obstacle: unfit.or(never_ran) }.plan(now);

        // With no good backup, one has been due since that was first seen.
        let overdue = status.backup_due_at.filter(|due| *due <= now).or(Some(this_second));
        status.backup_due_at = due.as_ref().ok().and_then(|due| due.due_at).or(overdue).filter(|_| has_data(resource));
        plan.conditions.set(BACKED_UP, due.as_ref().map_err(Clone::clone).and_then(|due| due.verdict.clone()));
        let Ok(due) = due else { return Ok(Next::DORMANT) };
        (status.backup_scheduled_at, status.last_backup_at) = (Some(due.scheduled_at), due.last_at);
        let made = pass.first_failure(|key| key.kind == kind::BACKUP);
        let made = made.and_then(|()| plan.actions.run_all(due.create.map(|backup| Api::Management.create(backup))));
        made.inspect_err(|error| plan.conditions.set(BACKED_UP, Err(error.cause())))?;
        plan.actions.run_all(due.delete.into_iter().map(|old| Api::Management.delete(old)))?;
        Ok(Next::Dormant(due.look_again.min(next_drill)))
    })
}

/// Returns when the next is due.
fn plan_drill(tenant: &TenantCluster, backups: &[Backup], restores: &[Restore], plan: &mut Plan) -> Result<Timestamp> {
    let Some(settings) = tenant.spec.backup.as_ref().and_then(|policy| policy.drill.as_ref()) else {
        plan.conditions.remove(BACKUP_RESTORABLE);
        plan.status.last_drill_at = None;
        let own = drill::own(tenant, restores).into_iter().map(|it| Api::Management.delete(it));
        return plan.actions.run_all(own).map(|()| Timestamp::MAX);
    };
    let due = drill::plan(tenant, settings, backups, restores, plan.now);
    plan.status.last_drill_at = due.passed_at;
    let changes = due.create.map(|it| Api::Management.create(it)).into_iter();
    // A refusal must not hold up the backups themselves.
    let asked = plan.actions.run_all(changes.chain(due.delete.into_iter().map(|it| Api::Management.delete(it))));
    plan.conditions.set(
        BACKUP_RESTORABLE,
        asked.map_err(|error| Cause::new(Reason::DrillFailed, error.to_string())).and(due.verdict),
    );
    Ok(due.look_again)
}
