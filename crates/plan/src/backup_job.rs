//! The pod that carries a tenant's data, with a kine for each end that is an SQL database.

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_api::backup::BackupTarget;
use berth_api::backup_job::{JobResult, JobSpec, Origin, SourcePod, StoreAccess, StoreLocation};
use berth_api::backup_job::{Original, UnusedVolumes, VolumeTarget, Worker, Workers};
use berth_api::data_store::Driver;
use berth_api::pod::{Container, PodSettings};
use berth_api::roles::port;
use berth_api::snapshot::SnapshotOrders;
use berth_api::tenant::{Backend, Departure, FORK_MARK, Transfer, TransferPurpose, TransferStage};
use berth_api::volume::VolumeChoice;
use berth_api::{TenantCluster, without_empty_fields};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::Resource;
use serde_json::{Value, json};

use crate::backup::snapshots::{CLASSES_ANNOTATION, Classes, PROGRESS_ANNOTATION};
use crate::diagnosis::Evidence;
use crate::objects::{Key, Object, PodExt, Typed, kind, merged};
use crate::reconcile::{Action, nudge};
use crate::render::ids::{PodIds, as_the_image_says};
use crate::render::images::ImageSource;
use crate::render::pod;
use crate::tenant::authorities::{self, Purpose};
use crate::tenant::components::SOCKET_DIRECTORY;
use crate::tenant::credentials::{Holder, secret_key};
use crate::tenant::storage::{self, Kine};
use crate::tenant::transfer::Progress;
use crate::tenant::{Home, Tenant, etcd};

pub const BACKUP_JOB: &str = "courier";
/// Messages of a job that has no fault. They avoid the word "backup", since restores and moves show them too.
pub const STARTING: &str = "the pod that copies the data is starting";
pub const RUNNING: &str = "the data is being copied";
const ENDS: [Kine; 2] = [
    Kine { name: "first-kine", volume: "first", port: 2381 },
    Kine { name: "second-kine", volume: "second", port: 2382 },
];
/// On a pod that copies a tenant's data: when it was last told that no API server runs any more.
const STOPPED_ANNOTATION: &str = "berth.dev/stopped-at";
const BETWEEN_TELLINGS: SignedDuration = SignedDuration::from_secs(2);
/// Short of the 30 s after which the usual liveness probe has a container killed.
const MAX_PAUSE_SECONDS: u64 = 15;
const LONGEST_LIFE: u32 = 24 * 3600;

/// A pod in the making.
#[derive(Default)]
pub struct BackupJob {
    ends: usize,
    kines: Vec<Value>,
    volumes: Vec<Value>,
    mounts: Vec<Value>,
    snapshot_classes: Classes,
    /// Whether it asks for something by turning ready.
    pub says_ready: bool,
    /// What it must be able to open.
    pub bucket: Option<BackupTarget>,
}

/// Where a backup job finds a tenant's volumes.
pub struct VolumeSources {
    pub workers: BTreeMap<String, Worker>,
    pub snapshot_classes: Classes,
}

/// What a transfer's backup job must be told beside the record.
pub struct Orders {
    pub has_lost_its_store: bool,
    /// Those that it needs.
    pub workers: BTreeMap<String, Worker>,
    /// Of the etcd that is filled, if it is in use.
    pub quota: Option<i64>,
    /// Whether a tenant that is made anew last ran on this store.
    pub is_same_store: bool,
    /// The address of a Restore's pod, and the Secret that opens it. Without it, the command line brings the file.
    pub source: Option<(String, Key)>,
}

/// The tenant's data, for a pod that has the files and the socket of `end`.
pub(crate) fn location(tenant: &Tenant, end: &Kine) -> StoreLocation {
    let recorded = &tenant.record.storage;
    let access = match &tenant.link {
        None => StoreAccess::OwnEtcd { server: etcd::address(&tenant.home), quota: None },
        Some(link) if link.0.driver == Driver::Etcd => StoreAccess::SharedEtcd { quota: None },
        Some(_) => StoreAccess::Kine { socket: end.socket().into(), exclusive: recorded.backend == Backend::DataStore },
    };
    StoreLocation { files: end.directory().into(), prefix: storage::prefix(recorded, tenant.link.as_ref()), access }
}

