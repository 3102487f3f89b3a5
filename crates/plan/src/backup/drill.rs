//! When a schedule has its newest file restored as a throwaway tenant, and what the tenant says of that.

use berth_api::backup::Drill;
use berth_api::condition::{self, Conditioned, READY};
use berth_api::span::Span;
use berth_api::{Backup, Reason, Restore, TenantCluster, without_empty_fields};
use jiff::{SignedDuration, Timestamp};
use kube::Resource;
use serde_json::json;

use super::schedule;
use crate::calendar::after;
use crate::objects::{Object, Typed, kind};
use crate::tenant::Home;
use crate::verdict::{Cause, Verdict};

const INTERVAL: SignedDuration = SignedDuration::from_hours(7 * 24);

pub struct Due<'a> {
    pub create: Option<Object>,
    pub delete: Vec<&'a Restore>,
    pub verdict: Verdict,
    pub passed_at: Option<Timestamp>,
    pub look_again: Timestamp,
}

pub fn throwaway_name(tenant: &TenantCluster) -> String {
    Home::of(tenant).name.workload("drill")
}

/// Those of `restores` that the tenant's schedule has made, from the newest.
pub fn own<'a>(tenant: &TenantCluster, restores: &'a [Restore]) -> Vec<&'a Restore> {
    let is_own = |it: &&Restore| {
        it.metadata.owner_references.iter().flatten().any(|owner| Some(&owner.uid) == tenant.metadata.uid.as_ref())
    };
    let mut own: Vec<_> = restores.iter().filter(is_own).filter(|it| !it.is_deleted()).collect();
    own.sort_by_key(|it| std::cmp::Reverse(it.created_at()));
    own
}

pub fn plan<'a>(
    tenant: &TenantCluster,
    drill: &Drill,
    backups: &[Backup],
    restores: &'a [Restore],
    now: Timestamp,
) -> Due<'a> {
    let own = own(tenant, restores);
    let (last, passed) = (own.iter().find(|it| it.has_ended()), own.iter().find(|it| it.has_ended() && it.is(READY)));
    let passed_at = passed.and_then(|it| it.status.as_ref()?.finished_at);
    let verdict = match last {
        None => Err(Cause::new(Reason::NoDrillYet, "no drill has ended yet")),
        Some(last) if last.is(READY) => Ok(()),
        Some(last) => {
            let why = condition::find(last.conditions(), READY).map_or("", |it| &it.message);
            Err(Cause::new(Reason::DrillFailed, format!("Restore {} failed: {why}", last.name())))
        }
    };
    let interval = drill.interval.as_ref().map_or(INTERVAL, Span::duration);
    let due = passed_at.filter(|_| verdict.is_ok()).map_or(now, |at| after(at, interval));
    let good = backups.iter().filter(|it| schedule::has_made(it) && it.has_succeeded() && !it.is_deleted());
    let is_tried = |backup: &Backup| own.iter().any(|it| it.spec.from.backup.as_deref() == Some(backup.name()));
    let newest = good.max_by_key(|it| it.created_at()).filter(|it| !is_tried(it));
    let is_kept =
        |it: &Restore| !it.has_ended() || [last, passed].into_iter().flatten().any(|kept| kept.name() == it.name());
    Due {
        create: newest
            .filter(|_| due <= now && own.iter().all(|it| it.has_ended()))
            .map(|it| restore(tenant, drill, it)),
        delete: own.iter().copied().filter(|it| !is_kept(it)).collect(),
        look_again: if due > now { due } else { Timestamp::MAX },
        verdict,
        passed_at,
    }
}

fn restore(tenant: &TenantCluster, drill: &Drill, backup: &Backup) -> Object {
    let body = json!({
        "metadata": { "ownerReferences": [tenant.owner_ref(&())] },
        "spec": { "cluster": throwaway_name(tenant), "drill": true, "from": { "backup": backup.name(), "keySecret": drill.key_secret } },
    });
    Object::verbatim(backup.key_beside(kind::RESTORE, backup.name()), without_empty_fields(body))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::merged;
    use crate::tests::api::typed;
    use crate::tests::fixture::resource;

    const DAY: i64 = 86_400;

    fn ended(at: i64, reason: &str) -> serde_json::Value {
        let at = Timestamp::from_second(at).unwrap();
        let status = if reason == "Ready" { "True" } else { "False" };
        let ready =
            json!({ "type": READY, "status": status, "reason": reason, "message": "why", "lastTransitionTime": at });
        json!({ "metadata": { "creationTimestamp": at }, "status": { "finishedAt": at, "conditions": [ready] } })
    }

    #[test]
    fn a_drill_waits_for_its_interval_after_a_pass_and_for_a_new_file_after_a_failure() {
        let (tenant, drill) = (resource("team", "demo", &json!({})), Drill::default());
        let (mut backups, mut restores, mut log) = (Vec::new(), Vec::<Restore>::new(), Vec::new());
        for day in 1..=10 {
            let metadata =
                json!({ "name": format!("demo-203001{day:02}-030000"), "labels": { "berth.dev/scheduled": "true" } });
            backups.push(typed(&merged(
                ended(day * DAY, "Ready"),
                json!({ "metadata": metadata, "spec": { "cluster": "demo" } }),
            )));
            let now = Timestamp::from_second(day * DAY).unwrap();
            if let Some(made) = plan(&tenant, &drill, &backups, &restores, now).create {
                restores.push(typed(&merged(
                    made.body,
                    ended(day * DAY, if day == 8 { "RestoreFailed" } else { "Ready" }),
                )));
            }
            let next = plan(&tenant, &drill, &backups, &restores, now);
            assert!(next.create.is_none());
            log.push((
                next.passed_at.unwrap().as_second() / DAY,
                next.verdict.is_ok(),
                restores.len() - next.delete.len(),
            ));
        }
        assert_eq!(log[6..], [(1, true, 1), (1, false, 2), (9, true, 1), (9, true, 1)]);
    }
}
