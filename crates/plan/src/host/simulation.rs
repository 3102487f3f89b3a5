//! Two pools, the Hosts' own reconciles and their agents, in any order and from stale reads.

use berth_api::condition::{CONNECTED, HEALTHY, READY};
use berth_api::host::protocol::HostState;
use berth_api::host::{BindingState, HostStatus};
use berth_api::pool::Repair;
use berth_api::{Host, Reason, WorkerPool, without_empty_fields};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::claims::{self, Member, NodeHealth, Offer, Spare, Step};
use super::{Duty, advance, approval, claim, duty, forced, free, health, phase};
use crate::objects::merged;
use crate::tests::api::typed;
use crate::verdict::{Cause, Conditions};

const HOSTS: usize = 4;

#[derive(Clone, Debug)]
struct Machine {
    host: Host,
    host_state: HostState,
    /// What the operator last saw.
    reported: HostState,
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
    Approve(usize, bool),
}

#[derive(Debug)]
struct World {
    machines: [Machine; HOSTS],
    pools: [WorkerPool; 2],
    wanted: [usize; 2],
    reads: [Option<[Machine; HOSTS]>; 2],
    now: Timestamp,
}

impl Machine {
    fn new(number: usize) -> Self {
        let metadata = json!({ "name": number.to_string(), "resourceVersion": "0", "generation": 0 });
        let spec = json!({ "key": "", "approved": true, "grantedTo": ["team"] });
        let host = serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap();
        let host_state = HostState::default();
        Self { host, reported: host_state.clone(), host_state, is_halted: false, has_pods: false, disk: None }
    }

    fn pool(&self) -> Option<&str> {
        self.host.spec.binding.as_ref().filter(|it| it.state != BindingState::Cleaning).map(|it| &*it.pool)
    }

    /// As the API server would, which refuses a patch for another version.
    fn patch(&mut self, patch: Value) {
        let (old, version) = (self.host.spec.binding.clone(), &patch["metadata"]["resourceVersion"]);
        if version.is_string() && version.as_str() != self.host.metadata.resource_version.as_deref() {
            return;
        }
        self.host = serde_json::from_value(without_empty_fields(merged(json!(self.host), patch))).unwrap();
        let generation = self.host.metadata.generation.insert(self.host.metadata.generation.unwrap() + 1);
        self.host.metadata.resource_version = Some(generation.to_string());
        match (old, &self.host.spec.binding) {
            (Some(old), Some(new)) => assert!(old.id == new.id && old.state <= new.state, "{old:?} became {new:?}"),
            (Some(_), None) => assert_eq!(self.disk, None, "a host was freed with a tenant's files on it"),
            (None, _) => {}
        }
    }

    /// One step, and the report of the step before.
    fn work(&mut self) {
        let before = self.host_state.clone();
        match duty(self.host.spec.binding.as_ref(), &self.reported) {
            Duty::Join(binding) if self.host_state.holds.is_none() => self.host_state.holds = Some(binding.id.clone()),
            Duty::Join(binding) => {
                assert!(self.disk.as_ref().is_none_or(|pool| *pool == binding.pool), "it joined with another's files");
                (self.disk, self.has_pods, self.host_state.joined) = (Some(binding.pool.clone()), true, true);
            }
            Duty::Clean(_) if self.disk.is_some() => (self.disk, self.has_pods) = (None, false),
            Duty::Clean(id) => self.host_state = HostState { cleaned: Some(id.to_owned()), ..HostState::default() },
            Duty::Rest | Duty::Done(_) => {}
        }
        self.reported = before;
    }

    fn node(&self) -> Option<Node> {
        let ready = json!({ "type": "Ready", "status": if self.is_halted { "Unknown" } else { "True" } });
        self.disk.as_ref().map(|_| typed(&json!({ "status": { "conditions": [ready] } })))
    }
}

impl World {
    fn new() -> Self {
        let pool = |number: usize| {
            let (name, hosts) = (number.to_string(), json!({ "repair": {} }));
            let metadata = json!({ "name": name, "namespace": "team", "uid": name });
            serde_json::from_value(json!({ "metadata": metadata, "spec": { "cluster": name, "hosts": hosts } }))
                .unwrap()
        };
        let (machines, pools) = (std::array::from_fn(Machine::new), std::array::from_fn(pool));
        Self { machines, pools, wanted: [0; 2], reads: [None, None], now: Timestamp::UNIX_EPOCH }
    }

    fn apply(&mut self, event: &Event) {
        self.now += SignedDuration::from_secs(10);
        match *event {
            Event::Scale(pool, size) => self.wanted[pool] = size,
            Event::Read(pool) => self.reads[pool] = Some(self.machines.clone()),
            Event::Act(pool) => self.act(pool),
            Event::Halt(host) => self.machines[host].is_halted = true,
            Event::Boot(host) => self.machines[host].is_halted = false,
            Event::Approve(host, approved) if self.machines[host].host.spec.approved != approved => {
                self.machines[host].patch(json!({ "spec": { "approved": approved } }));
            }
            Event::HostRound(host) => self.look_at(host),
            Event::Agent(host) if !self.machines[host].is_halted => self.machines[host].work(),
            Event::Agent(_) | Event::Approve(..) => {}
        }
    }

