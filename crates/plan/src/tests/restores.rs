//! Whether a backup may go into a tenant, and how a Restore gets it there.

use berth_api::backup_job::Summary;
use berth_api::condition::{self, Conditioned, READY};
use berth_api::settings::Settings;
use berth_api::tenant::RESTORE_ANNOTATION;
use berth_api::{Restore, TenantCluster};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::api::{carry_out, members, typed};
use super::fixture::Fixture;
use crate::objects::{Inventory, Key, Typed, kind, merge};
use crate::reconcile::{Pass, status};
use crate::restore::planner::{self, Observed};
use crate::restore::{self, Decision, Request, Surroundings, Way};
use crate::tenant::{Home, record};

const NOW: Timestamp = Timestamp::constant(1_900_000_000, 0);

/// A tenant that has run, and a backup of it.
fn backed_up() -> (Fixture, Summary) {
    let mut fixture = Fixture::new(&json!({ "deletion": { "data": "Retain" } }));
    fixture.plan().unwrap();
    fixture.run_pods();
    fixture.plan().unwrap();
    let record = fixture.resource.record().unwrap();
    let network =
        json!({ "podCIDRs": record.pod_cidrs, "serviceCIDRs": record.service_cidrs, "domain": record.domain });
    let manifest = json!({
        "name": "demo",
        "namespace": "team",
        "createdAt": NOW,
        "tenantCreatedAt": NOW,
        "tenantUid": fixture.resource.metadata.uid,
        "revision": 7,
        "spec": { "version": record.version, "network": network },
        "pools": { "demo": { "cluster": "demo" } },
        "keys": { "ca": fixture.inventory.find(&kind::SECRET, "demo-ca").unwrap()["data"] },
    });
    let summary = Summary { manifest: typed(&manifest), ..Summary::default() };
    (fixture, summary)
}

fn request(summary: &Summary) -> Request<'_> {
    Request {
        summary,
        namespace: "team",
        name: "demo",
        id: "id",
        storage: None,
        is_same_store: false,
        replaces_another_tenant: false,
        volumes: None,
        is_fork: false,
    }
}

/// The numbers of keys and pools that are made with a new tenant.
fn made(decision: &Decision) -> Option<(usize, usize)> {
    if let Way::Anew(new) = &decision.way { Some((new.keys.len(), new.pools.len())) } else { None }
}

#[test]
fn a_new_tenant_gets_the_keys_unless_another_has_them() {
    let (fixture, summary) = backed_up();
    let alone = request(&summary).decide(&Surroundings::default()).unwrap();
    assert_eq!((made(&alone), alone.is_fork, alone.question), (Some((1, 1)), false, None));
    let around = Surroundings { twin: Some(fixture.resource.key()), ..Surroundings::default() };
    let beside = Request { name: "copy", ..request(&summary) }.decide(&around).unwrap();
    assert_eq!((made(&beside), beside.is_fork), (Some((0, 1)), true));
}

#[test]
fn only_a_tenants_own_backup_replaces_its_data_without_consent() {
    let (fixture, mut summary) = backed_up();
    let around = Surroundings { tenant: Some(fixture.resource), ..Surroundings::default() };
    let own = request(&summary).decide(&around).unwrap();
    assert_eq!((made(&own), own.is_fork, own.question.is_some()), (None, false, true));
    assert!(Request { is_fork: true, ..request(&summary) }.decide(&around).is_err());

    summary.manifest.tenant_uid = Some("another".into());
    assert!(
        request(&summary).decide(&around).err().unwrap().ends_with("set a Restore's spec.replaceWithAnotherTenant")
    );
    assert!(Request { replaces_another_tenant: true, ..request(&summary) }.decide(&around).unwrap().is_fork);
}

#[test]
fn a_backup_that_does_not_fit_is_refused() {
    let (fixture, summary) = backed_up();
    let around = Surroundings { tenant: Some(fixture.resource), ..Surroundings::default() };
    for (change, why) in [
        (json!({ "version": "v1.99.0" }), "upgrade it first"),
        (json!({ "network": { "domain": "a" } }), "other network"),
    ] {
        let mut summary = summary.clone();
        merge(&mut summary.manifest.spec, change);
        assert!(request(&summary).decide(&around).err().unwrap().contains(why));
    }
}

#[test]
fn retained_data_is_adopted_and_never_written_over() {
    let (mut fixture, summary) = backed_up();
    assert!(fixture.delete());
    let mut around = Surroundings { inventory: fixture.inventory, has_its_keys: true, ..Surroundings::default() };
    let Way::Anew(new) = request(&summary).decide(&around).unwrap().way else { panic!() };
    assert!(new.keys.is_empty() && new.tenant.body["spec"]["deletion"]["data"] == "Retain");
    assert!(Request { is_fork: true, ..request(&summary) }.decide(&around).is_err());
    around.inventory.0.remove(&record::key(&Home::of(&fixture.resource)));
    assert!(request(&summary).decide(&around).is_err());
}

struct World {
    restore: Restore,
    objects: Inventory,
    summary: Summary,
    /// Of the tenant, once it has data.
    record: Value,
    /// How many more loads fail.
    failures: u32,
    loads: u32,
}

impl World {
    fn new(fixture: &Fixture, summary: &Summary, exists: bool) -> Self {
        let spec = json!({ "cluster": "demo", "from": { "url": "s3://bucket/demo", "secret": "keys" } });
        let metadata = json!({ "namespace": "team", "name": "back", "uid": "1", "creationTimestamp": NOW });
        let restore = typed(&json!({ "metadata": metadata, "spec": spec }));
        let objects =
            Inventory(exists.then(|| (fixture.resource.key(), json!(fixture.resource))).into_iter().collect());
        let mut summary = summary.clone();
        summary.manifest.pools.clear();
        Self { restore, objects, summary, record: json!(fixture.resource.record()), failures: 0, loads: 0 }
    }