impl BackupJob {
    /// Gives it the way to a tenant's data. It can have two.
    pub fn reach(&mut self, tenant: &Tenant) -> StoreLocation {
        let end = &ENDS[self.ends % ENDS.len()];
        let own_files = || {
            let files = [("etcd-ca.crt", "ca.crt"), ("etcd-client.crt", "tls.crt"), ("etcd-client.key", "tls.key")];
            merged(certificates(tenant, files), json!({ "name": end.volume }))
        };
        self.ends += 1;
        self.volumes.push(storage::volume(tenant, end.volume).unwrap_or_else(own_files));
        self.mounts.push(pod::read_only_mount(end.volume, &end.directory()));
        self.kines.extend(storage::kine(tenant, end, &pod::mount("sockets", SOCKET_DIRECTORY)));
        location(tenant, end)
    }

    /// All that it takes to back a tenant up. `manifest` is a file that it has.
    pub fn original(&mut self, tenant: &Tenant, manifest: PathBuf, volumes: Option<VolumeSources>) -> Original {
        let (workers, classes) = volumes.map(|it| (it.workers, it.snapshot_classes)).unzip();
        let max_pause = tenant.spec.backup.as_ref().and_then(|policy| policy.max_pause.as_ref());
        Original {
            store: self.reach(tenant),
            manifest,
            scratch: self.scratch(),
            workers: workers.map(|all| self.reach_workers(tenant, all)),
            max_pause_seconds: max_pause.map_or(MAX_PAUSE_SECONDS, |span| span.duration().as_secs().unsigned_abs()),
            snapshots: classes.filter(|it| !it.is_empty()).map(|classes| self.use_snapshots(classes)),
        }
    }

    fn use_snapshots(&mut self, classes: Classes) -> SnapshotOrders {
        let workers = classes.keys().cloned().collect();
        (self.snapshot_classes, self.says_ready) = (classes, true);
        SnapshotOrders { workers, progress_file: self.annotation_file(PROGRESS_ANNOTATION) }
    }

    /// Returns a file that has the value of one of the pod's annotations.
    fn annotation_file(&mut self, annotation: &str) -> PathBuf {
        const FILE: &str = "value";
        let field = json!({ "fieldPath": format!("metadata.annotations['{annotation}']") });
        self.add(json!({ "downwardAPI": { "items": [{ "path": FILE, "fieldRef": field }] } })).join(FILE)
    }

    pub fn reach_workers(&mut self, tenant: &Tenant, all: BTreeMap<String, Worker>) -> Workers {
        if all.is_empty() {
            return Workers::default();
        }
        let files = [("ca.crt", "ca.crt"), ("kubelet-client.crt", "tls.crt"), ("kubelet-client.key", "tls.key")];
        Workers { files: self.add(certificates(tenant, files)), all }
    }

    /// Returns the directory.
    pub fn mount(&mut self, secret: &Key) -> PathBuf {
        self.add(json!({ "secret": { "secretName": secret.name, "defaultMode": 0o440 } }))
    }

    /// Returns a directory that it can write in.
    pub fn scratch(&mut self) -> PathBuf {
        self.add(json!({ "emptyDir": {} }))
    }

    fn add(&mut self, source: Value) -> PathBuf {
        let name = format!("files-{}", self.volumes.len());
        let directory = format!("/run/berth-{name}");
        self.mounts.push(pod::mount(&name, &directory));
        self.volumes.push(merged(source, json!({ "name": name })));
        directory.into()
    }

    /// Where the tenant's control plane may run, and confined as that is.
    pub fn pod_for(self, tenant: &Tenant, name: &str, job_spec: &JobSpec) -> Object {
        let (home, like) = (&tenant.home, tenant.spec.control_plane.pod.clone());
        let mut placement = PodSettings { secret_mounts: Vec::new(), topology_spread_constraints: None, ..like };
        // The operator and the job believe these.
        let own = [CLASSES_ANNOTATION, PROGRESS_ANNOTATION, STOPPED_ANNOTATION];
        placement.annotations.retain(|name, _| !own.contains(&&**name));
        let mut body = self.body(job_spec, &tenant.settings.image, &placement, &tenant.images, Some(tenant.ids));
        body["metadata"]["labels"] = merged(body["metadata"]["labels"].take(), home.labels(BACKUP_JOB));
        home.object(kind::POD, name, body)
    }

