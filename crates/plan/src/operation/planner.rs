//! The planner of Operations.

use berth_api::condition::{READY, UP_TO_DATE};
use berth_api::operation::{OperationStatus, Phase};
use berth_api::settings::Settings;
use berth_api::{Operation, Reason, TenantCluster};
use jiff::{SignedDuration, Timestamp};

use super::progress::{Controls, Progress, State};
use super::runbook::{Runbook, Site};
use super::tasks::{self, Leftovers, Scene};
use super::{Stored, status};
use crate::objects::{Inventory, Typed};
use crate::pool::health::waiting_for;
use crate::reconcile::{Action, Api, Event, Members, Next, Pass};
use crate::verdict::Cause;
use crate::{Result, tenant};

pub(super) type Plan = crate::reconcile::Plan<OperationStatus>;

/// No watch covers a drain or a health gate.
const POLL: SignedDuration = SignedDuration::from_secs(1);
/// How long a deletion waits for a cluster that does not answer.
const TIME_TO_CLEAN: SignedDuration = SignedDuration::from_mins(25);

pub struct Observed<'a> {
    pub resource: &'a Operation,
    pub settings: &'a Settings,
    pub pass: &'a Pass,
    pub inventory: Inventory,
    pub tenant: Option<TenantCluster>,
    /// What [`Observed::need`] asks for, if the cluster can be worked on.
    pub found: Option<Result<Found>>,
}

/// What must be read of the cluster that it works on.
pub enum Need {
    Site,
    Scene(Box<(Runbook, Progress)>),
    Leftovers,
}

pub enum Found {
    Site(Site),
    Scene(Scene),
    Leftovers(Leftovers),
}

enum NodeGroup {
    New,
    Refused(String),
    Begun(Box<(Runbook, Progress)>),
    Damaged(Cause),
}

impl Observed<'_> {
    pub fn need(&self) -> Option<Need> {
        let is_open = |it: &TenantCluster| it.status.as_ref().is_some_and(|it| it.version.is_some()) && !it.spec.paused;
        let (is_deleted, has_begun) = (self.resource.is_deleted(), self.status().started_at.is_some());
        if !self.is_allowed() || !self.tenant.iter().all(is_open) || (is_deleted && self.leaves_nothing()) {
            return None;
        }
        match self.node_group() {
            NodeGroup::Begun(stored) => stored.1.finished_at.is_none().then_some(Need::Scene(stored)),
            _ if is_deleted => has_begun.then_some(Need::Leftovers),
            NodeGroup::New if !self.resource.spec.cancelled => Some(Need::Site),
            _ => None,
        }
    }

    pub(super) fn api(&self) -> Api {
        if self.resource.spec.cluster.is_some() { Api::Tenant } else { Api::Management }
    }

    /// Its progress is a ConfigMap, which anybody who may write one in its namespace could have made.
    fn is_allowed(&self) -> bool {
        self.resource.spec.cluster.is_some() || self.resource.namespace_name() == self.settings.namespace
    }

    fn leaves_nothing(&self) -> bool {
        let is_going = self.resource.spec.cluster.is_some() && self.tenant.as_ref().is_none_or(Typed::is_deleted);
        self.status().phase.is_some_and(Phase::is_final) || !self.is_allowed() || is_going
    }

    fn status(&self) -> OperationStatus {
        self.resource.status.clone().unwrap_or_default()
    }

    fn node_group(&self) -> NodeGroup {
        let why = "its ConfigMaps are gone or damaged, and it would repeat steps without them: delete the Operation";
        match (Runbook::read(self.resource, &self.inventory), Progress::read(self.resource, &self.inventory)) {
            (Err(cause), _) | (_, Err(cause)) => NodeGroup::Damaged(cause),
            (Ok(Some(runbook)), Ok(Some(progress))) if progress.fits(&runbook) => {
                NodeGroup::Begun(Box::new((runbook, progress)))
            }
            (_, Ok(Some(Progress { refusal: Some(why), .. }))) => NodeGroup::Refused(why),
            _ if self.status().started_at.is_some() => NodeGroup::Damaged(Cause::new(Reason::RecordMissing, why)),
            _ => NodeGroup::New,
        }
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let operation = observed.resource;
    Plan::make(operation, observed.pass, now, |plan| {
        plan.conditions.remove(UP_TO_DATE);
        let mut members = Members::new(Api::Management, super::set(operation), &observed.inventory);
        let Some(deleted) = operation.deleted_at() else {
            return match observed.node_group() {
                NodeGroup::New => start(observed, &mut members, plan),
                NodeGroup::Refused(why) => Ok(conclude(Phase::Refused, Reason::Refused, why, plan)),
                NodeGroup::Begun(stored) => run(observed, *stored, &mut members, plan),
                NodeGroup::Damaged(cause) => Err(cause.into()),
            };
        };
        match clean_up(observed, plan) {
            Ok(true) => {}
            unfinished if now.duration_since(deleted) < TIME_TO_CLEAN => return unfinished.map(|_| Next::WATCHING),
            _ => plan.events.push(Event::warning("NotCleaned", "it may have left a pod or a cordon behind")),
        }
        members.prune_all(&mut plan.actions).map(|()| Next::Released)
    })
}

