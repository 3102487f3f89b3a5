//! When a tenant goes to sleep, and when it wakes. Every request acts once, so the last one counts.

use berth_api::TenantCluster;
use berth_api::gateway::Presence;
use berth_api::span::Span;
use berth_api::tenant::Record;
use berth_api::tenant::{RESTORE_ANNOTATION, SLEEP_ANNOTATION, SleepDepth, SleepState, SleepStatus, WAKE_ANNOTATION};
use berth_api::tenant_pool::SPARE_LABEL;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use crate::calendar::{self, after};
use crate::verdict::Cause;

/// For a tenant whose spec says `asleep`, and that somebody has woken.
const DEFAULT_IDLENESS: SignedDuration = SignedDuration::from_mins(5);

/// What the gateways have told of users.
#[derive(Clone, Copy, Debug)]
pub struct Visits {
    pub last: Timestamp,
    pub is_awaited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    Stay,
    Wake,
    /// By a command, the spec or the schedule.
    Sleep,
    /// For idleness.
    SleepIfIdle,
}

pub struct Reading {
    pub transition: Transition,
    /// With the requests taken as heard, for when the wish is met.
    pub status: SleepStatus,
    pub look_again: Timestamp,
}

fn idleness(resource: &TenantCluster) -> Option<SignedDuration> {
    let after_idle = resource.sleep_times().after_idle;
    after_idle.as_ref().map(Span::duration).or(resource.spec.sleep.asleep.then_some(DEFAULT_IDLENESS))
}

pub fn read(resource: &TenantCluster, before: &SleepStatus, visits: Visits, now: Timestamp) -> Result<Reading, Cause> {
    let (spec, asked) = (&resource.spec.sleep, |name| resource.annotations().get(name).cloned());
    let mut status = SleepStatus {
        heard_sleep: asked(SLEEP_ANNOTATION),
        heard_wake: asked(WAKE_ANNOTATION),
        heard_asleep: spec.asleep,
        heard_schedule: None,
        kept_awake: None,
        ..before.clone()
    };
    let is_new = |now: &Option<String>, before: &Option<String>| now.is_some() && now != before;
    let mut sleeps = is_new(&status.heard_sleep, &before.heard_sleep) || (spec.asleep && !before.heard_asleep);
    let mut wakes = is_new(&status.heard_wake, &before.heard_wake) || (!spec.asleep && before.heard_asleep);
    let mut look_again = Timestamp::MAX;
    if let Some(schedule) = &resource.sleep_times().schedule {
        let around = |cron| calendar::around(cron, schedule.time_zone.as_ref(), now);
        let ((slept, next_sleep), waking) = (around(&schedule.sleep)?, schedule.wake.as_ref().map(around).transpose()?);
        let (woke, next_wake) = waking.unwrap_or((Timestamp::MIN, Timestamp::MAX));
        let is_due = before.heard_schedule.is_some_and(|heard| heard < slept.max(woke));
        (sleeps, wakes) = (sleeps || (is_due && slept > woke), wakes || (is_due && slept <= woke));
        (status.heard_schedule, look_again) = (Some(slept.max(woke)), next_sleep.min(next_wake));
    }
    let is_asleep = before.state == SleepState::Asleep;
    let active = visits.last.max(before.since.unwrap_or(Timestamp::MIN));
    let idle_at = idleness(resource).filter(|_| !is_asleep).map_or(Timestamp::MAX, |idleness| after(active, idleness));
    let transition = match () {
        () if wakes || (is_asleep && visits.is_awaited) => Transition::Wake,
        () if sleeps && !is_asleep => Transition::Sleep,
        () if idle_at <= now => Transition::SleepIfIdle,
        () => Transition::Stay,
    };
    Ok(Reading { transition, status, look_again: if idle_at > now { look_again.min(idle_at) } else { look_again } })
}

/// Why it must not sleep now, as far as the resource itself tells.
pub fn obstacle(resource: &TenantCluster, transition: Transition) -> Option<&'static str> {
    let status = resource.status.as_ref();
    let record = status.and_then(|status| status.record.as_ref());
    if let Some(obstacle) = record.and_then(|it| it.storage.backend.obstacle_to_sleep()) {
        return Some(obstacle);
    }
    let hindrances = [
        (
            transition == Transition::SleepIfIdle && status.is_none_or(|status| status.version.is_none()),
            "it has not started yet",
        ),
        (
            record.map_or(resource.annotations().contains_key(RESTORE_ANNOTATION), |it| it.awaits_data),
            "it waits for a backup",
        ),
        (resource.labels().contains_key(SPARE_LABEL), "it stands ready in a pool"),
        (record.is_some_and(Record::is_in_transit), "its data is being moved or restored"),
    ];
    hindrances.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why)
}

/// What the gateway needs to know. `is_away` says that the API is stopped, or starting, for a transfer.
pub fn presence(resource: &TenantCluster, state: SleepState, is_away: bool) -> Option<Presence> {
    match state {
        SleepState::Asleep if resource.sleep_times().depth == Some(SleepDepth::Light) => Some(Presence::Suspended),
        SleepState::Asleep => Some(Presence::Asleep),
        _ if is_away || state == SleepState::Waking => Some(Presence::Returning),
        _ => idleness(resource).map(|_| Presence::Watched),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::tests::fixture::resource;

    #[test]
    fn each_time_of_a_schedule_acts_once_and_a_visit_has_the_last_word() {
        let tenant = resource(
            "team",
            "demo",
            &json!({ "sleep": { "schedule": { "sleep": "0 20 * * *", "wake": "0 7 * * *" } } }),
        );
        let mut status = SleepStatus::default();
        for (hour, is_awaited, expected) in [
            (21, false, Transition::Stay),
            (31, false, Transition::Wake),
            (44, false, Transition::Sleep),
            (45, false, Transition::Stay),
            (46, true, Transition::Wake),
            (47, false, Transition::Stay),
            // The operator was away for both times.
            (69, false, Transition::Sleep),
        ] {
            let now = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(48 + hour);
            let reading = read(&tenant, &status, Visits { last: now, is_awaited }, now).unwrap();
            assert_eq!(reading.transition, expected, "at hour {hour}");
            let state = [(Transition::Sleep, SleepState::Asleep), (Transition::Wake, SleepState::Awake)]
                .into_iter()
                .find(|it| it.0 == expected);
            status = SleepStatus { state: state.map_or(status.state, |it| it.1), ..reading.status };
        }
    }
}
