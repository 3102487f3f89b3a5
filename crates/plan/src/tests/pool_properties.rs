//! What holds for the planner of virtual pools, whatever its user and its tenant do and wherever the operator is stopped.

use std::collections::BTreeSet;

use berth_api::condition::{Conditioned, READY};
use berth_api::names::POOL_LABEL;
use berth_api::roles::{ERASED_ANNOTATION, ORDERS_ANNOTATION, WorkerOrders};
use berth_api::tenant::{SleepState, SleepStatus};
use berth_api::{Backup, WorkerPool};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::api::{carry_out, members, typed};
use super::fixture::Fixture;
use crate::backup::planner::Original;
use crate::backup_job::BACKUP_JOB;
use crate::objects::{Inventory, Key, Typed, count, has_ended, kind, merge, merged, text};
use crate::pool::claims::volume_set;
use crate::pool::planner::{self, Nodes, Observed, Virtual, VirtualInside, Workers};
use crate::pool::volume_servers::{PoolPods, VolumeServers};
use crate::pool::volumes::{Answer, SELECTED_NODE, Volumes};
use crate::pool::{Pool, ROLE};
use crate::reconcile::{Api, Next, Pass, Verb, status};
use crate::tenant::address::Address;
use crate::tenant::authorities::{self, Signer};
use crate::tenant::{ApiAccess, Home};

#[derive(Clone, Debug)]
enum Event {
    Scale(i32),
    /// The tenant makes a volume on this worker, if it has it.
    Claim(i32),
    Release(usize),
    Sleep(bool),
    Backup(bool),
    /// The job that moves volumes dies, after it has switched so many.
    KillMove(usize),
    /// The operator is stopped after this many actions.
    Interrupt(usize),
    Reconcile,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        2 => (0..4).prop_map(Event::Scale),
        2 => (0..3).prop_map(Event::Claim),
        1 => (0..4_usize).prop_map(Event::Release),
        1 => any::<bool>().prop_map(Event::Sleep),
        1 => any::<bool>().prop_map(Event::Backup),
        2 => (0..6_usize).prop_map(Event::Interrupt),
        1 => (0..2_usize).prop_map(Event::KillMove),
        6 => Just(Event::Reconcile),
    ]
}

struct World {
    tenant: Fixture,
    pool: WorkerPool,
    outside: Inventory,
    inside: Inventory,
    backups: Vec<Backup>,
    /// The claims of workers, each with a volume that the tenant still wants.
    precious: BTreeSet<(String, String)>,
    volumes_made: usize,
}

impl World {
    fn new() -> Self {
        let mut tenant = Fixture::new(&json!({}));
        for _ in 0..2 {
            tenant.plan().unwrap();
            tenant.run_pods();
        }
        let mut status = json!(tenant.resource.status);
        let holds = |kind| json!({ "type": kind, "status": "True", "reason": "Ready", "message": "", "lastTransitionTime": tenant.now });
        merge(&mut status, json!({ "conditions": [holds("ControlPlaneReady"), holds("StorageReady")] }));
        tenant.resource.status = typed(&status);
        let metadata = json!({ "namespace": "team", "name": "demo", "uid": "pool", "generation": 1 });
        let pool = typed(&json!({ "metadata": metadata, "spec": { "cluster": "demo", "replicas": 3 } }));
        let (outside, inside, backups, precious, volumes_made) = Default::default();
        Self { tenant, pool, outside, inside, backups, precious, volumes_made }
    }