    /// Carries out no more than `budget` actions, of which the status is the last. Returns how many there were.
    fn reconcile(&mut self, budget: usize) -> usize {
        let (mut pass, settings) = (Pass::default(), Settings::default());
        pass.is_fresh = true;
        let tenant: Option<TenantCluster> = self.objects.all().pop();
        let mut observed = Observed {
            resource: &self.restore,
            settings: &settings,
            pass: &pass,
            inventory: members(&self.objects, &restore::set(&self.restore)),
            events: Vec::new(),
            tenant: tenant.clone(),
            pools: Vec::new(),
            backup: None,
            original: None,
            ids: crate::render::ids::PodIds::default(),
            policy: None,
            management: std::sync::Arc::default(),
            checked: None,
            snapshots: crate::backup::snapshots::Observed::default(),
        };
        let around = Surroundings { tenant, secrets: self.objects.all(), ..Surroundings::default() };
        observed.checked = observed.pod_to_ask().map(|_| (self.summary.clone(), around));
        let plan = planner::plan(&observed, NOW);
        plan.actions.iter().take(budget).for_each(|action| carry_out(&mut self.objects, action));
        let count = plan.actions.iter().count() + 1;
        if budget >= count {
            self.restore = status::merge(&self.restore, &plan, &self.restore, true).unwrap();
        }
        count
    }

    /// Does the work of the kubelet and of the tenant's controllers.
    fn tick(&mut self) {
        if let Some(pod) = self.objects.0.get_mut(&restore::pod_key(&self.restore)) {
            pod["status"] = json!({ "phase": "Running", "podIP": "10.0.0.1" });
        }
        let Some(tenant) = self.objects.0.get_mut(&Key::new(kind::TENANT_CLUSTER, "team", "demo")) else { return };
        let id = tenant["metadata"]["annotations"][RESTORE_ANNOTATION].clone();
        if id.is_string() && tenant["status"]["record"]["lastRestore"]["id"] != id {
            let failure = (self.failures > 0).then_some("its pod was evicted");
            (self.failures, self.loads) = (self.failures.saturating_sub(1), self.loads + 1);
            let ready =
                json!({ "type": READY, "status": "True", "reason": READY, "message": "", "lastTransitionTime": NOW });
            tenant["status"] = json!({ "conditions": [ready], "record": self.record });
            tenant["status"]["record"]["lastRestore"] = json!({ "id": id, "at": NOW, "failure": failure });
        }
    }

    /// The operator is stopped once, after `stop` actions. Returns the reason of `Ready`.
    fn run(&mut self, mut stop: Option<usize>) -> String {
        for _ in 0..24 {
            let count = self.reconcile(stop.unwrap_or(usize::MAX));
            stop = stop.and_then(|left| left.checked_sub(count));
            self.tick();
        }
        assert!(self.restore.has_ended() && members(&self.objects, &restore::set(&self.restore)).0.is_empty());
        condition::find(self.restore.conditions(), READY).unwrap().reason.clone()
    }
}

#[test]
fn a_restore_that_is_interrupted_after_any_action_goes_on_and_loads_once() {
    let (fixture, summary) = backed_up();
    for (exists, stop) in [false, true].into_iter().flat_map(|exists| (0..14).map(move |stop| (exists, stop))) {
        let mut world = World::new(&fixture, &summary, exists);
        assert_eq!((&*world.run(Some(stop)), world.loads), (READY, 1), "{exists} {stop}");
    }
}

#[test]
fn a_load_that_fails_is_tried_again_but_not_for_ever() {
    let (fixture, summary) = backed_up();
    for (failures, expected) in [(2, (READY, 3)), (9, ("RestoreFailed", 4))] {
        let mut world = World { failures, ..World::new(&fixture, &summary, true) };
        assert_eq!((&*world.run(None), world.loads), expected);
    }
}

#[test]
fn a_drill_keeps_its_storage_unless_that_is_the_tenants_own_database() {
    let (fixture, mut summary) = backed_up();
    let shared = json!({ "dataStore": "shared" });
    for (storage, expected) in [(json!({ "connectionSecret": "pg" }), json!({})), (shared.clone(), shared)] {
        summary.manifest.spec["storage"] = storage;
        let mut world = World::new(&fixture, &summary, false);
        world.restore.spec.drill = true;
        let made = (0..8).find_map(|_| {
            world.reconcile(usize::MAX);
            world.tick();
            world.objects.0.get(&fixture.resource.key()).cloned()
        });
        assert_eq!(made.unwrap()["spec"]["storage"], expected);
    }
}

#[test]
fn the_pod_that_reads_a_bucket_cannot_reach_private_networks() {
    let (fixture, summary) = backed_up();
    let mut world = World::new(&fixture, &summary, true);
    for _ in 0..3 {
        world.reconcile(usize::MAX);
    }
    let policy = &world.objects.0[&Key { kind: kind::NETWORK_POLICY, ..restore::pod_key(&world.restore) }]["spec"];
    assert_eq!(policy["policyTypes"], json!(["Ingress", "Egress"]));
    let [.., outside, eks, eks_v6, gke] = crate::objects::items(&policy["egress"]) else { panic!("{policy}") };
    let [outside, agents @ ..] = [outside, eks, eks_v6, gke].map(|rule| &rule["to"][0]["ipBlock"]);
    assert!(crate::objects::items(&outside["except"]).contains(&json!("169.254.0.0/16")), "{outside}");
    assert_eq!(agents.map(|it| &it["cidr"]), ["169.254.170.23/32", "fd00:ec2::23/128", "169.254.169.252/32"]);
}