/// `None`, and `Ready` says why, while a tenant cannot be worked on.
fn found<'a>(observed: &'a Observed, plan: &mut Plan) -> Result<Option<&'a Found>> {
    if let (None, Some(name)) = (&observed.found, &observed.resource.spec.cluster) {
        plan.actions.run_all(observed.tenant.as_ref().map(|tenant| Action::wake(tenant.key())))?;
        let cause = observed.tenant.as_ref().map_or_else(|| tenant::missing(observed.resource, name), waiting_for);
        plan.conditions.set(READY, Err(cause));
    }
    observed.found.as_ref().map(|found| found.as_ref().map_err(Clone::clone)).transpose()
}

fn start(observed: &Observed, members: &mut Members, plan: &mut Plan) -> Result<Next> {
    let Observed { resource: operation, settings, .. } = *observed;
    if operation.spec.cancelled {
        return Ok(conclude(Phase::Cancelled, Reason::Cancelled, "it was cancelled".into(), plan));
    }
    plan.status.phase = Some(Phase::Pending);
    let fixed = if observed.is_allowed() {
        let Some(Found::Site(site)) = found(observed, plan)? else { return Ok(Next::WATCHING) };
        Runbook::fix(&operation.spec, site, &settings.image, plan.now)
    } else {
        let message =
            format!("set spec.cluster: only one in {} may work on the management cluster", settings.namespace);
        Err(Cause::new(Reason::Forbidden, message))
    };
    members.apply(&mut plan.actions, fixed.iter().map(|runbook| runbook.object(operation)))?;
    // Requests that came with it, as in a copy of another, are not for a step of its own.
    let (refusal, heard) = (fixed.err().map(|cause| cause.message), Controls::of(operation).requests);
    members.apply(&mut plan.actions, [Progress { refusal, heard, ..Progress::default() }.object(operation)])?;
    Ok(Next::POLLING)
}

fn run(
    observed: &Observed,
    (runbook, mut progress): (Runbook, Progress),
    members: &mut Members,
    plan: &mut Plan,
) -> Result<Next> {
    let (controls, stored, now) = (Controls::of(observed.resource), progress.clone(), plan.now);
    if progress.finished_at.is_none() {
        let Some(Found::Scene(scene)) = found(observed, plan)? else { return Ok(Next::WATCHING) };
        let seen = tasks::work(observed, scene, &runbook, &progress, plan)?;
        let news = progress.advance(&runbook, &controls, &seen, now);
        // Storing it causes the next reconcile.
        members.apply(&mut plan.actions, (progress != stored).then(|| progress.object(observed.resource)))?;
        plan.events.extend(news.into_iter().map(|(reason, message)| Event::normal(reason, message)));
    }
    let (drawn, verdict) = status::draw(&runbook, &progress, &controls, now);
    plan.status = OperationStatus { observed_generation: plan.status.observed_generation, ..drawn };
    plan.conditions.set(READY, verdict);

    let is_busy = progress.tasks.iter().any(|task| !matches!(task.state, State::Before | State::Failed));
    let opening =
        runbook.node_groups.get(progress.node_group).and_then(|node_group| progress.next_start(node_group, now));
    Ok(if is_busy { Some(now + POLL) } else { opening }.map_or(Next::SETTLED, Next::Settled))
}

fn conclude(phase: Phase, reason: Reason, message: String, plan: &mut Plan) -> Next {
    plan.status.phase = Some(phase);
    plan.conditions.set(READY, Err(Cause::new(reason, message)));
    Next::DORMANT
}

/// Returns whether nothing is left in the cluster.
fn clean_up(observed: &Observed, plan: &mut Plan) -> Result<bool> {
    if observed.leaves_nothing() {
        return Ok(true);
    }
    if let NodeGroup::Begun(stored) = observed.node_group() {
        // As a cancellation, which lets a delicate step end.
        let mut members = Members::new(Api::Management, super::set(observed.resource), &observed.inventory);
        return run(observed, *stored, &mut members, plan).map(|_| plan.status.phase.is_some_and(Phase::is_final));
    }
    if plan.status.started_at.is_some() {
        let Some(Found::Leftovers(leftovers)) = found(observed, plan)? else { return Ok(false) };
        tasks::sweep(observed, leftovers, plan)?;
    }
    Ok(true)
}
