//! A pod that mounts one claim, and serves it to the syncer as a worker would. It has keys that are good for nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berth_api::names::{COMPONENT_LABEL, digest};
use berth_api::roles::{WORKER_STATE_DIRECTORY, port};
use berth_api::shared::workloads::VOLUME_SERVERS_OWNER;
use berth_api::snapshot::VolumeServerConfig;
use berth_api::volume::{KUBELET_CLIENT_USER, SERVER_NAME, Shape, WORKER_VOLUME_DIRECTORY};
use berth_net::socket;
use berth_net::tls::{BlockingClient, Identity};
use berth_pki::{Authority, Leaf};
use berth_plan::diagnosis::Evidence;
use berth_plan::objects::{Kind, Object, Typed, has_ended, items, kind, merged, name, text};
use berth_plan::render::{pod, secret};
use berth_volume::protocol::{Answer, Connection, Frame, Request};
use berth_volume::record::Record;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use crate::{Syncer, translate};

const COMPONENT: &str = "volume-server";
const FILES: &str = "/etc/berth";
/// To read and write every file with its owner. The `baseline` level allows them all.
const CAPABILITIES: [&str; 6] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"];
const LIFETIME: SignedDuration = SignedDuration::from_hours(24);
const TIME_TO_START: Duration = Duration::from_mins(10);
/// For the operator to raise the quota and admit such a pod, and for a claim of an earlier try to go.
const TIME_TO_BE_ADMITTED: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_millis(100);
/// As long as a backup job waits.
const PATIENCE: Duration = Duration::from_hours(12);

pub struct Server {
    pub directory: String,
    pub node: String,
    pub connection: Connection<BlockingClient>,
    _objects: Made,
}

/// The pod and its Secret, which are deleted when this is dropped.
struct Made(Arc<Syncer>, String);

impl Drop for Made {
    fn drop(&mut self) {
        Handle::current().block_on(remove(&self.0, &self.1));
    }
}

async fn remove(syncer: &Syncer, name: &str) {
    for kind in [kind::POD, kind::SECRET] {
        let deleted =
            syncer.management.delete_as(&syncer.key(kind, name), &berth_plan::reconcile::Deletion::default()).await;
        deleted.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

/// Of a syncer that was killed.
pub async fn remove_leftovers(syncer: &Syncer) {
    let secrets =
        syncer.outside.all(&kind::SECRET, None).filter(|it| it["metadata"]["labels"][COMPONENT_LABEL] == COMPONENT);
    for secret in secrets.collect::<Vec<_>>() {
        remove(syncer, name(&secret)).await;
    }
}

pub fn mounts(pod: &Value, directory: &str) -> bool {
    !has_ended(pod)
        && items(&pod["spec"]["volumes"]).iter().any(|it| it["persistentVolumeClaim"]["claimName"] == directory)
}

pub fn make_claim(syncer: &Syncer, directory: &str, shape: &Shape) -> Result<()> {
    create(syncer, kind::CLAIM, directory, translate::claim(shape, &syncer.config.workers))
}

fn create(syncer: &Syncer, kind: Kind, name: &str, body: Value) -> Result<()> {
    let object = Object::new(kind, &syncer.config.namespace, name, body);
    retry(TIME_TO_BE_ADMITTED, || Ok(Handle::current().block_on(syncer.management.create(&object)).map(drop)?))
}

fn retry<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < limit => std::thread::sleep(POLL.max(began.elapsed() / 20)),
            outcome => return outcome,
        }
    }
}

