//! Two pools, the Hosts' own rounds and their agents, in any order and from stale reads.

use berth_api::host::protocol::Standing;
use berth_api::host::{Binding, BindingState};
use berth_api::pool::Repair;
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::claims::{self, Member, NodeHealth, Spare, Step};
use super::{Duty, duty};

const HOSTS: usize = 4;

#[derive(Clone, Debug, Default)]
struct Machine {
    version: u32,
    binding: Option<Binding>,
    standing: Standing,
    /// What the operator last heard.
    reported: Standing,
    is_halted: bool,
    has_pods: bool,
    /// The pool whose files are on its disk.
    disk: Option<String>,
}

#[derive(Clone, Debug)]
enum Event {
    Scale(usize, usize),
    /// A pool reads the Hosts.
    Read(usize),
    /// It acts on what it last read.
    Act(usize),
    HostRound(usize),
    Agent(usize),
    Halt(usize),
    Boot(usize),
}

#[derive(Debug, Default)]
struct World {
    machines: [Machine; HOSTS],
    wanted: [usize; 2],
    reads: [Option<[Machine; HOSTS]>; 2],
}

fn pool_of(machine: &Machine) -> Option<&str> {
    machine.binding.as_ref().filter(|it| it.state != BindingState::Cleaning).map(|it| &*it.pool)
}

impl World {
    fn apply(&mut self, event: &Event) {
        match *event {
            Event::Scale(pool, size) => self.wanted[pool] = size,
            Event::Read(pool) => self.reads[pool] = Some(self.machines.clone()),
            Event::Act(pool) => self.act(pool),
            Event::Halt(host) => self.machines[host].is_halted = true,
            Event::Boot(host) => self.machines[host].is_halted = false,
            Event::HostRound(host) => {
                let it = &mut self.machines[host];
                if matches!(duty(it.binding.as_ref(), &it.reported), Duty::Done(_)) {
                    assert_eq!(it.disk, None, "a host was freed with a tenant's files on it");
                    (it.binding, it.version) = (None, it.version + 1);
                }
            }
            Event::Agent(host) if !self.machines[host].is_halted => Self::work(&mut self.machines[host]),
            Event::Agent(_) => {}
        }
    }

    /// One step, and the report of the step before.
    fn work(it: &mut Machine) {
        let before = it.standing.clone();
        match duty(it.binding.as_ref(), &it.reported) {
            Duty::Join(binding) if it.standing.holds.is_none() => it.standing.holds = Some(binding.id.clone()),
            Duty::Join(binding) => {
                assert!(it.disk.as_ref().is_none_or(|pool| *pool == binding.pool), "it joined with another's files");
                (it.disk, it.has_pods, it.standing.joined) = (Some(binding.pool.clone()), true, true);
            }
            Duty::Clean(_) if it.disk.is_some() => (it.disk, it.has_pods) = (None, false),
            Duty::Clean(id) => it.standing = Standing { cleaned: Some(id.to_owned()), ..Standing::default() },
            Duty::Rest | Duty::Done(_) => {}
        }
        it.reported = before;
    }