    /// It needs `ids` if it mounts a Secret.
    pub fn body(
        mut self,
        job_spec: &JobSpec,
        image: &str,
        placement: &PodSettings,
        images: &ImageSource,
        ids: Option<PodIds>,
    ) -> Value {
        self.volumes.push(json!({ "name": "sockets", "emptyDir": { "medium": "Memory", "sizeLimit": "1Mi" } }));
        self.mounts.push(pod::mount("sockets", SOCKET_DIRECTORY));
        let (secret, account) = self.bucket.map(|it| (it.secret, it.service_account)).unwrap_or_default();
        // Azure gives an identity only to pods that ask.
        let mut metadata = json!({ "labels": { "azure.workload.identity/use": account.as_ref().map(|_| "true") } });
        if !self.snapshot_classes.is_empty() {
            metadata["annotations"][CLASSES_ANNOTATION] = json!(self.snapshot_classes).to_string().into();
        }
        let own = json!({
            "resources": pod::requests("100m", "32Mi"),
            "securityContext": pod::confined(&[]),
            "volumeMounts": self.mounts,
            "readinessProbe": self.says_ready.then(|| pod::probe(json!({ "tcpSocket": { "port": port::HEALTH } }), 1, 10)),
            "envFrom": secret.map(|name| json!([{ "secretRef": { "name": name } }])),
        });
        let container = merged(pod::berth_role(BACKUP_JOB, image, job_spec), own);
        let spec = json!({
            "restartPolicy": "Never",
            "serviceAccountName": account,
            "activeDeadlineSeconds": LONGEST_LIFE,
            "terminationGracePeriodSeconds": 1,
            "securityContext": ids.map_or_else(as_the_image_says, PodIds::security_context),
            "initContainers": self.kines,
            "containers": [pod::container(container, &Container::default(), images)],
            "volumes": self.volumes,
        });
        pod::template(without_empty_fields(metadata), spec, placement, images)
    }
}

/// New for each stage, but a move has one job from its beginning to the end of its pause.
pub fn key(home: &Home, transfer: &Transfer) -> Key {
    let step = if transfer.is_copying() { json!(transfer.other.identity) } else { json!(transfer.since) };
    let stage = if transfer.is_copying() { TransferStage::Filling } else { transfer.stage };
    key_for(home, &json!([transfer.id, stage, step]))
}

fn key_for(home: &Home, work: &Value) -> Key {
    let unique = berth_api::names::digest(&work.to_string(), 8);
    home.key(kind::POD, home.name.workload(&format!("{BACKUP_JOB}{unique}")))
}

/// `other` is the tenant as it would be on the transfer's other place. `None` for a stage that takes no pod.
pub fn for_transfer(tenant: &Tenant, other: &Tenant, transfer: &Transfer, orders: &Orders) -> Option<Object> {
    let mut job = BackupJob::default();
    let limited = |mut location: StoreLocation| {
        if let StoreAccess::OwnEtcd { quota, .. } | StoreAccess::SharedEtcd { quota } = &mut location.access {
            *quota = orders.quota;
        }
        location
    };
    let live_prefix = storage::prefix(&tenant.record.storage, tenant.link.as_ref());
    let job_spec = match (transfer.purpose, transfer.stage) {
        (_, TransferStage::Pausing | TransferStage::Sealed) | (TransferPurpose::Move, TransferStage::Clearing) => {
            return None;
        }
        (TransferPurpose::Move, _) => {
            job.says_ready = true;
            let (from, to) = (job.reach(tenant), limited(job.reach(other)));
            JobSpec::Copy { from, to, stopped: job.annotation_file(STOPPED_ANNOTATION) }
        }
        (TransferPurpose::Restore, _) if transfer.is_copying() => {
            job.says_ready = true;
            let (to, workers) = (limited(job.reach(other)), job.reach_workers(tenant, orders.workers.clone()));
            JobSpec::Arrive { to, stopped: job.annotation_file(STOPPED_ANNOTATION), workers }
        }
        (TransferPurpose::Restore, TransferStage::Filling) => {
            let origin = match tenant.record.awaits_data {
                _ if transfer.id.starts_with(FORK_MARK) => Origin::OtherTenant,
                true => Origin::NewTenant { is_ahead: orders.is_same_store },
                false => Origin::SameStore,
            };
            let key = job.mount(&authorities::key(&tenant.home, Purpose::Encryption));
            let source =
                orders.source.as_ref().map(|(ip, secret)| SourcePod { ip: ip.clone(), files: job.mount(secret) });
            let volumes = VolumeTarget {
                choice: transfer.volumes,
                tenant: tenant.home.name.as_str().into(),
                workers: job.reach_workers(tenant, orders.workers.clone()),
                suffix: tenant.record.volume_suffix.clone().unwrap_or_default(),
                has_lost_its_store: orders.has_lost_its_store,
                may_have_data: orders.has_lost_its_store || tenant.record.retains_data,
                live_prefix: (!tenant.record.awaits_data).then_some(live_prefix),
            };
            JobSpec::Load { to: limited(job.reach(other)), key, origin, source, volumes }
        }
        (TransferPurpose::Restore, TransferStage::Sealing) => JobSpec::Touch(job.reach(other)),
        (TransferPurpose::Restore, TransferStage::Clearing) => {
            // Without a suffix, a later restore has succeeded with the very directories that this one gave up.
            let has_volumes = !transfer.was_given_up || tenant.record.volume_suffix.is_some();
            let volumes = (has_volumes && !orders.workers.is_empty()).then(|| UnusedVolumes {
                workers: job.reach_workers(tenant, orders.workers.clone()),
                erases_newer: transfer.volumes == VolumeChoice::Replace,
                suffix: tenant.record.volume_suffix.clone().filter(|_| transfer.was_given_up),
            });
            JobSpec::Erase { place: job.reach(other), live_prefix, volumes }
        }
    };
    Some(job.pod_for(tenant, &key(&tenant.home, transfer).name, &job_spec))
}

