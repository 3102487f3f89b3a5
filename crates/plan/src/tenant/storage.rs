//! Where a tenant's data is, and how its control plane reaches it.
//!
//! For data that is not in a managed etcd, pods are rendered from the Secret `NAME-dblink` alone. It is written once the
//! account in it works, so a fault of the DataStore leaves running pods as they are.

use std::collections::BTreeSet;

use berth_api::account::Identity;
use berth_api::address::HostPort;
use berth_api::backup_job::{JobSpec, OWN_PREFIX, revision_at};
use berth_api::connection::Connection;
use berth_api::data_store::Driver;
use berth_api::names::digest;
use berth_api::tenant::{
    Backend, EmptyDir, FORK_MARK, HostPath, RESTORE_ANNOTATION, RESTORE_PREFIX_ANNOTATION, Storage, StorageRecord,
};
use berth_api::{Reason, TenantCluster};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::components::SOCKET_DIRECTORY;
use super::credentials::path;
use super::{Home, Tenant, etcd, launcher, record};
use crate::diagnosis::Evidence;
use crate::objects::{HasFiles, Inventory, Key, Object, PodExt, kind, merged};
use crate::render::flags::with_extra;
use crate::render::pod::{self, probe};
use crate::render::secret::{self, Files};
use crate::verdict::{Cause, Verdict};

/// On the control plane's pod template: a digest of how it reaches its storage, so that new credentials replace the
/// pods.
pub const LINK_ANNOTATION: &str = "berth.dev/link";
pub const KINE_METRICS_PORT: u16 = etcd::HEALTH_PORT;
pub(super) const KINE_PROGRAM: &str = "/bin/kine";
const KINE: &str = "kine";
const VOLUME: &str = "dblink";
const DIRECTORY: &str = "/etc/berth-dblink";
/// The connection in the form that kine takes.
const DSN: &str = "dsn";

pub fn first_record(resource: &TenantCluster) -> StorageRecord {
    let restore = resource.annotations().get(RESTORE_ANNOTATION);
    // A fork has no clients yet.
    let has_clients = restore.is_some_and(|id| !id.starts_with(FORK_MARK));
    StorageRecord {
        prefix: restore.and(resource.annotations().get(RESTORE_PREFIX_ANNOTATION)).filter(|it| is_prefix(it)).cloned(),
        first_revision: resource.creation_timestamp().filter(|_| has_clients).map(|time| revision_at(time.0)),
        ..new_record(resource, &resource.spec.storage, "")
    }
}

fn is_prefix(text: &str) -> bool {
    text.starts_with('/')
        && text.len() <= 256
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "/_~".contains(it))
}

/// `salt` tells it from the tenant's other places.
pub(super) fn new_record(resource: &TenantCluster, storage: &Storage, salt: &str) -> StorageRecord {
    let (namespace, uid) = (resource.namespace().unwrap_or_default(), resource.uid().unwrap_or_default());
    let identity = Identity::new(&namespace, &resource.name_any(), &(uid + salt)).to_string();
    StorageRecord { backend: storage.backend(), place: place(storage), identity, ..StorageRecord::default() }
}

/// As much of a spec as the record tells, for storage that the spec no longer names.
pub fn spec_of(recorded: &StorageRecord) -> Storage {
    let (mut storage, place) = (Storage::default(), recorded.place.as_deref().unwrap_or_default());
    let (volume, on_node) = (&mut storage.etcd.volume, place.split_once(':'));
    match recorded.backend {
        Backend::Claim => {}
        Backend::HostPath => {
            volume.host_path = on_node.map(|(node, path)| HostPath { node: node.into(), path: path.into() });
        }
        Backend::EmptyDir => volume.empty_dir = Some(EmptyDir::default()),
        Backend::DataStore => storage.data_store = Some(place.into()),
        Backend::ConnectionSecret => storage.connection_secret = Some(place.into()),
    }
    storage
}

