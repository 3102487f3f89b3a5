//! The members of a tenant's own etcd, or of the one that it is moving to.

use std::collections::BTreeMap;
use std::net::IpAddr;

use berth_api::condition::{ETCD_UP_TO_DATE, STORAGE_READY};
use berth_api::tenant::MOST_ETCD_MEMBERS;
use berth_api::{Reason, TenantCluster};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::Value;

use super::{Admission, Basics, Plan, common_inputs, is_managed, resting};
use crate::diagnosis::Evidence;
use crate::objects::{PodExt, Typed, is_terminating};
use crate::reconcile::{Api, EtcdRequest, Members, Next, Verb};
use crate::tenant::etcd::member_config::{self, MemberConfig};
use crate::tenant::etcd::steps::{self, Step};
use crate::tenant::etcd::view::{Answer, MemberSlot, Membership, Role, View, find_pod};
use crate::tenant::etcd::{self, first_objects, version, volume};
use crate::tenant::{Tenant, storage};
use crate::verdict::{Cause, Verdict};
use crate::{Result, drain};

/// The revision of an etcd that has taken no write.
const EMPTY: i64 = 1;

pub struct Observed<'a> {
    pub basics: Basics<'a>,
    pub contact: Contact,
}

/// What the members at [`Observed::addresses`] have said.
#[derive(Default)]
pub struct Contact {
    /// By the member's number.
    pub answers: BTreeMap<u8, Answer>,
    /// If a quorum has answered.
    pub members: Option<Vec<Member>>,
    pub revision: i64,
    pub is_full: bool,
    pub is_corrupt: bool,
}

pub struct Member {
    pub id: u64,
    pub peer_urls: Vec<String>,
    pub role: Role,
}

pub fn inputs(resource: &TenantCluster) -> Value {
    common_inputs(resource)
}

impl Observed<'_> {
    /// The members to ask, and the size in bytes at which they stop taking writes.
    pub fn addresses(&self) -> Option<(Vec<(u8, IpAddr)>, i64)> {
        let (admission, Basics { inventory, resource, .. }) = (self.admission()?, &self.basics);
        let (tenant, _) = self.tenant(&admission).filter(|_| is_managed(resource) && !resource.is_asleep())?;
        let evidence = self.basics.workloads().storage;
        let address = |member| {
            let pod = find_pod(&tenant.home, &evidence, member).filter(|pod| !pod.is_deleted())?;
            Some((member, pod.ip()?.parse().ok()?))
        };
        let addresses = (0..MOST_ETCD_MEMBERS).filter_map(address).collect();
        MemberConfig::read(&tenant, inventory).founded.then(|| (addresses, etcd::quota(&tenant, inventory)))
    }

    fn admission(&self) -> Option<Admission> {
        let Basics { resource, policy, inventory, .. } = &self.basics;
        Admission::as_running(resource, policy.as_ref(), inventory)
            .filter(|_| !resource.record().is_some_and(|it| it.discards_store))
    }

    /// The tenant on its etcd, and whether its data is there yet.
    fn tenant<'a>(&'a self, admission: &'a Admission) -> Option<(Tenant<'a>, bool)> {
        let tenant = admission.tenant(self.basics.settings, self.basics.ids)?;
        let has_etcd = |it: &Tenant| it.record.storage.backend.is_managed_etcd() && storage::check(it).is_ok();
        if has_etcd(&tenant) {
            Some((tenant, true))
        } else {
            Some((admission.after_move(&tenant).filter(has_etcd)?, false))
        }
    }
}

pub fn plan(observed: &Observed, now: Timestamp) -> Plan {
    let Observed { basics: Basics { resource, inventory, pass, .. }, contact } = observed;
    Plan::for_concern(*resource, pass, now, |plan| {
        let Some(admission) = observed.admission().filter(|_| is_managed(resource) && !resource.is_asleep()) else {
            return Ok(resting(resource));
        };
        let Some((tenant, is_in_use)) = observed.tenant(&admission) else {
            plan.conditions.remove(ETCD_UP_TO_DATE);
            return Ok(Next::DORMANT);
        };
        let (home, evidence) = (&tenant.home, observed.basics.workloads().storage);
        let (mut view, mut ids) = (View::new(&tenant, inventory, &evidence), BTreeMap::new());
        view.is_full = contact.is_full;
        for (member, answer) in &contact.answers {
            view.slots[usize::from(*member)].answer = Some(answer.clone());
        }
        if let Some(members) = &contact.members {
            view.membership = Membership::Known;
            ids.extend(members.iter().filter_map(|it| Some((view.add_member(home, &it.peer_urls, it.role)?, it.id))));
        }
        let corrupt = "etcd has raised its alarm for corrupt data, and Berth leaves it alone";
        let sound = if contact.is_corrupt { Err(Cause::new(Reason::DataCorrupt, corrupt)) } else { Ok(()) };
        if is_in_use {
            if view.membership != Membership::Unknown {
                plan.status.storage.get_or_insert_default().members = view.members_for_status(home);
            }
            if let Some(class) = volume::bound_class(home, inventory) {
                plan.status.storage.get_or_insert_default().claim_class = Some(class);
            }
            plan.conditions.set(STORAGE_READY, sound.clone().and_then(|()| steps::readiness(&view, &evidence)));
        }

        let mut next = Next::WATCHING;
        if let Some(defaults) = first_objects::defaults_of(&tenant).filter(|_| is_in_use) {
            if contact.members.is_some() && contact.revision == EMPTY {
                let entries = first_objects::entries(&tenant, defaults, &resource.uid().unwrap_or_default(), now);
                // Without them, the API server only takes longer.
                drop(plan.run(Api::Management.action(etcd::key(home), Verb::Etcd(0, EtcdRequest::Fill(entries)))));
            } else if contact.members.is_none() && evidence.pods.iter().any(|pod| pod.phase() == "Running") {
                next = Next::POLLING;
            }
        }
        let progress = sound.and_then(|()| {
            let step = steps::next(&view);
            let taken =
                StepPlanner { observed, tenant: &tenant, view: &view, ids, evidence: &evidence }.take(&step, plan);
            // No watch tells of what etcd has been asked to do.
            if taken.as_ref().is_ok_and(|has_asked| *has_asked) {
                next = Next::Settled(now);
            }
            judge(steps::progress(home, &view, &step, &evidence), &step, taken)
                .and(version::to_run(&tenant, &view.member_config).1)
        });
        plan.conditions.set(ETCD_UP_TO_DATE, progress.clone());
        Ok(if progress.is_ok() && next == Next::WATCHING { Next::SETTLED } else { next })
    })
}

