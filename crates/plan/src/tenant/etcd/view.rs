//! All that the next step is decided from.

use berth_api::tenant::{Backend, EtcdMember, EtcdRole, MOST_ETCD_MEMBERS};
use k8s_openapi::api::core::v1 as core;

use super::member_config::{MemberConfig, NOT_INVITED};
use super::{peer_url, pod_name, quota, volume};
use crate::diagnosis::{Evidence, last_end};
use crate::objects::{Inventory, PodExt, Typed, Workload};
use crate::tenant::{Home, Tenant};

/// Restarts after which a container counts as failing, and not as unlucky.
const RESTARTS_OF_A_LOOP: i32 = 2;

#[derive(Clone, Debug)]
pub struct View {
    pub wanted: u8,
    /// Whether a member's data goes with its pod.
    pub is_ephemeral: bool,
    pub quota: i64,
    pub member_config: MemberConfig,
    pub slots: [MemberSlot; MOST_ETCD_MEMBERS as usize],
    pub membership: Membership,
    pub is_full: bool,
    /// Whether Kubernetes has seen the newest template, without which no pod is known to be outdated.
    pub is_observed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// No quorum answered, so the slots' roles say nothing.
    Unknown,
    Known,
    /// It has a member that Berth did not add.
    Foreign,
}

/// The place of one member, taken or not.
#[derive(Clone, Debug, Default)]
pub struct MemberSlot {
    pub role: Role,
    pub pod: Option<Pod>,
    pub has_claim: bool,
    pub answer: Option<Answer>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Vacant,
    /// A learner that has never started.
    Invited,
    Learner,
    Voter,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pod {
    pub is_ready: bool,
    pub is_outdated: bool,
    pub failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// etcd said that it has no data.
    Empty,
    Looping,
}

/// What a member says of itself.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub leads: bool,
    pub version: String,
    pub size: i64,
    pub size_in_use: i64,
}

impl View {
    /// As far as Kubernetes tells. What etcd says is added to it.
    pub fn new(tenant: &Tenant, inventory: &Inventory, evidence: &Evidence) -> Self {
        let home = &tenant.home;
        let workload = evidence.workload.as_ref();
        let mut slots: [MemberSlot; _] = Default::default();
        for (member, slot) in (0..).zip(&mut slots) {
            slot.pod = find_pod(home, evidence, member).map(|pod| Pod::read(pod, workload));
            slot.has_claim = inventory.has(&volume::claim_key(home, member));
        }
        Self {
            wanted: tenant.spec.storage.etcd.members.clamp(1, MOST_ETCD_MEMBERS),
            is_ephemeral: tenant.spec.storage.backend() == Backend::EmptyDir,
            quota: quota(tenant, inventory),
            member_config: MemberConfig::read(tenant, inventory),
            slots,
            membership: Membership::Unknown,
            is_full: false,
            is_observed: workload.is_some_and(|it| it.revision.is_some()),
        }
    }

    /// Takes one entry of a quorum's list of members, and returns its slot.
    pub fn add_member(&mut self, home: &Home, peer_urls: &[String], role: Role) -> Option<u8> {
        let member = (0..MOST_ETCD_MEMBERS).find(|member| peer_urls == [peer_url(home, *member)]);
        match member {
            Some(member) => self.slots[usize::from(member)].role = role,
            None => self.membership = Membership::Foreign,
        }
        member
    }

    pub fn slot(&self, member: u8) -> &MemberSlot {
        &self.slots[usize::from(member)]
    }

    /// The slots that pass `test`, from the lowest.
    pub fn all(&self, test: impl Fn(&MemberSlot) -> bool) -> impl DoubleEndedIterator<Item = u8> {
        (0..MOST_ETCD_MEMBERS).filter(move |member| test(self.slot(*member)))
    }

    pub fn voters(&self) -> Vec<u8> {
        self.all(MemberSlot::votes).collect()
    }

    pub fn members_for_status(&self, home: &Home) -> Vec<EtcdMember> {
        let describe = |member| {
            let slot = self.slot(member);
            let role = match &slot.answer {
                _ if !slot.votes() => EtcdRole::Learner,
                Some(answer) if answer.leads => EtcdRole::Leader,
                Some(_) => EtcdRole::Follower,
                None => EtcdRole::Unreachable,
            };
            let version = slot.answer.as_ref().map(|answer| answer.version.chars().take(32).collect());
            EtcdMember { name: pod_name(home, member), role, version }
        };
        self.all(|slot| slot.role != Role::Vacant).map(describe).collect()
    }
}

impl MemberSlot {
    pub fn votes(&self) -> bool {
        self.role == Role::Voter
    }

    pub fn leads(&self) -> bool {
        self.votes() && self.answer.as_ref().is_some_and(|answer| answer.leads)
    }

    pub fn is_ready(&self) -> bool {
        self.pod.is_some_and(|pod| pod.is_ready)
    }

    pub fn is_healthy(&self) -> bool {
        self.is_ready() && self.answer.is_some()
    }

    pub fn is_outdated(&self) -> bool {
        self.pod.is_some_and(|pod| pod.is_outdated)
    }

    /// A pod's status may lag behind a member that has started since.
    pub fn failure(&self) -> Option<Failure> {
        self.pod?.failure.filter(|_| self.answer.is_none())
    }

    pub fn is_empty(&self) -> bool {
        self.failure() == Some(Failure::Empty)
    }
}

pub fn find_pod<'a>(home: &Home, evidence: &Evidence<'a>, member: u8) -> Option<&'a core::Pod> {
    evidence.pods.iter().copied().find(|pod| pod.name() == pod_name(home, member))
}

impl Pod {
    fn read(pod: &core::Pod, workload: Option<&Workload>) -> Self {
        if pod.is_deleted() {
            return Self::default();
        }
        let status = pod.container_status(crate::tenant::ETCD);
        let failure = status.filter(|it| it.state.iter().all(|state| state.running.is_none())).and_then(|status| {
            if last_end(status)?.message.as_ref().is_some_and(|words| words.contains(NOT_INVITED)) {
                return Some(Failure::Empty);
            }
            (status.restart_count >= RESTARTS_OF_A_LOOP).then_some(Failure::Looping)
        });
        Self { is_ready: pod.is_ready(), is_outdated: workload.is_some_and(|it| it.has_outdated(pod)), failure }
    }
}