/// Below which the tenant's keys are. In a database of its own too, where an earlier tenant's data may be left.
pub fn prefix(recorded: &StorageRecord, link: Option<&Link>) -> String {
    let is_alone = recorded.backend == Backend::DataStore && link.is_some_and(|link| link.0.driver != Driver::Etcd);
    let base = match recorded.prefix.clone() {
        kept if recorded.backend.is_managed_etcd() => kept.unwrap_or_else(|| OWN_PREFIX.to_owned()),
        Some(kept) if is_alone => kept,
        _ => format!("/{}", recorded.identity),
    };
    if recorded.restores == 0 { base } else { format!("{base}/~{}", recorded.restores) }
}

fn place(storage: &Storage) -> Option<String> {
    let on_node = storage.etcd.volume.host_path.as_ref().map(|it| format!("{}:{}", &*it.node, &*it.path));
    storage.data_store.as_ref().or(storage.connection_secret.as_ref()).map(|name| name.0.clone()).or(on_node)
}

pub fn is_elsewhere(storage: &Storage, recorded: &StorageRecord) -> bool {
    (recorded.backend, &recorded.place) != (storage.backend(), &place(storage))
}

/// Whether the record is this tenant's, and about the storage that the spec names.
pub fn check(tenant: &Tenant) -> Verdict {
    let (storage, recorded) = (&tenant.spec.storage, &tenant.record.storage);
    if is_elsewhere(storage, recorded) {
        let kept = format!("{:?} {}", recorded.backend, recorded.place.as_deref().unwrap_or_default());
        let advice = "create the tenant again with that, or under another name";
        return Err(Cause::new(
            Reason::DataMismatch,
            format!("the retained data is in other storage ({}): {advice}", kept.trim()),
        ));
    }
    match storage.backend() {
        Backend::Claim | Backend::EmptyDir => Ok(()),
        _ => identity(&tenant.home, recorded).map(drop),
    }
}

pub fn identity(home: &Home, recorded: &StorageRecord) -> Result<Identity, Cause> {
    Identity::verified(&home.namespace, home.name.as_str(), &recorded.identity).ok_or_else(|| {
        Cause::new(Reason::RecordDamaged, format!("the storage identity in {} is not this tenant's", record::key(home)))
    })
}

/// The connection that a tenant's pods have been given.
#[derive(Clone, PartialEq)]
pub struct Link(pub Connection);

impl std::fmt::Debug for Link {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Link").field(&self.0.servers).finish_non_exhaustive()
    }
}

impl Link {
    /// Each place has its own, so that no pod can be given one place's credentials and another's prefix.
    pub fn key(home: &Home, recorded: &StorageRecord) -> Key {
        let number = if recorded.moves == 0 { String::new() } else { recorded.moves.to_string() };
        home.key(kind::SECRET, home.name.data(&format!("{VOLUME}{number}")))
    }

    /// For a member of the tenant's set.
    pub(super) fn is_key(key: &Key) -> bool {
        key.kind == kind::SECRET && key.name.trim_end_matches(|it: char| it.is_ascii_digit()).ends_with("-dblink")
    }

    pub fn stored(home: &Home, recorded: &StorageRecord, inventory: &Inventory) -> Option<Self> {
        let secret: Secret = inventory.get(&Self::key(home, recorded))?;
        Connection::parse(|key| secret.file(key)).ok().map(Self)
    }

    /// From the Secret that `storage.connectionSecret` names.
    pub fn own(key: &Key, found: Option<&Secret>) -> Result<Self, Cause> {
        let refused = |why: &dyn std::fmt::Display| Cause::new(Reason::SecretUnfit, format!("{key}: {why}"));
        let found = found.ok_or_else(|| Cause::new(Reason::SecretMissing, format!("{key} does not exist")))?;
        let connection = Connection::parse(|key| found.file(key)).map_err(|why| refused(&why))?;
        if connection.driver == Driver::Etcd || connection.database.is_empty() {
            return Err(refused(
                &"its url must name a PostgreSQL or MySQL database, as in postgres://USER:PASSWORD@HOST/NAME",
            ));
        }
        let lower = connection.database.to_lowercase();
        if connection.driver == Driver::PostgreSQL && connection.database != lower {
            return Err(refused(&format!(
                "kine would keep the data in the database {lower}, so the url must name that"
            )));
        }
        Ok(Self(connection))
    }

