//! The parts of a tenant's status that follow from the others. They are set in the same write, so they never disagree.

use berth_api::condition::{self, ADDONS_APPLIED, APPLIED, CONTROL_PLANE_READY, READY, STORAGE_READY, TUNNEL_READY};
use berth_api::tenant::Record;
use berth_api::tenant::SleepState;
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;

use super::is_managed;
use crate::reconcile::Reconciled;
use crate::tenant::health::READY_PARTS;
use crate::tenant::sleep::presence;
use crate::verdict::{self, Cause, Conditions};

impl Reconciled for TenantCluster {
    fn sum_up(&mut self, now: Timestamp) {
        let Some(mut status) = self.status.clone().filter(|_| is_managed(self)) else { return };
        let mut parts = Conditions::new(&status.conditions, self.metadata.generation, now);
        if self.is_asleep() {
            for kind in [STORAGE_READY, CONTROL_PLANE_READY] {
                parts.set(kind, Err(Cause::new(Reason::Asleep, "it is asleep, and wakes when somebody connects")));
            }
            parts.remove(TUNNEL_READY);
            status.tunnel = None;
        }
        let is_serving = parts.is_true(CONTROL_PLANE_READY);
        if let Some(sleep) = status.sleep.as_mut().filter(|sleep| sleep.state == SleepState::Waking && is_serving) {
            sleep.state = SleepState::Awake;
        }
        let state = status.sleep.as_ref().map(|sleep| sleep.state).unwrap_or_default();
        let is_away = status.record.as_ref().is_some_and(Record::is_in_transit);
        if let Some(route) = &mut status.gateway {
            route.presence = presence(self, state, is_away);
        }

        let (is_ready, parts) = (READY_PARTS.iter().all(|kind| parts.is_true(kind)), parts.to_list());
        // It is true of a spec only once each of these controllers has seen that spec.
        let witnesses: &[_] = if is_ready { &[APPLIED, CONTROL_PLANE_READY, ADDONS_APPLIED] } else { &[APPLIED] };
        let seen = witnesses.iter().filter_map(|kind| condition::find(&parts, kind)?.observed_generation).min();
        let mut all = Conditions::new(&parts, seen.or(self.metadata.generation), now);
        match condition::find(&parts, APPLIED).map(verdict::of) {
            Some(Err(cause)) if !is_ready => all.set(READY, Err(cause)),
            _ => all.sum_up(READY, &READY_PARTS),
        }
        status.conditions = all.to_list();
        self.status = Some(status);
    }
}
