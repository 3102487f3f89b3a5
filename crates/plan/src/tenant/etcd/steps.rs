//! The next step toward the etcd that is asked for.
//!
//! Each step is one change, decided afresh from what is seen, so nothing is lost if the operator dies between two. Data
//! is only ever deleted from a slot that a quorum says has no vote.

use berth_api::Reason;

use super::member_config::{Invitation, MemberConfig};
use super::pod_name;
use super::view::{Failure, MemberSlot, Membership, Role, View};
use crate::diagnosis::Evidence;
use crate::tenant::Home;
use crate::verdict::{Cause, Verdict};

/// Free space that is worth stopping a member for, unless the quota is small.
const WORTH_RECLAIMING: i64 = 100 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Done,
    Wait(Awaited),
    Write(MemberConfig),
    AddLearner(u8),
    Promote(u8),
    Remove(u8),
    HandLeadTo(u8),
    /// Deletes the pod.
    Restart(u8),
    /// Deletes the claim, and then the pod.
    Wipe(u8),
    Compact,
    Defragment(u8),
    ClearAlarm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Kubernetes,
    Quorum,
    Member(u8),
    /// The removal of a member that Berth did not add.
    Stranger,
}

pub fn next(view: &View) -> Step {
    if let Some(stuck) = view.all(|slot| is_stuck(view, slot)).next() {
        return Step::Restart(stuck);
    }
    if !view.member_config.founded {
        let founded = MemberConfig { founded: true, ..view.member_config.clone() };
        return if view.slot(0).is_ready() { Step::Write(founded) } else { Step::Wait(Awaited::Member(0)) };
    }
    match view.membership {
        // A lone member has no quorum to keep, so it is updated even where the operator cannot reach it.
        Membership::Unknown if view.member_config.size == 1 && view.slot(0).is_outdated() && !view.is_ephemeral => {
            return Step::Restart(0);
        }
        Membership::Unknown => return Step::Wait(Awaited::Quorum),
        Membership::Foreign => return Step::Wait(Awaited::Stranger),
        Membership::Known => {}
    }
    let stages =
        [evict, write_member_config, relieve, slot_learner, grow, shrink, clear_away, await_health, roll, tidy];
    match stages.iter().find_map(|stage: &fn(&View) -> Option<Step>| stage(view)).unwrap_or(Step::Done) {
        Step::Done | Step::Wait(_) if view.is_full => Step::Compact,
        step => step,
    }
}

/// A pod that does not work on an old template has nothing to lose by the new one, unless it holds needed data.
fn is_stuck(view: &View, slot: &MemberSlot) -> bool {
    let holds_needed_data =
        view.is_ephemeral && view.member_config.founded && view.membership != Membership::Known && !slot.is_empty();
    slot.is_outdated() && !slot.is_ready() && slot.answer.is_none() && !holds_needed_data
}

/// A lone member whose data would go with its pod hands it to a second one while it is updated.
fn wanted(view: &View) -> u8 {
    let needs_stand_in = view.is_ephemeral && view.slot(0).votes() && view.slot(0).is_outdated();
    view.wanted.max(if needs_stand_in { 2 } else { 1 })
}

/// Removes members that add nothing to the quorum and never will.
fn evict(view: &View) -> Option<Step> {
    let is_useless = |member: &u8| {
        let (slot, is_surplus) = (view.slot(*member), *member >= wanted(view));
        match slot.role {
            Role::Vacant => false,
            Role::Invited => is_surplus,
            Role::Learner => is_surplus || slot.failure().is_some(),
            Role::Voter => slot.is_empty() || (is_surplus && slot.answer.is_none() && !slot.is_ready()),
        }
    };
    let voters_stay = |member: &u8| {
        let others = || view.voters().into_iter().filter(|other| other != member);
        others().filter(|other| view.slot(*other).answer.is_some()).count() * 2 > others().count()
    };
    view.all(|_| true).rev().filter(is_useless).find(voters_stay).map(Step::Remove)
}

/// Gives every member a pod, and lets only a learner that has never started begin without data.
fn write_member_config(view: &View) -> Option<Step> {
    let learner = view.all(|slot| slot.role == Role::Invited).next();
    let invitation = learner.map(|learner| Invitation { learner, voters: view.voters() });
    let size = view.all(|slot| slot.role != Role::Vacant).next_back()? + 1;
    // A member that is being replaced keeps its pod and its claim.
    let size = size.max(view.member_config.size.min(wanted(view)));
    Some(MemberConfig { founded: true, size, invitation }).filter(|it| *it != view.member_config).map(Step::Write)
}

/// Under a space alarm: gives back what compaction has freed, and clears the alarm once there is room.
fn relieve(view: &View) -> Option<Step> {
    if !view.is_full {
        return None;
    }
    if let Some(member) = view.all(|slot| slot.votes() && free_space(slot) > view.quota / 20).next() {
        return Some(Step::Defragment(member));
    }
    let is_tight =
        |slot: &MemberSlot| slot.votes() && slot.answer.as_ref().is_some_and(|it| it.size > view.quota / 10 * 9);
    // An outdated member may still have a smaller quota.
    view.all(|slot| is_tight(slot) || slot.is_outdated()).next().is_none().then_some(Step::ClearAlarm)
}

fn slot_learner(view: &View) -> Option<Step> {
    let learner = view.all(|slot| matches!(slot.role, Role::Invited | Role::Learner)).next()?;
    let slot = view.slot(learner);
    Some(match slot.failure() {
        // It gave up before it was invited, and the kubelet may wait minutes before it tries again.
        Some(Failure::Empty) => Step::Restart(learner),
        // It may have the data of a former member.
        Some(Failure::Looping) => Step::Wipe(learner),
        None if slot.role == Role::Learner && slot.answer.is_some() => Step::Promote(learner),
        None => Step::Wait(Awaited::Member(learner)),
    })
}

