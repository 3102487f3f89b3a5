//! Runs the steps against a model of etcd and of a StatefulSet, among crashes, lost disks and changes of the spec.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::member_config::MemberConfig;
use super::steps::{Awaited, Step, next};
use super::view::{Answer, Failure, MemberSlot, Membership, Pod, Role, View};

const QUOTA: i64 = 1000 << 20;
const SEATS: u8 = 5;

#[derive(Clone, Copy, Debug, Default)]
struct Machine {
    /// The identity and role that the cluster has for this slot.
    member: Option<(u32, Role)>,
    /// The identity whose data is on the disk.
    data: Option<u32>,
    has_claim: bool,
    /// The pod's template, and how it fares.
    pod: Option<(u32, State)>,
    garbage: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Starting,
    Running,
    Failed(Failure),
}

#[derive(Clone, Debug)]
enum Event {
    Operator,
    Kubelet(u8),
    Resize(u8),
    NewTemplate,
    Crash(u8),
    LoseDisk(u8),
    Elect(u8),
    Churn { to_the_brim: bool },
}

#[derive(Debug)]
struct World {
    machines: [Machine; SEATS as usize],
    member_config: MemberConfig,
    wanted: u8,
    template: u32,
    is_ephemeral: bool,
    is_full: bool,
    leader: u8,
    identities: u32,
    foundings: u32,
}

impl World {
    fn new(is_ephemeral: bool) -> Self {
        let (machines, member_config) = (Default::default(), MemberConfig::NEW);
        Self {
            machines,
            member_config,
            wanted: 1,
            template: 0,
            is_ephemeral,
            is_full: false,
            leader: 0,
            identities: 0,
            foundings: 0,
        }
    }

    fn at(&mut self, slot: u8) -> &mut Machine {
        &mut self.machines[usize::from(slot)]
    }

    fn majority(&self, test: impl Fn(&Machine) -> bool) -> bool {
        let voters = || self.machines.iter().filter(|machine| machine.role() == Role::Voter);
        voters().filter(|machine| test(machine)).count() * 2 > voters().count()
    }

    fn has_quorum(&self) -> bool {
        self.majority(Machine::runs)
    }

    fn view(&self) -> View {
        let quorum = self.has_quorum();
        let mut slots: [MemberSlot; _] = Default::default();
        for ((number, slot), machine) in (0..).zip(&mut slots).zip(&self.machines) {
            let (leads, size) = (quorum && self.leader == number, QUOTA / 10 + machine.garbage);
            let answer = Answer { leads, size, size_in_use: QUOTA / 10, ..Answer::default() };
            let pod = machine.pod.map(|(template, state)| Pod {
                is_ready: machine.runs() && quorum,
                is_outdated: template != self.template,
                failure: if let State::Failed(failure) = state { Some(failure) } else { None },
            });
            let role = if quorum { machine.role() } else { Role::Vacant };
            *slot = MemberSlot { role, pod, has_claim: machine.has_claim, answer: machine.runs().then_some(answer) };
        }
        View {
            wanted: self.wanted,
            is_ephemeral: self.is_ephemeral,
            quota: QUOTA,
            member_config: self.member_config.clone(),
            slots,
            membership: if quorum { Membership::Known } else { Membership::Unknown },
            is_full: self.is_full,
            is_observed: true,
        }
    }

    fn delete_pod(&mut self, slot: u8) {
        let keeps_data = !self.is_ephemeral;
        let machine = self.at(slot);
        (machine.pod, machine.data) = (None, machine.data.filter(|_| keeps_data));
    }

    fn kubelet(&mut self, slot: u8) {
        if slot >= self.member_config.size {
            return self.delete_pod(slot);
        }
        self.at(slot).has_claim = !self.is_ephemeral;
        self.at(slot).pod = Some(match self.at(slot).pod {
            None => (self.template, State::Starting),
            Some((template, _)) => (template, self.start(slot)),
        });
    }

    /// What etcd does with its disk and its flags.
    fn start(&mut self, slot: u8) -> State {
        let machine = *self.at(slot);
        if machine.data.is_some() {
            return if machine.holds_data() { State::Running } else { State::Failed(Failure::Looping) };
        }
        if !self.member_config.founded {
            self.foundings += 1;
            (self.at(slot).member, self.at(slot).data) = (Some((0, Role::Voter)), Some(0));
            return State::Running;
        }
        let Some(invitation) = self.member_config.invitation.clone().filter(|it| it.learner == slot) else {
            return State::Failed(Failure::Empty);
        };
        match machine.member {
            Some((id, role)) if self.has_quorum() && invitation.voters == self.view().voters() => {
                assert_ne!(role, Role::Voter, "a voter came back without its data");
                (self.at(slot).member, self.at(slot).data) = (Some((id, Role::Learner)), Some(id));
                State::Running
            }
            _ => State::Failed(Failure::Looping),
        }
    }