    fn look(&self) -> crate::reconcile::Plan<berth_api::pool::WorkerPoolStatus> {
        let (Fixture { resource: tenant, inventory, now, .. }, pool) = (&self.tenant, Pool::of(&self.pool));
        let (home, mut pass, mut volumes) = (Home::of(tenant), Pass::default(), Volumes::default());
        pass.is_fresh = true;
        self.inside.all::<PersistentVolume>().iter().for_each(|volume| volumes.add(&pool, volume));
        let inside = VirtualInside {
            nodes: Nodes { all: self.inside.all(), ..Nodes::default() },
            tokens: members(&self.inside, &crate::bootstrap_token::set(ROLE, &pool.name)),
            volumes,
            claims: Ok((self.inside.all(), crate::pool::volumes::Waiting::default())),
        };
        let mut own = members(&self.outside, &pool.set());
        own.0.retain(|key, _| key.kind != kind::POD);
        let found = Virtual {
            inventory: own,
            volume_claims: members(&self.outside, &volume_set("team", &home.name)),
            pods: self.workers(),
            events: Vec::new(),
            limit_ranges: Vec::new(),
            entrance: None,
            image_checks: members(&self.outside, &pool.image_check_set()),
            management: std::sync::Arc::default(),
            backups: self.backups.clone(),
            restores: Vec::new(),
            move_jobs: members(&self.outside, &pool.move_set()),
            tenant_data: Some(self.tenant_data()),
            inside: planner::can_be_asked(tenant).then_some(Ok(inside)),
        };
        let signer = Signer::read(&inventory.get(&authorities::cluster_key(&home)).unwrap(), *now).unwrap();
        let observed = Observed {
            resource: &self.pool,
            settings: &self.tenant.settings,
            pass: &pass,
            tenant: Some(tenant.clone()),
            access: Some(ApiAccess { address: Address::last_found(&home, inventory).unwrap(), signer }),
            namespace: typed(&json!({})),
            policy: None,
            neighbours: Vec::new(),
            shared_pool: None,
            confinement_probe: Some(typed(&json!({ "data": { "obstacle": "no nodes" } }))),
            workers: Workers::Virtual(Box::new(found)),
        };
        planner::plan(&observed, *now)
    }

    fn workers(&self) -> Vec<Pod> {
        self.outside.all::<Pod>().into_iter().filter(|pod| Pool::of(&self.pool).ordinal(pod.name()).is_some()).collect()
    }

    fn tenant_data(&self) -> Original {
        let (resource, inventory) = (self.tenant.resource.clone(), self.tenant.inventory.clone());
        let own = PoolPods { pool: self.pool.clone(), stateful_set: None, pods: self.workers(), move_jobs: Vec::new() };
        let (stored, volume_servers) = (json!(resource), VolumeServers(vec![own]));
        Original {
            resource,
            stored,
            pools: Vec::new(),
            policy: None,
            ids: crate::render::ids::PodIds::default(),
            inventory,
            volume_servers,
        }
    }

    /// Does the work of the job, which ends early with `killed_after`.
    fn run_move(&mut self, killed_after: Option<usize>) {
        let is_running = |key: &Key, pod: &Value| key.name.starts_with("demo-move") && !has_ended(pod);
        let Some((key, job)) = self.outside.0.iter_mut().find(|(key, pod)| is_running(key, pod)) else { return };
        let from = key.name.replace("move", "worker-");
        job["status"] = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
        let is_drained = self.inside.find(&kind::NODE, &from).is_some_and(|node| node["spec"]["unschedulable"] == true);
        if is_drained || killed_after.is_some() {
            let code = i32::from(killed_after.is_some());
            let end = json!([{ "name": BACKUP_JOB, "state": { "terminated": { "exitCode": code } } }]);
            job["status"] =
                json!({ "phase": if code == 0 { "Succeeded" } else { "Failed" }, "containerStatuses": end });
        }
        let own = self.precious.iter().filter(|(claim, _)| is_drained && *claim == format!("volumes-{from}"));
        for (claim, name) in own.take(killed_after.unwrap_or(usize::MAX)).cloned().collect::<Vec<_>>() {
            let volume = self.inside.0.get_mut(&Key::new(kind::VOLUME, "", &name)).unwrap();
            *volume = serde_json::from_str(&volume.to_string().replace(&from, "demo-worker-0")).unwrap();
            self.precious.remove(&(claim, name.clone()));
            self.precious.insert(("volumes-demo-worker-0".into(), name));
        }
    }

