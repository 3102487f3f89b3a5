//! Whether a tenant is meant to run.

use berth_api::condition::{self, CREDENTIALS_CURRENT, Conditioned, LOAD_BALANCERS_READY};
use berth_api::gateway::Presence;
use berth_api::tenant::Record;
use berth_api::tenant::{SLEEP_ANNOTATION, SleepState, SleepStatus};
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Plan, common_inputs, is_managed};
use crate::Result;
use crate::objects::Typed;
use crate::reconcile::{Next, Pass};
use crate::tenant::sleep::{self as rules, Reading, Transition, Visits};

pub struct Observed<'a> {
    pub resource: &'a TenantCluster,
    pub pass: &'a Pass,
    pub visits: Visits,
    /// If it [`Observed::seems_idle`].
    pub idle: Option<Result<Idle>>,
}

/// What could show that a tenant which seems idle is not.
pub enum Idle {
    /// It has this Node, which is no virtual worker.
    HasMachine(String),
    /// The pods of the gateway, and whether each has lately told of its users.
    Gateways(Vec<(String, bool)>),
}

pub fn inputs(resource: &TenantCluster) -> Value {
    let sleep = resource.status.as_ref().and_then(|status| status.sleep.as_ref());
    json!([
        common_inputs(resource),
        sleep,
        resource.sleep_times(),
        counts_idleness(resource),
        own_obstacle(resource, Transition::SleepIfIdle)
    ])
}

/// Its time in a pool is not idleness, nor is any in which the gateway did not count its users.
pub fn counts_idleness(resource: &TenantCluster) -> bool {
    let route = resource.status.as_ref().and_then(|status| status.gateway.as_ref());
    rules::obstacle(resource, Transition::SleepIfIdle).is_none()
        && route.is_some_and(|it| it.presence == Some(Presence::Watched))
}

/// Whether it is asked to sleep, and has no answer yet.
pub(super) fn is_undecided(resource: &TenantCluster) -> bool {
    let status = resource.status.as_ref().and_then(|status| status.sleep.clone()).unwrap_or_default();
    let is_asked = resource.spec.sleep.asleep || resource.annotation(SLEEP_ANNOTATION).is_some();
    is_asked && status == SleepStatus::default()
}

impl Observed<'_> {
    pub fn seems_idle(&self, now: Timestamp) -> bool {
        let is_due = self.read(now).is_ok_and(|reading| reading.transition == Transition::SleepIfIdle);
        is_due && is_managed(self.resource) && own_obstacle(self.resource, Transition::SleepIfIdle).is_none()
    }

    fn before(&self) -> SleepStatus {
        self.resource.status.as_ref().and_then(|status| status.sleep.clone()).unwrap_or_default()
    }

    fn read(&self, now: Timestamp) -> Result<Reading, crate::verdict::Cause> {
        let is_transferred = self.resource.record().is_some_and(Record::is_in_transit);
        let visits = Visits { is_awaited: self.visits.is_awaited || is_transferred, ..self.visits };
        rules::read(self.resource, &self.before(), visits, now)
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let resource = observed.resource;
    Plan::for_concern(resource, observed.pass, now, |plan| {
        if !is_managed(resource) {
            return Ok(Next::SETTLED);
        }
        let held = |why: String| SleepStatus { kept_awake: Some(why), ..observed.before() };
        let enter = |state, status| SleepStatus { state, since: Some(plan.this_second()), ..status };
        let (status, look_again) = match observed.read(now) {
            // It must still be able to wake.
            Err(cause) if resource.is_asleep() => (enter(SleepState::Waking, held(cause.message)), Timestamp::MAX),
            Err(cause) => (held(cause.message), Timestamp::MAX),
            Ok(Reading { transition, status, look_again }) => {
                let status = match (transition, own_obstacle(resource, transition), &observed.idle) {
                    (Transition::Wake, ..) if resource.is_asleep() => enter(SleepState::Waking, status),
                    (Transition::Wake | Transition::Stay, ..) => status,
                    (Transition::Sleep, Some(why), _) => held(why.into()),
                    (Transition::Sleep, None, _) => enter(SleepState::Asleep, status),
                    (Transition::SleepIfIdle, None, None) => return Ok(Next::POLLING),
                    (Transition::SleepIfIdle, why, idle) => {
                        match why.map(Into::into).or_else(|| obstacle(idle.as_ref()?)) {
                            Some(why) => SleepStatus { kept_awake: Some(why), ..status },
                            None => enter(SleepState::Asleep, status),
                        }
                    }
                };
                (status, look_again)
            }
        };
        let next = if status.state == SleepState::Asleep { Next::Dormant } else { Next::Settled };
        plan.status.sleep = Some(status).filter(|status| *status != SleepStatus::default());
        Ok(next(look_again))
    })
}

fn own_obstacle(resource: &TenantCluster, transition: Transition) -> Option<&'static str> {
    let find = |kind| condition::find(resource.conditions(), kind);
    let is_rotating = find(CREDENTIALS_CURRENT).is_some_and(|it| it.reason == Reason::Rotating);
    let has_balancer = transition == Transition::SleepIfIdle && find(LOAD_BALANCERS_READY).is_some();
    (rules::obstacle(resource, transition))
        .or(is_rotating.then_some("a key is being rotated"))
        .or(has_balancer.then_some("it has a LoadBalancer Service"))
}

fn obstacle(idle: &Result<Idle>) -> Option<String> {
    match idle {
        Err(error) => Some(error.to_string()),
        Ok(Idle::HasMachine(node)) => Some(format!("{node} is no virtual worker")),
        Ok(Idle::Gateways(pods)) if pods.is_empty() => Some("no gateway runs, so nobody can reach it".into()),
        Ok(Idle::Gateways(pods)) => {
            let (silent, _) = pods.iter().find(|(_, has_reported)| !has_reported)?;
            Some(format!("the gateway's pod {silent} does not report its users to the operator"))
        }
    }
}