    pub fn object(&self, tenant: &Tenant) -> Object {
        Object::verbatim(
            Self::key(&tenant.home, &tenant.record.storage),
            json!({ "type": "Opaque", "data": secret::data(self.files()) }),
        )
        .durable()
    }

    pub(super) fn servers(&self) -> &[HostPort] {
        &self.0.servers
    }

    pub(super) fn ports(&self) -> Vec<u16> {
        self.0.servers.iter().map(HostPort::port).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn files(&self) -> Files {
        let mut files = self.tls_files();
        files.insert("url".into(), self.0.url());
        files.extend(self.dsn().map(|dsn| (DSN.into(), dsn)));
        files
    }

    fn tls_files(&self) -> Files {
        let tls = self.0.tls.clone().unwrap_or_default();
        let (certificate, key) = tls.client.unzip();
        let files = [("ca.crt", tls.ca), ("tls.crt", certificate), ("tls.key", key)];
        files.into_iter().filter_map(|(name, content)| Some((name.to_owned(), content?))).collect()
    }

    fn dsn(&self) -> Option<String> {
        let Connection { driver, servers, user, password, database, tls } = &self.0;
        match driver {
            Driver::Etcd => None,
            Driver::PostgreSQL => Some(self.0.url()),
            // Go's driver finds the password's end from the right, and knows no escapes. Its own option for TLS would
            // override kine's files.
            Driver::MySQL => {
                let option = if tls.is_some() && self.tls_files().is_empty() { "?tls=true" } else { "" };
                Some(format!("mysql://{user}:{password}@tcp({})/{database}{option}", servers[0]))
            }
        }
    }

    /// `names` are the flags for `ca.crt`, `tls.crt` and `tls.key`.
    fn tls_flags(&self, names: [&str; 3], directory: &str) -> Vec<String> {
        let files = self.tls_files();
        let given =
            names.into_iter().zip(["ca.crt", "tls.crt", "tls.key"]).filter(|(_, file)| files.contains_key(*file));
        given.map(|(flag, file)| format!("--{flag}={directory}/{file}")).collect()
    }
}

/// The servers that the control plane needs one of.
pub fn servers(tenant: &Tenant) -> Vec<HostPort> {
    tenant.link.as_ref().map_or_else(|| vec![etcd::address(&tenant.home)], |link| link.0.servers.clone())
}

pub(super) fn api_server_flags(tenant: &Tenant) -> Vec<String> {
    let prefix = prefix(&tenant.record.storage, tenant.link.as_ref());
    let prefix = (prefix != OWN_PREFIX).then(|| format!("--etcd-prefix={prefix}"));
    let Some(link) = &tenant.link else {
        let own = flags! {
            "etcd-servers" => etcd::address(&tenant.home).https_url(),
            "etcd-cafile" => path("etcd-ca.crt"),
            "etcd-certfile" => path("etcd-client.crt"),
            "etcd-keyfile" => path("etcd-client.key"),
        };
        return own.into_iter().chain(prefix).collect();
    };
    let mut flags = if link.0.driver == Driver::Etcd {
        // Only an admin may compact, so Berth does.
        let own = flags! { "etcd-servers" => link.0.url(), "etcd-compaction-interval" => 0 };
        [own, link.tls_flags(["etcd-cafile", "etcd-certfile", "etcd-keyfile"], DIRECTORY)].concat()
    } else {
        flags! { "etcd-servers" => format!("unix://{}", Kine::BESIDE_THE_API.socket()) }
    };
    flags.extend(prefix);
    flags
}

/// What keeps two kines of one pod apart.
pub(crate) struct Kine {
    pub name: &'static str,
    /// Of the link's Secret.
    pub volume: &'static str,
    pub port: u16,
}

impl Kine {
    pub const BESIDE_THE_API: Self = Self { name: KINE, volume: VOLUME, port: KINE_METRICS_PORT };

    pub fn socket(&self) -> String {
        format!("{SOCKET_DIRECTORY}/{}.sock", self.name)
    }