fn grow(view: &View) -> Option<Step> {
    let vacant = view.all(|slot| slot.role == Role::Vacant).find(|member| *member < wanted(view))?;
    let slot = view.slot(vacant);
    if vacant >= view.member_config.size && (slot.has_claim || slot.pod.is_some()) {
        return Some(Step::Wipe(vacant));
    }
    Some(await_health(view).unwrap_or(Step::AddLearner(vacant)))
}

fn shrink(view: &View) -> Option<Step> {
    let surplus = view.all(MemberSlot::votes).next_back().filter(|member| *member >= wanted(view))?;
    let unwell = view.all(|slot| slot.votes() && !slot.is_healthy()).find(|member| *member != surplus);
    Some(unwell.map_or_else(|| as_follower(view, surplus, Step::Remove), |it| Step::Wait(Awaited::Member(it))))
}

fn clear_away(view: &View) -> Option<Step> {
    view.all(|slot| slot.role == Role::Vacant && slot.has_claim)
        .find(|it| *it >= view.member_config.size)
        .map(Step::Wipe)
}

fn await_health(view: &View) -> Option<Step> {
    let unwell = view.all(|slot| slot.votes() && !slot.is_healthy()).next().map(Awaited::Member);
    unwell.or((!view.is_observed).then_some(Awaited::Kubernetes)).map(Step::Wait)
}

fn roll(view: &View) -> Option<Step> {
    let member = followers_first(view, MemberSlot::is_outdated)?;
    // Where the data goes with the pod, the member leaves first, so that the quorum never counts on it.
    Some(as_follower(view, member, if view.is_ephemeral { Step::Remove } else { Step::Restart }))
}

fn tidy(view: &View) -> Option<Step> {
    let is_bloated = |slot: &MemberSlot| {
        let in_use = slot.answer.as_ref().map_or(0, |answer| answer.size_in_use);
        free_space(slot) > in_use.max(WORTH_RECLAIMING.min(view.quota / 4))
    };
    followers_first(view, is_bloated).map(|member| as_follower(view, member, Step::Defragment))
}

fn free_space(slot: &MemberSlot) -> i64 {
    slot.answer.as_ref().map_or(0, |answer| answer.size.saturating_sub(answer.size_in_use))
}

fn followers_first(view: &View, test: impl Fn(&MemberSlot) -> bool) -> Option<u8> {
    view.all(|slot| slot.votes() && test(slot)).min_by_key(|member| view.slot(*member).leads())
}

/// Spares the cluster an election.
fn as_follower(view: &View, member: u8, step: fn(u8) -> Step) -> Step {
    let heir = view.all(|slot| slot.votes() && slot.is_healthy()).find(|other| *other != member);
    heir.filter(|_| view.slot(member).leads()).map_or(step(member), Step::HandLeadTo)
}

/// Whether the tenant can keep data.
pub fn readiness(view: &View, evidence: &Evidence) -> Verdict {
    if view.is_full {
        let mend = "delete objects from the tenant, or give etcd a larger volume. Berth then clears the alarm";
        let quota = view.quota >> 20;
        return Err(Cause::new(
            Reason::NoSpace,
            format!("etcd has reached its quota of {quota} MiB and takes no writes: {mend}"),
        ));
    }
    // A member is ready only with a quorum.
    if view.member_config.founded && view.all(MemberSlot::is_ready).next().is_some() {
        return Ok(());
    }
    let (empty, size) = (view.all(MemberSlot::is_empty).count(), usize::from(view.member_config.size));
    if view.membership == Membership::Unknown && view.member_config.founded && empty * 2 >= size {
        let what = if empty >= size {
            "etcd's data is gone".to_owned()
        } else {
            format!("{empty} of {size} etcd members have lost their data")
        };
        let mend = "Berth starts no empty cluster in its place: bring its claims back, or restore a backup with `berth restore`";
        return Err(Cause::new(Reason::DataLost, format!("{what}. {mend}")));
    }
    Err(evidence.cause())
}

/// What is left to do, for `UpToDate`.
pub fn progress(home: &Home, view: &View, step: &Step, evidence: &Evidence) -> Verdict {
    let busy = |what: String| Err(Cause::new(Reason::RollingOut, what));
    match step {
        Step::Done | Step::Defragment(_) if !view.is_full => Ok(()),
        Step::Done | Step::Compact | Step::Defragment(_) | Step::ClearAlarm => readiness(view, evidence),
        Step::Wait(Awaited::Quorum) => readiness(view, evidence).and(Err(Cause::new(
            Reason::EtcdUnreachable,
            "no quorum of etcd answers the operator, which must be able to reach port 2379 of its pods",
        ))),
        Step::Wait(Awaited::Stranger) => Err(Cause::new(
            Reason::EtcdMemberUnknown,
            "etcd has a member that Berth did not add: remove it with etcdctl",
        )),
        Step::Wait(Awaited::Member(member)) => {
            evidence.fault().map_or_else(|| busy(format!("waiting for {}", pod_name(home, *member))), Err)
        }
        Step::AddLearner(member) | Step::Promote(member) => busy(format!("{} is joining", pod_name(home, *member))),
        Step::Remove(member) => busy(format!("{} is leaving", pod_name(home, *member))),
        Step::Wait(Awaited::Kubernetes) | Step::Write(_) | Step::HandLeadTo(_) | Step::Restart(_) | Step::Wipe(_) => {
            evidence
                .fault()
                .filter(|_| view.all(MemberSlot::is_empty).next().is_none())
                .map_or_else(|| busy("etcd is rolling out".into()), Err)
        }
    }
}