    /// Returns the actions that were planned, and the next look.
    fn reconcile(&mut self, most_actions: usize) -> (Vec<String>, Next) {
        let plan = self.look();
        for action in plan.actions.iter().take(most_actions) {
            let is_precious = |(claim, volume): &(String, String)| [claim, volume].contains(&&action.key.name);
            assert!(!matches!(action.verb, Verb::Delete(_)) || !self.precious.iter().any(is_precious), "{action}");
            let objects = if action.api == Api::Tenant { &mut self.inside } else { &mut self.outside };
            // Other managers' annotations outlast an apply.
            let kept =
                objects.0.get(&action.key).map(|found| found["metadata"]["annotations"]["berth.dev/asleep"].clone());
            if objects.has(&action.key) || !matches!(action.verb, Verb::Patch(_)) {
                carry_out(objects, action);
            }
            if let (Verb::Apply(_), Some(kept @ Value::String(_))) = (&action.verb, kept) {
                objects.0.get_mut(&action.key).unwrap()["metadata"]["annotations"]["berth.dev/asleep"] = kept;
            }
        }
        if most_actions == usize::MAX && !plan.actions.is_cut_short() {
            self.pool = status::merge(&self.pool, &plan, &self.pool, true).unwrap();
        }
        self.run_workers();
        self.run_move(None);
        (plan.actions.iter().map(ToString::to_string).collect(), plan.next)
    }

    /// Does the work of the StatefulSet's controller and of the workers.
    fn run_workers(&mut self) {
        let pool = Pool::of(&self.pool);
        let replicas = self.outside.0.get(&pool.workers_key()).map_or(0, |it| count(&it["spec"]["replicas"]));
        let names: Vec<_> = (0..4).take(replicas.try_into().unwrap()).map(|it| pool.worker_name(it)).collect();
        self.outside
            .0
            .retain(|key, _| key.kind != kind::POD || names.contains(&key.name) || key.name.starts_with("demo-move"));
        let ready = json!([{ "type": "Ready", "status": "True" }]);
        for (number, name) in names.iter().enumerate() {
            let ip = format!("192.0.2.{number}");
            let status = json!({ "phase": "Running", "podIP": ip, "conditions": ready });
            let pod = json!({ "metadata": { "namespace": "team", "name": name }, "status": status });
            self.outside.0.entry(Key::new(kind::POD, "team", name)).or_insert(pod);
            if !self.tenant.resource.is_asleep() {
                let node = self.inside.0.entry(Key::new(kind::NODE, "", name)).or_default();
                let orders = serde_json::from_str(text(&node["metadata"]["annotations"][ORDERS_ANNOTATION]));
                let WorkerOrders { erase, .. } = orders.unwrap_or_default();
                assert!(self.precious.iter().all(|(_, volume)| !erase.contains(volume)));
                let annotations = json!({ ERASED_ANNOTATION: erase.join(",") });
                let metadata = json!({ "name": name, "labels": { POOL_LABEL: "demo" }, "annotations": annotations });
                let status = json!({ "conditions": ready, "addresses": [{ "type": "InternalIP", "address": ip }] });
                merge(node, json!({ "metadata": metadata, "status": status }));
            }
        }
    }

    fn undergo(&mut self, event: &Event) {
        let is_awake = !self.tenant.resource.is_asleep();
        match *event {
            Event::Scale(replicas) => self.pool.spec.replicas = replicas,
            Event::Claim(ordinal) => self.make_volume(ordinal),
            Event::Release(number) => {
                let name = format!("pvc-{number:036}");
                if let Some(volume) = self.inside.0.get_mut(&Key::new(kind::VOLUME, "", &name)).filter(|_| is_awake) {
                    volume["status"] = json!({ "phase": "Released" });
                    self.precious.retain(|(_, volume)| *volume != name);
                }
            }
            Event::Sleep(asleep) => {
                let sleep = SleepStatus { state: SleepState::Asleep, ..SleepStatus::default() };
                self.tenant.resource.status.as_mut().unwrap().sleep = asleep.then_some(sleep);
            }
            Event::Backup(runs) => {
                self.backups =
                    Vec::from_iter(runs.then(|| typed(&json!({ "metadata": {}, "spec": { "cluster": "demo" } }))));
            }
            Event::KillMove(switched) => self.run_move(Some(switched)),
            Event::Interrupt(actions) => drop(self.reconcile(actions)),
            Event::Reconcile => drop(self.reconcile(usize::MAX)),
        }
    }