    pub fn directory(&self) -> String {
        format!("/etc/berth-{}", self.volume)
    }
}

pub(super) fn api_server_mount(tenant: &Tenant) -> Option<Value> {
    tenant.link.as_ref().filter(|link| link.0.driver == Driver::Etcd).map(|_| pod::read_only_mount(VOLUME, DIRECTORY))
}

pub(crate) fn volume(tenant: &Tenant, name: &str) -> Option<Value> {
    let secret = json!({ "secretName": Link::key(&tenant.home, &tenant.record.storage).name, "defaultMode": 0o440 });
    tenant.link.as_ref().map(|_| json!({ "name": name, "secret": secret }))
}

pub(super) fn link_digest(tenant: &Tenant) -> Option<String> {
    // The identity salts it, since the password in it may be a weak one.
    tenant.link.as_ref().map(|link| digest(&json!([tenant.record.storage.identity, link.files()]).to_string(), 16))
}

/// `sockets` mounts [`SOCKET_DIRECTORY`].
pub(crate) fn kine(tenant: &Tenant, kine: &Kine, sockets: &Value) -> Option<Value> {
    let (link, settings) = (tenant.link.as_ref().filter(|it| it.0.driver != Driver::Etcd)?, &tenant.spec.storage.kine);
    let flags = flags! {
        // kine checks nobody's credentials, so it must not be on the network.
        "listen-address" => format!("unix://{}", kine.socket()),
        "metrics-bind-address" => format!(":{}", kine.port),
        "log-format" => "json",
        // Many tenants share the server's connections.
        "datastore-max-open-connections" => 10,
        "datastore-max-idle-connections" => 5,
    };
    let flags = [flags, link.tls_flags(["ca-file", "cert-file", "key-file"], &kine.directory())].concat();
    let dsn = json!({ "secretKeyRef": { "name": Link::key(&tenant.home, &tenant.record.storage).name, "key": DSN } });
    let container = json!({
        "name": kine.name,
        "image": tenant.images.kine(),
        "command": [KINE_PROGRAM],
        "args": with_extra(flags, &settings.extra_args),
        "env": [{ "name": "KINE_ENDPOINT", "valueFrom": dsn }],
        "restartPolicy": "Always",
        "resources": pod::requests("20m", "32Mi"),
        "securityContext": pod::confined(&[]),
        "volumeMounts": [pod::read_only_mount(kine.volume, &kine.directory()), sockets],
        // It serves metrics once it has its tables and its socket.
        "startupProbe": probe(json!({ "tcpSocket": { "port": kine.port } }), 1, 600),
    });
    Some(pod::container(container, &settings.container, &tenant.images))
}

/// Runs between kine, which makes the table, and the API server. Only a pod can reach a tenant's own database.
pub(super) fn table_mender(tenant: &Tenant, berth: &str, sockets: &Value) -> Option<Value> {
    tenant.link.as_ref().filter(|link| link.0.driver == Driver::MySQL)?;
    let job_spec = JobSpec::Prepare(crate::backup_job::location(tenant, &Kine::BESIDE_THE_API));
    let own = json!({ "name": "kine-table", "volumeMounts": [pod::read_only_mount(VOLUME, DIRECTORY), sockets] });
    let container = merged(pod::berth_role(crate::backup_job::BACKUP_JOB, berth, &job_spec), own);
    Some(launcher::like_the_sidecar(tenant, container))
}

/// Whether a control-plane pod has got past its wait for the database. Only the pods can tell, for a tenant's own.
pub fn reached(link: &Link, control_plane: &Evidence) -> Verdict {
    let waiter = if link.0.driver == Driver::Etcd { "sidecar" } else { KINE };
    if control_plane.pods.iter().filter_map(|pod| pod.container_status(waiter)).any(|it| it.ready) {
        return Ok(());
    }
    let waiting = || format!("the control plane is starting, and waits for its database at {}", link.0.servers[0]);
    Err(control_plane.fault().unwrap_or_else(|| Cause::new(Reason::Starting, waiting())))
}

/// Then its values may be bound to their keys, which must keep their prefix.
pub fn has_own_encryption(spec: &berth_api::tenant::TenantClusterSpec) -> bool {
    crate::render::flags::values(&spec.control_plane.api_server.extra_args, "encryption-provider-config").count() > 0
}