impl Server {
    /// It runs on `node`, or else beside a pod that has the claim, since most claims can be on one node at a time.
    pub fn start(syncer: &Arc<Syncer>, directory: &str, node: Option<String>) -> Result<Self> {
        let now = Timestamp::now();
        let authority = Authority::generate(COMPONENT, now)?;
        let own = authority.issue(&Leaf::client(KUBELET_CLIENT_USER, None), LIFETIME, now)?;
        let served = authority.issue(&Leaf::server(SERVER_NAME, [SERVER_NAME.into()]), LIFETIME, now)?;
        let (ca, name) = (&authority.pair().public, format!("berth-{COMPONENT}-{}", digest(&served.public, 8)));
        let node = node.or_else(|| {
            let mut users = syncer.outside.all(&kind::POD, None).filter(|pod| mounts(pod, directory));
            users.find_map(|pod| pod["spec"]["nodeName"].as_str().map(Into::into))
        });

        let owner = retry(TIME_TO_BE_ADMITTED, || syncer.owned_by(VOLUME_SERVERS_OWNER))?;
        let metadata = json!({ "labels": { COMPONENT_LABEL: COMPONENT }, "ownerReferences": owner });
        let files = secret::data([("ca.crt", ca), ("tls.crt", &served.public), ("tls.key", &served.private)]);
        let objects = Made(syncer.clone(), name.clone());
        create(syncer, kind::SECRET, &name, json!({ "metadata": metadata, "data": files }))?;
        create(
            syncer,
            kind::POD,
            &name,
            json!({ "metadata": metadata, "spec": spec(syncer, &name, directory, node.as_deref()) }),
        )?;

        let identity = Identity::new(ca, Some((&own.public, &own.private)))?;
        let connect = || {
            let pod = syncer.find(&kind::POD, &name).context("its pod is gone")?;
            let Some(address) = pod["status"]["podIP"].as_str() else {
                bail!("{}", Evidence::of_pod("its pod", Pod::from_json(&pod).as_ref(), &[]).cause());
            };
            let stream = Handle::current().block_on(socket::connect(address, port::VOLUMES, Duration::from_secs(1)))?;
            Ok((socket::blocking(stream, PATIENCE)?, text(&pod["spec"]["nodeName"]).to_owned()))
        };
        let (stream, node) = retry(TIME_TO_START, connect).with_context(|| format!("cannot mount {directory}"))?;
        let connection = Connection::new(identity.connect_blocking(SERVER_NAME, stream)?);
        Ok(Self { directory: directory.into(), node, connection, _objects: objects })
    }

    /// Hands `take` the records before the answer.
    pub fn ask(&mut self, request: &Request, take: &mut dyn FnMut(&Record) -> Result<()>) -> Result<Answer> {
        self.connection.send(request)?;
        loop {
            match self.connection.receive()? {
                Frame::Message(Answer::Failed(why)) => bail!("{why}"),
                Frame::Message(answer) => return Ok(answer),
                Frame::Record(record) => take(&record)?,
            }
        }
    }
}

fn spec(syncer: &Syncer, name: &str, directory: &str, node: Option<&str>) -> Value {
    let config = &syncer.config;
    let [ca, certificate, key] = ["ca.crt", "tls.crt", "tls.key"].map(|file| format!("{FILES}/{file}").into());
    let container = json!({
        "imagePullPolicy": config.pull_policy,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": pod::confined(&CAPABILITIES),
        "volumeMounts": [
            pod::read_only_mount("files", FILES),
            pod::mount("scratch", WORKER_STATE_DIRECTORY),
            pod::mount("volume", WORKER_VOLUME_DIRECTORY),
        ],
    });
    let on_node = node.map(|node| {
        let term = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": [node] }] });
        json!({ "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } } })
    });
    let own = json!({
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": translate::pod::pull_secrets(config),
        // With an fsGroup, the kubelet would change the owners.
        "securityContext": { "runAsUser": 0 },
        "containers": [merged(pod::berth_role("snapshot", &config.image, &VolumeServerConfig { ca, certificate, key }), container)],
        "volumes": [
            { "name": "files", "secret": { "secretName": name } },
            { "name": "scratch", "emptyDir": {} },
            { "name": "volume", "persistentVolumeClaim": { "claimName": directory } },
        ],
    });
    merged(merged(translate::pod::placement(&config.workers), own), on_node.unwrap_or(json!({})))
}