pub fn departure_key(home: &Home, departure: &Departure) -> Key {
    key_for(home, &json!([departure.id]))
}

pub fn for_departure(tenant: &Tenant, departure: &Departure, workers: BTreeMap<String, Worker>) -> Object {
    let mut job = BackupJob::default();
    let job_spec = JobSpec::Share { store: job.reach(tenant), workers };
    job.pod_for(tenant, &departure_key(&tenant.home, departure).name, &job_spec)
}

/// So that it goes with its tenant.
pub fn owned_by(resource: &TenantCluster, mut job: Object) -> Object {
    let owned = json!({ "metadata": { "ownerReferences": [resource.owner_ref(&())] } });
    job.body = merged(merged(job.body, json!({ "metadata": Home::of(resource).set.metadata() })), owned);
    job
}

/// Some of the API server's files, each under another name.
fn certificates(tenant: &Tenant, files: [(&str, &str); 3]) -> Value {
    let items = files.map(|(key, path)| json!({ "key": key, "path": path }));
    let name = secret_key(&tenant.home, Holder::ApiServer).name;
    json!({ "secret": { "secretName": name, "items": items, "defaultMode": 0o440 } })
}

/// Of a job that copies, whose part in the filling ends when it keeps up with the source.
pub fn copy_progress(pod: &Pod, events: &[Event], stage: TransferStage) -> Progress {
    let was_told = stage == TransferStage::Sealing && pod.annotation(STOPPED_ANNOTATION).is_some();
    match progress(pod, events) {
        Progress::Done(_) if !was_told => Progress::Failed("the backup job ended while the tenant served".into()),
        Progress::Pending(_) if stage == TransferStage::Filling && pod.is_ready() => {
            Progress::Done(JobResult::default())
        }
        progress => progress,
    }
}

/// Has a job that copies take the last changes.
pub fn tell_stopped(pod: &Pod, now: Timestamp) -> Option<Action> {
    nudge(pod, STOPPED_ANNOTATION, BETWEEN_TELLINGS, now)
}

pub fn progress(pod: &Pod, events: &[Event]) -> Progress {
    let end = pod.container_status(BACKUP_JOB).and_then(|status| status.state.as_ref()?.terminated.clone());
    let evidence = Evidence::of_pod("the backup job", Some(pod), events);
    match end.map(|end| (end.exit_code, end.message.unwrap_or_default(), end.reason.unwrap_or_default())) {
        Some((0, message, _)) => Progress::Done(serde_json::from_str::<JobResult>(&message).unwrap_or_default()),
        Some((1, message, _)) => Progress::Failed(message),
        Some((code, _, reason)) => Progress::Failed(format!("the backup job was stopped, with code {code} ({reason})")),
        None if pod.phase() == "Failed" => Progress::Failed(evidence.cause().message),
        None => {
            let state = if pod.phase() == "Running" { RUNNING } else { STARTING };
            Progress::Pending(evidence.fault().map_or(state.into(), |cause| cause.message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_running_only_once_its_pod_runs() {
        for (phase, message) in [("Pending", STARTING), ("Running", RUNNING)] {
            let pod = serde_json::from_value(json!({ "status": { "phase": phase } })).unwrap();
            assert!(matches!(progress(&pod, &[]), Progress::Pending(said) if said == message), "{phase}");
        }
    }
}