    fn look_at(&mut self, host: usize) {
        let it = &mut self.machines[host];
        let mut conditions = Conditions::new(&[], it.host.metadata.generation, self.now);
        conditions.set(CONNECTED, if it.is_halted { Err(Cause::new(Reason::NotConnected, "")) } else { Ok(()) });
        conditions.set(HEALTHY, Ok(()));
        conditions.set(READY, health::settled(phase(&it.host, &it.reported), &it.reported));
        it.host.status = Some(HostStatus { conditions: conditions.to_list(), ..HostStatus::default() });

        let pool = self.pools.iter().find(|pool| pool.metadata.name.as_deref() == it.pool());
        if let Some(state) = forced(&it.host, pool, self.now) {
            it.patch(advance(&it.host, state, self.now));
        } else if matches!(duty(it.host.spec.binding.as_ref(), &it.reported), Duty::Done(_)) {
            it.patch(free(&it.host));
        }
    }

    fn act(&mut self, number: usize) {
        let (Some(seen), pool, now) = (self.reads[number].take(), &self.pools[number], self.now) else { return };
        let (hosts, settings) = (seen.each_ref().map(|it| it.host.clone()), pool.spec.hosts.as_ref().unwrap());
        let own = seen.iter().filter(|it| claims::is_member(&it.host, pool));
        let members: Vec<_> =
            own.filter_map(|it| Member::read(&it.host, pool, it.node().as_ref(), !it.has_pods, now)).collect();
        let spares = Offer::read(&hosts, pool, settings, |_| None).unwrap().spares;
        for step in claims::next(self.wanted[number], &members, &spares, settings.repair.as_ref()) {
            let index: usize = step.host().parse().unwrap();
            let (it, host) = (&mut self.machines[index], &hosts[index]);
            match step {
                Step::Claim(_) => it.patch(claim(host, pool, now)),
                Step::BeginDrain(_) => it.patch(advance(host, BindingState::Draining, now)),
                Step::Evict(_) => it.has_pods = false,
                Step::Release(_) => it.patch(advance(host, BindingState::Cleaning, now)),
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
        1 => (0..HOSTS, prop::bool::weighted(0.7)).prop_map(|(host, approved)| Event::Approve(host, approved)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_host_has_one_owner_is_cleaned_between_two_and_ends_where_it_is_wanted(events in prop::collection::vec(event(), 0..200)) {
        let mut world = World::new();
        let pools = (0..2).flat_map(|pool| [Event::Read(pool), Event::Act(pool)]);
        let calm: Vec<_> = (0..HOSTS).flat_map(|it| [Event::Boot(it), Event::Approve(it, true), Event::Agent(it), Event::HostRound(it)]).chain(pools).collect();
        for event in events.iter().chain(calm.iter().cycle().take(calm.len() * 20)) {
            world.apply(event);
        }
        let sizes = ["0", "1"].map(|pool| world.machines.iter().filter(|it| it.pool() == Some(pool)).count());
        prop_assert!(sizes[0] <= world.wanted[0] && sizes[1] <= world.wanted[1], "{world:?}");
        prop_assert_eq!(sizes[0] + sizes[1], HOSTS.min(world.wanted[0] + world.wanted[1]));
        prop_assert!(world.machines.iter().all(|it| it.disk.as_deref() == it.pool()), "{world:?}");
    }
}

#[test]
fn a_released_host_goes_to_another_namespace_only_with_a_new_approval() {
    let mut world = World::new();
    world.pools[1].metadata.namespace = Some("other".into());
    world.machines[0].patch(json!({ "spec": { "grantedTo": ["team", "other"] } }));
    world.machines[1..].iter_mut().for_each(|it| it.is_halted = true);
    let owner_with = |world: &mut World, wanted| {
        world.wanted = wanted;
        let pools = (0..2).flat_map(|pool| [Event::Read(pool), Event::Act(pool)]);
        let all: Vec<_> = pools.chain([Event::Agent(0), Event::HostRound(0)]).collect();
        all.iter().cycle().take(all.len() * 20).for_each(|event| world.apply(event));
        world.machines[0].host.spec.binding.clone().map(|binding| binding.namespace)
    };
    for _ in 0..2 {
        assert_eq!(owner_with(&mut world, [1, 0]).as_deref(), Some("team"));
        // One that comes while the tenant is still root on it does not count.
        world.machines[0].patch(approval());
        assert_eq!(owner_with(&mut world, [0, 1]), None);
    }
    world.machines[0].patch(approval());
    assert_eq!(owner_with(&mut world, [0, 1]).as_deref(), Some("other"));
    assert_eq!(owner_with(&mut world, [1, 0]), None);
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
