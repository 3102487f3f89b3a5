//! Installs and upgrades a tenant's charts, one at a time.

use std::collections::BTreeMap;

use berth_api::condition::{self, ADDONS_APPLIED, CHARTS_APPLIED, Conditioned};
use berth_api::tenant::Chart;
use berth_api::{Reason, TenantCluster};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Pod, Secret};
use serde_json::{Value, json};

use super::{Admission, Basics, Plan, common_inputs, is_managed, resting, should_serve};
use crate::Result;
use crate::charts::{self, Release, Run};
use crate::diagnosis::{Evidence, last_end};
use crate::inside::manifests::first_few;
use crate::objects::{Inventory, Key, PodExt, Typed, kind, name};
use crate::reconcile::{Api, Members, Next};
use crate::tenant::Tenant;
use crate::verdict::{Cause, Verdict};

/// Between two tries of a chart that has failed.
const REST: SignedDuration = SignedDuration::from_mins(2);

pub struct Observed<'a> {
    pub basics: Basics<'a>,
    /// Of [`charts::set`]. It is read before the releases, so a pod that has ended has had its effect on those.
    pub inventory: Inventory,
    /// Warnings about its pods.
    pub events: Vec<Event>,
    pub secrets: BTreeMap<Key, Secret>,
    /// One for each of [`Observed::charts`], if Helm [`can_run`].
    pub releases: Option<Result<Vec<Release>>>,
}

pub fn inputs(resource: &TenantCluster) -> Value {
    json!([common_inputs(resource), can_run(resource)])
}

/// Its rights in the tenant come with the addons.
pub fn can_run(resource: &TenantCluster) -> bool {
    should_serve(resource) && resource.api_answers() && condition::is_true(resource.conditions(), ADDONS_APPLIED)
}

impl Observed<'_> {
    /// As far as the policy allows them.
    pub fn charts(&self) -> Vec<Chart> {
        self.admission().map(|admission| admission.resource.spec.addons.charts).unwrap_or_default()
    }

    fn admission(&self) -> Option<Admission> {
        Admission::as_running(self.basics.resource, self.basics.policy.as_ref(), &self.basics.inventory)
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Basics { resource, settings, pass, .. } = observed.basics;
    Plan::for_concern(resource, pass, now, |plan| {
        if !is_managed(resource) {
            return Ok(Next::DORMANT);
        }
        let mut members = Members::new(Api::Management, charts::set(resource), &observed.inventory);
        if resource.spec.addons.charts.is_empty() {
            plan.conditions.remove(CHARTS_APPLIED);
            return members.prune_all(&mut plan.actions).map(|()| Next::DORMANT);
        } else if !should_serve(resource) {
            return members.prune_all(&mut plan.actions).map(|()| resting(resource));
        }
        let (Some(releases), Some(admission)) = (&observed.releases, observed.admission()) else {
            return Ok(Next::SETTLED);
        };
        let Some(tenant) = admission.tenant(settings, observed.basics.ids) else { return Ok(Next::SETTLED) };
        let releases = releases.as_ref().map_err(Clone::clone);
        let releases = releases.inspect_err(|error| plan.conditions.set(CHARTS_APPLIED, Err(error.cause())))?;
        let is_busy = observed.inventory.all::<Pod>().iter().any(|pod| !pod.has_ended());
        let mut runner = Runner { observed, tenant: &tenant, members: &mut members, is_busy, retry_at: Timestamp::MAX };
        let mut causes = Vec::new();
        for (chart, release) in tenant.spec.addons.charts.iter().zip(releases) {
            let named = |it: Cause| Cause::new(it.reason, format!("{}/{}: {it}", &*chart.namespace, &*chart.name));
            causes.extend(runner.advance(chart, release, plan).err().map(named));
        }
        if tenant.spec.addons.charts != resource.spec.addons.charts {
            causes.push(Cause::new(
                Reason::Forbidden,
                "the policy holds back a change to the charts: see the condition Allowed",
            ));
        }
        let next = Next::Settled(runner.retry_at);
        report(resource, causes, plan);
        members.prune_all(&mut plan.actions).map(|()| next)
    })
}

