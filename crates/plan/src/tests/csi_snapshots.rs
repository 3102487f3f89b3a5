//! When a backup uses CSI snapshots, and what its job is told of them.

use berth_api::TenantCluster;
use berth_api::backup_job::JobSpec;
use berth_api::snapshot::{SnapshotProgress, SnapshotStage};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::api::{carry_out, members, typed};
use super::fixture::Fixture;
use super::pools;
use super::snapshots::manifests;
use crate::backup::snapshots::{self, CLASSES_ANNOTATION, Observed, PROGRESS_ANNOTATION};
use crate::backup_job::BackupJob;
use crate::objects::{Inventory, Key, Kind, Object, Typed, kind, merge, merged};
use crate::pool::volume_servers::{PoolPods, VolumeServers};
use crate::reconcile::{Actions, Pass};
use crate::tenant::{Tenant, record};

fn pool(name: &str, class: &str, workers: &[&str]) -> PoolPods {
    let mut pool = pools::resource(name, json!({ "virtual": { "hostUsers": false } }));
    let status = json!({ "volumeClaimClass": class, "volumes": workers.len(), "workersWithVolumes": workers });
    pool.status = Some(typed(&status));
    let stateful_set = Some(typed(&pools::objects(&pool, &Inventory::default())[0].body));
    PoolPods { pool, stateful_set, pods: Vec::new(), move_jobs: Vec::new() }
}

#[test]
fn snapshots_are_used_only_if_every_claim_has_a_consistent_class_that_leaves_nothing_behind() {
    let storage = |name: &str, driver: &str, policy: &str| {
        typed(&json!({ "metadata": { "name": name }, "provisioner": driver, "reclaimPolicy": policy }))
    };
    let class = |name: &str, driver: &str, policy: &str, annotations: Value| json!({ "metadata": { "name": name, "annotations": annotations }, "driver": driver, "deletionPolicy": policy });
    let (default, vouched) = ("snapshot.storage.kubernetes.io/is-default-class", "berth.dev/crash-consistent");
    let storage_classes = vec![
        storage("single", "rook-ceph.rbd.csi.ceph.com", "Delete"),
        storage("kept", "rook-ceph.rbd.csi.ceph.com", "Retain"),
        storage("several", "ebs.csi.aws.com", "Delete"),
        storage("ambiguous", "disk.csi.azure.com", "Delete"),
        storage("retaining", "topolvm.io", "Delete"),
        storage("denied", "zfs.csi.openebs.io", "Delete"),
        storage("files", "nfs.csi.k8s.io", "Delete"),
        storage("vouched", "disks.example.com", "Delete"),
        storage("plain", "pd.csi.storage.gke.io", "Delete"),
    ];
    let snapshot_classes = vec![
        class("only", "rook-ceph.rbd.csi.ceph.com", "Delete", json!({})),
        class("other", "ebs.csi.aws.com", "Delete", json!({})),
        class("default", "ebs.csi.aws.com", "Delete", json!({ default: "true" })),
        class("one", "disk.csi.azure.com", "Delete", json!({})),
        class("two", "disk.csi.azure.com", "Delete", json!({})),
        class("lasting", "topolvm.io", "Retain", json!({ default: "true" })),
        class("denied", "zfs.csi.openebs.io", "Delete", json!({ vouched: "false" })),
        class("files", "nfs.csi.k8s.io", "Delete", json!({ default: "true" })),
        class("vouched", "disks.example.com", "Delete", json!({ vouched: "true" })),
    ];
    let observed = Observed { snapshot_classes, storage_classes, ..Observed::default() };
    let choose = |spec: Value, second: PoolPods| {
        let servers = VolumeServers(vec![pool("a", "single", &["a-worker-1"]), second]);
        json!(observed.choose(&TenantCluster::new("demo", typed(&spec)), &servers))
    };
    let holder = |class| pool("b", class, &["b-worker-0"]);

    assert_eq!(choose(json!({}), holder("several")), json!({ "a-worker-1": "only", "b-worker-0": "default" }));
    assert_eq!(choose(json!({}), pool("b", "plain", &[])), json!({ "a-worker-1": "only" }));
    assert_eq!(choose(json!({}), holder("vouched"))["b-worker-0"], "vouched");
    for unfit in ["ambiguous", "retaining", "denied", "files", "plain", "kept", "unknown"] {
        assert_eq!(choose(json!({}), holder(unfit)), json!({}), "{unfit}");
    }
    assert_eq!(choose(json!({ "backup": { "withoutSnapshots": true } }), holder("several")), json!({}));
}

/// A job that has asked for the snapshots of two workers, and what there is around it.
struct World {
    objects: Inventory,
    job: Key,
}

impl World {
    fn new(is_ready: bool) -> Self {
        let classes = json!({ "a-worker-0": "fast", "a-worker-1": "fast" }).to_string();
        let metadata = json!({ "uid": "1", "annotations": { CLASSES_ANNOTATION: classes } });
        let status = if is_ready { ready() } else { json!({}) };
        let job = Object::new(kind::POD, "team", "job", json!({ "metadata": metadata, "status": status }));
        Self { job: job.key.clone(), objects: Inventory([(job.key, job.body)].into()) }
    }

    fn job(&self) -> Pod {
        self.objects.get(&self.job).unwrap()
    }

    fn own(&self) -> Inventory {
        members(&self.objects, &snapshots::set(&self.job()))
    }