fn judge(progress: Verdict, step: &Step, taken: Result<bool>) -> Verdict {
    match taken {
        Ok(_) => progress,
        Err(error) if error.has_code(409) => progress,
        // etcd refuses changes for some seconds after a member has connected, and a learner until it has caught up.
        Err(error) if matches!(step, Step::AddLearner(_) | Step::Promote(_) | Step::Remove(_)) => {
            progress.map_err(|cause| Cause::new(cause.reason, format!("{cause}: {error}")))
        }
        Err(error) => Err(Cause::new(Reason::EtcdStepFailed, format!("{step:?} failed: {error}"))),
    }
}

struct StepPlanner<'a> {
    observed: &'a Observed<'a>,
    tenant: &'a Tenant<'a>,
    view: &'a View,
    /// etcd's own, by the member's number.
    ids: BTreeMap<u8, u64>,
    evidence: &'a Evidence<'a>,
}

impl StepPlanner<'_> {
    /// Returns whether etcd is asked for a change.
    fn take(&self, step: &Step, plan: &mut Plan) -> Result<bool> {
        let (home, inventory, view) = (&self.tenant.home, &self.observed.basics.inventory, self.view);
        let failed = |why| Cause::new(Reason::EtcdStepFailed, why);
        let leader = || view.all(MemberSlot::leads).next().ok_or_else(|| failed("no leader answers"));
        let id = |member| self.ids.get(member).copied().ok_or_else(|| failed("it is no member"));
        let ask = |member, request| Api::Management.action(etcd::key(home), Verb::Etcd(member, request));
        let (member, request) = match step {
            Step::Done | Step::Wait(_) => return Ok(false),
            // Only the control plane's planner makes it, and removes it when a move has left this etcd.
            Step::Write(_) if !inventory.has(&member_config::key(home)) => return Ok(false),
            Step::Write(member_config) => {
                let mut members = Members::new(Api::Management, home.set.clone(), inventory);
                members.apply(&mut plan.actions, [member_config.object(self.tenant)])?;
                members.plan_again_if_changed(&mut plan.actions);
                return Ok(false);
            }
            // A member recounts its free space when it writes. Under an alarm, only a compaction asked of it makes it write.
            Step::Compact => {
                let voters = view.all(|slot| slot.votes() && slot.answer.is_some());
                let compact = |member| ask(member, EtcdRequest::Compact(self.observed.contact.revision));
                return voters.map(compact).try_for_each(|action| plan.run(action)).map(|()| false);
            }
            Step::Restart(member) | Step::Wipe(member) => {
                let key = volume::claim_key(home, *member);
                let claim = inventory.0.get(&key).filter(|it| matches!(step, Step::Wipe(_)) && !is_terminating(it));
                plan.actions.run_all(claim.map(|found| Api::Management.delete_at(&key, found)))?;
                let pod = find_pod(home, self.evidence, *member).filter(|pod| !pod.is_deleted());
                // It has nobody to hand over to, and would wait seven seconds for watches to end while it serves nobody.
                if view.member_config.size == 1 {
                    return drain::hurry(&mut plan.actions, pod).map(|_| false);
                }
                return plan.actions.run_all(pod.map(|pod| Api::Management.delete(pod))).map(|()| false);
            }
            Step::AddLearner(member) => (leader()?, EtcdRequest::AddLearner(etcd::peer_url(home, *member))),
            Step::Promote(member) => (leader()?, EtcdRequest::Promote(id(member)?)),
            Step::Remove(member) => (leader()?, EtcdRequest::Remove(id(member)?)),
            Step::HandLeadTo(member) => (leader()?, EtcdRequest::HandLeadTo(id(member)?)),
            Step::Defragment(member) => (*member, EtcdRequest::Defragment),
            Step::ClearAlarm => (leader()?, EtcdRequest::ClearAlarm),
        };
        plan.run(ask(member, request)).map(|()| true)
    }
}