    fn make_volume(&mut self, ordinal: i32) {
        let (pool, number) = (Pool::of(&self.pool), self.volumes_made);
        let worker = pool.worker_name(ordinal);
        let is_open = self
            .inside
            .all::<Node>()
            .iter()
            .any(|it| it.name() == worker && it.spec.iter().all(|it| it.unschedulable.is_none()));
        let claim = json!({ "metadata": { "uid": format!("{number:036}"), "annotations": { SELECTED_NODE: worker } } });
        if let Answer::Make(volume) = Volumes::default().answer(&pool, &typed(&claim), None, self.pool.spec.replicas)
            && is_open
            && self.outside.all::<Pod>().iter().any(|pod| pod.name() == worker)
            && !self.tenant.resource.is_asleep()
        {
            self.precious.insert((format!("volumes-{worker}"), volume.key.name.clone()));
            self.inside.0.insert(volume.key, merged(volume.body, json!({ "status": { "phase": "Bound" } })));
            self.volumes_made += 1;
        }
    }

    fn assert_comes_to_rest(&mut self) {
        let plans: Vec<_> = (0..24).map(|_| self.reconcile(usize::MAX).0).collect();
        assert_eq!(plans[22..].concat(), [""; 0], "{plans:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_pool_comes_to_rest_and_never_erases_a_volume_that_is_wanted(events in prop::collection::vec(event(), 0..40)) {
        let mut world = World::new();
        world.assert_comes_to_rest();
        prop_assert!(world.pool.is(READY), "{:?}", world.pool.status);
        for event in &events {
            world.undergo(event);
        }
        world.assert_comes_to_rest();
        world.undergo(&Event::Sleep(false));
        world.assert_comes_to_rest();
        prop_assert!(world.pool.spec.replicas == 0 || world.pool.is(READY), "{:?}", world.pool.status);
        let claims = || world.precious.iter().map(|(claim, _)| claim.clone());
        prop_assert!(claims().all(|claim| world.outside.has(&Key::new(kind::POD, "team", &claim["volumes-".len()..]))));

        world.pool.metadata.deletion_timestamp = Some(Time(world.tenant.now));
        prop_assert!((0..12).any(|_| world.reconcile(usize::MAX).1 == Next::Released));
        let left: BTreeSet<_> = world.outside.0.into_keys().map(|key| key.name).collect();
        prop_assert_eq!(left, world.precious.into_iter().map(|(claim, _)| claim).collect());
    }
}

#[test]
fn volumes_leave_worker_after_worker_although_a_job_dies() {
    let mut world = World::new();
    world.assert_comes_to_rest();
    let start =
        [Event::Claim(1), Event::Claim(2), Event::Claim(2), Event::Scale(1), Event::Reconcile, Event::KillMove(1)];
    for event in &start {
        world.undergo(event);
    }
    world.assert_comes_to_rest();
    assert!(world.pool.is(READY) && world.workers().len() == 1, "{:?}", world.pool.status);
    assert_eq!(world.precious.iter().filter(|(claim, _)| claim == "volumes-demo-worker-0").count(), 3);
}

#[test]
fn a_sleepers_workers_run_only_while_a_backup_has_volumes_to_read() {
    let mut world = World::new();
    let workers_after = |world: &mut World, events: &[Event]| {
        for event in events {
            world.undergo(event);
            world.assert_comes_to_rest();
        }
        world.outside.all::<Pod>().len()
    };
    assert_eq!(workers_after(&mut world, &[Event::Reconcile, Event::Sleep(true), Event::Backup(true)]), 0);
    assert_eq!(workers_after(&mut world, &[Event::Sleep(false), Event::Claim(1), Event::Sleep(true)]), 3);
    assert_eq!(workers_after(&mut world, &[Event::Backup(false)]), 0);
    assert_eq!(workers_after(&mut world, &[Event::Sleep(false)]), 3);
}