    /// Until a plan does nothing. Returns what the job is told.
    fn settle(&mut self) -> SnapshotProgress {
        let settings = Fixture::new(&json!({})).settings;
        for _ in 0..4 {
            let volume_servers = VolumeServers(vec![pool("a", "disks", &[])]);
            let (observed, job) =
                (Observed { inventory: self.own(), volume_servers, ..Observed::default() }, self.job());
            let mut actions = Actions::new(&Pass::default());
            observed.follow(&job, "demo", &settings, &mut actions).unwrap();
            if actions.iter().next().is_none() {
                return job
                    .annotation(PROGRESS_ANNOTATION)
                    .map(|it| serde_json::from_str(it).unwrap())
                    .unwrap_or_default();
            }
            actions.iter().for_each(|action| carry_out(&mut self.objects, action));
        }
        panic!("the plans do not settle");
    }

    fn keys(&self, kind: &Kind) -> Vec<Key> {
        self.own().0.into_keys().filter(|key| key.kind == *kind).collect()
    }

    fn report(&mut self, kind: &Kind, index: usize, status: &Value) -> SnapshotProgress {
        let key = &self.keys(kind)[index];
        merge(self.objects.0.get_mut(key).unwrap(), json!({ "status": status }));
        self.settle()
    }
}

fn ready() -> Value {
    json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] })
}

fn taken() -> Value {
    json!({ "creationTime": "2030-01-01T00:00:00Z" })
}

#[test]
fn no_snapshot_is_taken_before_the_job_asks() {
    let mut world = World::new(false);
    assert_eq!((world.settle().stage, world.own().0.len()), (SnapshotStage::Taking, 0));
}

#[test]
fn the_job_hears_of_a_stage_only_once_all_snapshots_have_reached_it() {
    let mut world = World::new(true);
    assert_eq!(world.settle(), SnapshotProgress::default());
    assert_eq!(world.report(&kind::VOLUME_SNAPSHOT, 0, &taken()), SnapshotProgress::default());
    let held_up = world.report(&kind::VOLUME_SNAPSHOT, 1, &json!({ "error": { "message": "over the quota" } }));
    assert!(held_up.stage == SnapshotStage::Taking && held_up.why.unwrap().ends_with("over the quota"));
    assert_eq!(world.report(&kind::VOLUME_SNAPSHOT, 1, &taken()).stage, SnapshotStage::Taken);
    assert_eq!(world.keys(&kind::CLAIM), []);

    world.report(&kind::VOLUME_SNAPSHOT, 0, &json!({ "readyToUse": true, "restoreSize": "12Gi" }));
    let name = world.keys(&kind::POD)[0].name.clone();
    let first = world.own().0.into_iter().filter(|(key, _)| key.name == name);
    insta::assert_snapshot!(manifests(&first.map(|(key, body)| Object::verbatim(key, body)).collect::<Vec<_>>()));

    let at = |ip: &str| merged(ready(), json!({ "podIP": ip }));
    assert_eq!(world.report(&kind::POD, 0, &at("10.0.0.1")).stage, SnapshotStage::Taken);
    world.report(&kind::VOLUME_SNAPSHOT, 1, &json!({ "readyToUse": true }));
    let SnapshotStage::Served(addresses) = world.report(&kind::POD, 1, &at("10.0.0.2")).stage else { panic!() };
    assert_eq!(addresses.keys().collect::<Vec<_>>(), ["a-worker-0", "a-worker-1"]);
}

#[test]
fn a_snapshot_that_is_lost_is_never_taken_again_at_another_moment() {
    let mut world = World::new(true);
    world.settle();
    world.report(&kind::VOLUME_SNAPSHOT, 0, &taken());
    world.report(&kind::VOLUME_SNAPSHOT, 1, &merged(taken(), json!({ "readyToUse": true })));
    let lost = world.keys(&kind::VOLUME_SNAPSHOT).remove(0);
    world.objects.0.remove(&lost);
    assert_eq!(
        world.settle(),
        SnapshotProgress { stage: SnapshotStage::Ended, why: Some(format!("{lost} was deleted")) }
    );
    assert_eq!(world.own().0.len(), 0);
}

#[test]
fn snapshots_go_when_the_job_lets_go_of_them() {
    let mut world = World::new(true);
    world.settle();
    assert_eq!(world.own().0.len(), 2);
    world.objects.0.get_mut(&world.job).unwrap()["status"].take();
    assert_eq!((world.settle().stage, world.own().0.len()), (SnapshotStage::Ended, 0));
}

#[test]
fn a_spec_cannot_speak_for_the_operator() {
    let annotations = json!({ CLASSES_ANNOTATION: "{}", PROGRESS_ANNOTATION: "{}", "own": "kept" });
    let fixture = Fixture::new(&json!({ "controlPlane": { "pod": { "annotations": annotations } } }));
    let record = record::choose(&fixture.resource, &fixture.settings, &fixture.management).unwrap();
    let (tenant, mut job) = (
        Tenant::new(&fixture.resource, &fixture.settings, record, crate::render::ids::PodIds::default()).unwrap(),
        BackupJob::default(),
    );
    let task = JobSpec::Touch(job.reach(&tenant));
    assert_eq!(job.pod_for(&tenant, "job", &task).body["metadata"]["annotations"], json!({ "own": "kept" }));
}
