//! The VolumeSnapshot of one worker's claim, and what it takes to read it.

use berth_api::names::digest;
use berth_api::pod::Claim;
use berth_api::roles::{WORKER_STATE_DIRECTORY, port};
use berth_api::settings::Settings;
use berth_api::snapshot::VolumeServerConfig;
use berth_api::volume::WORKER_VOLUME_DIRECTORY;
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use serde_json::{Value, json};

use super::SNAPSHOT;
use crate::backup_job::BACKUP_JOB;
use crate::objects::{Key, Kind, Object, kind, merged};
use crate::pool::Pool;
use crate::pool::claims::{self, Purpose};
use crate::pool::volume_servers::{IDENTITY_FILES, VolumeServers};
use crate::render::pod;
use crate::render::quantity::mebibytes;
use crate::tenant::Home;
use crate::tenant::isolation::tcp;

const FILES: &str = "/etc/berth";
/// To read every file, without a new time of access, and its `trusted.` attributes.
const CAPABILITIES: [&str; 3] = ["DAC_OVERRIDE", "FOWNER", "SYS_ADMIN"];

pub struct Snapshot<'a> {
    home: &'a Home,
    pub worker: &'a str,
    class: &'a str,
    /// Of all its objects. No other job has it.
    name: String,
}

impl<'a> Snapshot<'a> {
    pub fn new(job: &Pod, home: &'a Home, worker: &'a str, class: &'a str) -> Self {
        let unique = digest(&json!([job.metadata.uid, worker]).to_string(), 8);
        Self { home, worker, class, name: home.name.workload(&format!("{SNAPSHOT}{unique}")) }
    }

    pub fn key(&self, kind: Kind) -> Key {
        self.home.key(kind, &self.name)
    }

    pub fn request(&self) -> Object {
        let source = json!({ "persistentVolumeClaimName": Purpose::Volumes.claim_name(self.worker) });
        let spec = json!({ "volumeSnapshotClassName": self.class, "source": source });
        self.home.object(kind::VOLUME_SNAPSHOT, &self.name, json!({ "spec": spec }))
    }

    /// Its claim, its pod and that pod's NetworkPolicy. `None` if the worker's pool is gone.
    pub fn server(&self, servers: &VolumeServers, size: Option<&str>, settings: &Settings) -> Option<[Object; 3]> {
        let own = servers.0.iter().find(|it| Pool::of(&it.pool).ordinal(self.worker).is_some())?;
        let (pool, workers) = (&own.pool, &own.stateful_set.as_ref()?.spec.as_ref()?.template);
        // Some drivers do not tell the size.
        let size = size.filter(|size| mebibytes(size) > Some(0));
        let claim = Claim {
            size: size.map_or_else(|| pool.spec.r#virtual.volumes.size.clone(), Into::into),
            storage_class_name: pool.status.as_ref()?.volume_claim_class.as_deref().map(Into::into),
        };
        let source = json!({ "apiGroup": kind::VOLUME_SNAPSHOT.group(), "kind": "VolumeSnapshot", "name": self.name });
        let claim = merged(claims::spec(&claim), json!({ "dataSource": source }));

        let selector = |component| json!({ "matchLabels": self.home.labels(component) });
        let policy = json!({
            "podSelector": selector(SNAPSHOT),
            "policyTypes": ["Ingress", "Egress"],
            "ingress": [{ "from": [{ "podSelector": selector(BACKUP_JOB) }], "ports": tcp(&[port::VOLUMES]) }],
        });
        let pod = self.pod(workers, &Pool::of(pool).secret_key(), settings)?;
        let bodies = [
            (kind::CLAIM, json!({ "spec": claim })),
            (kind::NETWORK_POLICY, json!({ "spec": policy })),
            (kind::POD, pod),
        ];
        Some(bodies.map(|(kind, body)| self.home.object(kind, &self.name, body)))
    }

    /// Where the `workers` may run, and with their runtime and user namespace, so that it sees the same owners.
    fn pod(&self, workers: &PodTemplateSpec, secret: &Key, settings: &Settings) -> Option<Value> {
        let like = workers.spec.as_ref()?;
        let worker = like.containers.first()?;
        let files = ["ca.crt", IDENTITY_FILES[0], IDENTITY_FILES[1]];
        let [ca, certificate, key] = files.map(|file| format!("{FILES}/{file}").into());
        let own_context = worker.security_context.as_ref().filter(|it| it.privileged != Some(true));
        let container = json!({
            "imagePullPolicy": worker.image_pull_policy,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": pod::requests("100m", "32Mi"),
            "securityContext": own_context.map_or_else(|| pod::confined(&CAPABILITIES), |context| json!(context)),
            "volumeMounts": [
                pod::read_only_mount("files", FILES),
                pod::mount("scratch", WORKER_STATE_DIRECTORY),
                pod::mount("volumes", WORKER_VOLUME_DIRECTORY),
            ],
        });
        let role = pod::berth_role(SNAPSHOT, &settings.image, &VolumeServerConfig { ca, certificate, key });
        let items = files.map(|file| json!({ "key": file, "path": file }));
        // A snapshot of a local disk can be mounted only on its node.
        let own = json!({ "matchLabels": { "statefulset.kubernetes.io/pod-name": self.worker } });
        let beside = json!({ "labelSelector": own, "topologyKey": "kubernetes.io/hostname" });
        let spec = json!({
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "imagePullSecrets": like.image_pull_secrets,
            "nodeSelector": like.node_selector,
            "tolerations": like.tolerations,
            "affinity": {
                "nodeAffinity": like.affinity.as_ref().map(|it| &it.node_affinity),
                "podAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 100, "podAffinityTerm": beside }] },
            },
            "priorityClassName": like.priority_class_name,
            "runtimeClassName": like.runtime_class_name,
            "hostUsers": like.host_users,
            // With an fsGroup, the kubelet would change the owners.
            "securityContext": { "runAsUser": 0 },
            "containers": [merged(role, container)],
            "volumes": [
                { "name": "files", "secret": { "secretName": secret.name, "items": items, "defaultMode": 0o400 } },
                { "name": "scratch", "emptyDir": {} },
                { "name": "volumes", "persistentVolumeClaim": { "claimName": self.name } },
            ],
        });
        let annotations = workers.metadata.as_ref().map(|it| &it.annotations);
        Some(json!({ "metadata": { "labels": self.home.labels(SNAPSHOT), "annotations": annotations }, "spec": spec }))
    }
}