    fn act(&mut self, pool: usize) {
        let (Some(seen), own) = (self.reads[pool].take(), pool.to_string()) else { return };
        let (mut members, mut spares) = (Vec::new(), Vec::new());
        for (number, it) in seen.iter().enumerate() {
            let (name, place) = (number.to_string(), (number % 2).to_string());
            let node = match it {
                Machine { is_halted: true, .. } => NodeHealth::Broken,
                Machine { disk: None, .. } => NodeHealth::Joining,
                _ => NodeHealth::Ready,
            };
            let drained = it.binding.as_ref().filter(|it| it.state == BindingState::Draining).map(|_| !it.has_pods);
            if pool_of(it) == Some(&own) {
                members.push(Member { name, place, may_stay: true, node, drained });
            } else if it.binding.is_none() && !it.is_halted {
                spares.push(Spare { name, place });
            }
        }
        for step in claims::next(self.wanted[pool], &members, &spares, Some(&Repair::default())) {
            let number: usize = step.host().parse().unwrap();
            let it = &mut self.machines[number];
            if it.version != seen[number].version {
                continue;
            }
            assert_eq!(
                pool_of(it),
                Some(&*own).filter(|_| !matches!(step, Step::Claim(_))),
                "{step:?} took another's host"
            );
            it.version += 1;
            match (step, &mut it.binding) {
                (Step::Evict(_), _) => it.has_pods = false,
                (Step::BeginDrain(_), Some(binding)) => binding.state = BindingState::Draining,
                (Step::Release(_), Some(binding)) => binding.state = BindingState::Cleaning,
                (_, binding) => {
                    let (id, pool, state, since) =
                        (it.version.to_string(), own.clone(), BindingState::Bound, Timestamp::MIN);
                    assert!(binding.is_none(), "a host was claimed before it was clean");
                    *binding =
                        Some(Binding { id, namespace: String::new(), pool, cluster: String::new(), state, since });
                }
            }
        }
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        1 => (0..2_usize, 0..=HOSTS).prop_map(|(pool, size)| Event::Scale(pool, size)),
        3 => (0..2_usize).prop_map(Event::Read),
        3 => (0..2_usize).prop_map(Event::Act),
        2 => (0..HOSTS).prop_map(Event::HostRound),
        6 => (0..HOSTS).prop_map(Event::Agent),
        1 => (0..HOSTS).prop_map(Event::Halt),
        1 => (0..HOSTS).prop_map(Event::Boot),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_host_has_one_owner_is_cleaned_between_two_and_ends_where_it_is_wanted(events in prop::collection::vec(event(), 0..200)) {
        let mut world = World::default();
        let pools = (0..2).flat_map(|pool| [Event::Read(pool), Event::Act(pool)]);
        let calm: Vec<_> = (0..HOSTS).flat_map(|it| [Event::Boot(it), Event::Agent(it), Event::HostRound(it)]).chain(pools).collect();
        for event in events.iter().chain(calm.iter().cycle().take(calm.len() * 20)) {
            world.apply(event);
        }
        let sizes = ["0", "1"].map(|pool| world.machines.iter().filter(|it| pool_of(it) == Some(pool)).count());
        prop_assert!(sizes[0] <= world.wanted[0] && sizes[1] <= world.wanted[1], "{world:?}");
        prop_assert_eq!(sizes[0] + sizes[1], HOSTS.min(world.wanted[0] + world.wanted[1]));
        prop_assert!(world.machines.iter().all(|it| it.disk.as_deref() == pool_of(it)), "{world:?}");
    }
}

#[test]
fn a_pool_spreads_and_repair_stands_down_when_many_fail() {
    let spare = |name: &str| Spare { name: name.into(), place: name[..1].into() };
    let member =
        |name: &str, node| Member { name: name.into(), place: name[..1].into(), may_stay: true, node, drained: None };
    let (spares, repair) = (["a2", "b1"].map(spare), Repair::default());
    let ready = ["a1", "a3", "c1"].map(|name| member(name, NodeHealth::Ready));
    assert_eq!(claims::next(4, &ready, &spares, None), [Step::Claim("b1".into())]);
    assert_eq!(claims::next(2, &ready, &spares, None), [Step::BeginDrain("a3".into())]);

    let mut members =
        [member("a1", NodeHealth::Broken), member("c1", NodeHealth::Ready), member("d1", NodeHealth::Ready)];
    assert_eq!(
        claims::next(3, &members, &spares, Some(&repair)),
        [Step::BeginDrain("a1".into()), Step::Claim("a2".into())]
    );
    assert_eq!(claims::next(3, &members, &[], Some(&repair)), []);
    assert_eq!(claims::next(3, &members, &spares, None), []);
    members[1].node = NodeHealth::Unwell;
    assert_eq!(claims::next(3, &members, &spares, Some(&repair)), []);
}
