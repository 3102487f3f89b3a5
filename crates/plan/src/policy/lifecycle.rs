//! When a tenant sleeps, is backed up and ends: by its policy's overrides, else its spec, else its policy's defaults.

use berth_api::backup::BackupPolicy;
use berth_api::policy::BackupSchedule;
use berth_api::restore::DRILL_ANNOTATION;
use berth_api::span::Span;
use berth_api::tenant::{Exposure, SleepTimes};
use berth_api::tenant_pool::{EXPIRY_ANNOTATION, SPARE_LABEL};
use berth_api::{Reason, TenantCluster, TenantPolicy};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::calendar::after;
use crate::objects::Typed;
use crate::verdict::Cause;

pub fn sleep(tenant: &TenantCluster, policy: &TenantPolicy) -> SleepTimes {
    let (imposed, own, default) =
        (policy.spec.overrides.lifecycle.sleep.clone(), tenant.spec.sleep.times(), policy.spec.defaults.sleep.clone());
    let sees_users = tenant.spec.endpoint.exposure == Exposure::Gateway;
    SleepTimes {
        after_idle: imposed.after_idle.or(own.after_idle).or(default.after_idle).filter(|_| sees_users),
        schedule: imposed.schedule.or(own.schedule).or(default.schedule),
        depth: imposed.depth.or(own.depth).or(default.depth),
    }
}

pub fn backup(tenant: &TenantCluster, policy: Option<&TenantPolicy>) -> Option<BackupPolicy> {
    let own = tenant.spec.backup.clone();
    let has_own_target = own.as_ref().is_some_and(|own| own.target.is_some());
    let rules =
        policy.filter(|_| !is_spare(tenant) && tenant.annotation(DRILL_ANNOTATION).is_none()).map(|it| &it.spec);
    let chosen = rules.and_then(|it| {
        it.overrides.lifecycle.backup.clone().or(it.defaults.backup.clone().filter(|_| !has_own_target))
    });
    let Some(BackupSchedule { schedule, time_zone, keep, target, encryption }) = chosen else { return own };
    let own_keep = own.as_ref().filter(|own| own.schedule.is_some()).map_or(0, |own| own.keep);
    let mut own = own.unwrap_or_default();
    // A drill with a key refuses a file that is not encrypted.
    if let Some(drill) = own.drill.as_mut().filter(|_| encryption.disabled) {
        drill.key_secret = None;
    }
    Some(BackupPolicy {
        schedule: Some(schedule),
        time_zone,
        // A policy deletes no file that the tenant's own schedule would have kept.
        keep: keep.unwrap_or(BackupPolicy::default().keep).max(own_keep),
        target: Some(target),
        encryption: Some(encryption),
        ..own
    })
}

#[derive(Debug, PartialEq)]
pub struct Expiry {
    pub at: Option<Timestamp>,
    /// Not from the tenant's creation, since a new policy would then delete all older tenants at once.
    pub counts_from: Option<Timestamp>,
}

pub fn expiry(tenant: &TenantCluster, policy: Option<&TenantPolicy>, now: Timestamp) -> Result<Expiry, Cause> {
    let own = tenant.annotation(EXPIRY_ANNOTATION).map(str::parse::<Timestamp>);
    let rules = policy.filter(|_| !is_spare(tenant) && !tenant.spec.deletion.protected).map(|policy| &policy.spec);
    let imposed = rules.and_then(|it| it.overrides.lifecycle.expire_after.as_ref());
    // A Cluster's machines would outlive it.
    let takes_default = own.is_none() && !is_owned_by(tenant, "BerthControlPlane");
    let default = rules.filter(|_| takes_default).and_then(|it| it.defaults.expire_after.as_ref());
    let life = imposed.or(default).map(Span::duration);
    let own = match own.transpose() {
        Err(_) if imposed.is_none() => {
            let why = format!("{EXPIRY_ANNOTATION} must be a time such as 2030-01-31T12:00:00Z");
            return Err(Cause::new(Reason::BadExpiry, why));
        }
        own => own.unwrap_or_default(),
    };
    let counts_from = life.map(|life| counts_from(tenant, life, now));
    let by_policy = counts_from.zip(life).map(|(start, life)| after(start, life));
    Ok(Expiry { at: own.into_iter().chain(by_policy).min(), counts_from })
}

/// A span that was shortened counts anew, but ends no later than it would have.
fn counts_from(tenant: &TenantCluster, life: SignedDuration, now: Timestamp) -> Timestamp {
    let known = tenant.status.as_ref().and_then(|status| status.expiry_counts_from.zip(status.expires_at));
    known.map_or(now, |(start, end)| end.checked_sub(life).map_or(start, |latest| latest.min(now).max(start)))
}

/// Only the operator can set the label: see [`super::exemptions`].
fn is_spare(tenant: &TenantCluster) -> bool {
    tenant.label(SPARE_LABEL).is_some() && is_owned_by(tenant, "TenantPool")
}

fn is_owned_by(tenant: &TenantCluster, kind: &str) -> bool {
    tenant.owner_references().iter().any(|owner| owner.kind == kind)
}