fn report(resource: &TenantCluster, causes: Vec<Cause>, plan: &mut Plan) {
    let (waits, faults): (Vec<_>, Vec<_>) = causes.into_iter().partition(|cause| cause.reason.is_normal());
    let has_failed = resource.current(CHARTS_APPLIED).is_some_and(|it| it.reason == Reason::ChartFailed);
    match (faults.first().map(|it| it.reason), waits.into_iter().next()) {
        (Some(reason), _) => {
            let all = first_few(faults.into_iter().map(|it| it.message).collect(), "; ");
            plan.conditions.set(CHARTS_APPLIED, Err(Cause::new(reason, all)));
        }
        // A failure stays named while it is tried again.
        (None, Some(_)) if has_failed => {}
        (None, wait) => plan.conditions.set(CHARTS_APPLIED, wait.map_or(Ok(()), Err)),
    }
}

struct Runner<'a, 'b> {
    observed: &'a Observed<'a>,
    tenant: &'a Tenant<'a>,
    members: &'a mut Members<'b>,
    /// Whether a pod of Helm runs, also for an earlier spec.
    is_busy: bool,
    retry_at: Timestamp,
}

impl Runner<'_, '_> {
    /// A pod that this does not keep is pruned, and its end causes the next reconcile.
    fn advance(&mut self, chart: &Chart, release: &Release, plan: &mut Plan) -> Verdict {
        let (home, waiting) = (&self.tenant.home, |why: &str| Err(Cause::new(Reason::Running, why)));
        let run = Run::new(home, chart, &self.observed.secrets)?;
        let keys = [kind::POD, kind::SECRET].map(|kind| home.key(kind, &run.name));
        let pod = self.observed.inventory.get::<Pod>(&keys[0]);
        let fault = Evidence::of_pod("Helm", pod.as_ref(), &self.observed.events).fault();
        match pod {
            Some(pod) if !pod.has_ended() => {
                self.members.leave(keys);
                fault.filter(|it| it.reason != Reason::ContainerFailed).map_or(waiting("Helm is at work"), Err)
            }
            _ if release.is_at(&run) => Ok(()),
            _ if release.is_foreign() => {
                Err(Cause::new(Reason::NameInUse, "the tenant has a release of that name which Berth did not install"))
            }
            Some(pod) if pod.phase() == "Failed" => {
                let ends =
                    pod.container_statuses().filter_map(|status| Some(last_end(status)?.finished_at.as_ref()?.0));
                let retry_at = ends.max().unwrap_or(pod.created_at()) + REST;
                if plan.now < retry_at {
                    self.retry_at = self.retry_at.min(retry_at);
                    self.members.leave(keys);
                }
                let why = charts::index_failure(&pod).or(fault.map(|it| it.message));
                Err(Cause::new(Reason::ChartFailed, why.unwrap_or("Helm was stopped".into())))
            }
            None if !self.is_busy => {
                self.start(chart, &run, release, plan).map_err(|error| error.cause())?;
                waiting("Helm is at work")
            }
            _ => waiting("it waits for Helm to finish another run"),
        }
    }

    fn start(&mut self, chart: &Chart, run: &Run, release: &Release, plan: &mut Plan) -> Result<()> {
        let remove =
            |revision| Api::Tenant.delete_at(&Key::new(kind::SECRET, &chart.namespace, name(revision)), revision);
        plan.actions.run_all(release.unfinished().map(remove))?;
        self.members.apply(&mut plan.actions, [run.secret(&self.tenant.home)])?;
        let pod = run.pod(self.tenant, release.next_revision());
        plan.run(Api::Management.create(charts::set(self.observed.basics.resource).stamp(pod)))?;
        self.is_busy = true;
        Ok(())
    }
}