    fn operate(&mut self) -> Step {
        let (step, had_quorum) = (next(&self.view()), self.has_quorum());
        let is_lone = self.view().voters().len() == 1;
        match step.clone() {
            Step::Done | Step::Wait(_) | Step::Compact => {}
            Step::Write(member_config) => self.member_config = member_config,
            Step::AddLearner(slot) => {
                let is_joining = |machine: &Machine| matches!(machine.role(), Role::Invited | Role::Learner);
                assert!(self.at(slot).member.is_none() && !self.machines.iter().any(is_joining));
                self.identities += 1;
                self.at(slot).member = Some((self.identities, Role::Invited));
            }
            Step::Promote(slot) => {
                assert!(self.at(slot).runs());
                self.at(slot).member = self.at(slot).member.map(|(id, _)| (id, Role::Voter));
            }
            Step::Remove(slot) => self.at(slot).member = None,
            Step::HandLeadTo(slot) => self.leader = slot,
            Step::Restart(slot) => self.delete_pod(slot),
            Step::Wipe(slot) => {
                assert_ne!(self.at(slot).role(), Role::Voter, "a voter was wiped");
                *self.at(slot) = Machine { member: self.at(slot).member, ..Machine::default() };
            }
            Step::Defragment(slot) => self.at(slot).garbage = 0,
            Step::ClearAlarm => {
                assert!(
                    !self.machines.iter().any(|it| it.role() == Role::Voter && it.runs() && it.garbage > QUOTA / 2)
                );
                self.is_full = false;
            }
        }
        // A lone member cannot be restarted without a pause.
        let may_pause = is_lone && !self.is_ephemeral && matches!(step, Step::Restart(_));
        assert!(!had_quorum || self.has_quorum() || may_pause, "{step:?} cost the quorum");
        step
    }

    fn apply(&mut self, event: &Event) {
        match *event {
            Event::Operator => drop(self.operate()),
            Event::Kubelet(slot) => self.kubelet(slot),
            Event::Resize(wanted) => self.wanted = wanted,
            Event::NewTemplate => self.template += 1,
            Event::Crash(slot) => {
                self.at(slot).pod = self.at(slot).pod.map(|(template, _)| (template, State::Starting));
            }
            // Nothing survives the loss of a majority, so that is left out.
            Event::LoseDisk(slot) => {
                let before = *self.at(slot);
                (self.at(slot).data, self.at(slot).pod) = (None, None);
                if !self.member_config.founded || !self.majority(Machine::holds_data) {
                    *self.at(slot) = before;
                }
            }
            Event::Elect(slot) => self.leader = slot,
            Event::Churn { to_the_brim } => {
                self.is_full |= to_the_brim;
                self.machines.iter_mut().for_each(|it| it.garbage = if self.is_full { QUOTA } else { QUOTA / 3 });
            }
        }
        assert!(self.foundings <= 1, "an empty cluster was started");
        assert!(!self.member_config.founded || self.majority(Machine::holds_data), "the data is lost");
    }

    /// Without further trouble.
    fn settle(&mut self) -> Step {
        for _ in 0..150 {
            (0..SEATS).for_each(|slot| self.apply(&Event::Kubelet(slot)));
            if self.operate() == Step::Done {
                break;
            }
        }
        next(&self.view())
    }
}

impl Machine {
    fn role(&self) -> Role {
        self.member.map_or(Role::Vacant, |(_, role)| role)
    }

    fn holds_data(&self) -> bool {
        self.member.is_some_and(|(id, _)| self.data == Some(id))
    }

    fn runs(&self) -> bool {
        self.holds_data() && self.pod.is_some_and(|(_, state)| state == State::Running)
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        30 => Just(Event::Operator),
        50 => (0..SEATS).prop_map(Event::Kubelet),
        2 => prop::sample::select(&[1, 3, 5]).prop_map(Event::Resize),
        1 => Just(Event::NewTemplate),
        3 => (0..SEATS).prop_map(Event::Crash),
        3 => (0..SEATS).prop_map(Event::LoseDisk),
        2 => (0..SEATS).prop_map(Event::Elect),
        1 => any::<bool>().prop_map(|to_the_brim| Event::Churn { to_the_brim }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn keeps_the_data_and_ends_as_asked(
        is_ephemeral: bool,
        first in prop::sample::select(&[1_u8, 3, 5]),
        events in prop::collection::vec(event(), 0..300),
    ) {
        let mut world = World { wanted: first, ..World::new(is_ephemeral) };
        prop_assert_eq!(world.settle(), Step::Done);
        for event in &events {
            world.apply(event);
        }
        prop_assert_eq!(world.settle(), Step::Done, "{:?}", world);
        prop_assert_eq!(world.view().voters(), (0..world.wanted).collect::<Vec<_>>());
        prop_assert!(!world.is_full && world.member_config.size == world.wanted && world.member_config.invitation.is_none());
        for (slot, machine) in (0..).zip(world.machines) {
            if slot < world.wanted {
                prop_assert_eq!((machine.pod, machine.garbage), (Some((world.template, State::Running)), 0));
            } else {
                prop_assert!(!machine.has_claim);
            }
        }
    }
}

#[test]
fn a_cluster_that_has_lost_its_majority_is_left_alone() {
    for (wanted, lost) in [(1, 1), (3, 2), (3, 3), (5, 3)] {
        let mut world = World { wanted, ..World::new(false) };
        assert_eq!(world.settle(), Step::Done);
        for slot in 0..lost {
            (world.at(slot).data, world.at(slot).pod) = (None, None);
        }
        for _ in 0..5 {
            (0..SEATS).for_each(|slot| world.kubelet(slot));
            assert_eq!(world.operate(), Step::Wait(Awaited::Quorum));
        }
        assert_eq!(world.foundings, 1);
    }
}
