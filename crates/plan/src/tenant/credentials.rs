//! Every file that a tenant's pods and its admin are given: one table, and one way to issue from it.

use berth_api::Reason;
use berth_api::access::Role;
use berth_api::address::HostPort;
use berth_api::names::digest;
use berth_api::roles::port;
use berth_api::span::Span;
use berth_api::volume::KUBELET_CLIENT_USER;
use berth_pki::{Certificate, KeyPair, Leaf};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::address::Address;
use super::authorities::{Authorities, Purpose, Signer, bundle, cluster_api_secret};
use super::{Home, Tenant, access, components, etcd};
use crate::objects::{HasFiles, Inventory, Key, Object, Typed, Workload, kind};
use crate::render::kubeconfig::{Kubeconfig, Proof, Trust};
use crate::render::secret::{self, Files};
use crate::verdict::Cause;

/// Where each container finds its own files. Not under `/etc/ssl`, so the image's trust roots stay visible.
pub const DIRECTORY: &str = "/etc/berth";
pub const FRONT_PROXY_USER: &str = "front-proxy-client";
pub const TUNNEL_USER: &str = "berth:tunnel";
/// On a pod template: a digest of its files, so that pods which read them only at their start are replaced.
pub const FILES_ANNOTATION: &str = "berth.dev/files";
/// In each Secret: the request for new leaves that its certificates answer.
const REQUEST: &str = "request";
const KEYS_MARK: &str = "encryption-";
const LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);

/// A container that is given files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    ApiServer,
    ControllerManager,
    Scheduler,
    Tunnel,
    /// Each that the user adds.
    Extra,
    Etcd,
}

use Holder::{ApiServer, ControllerManager, Etcd, Extra, Scheduler, Tunnel};

pub fn path(file: &str) -> String {
    format!("{DIRECTORY}/{file}")
}

pub fn kubeconfig_key(home: &Home) -> Key {
    home.key(kind::SECRET, home.name.data("kubeconfig"))
}

/// Names that only the API server and the tunnel may have a certificate for.
pub fn reserved_names(tenant: &Tenant, address: &Address) -> Vec<String> {
    [api_names(tenant, address), tunnel_names(tenant, address)].concat()
}

fn api_names(tenant: &Tenant, address: &Address) -> Vec<String> {
    let (service, namespace) = (tenant.home.name.workload("api"), &tenant.home.namespace);
    let fixed = ["localhost", "127.0.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc"];
    let mut names = Vec::from(fixed.map(str::to_owned));
    names.extend([format!("kubernetes.default.svc.{}", tenant.record.domain), format!("{service}.{namespace}.svc")]);
    names.extend([tenant.api_service_ip(), tenant.local_api_ip()].map(|ip| ip.to_string()));
    names.extend(address.api_names());
    names.extend(tenant.spec.endpoint.extra_names.iter().map(|name| name.0.clone()));
    names
}

fn tunnel_names(tenant: &Tenant, address: &Address) -> Vec<String> {
    vec![tenant.gateway_names.tunnel(), address.tunnel.host()]
}

/// The certificates, each with the name of its files, its CA and who gets it.
fn leaves<'a>(
    tenant: &Tenant,
    address: &Address,
    authorities: &'a Authorities,
) -> Vec<(&'static str, &'a Signer, Leaf, &'static [Holder])> {
    let Authorities { cluster, front_proxy, etcd, .. } = authorities;
    let client = |user| Leaf::client(user, None);
    let loopback = ["localhost".to_owned(), "127.0.0.1".to_owned()];
    let mut leaves: Vec<(_, _, _, &[Holder])> = vec![
        ("apiserver", cluster, Leaf::server("kube-apiserver", api_names(tenant, address)), &[ApiServer]),
        ("kubelet-client", cluster, client(KUBELET_CLIENT_USER), &[ApiServer]),
        ("front-proxy-client", front_proxy, client(FRONT_PROXY_USER), &[ApiServer]),
        ("etcd-client", etcd, client("kube-apiserver-etcd-client"), &[ApiServer]),
        ("controller-manager", cluster, client("system:kube-controller-manager"), &[ControllerManager]),
        ("scheduler", cluster, client("system:kube-scheduler"), &[Scheduler]),
        // Without it, each spends part of its start on making an RSA key.
        ("loopback", cluster, Leaf::server("localhost", loopback), &[ControllerManager, Scheduler]),
        ("tunnel", cluster, Leaf::server("berth-tunnel", tunnel_names(tenant, address)), &[Tunnel]),
        ("tunnel-client", cluster, client(TUNNEL_USER), &[Tunnel]),
        ("member", etcd, Leaf::server(etcd::MEMBER_USER, etcd::names(&tenant.home)).also_client(), &[Etcd]),
    ];
    if tenant.spec.monitoring.enabled {
        leaves.push(("monitor", cluster, Leaf::client("berth:monitor", Some("system:monitoring")), &[Tunnel]));
    }
    if !tenant.spec.control_plane.extra_containers.is_empty() {
        leaves.push(("extra", cluster, client("berth:extra"), &[Extra]));
    }
    leaves
}

/// The other files.
fn others(tenant: &Tenant, authorities: &Authorities) -> Vec<(&'static str, String, &'static [Holder])> {
    let Authorities { cluster, front_proxy, etcd, .. } = authorities;
    let service_accounts = authorities.ring(Purpose::ServiceAccounts);
    let mut files: Vec<(_, _, &[Holder])> = vec![
        ("ca.crt", cluster.bundle.clone(), &[ApiServer, ControllerManager, Scheduler, Tunnel, Extra]),
        ("front-proxy-ca.crt", front_proxy.bundle.clone(), &[ApiServer, ControllerManager, Scheduler]),
        ("etcd-ca.crt", etcd.bundle.clone(), &[ApiServer, Etcd]),
        ("signer.crt", cluster.authority.pair().public.clone(), &[ControllerManager]),
        ("signer.key", cluster.authority.pair().private.clone(), &[ControllerManager]),
        ("sa.pub", bundle(service_accounts), &[ApiServer]),
        ("sa.key", service_accounts.current.private.clone(), &[ApiServer, ControllerManager]),
        ("encryption.yaml", components::encryption(authorities.ring(Purpose::Encryption)), &[ApiServer]),
        ("etcd-signer.crt", etcd.authority.pair().public.clone(), &[Etcd]),
        ("controller-manager.conf", local_kubeconfig("controller-manager"), &[ControllerManager]),
        ("scheduler.conf", local_kubeconfig("scheduler"), &[Scheduler]),
        ("tunnel-client.conf", local_kubeconfig("tunnel-client"), &[Tunnel]),
    ];
    if !tenant.spec.control_plane.extra_containers.is_empty() {
        files.push(("extra.conf", local_kubeconfig("extra"), &[Extra]));
    }
    files.extend(access::files(&tenant.spec.control_plane).map(|(name, file)| (name, file, &[ApiServer][..])));
    files.extend(components::egress_selector(tenant).map(|file| ("egress.yaml", file, &[ApiServer][..])));
    files
}

fn local_kubeconfig(user: &str) -> String {
    Kubeconfig {
        name: "local",
        user,
        server: HostPort::from_ip([127, 0, 0, 1].into(), port::API).https_url(),
        server_name: None,
        trust: Trust::File(&path("ca.crt")),
        proof: Proof::CertificateFiles { certificate: path(&format!("{user}.crt")), key: path(&format!("{user}.key")) },
    }
    .to_yaml()
}

pub struct Credentials {
    files: Vec<(String, String, &'static [Holder])>,
    /// Kept, so that pods of an earlier template can still start.
    earlier_marks: Files,
    admin: Object,
    /// When the first certificate is due for renewal.
    pub renew_at: Timestamp,
    pub expire_at: Timestamp,
}

impl Credentials {
    /// Keeps each certificate in `inventory` that is still right, and issues the rest, or all for a new request.
    pub fn ensure(
        tenant: &Tenant,
        address: &Address,
        authorities: &Authorities,
        inventory: &Inventory,
        now: Timestamp,
    ) -> Result<Self, Cause> {
        let home = &tenant.home;
        let lifetime = tenant.spec.certificates.lifetime.as_ref().map_or(LIFETIME, Span::duration);
        let request = tenant.leaves_request.clone();
        let (mut renew_at, mut expire_at) = (Timestamp::MAX, Timestamp::MAX);
        let keys = [secret_key(home, ApiServer), secret_key(home, Etcd), kubeconfig_key(home)];
        let secrets: Vec<Secret> = keys.iter().filter_map(|key| inventory.get(key)).collect();
        let find = |key: &Key| secrets.iter().find(|secret| secret.name() == key.name);
        let mut issue = |secret: &Key, name: &str, signer: &Signer, leaf: &Leaf| {
            let stored = find(secret).filter(|it| request.is_none() || it.file(REQUEST) == request);
            let read = |extension| stored?.file(&format!("{name}.{extension}"));
            let existing = read("crt").zip(read("key")).map(|(public, private)| KeyPair { public, private });
            let not_issued = |why| Cause::new(Reason::NotIssued, format!("certificate {name}: {why}"));
            let (mut pair, due) = signer.authority.ensure(leaf, existing, lifetime, now).map_err(not_issued)?;
            let certificate = Certificate::parse(&pair.public).map_err(not_issued)?;
            (renew_at, expire_at) = (renew_at.min(due), expire_at.min(certificate.not_after));
            // Pods that read the old CA at their start go on trusting the API, and agents the tunnel.
            let bridge = authorities.ring(Purpose::Cluster).progress.bridge.as_deref();
            let bridge = bridge.filter(|_| ["apiserver", "tunnel"].contains(&name)).unwrap_or_default();
            pair.public = certificate.to_pem() + bridge;
            Ok::<_, Cause>(pair)
        };

        let mut files = Vec::new();
        for (name, signer, leaf, holders) in leaves(tenant, address, authorities) {
            let pair = issue(&secret_key(home, holders[0]), name, signer, &leaf)?;
            files.extend([
                (format!("{name}.crt"), pair.public, holders),
                (format!("{name}.key"), pair.private, holders),
            ]);
        }
        files.extend(others(tenant, authorities).into_iter().map(|(name, file, to)| (name.to_owned(), file, to)));
        // A pod cannot start without this file, so none encrypts with older keys from a kubelet's cache.
        let keys: Vec<_> = authorities.ring(Purpose::Encryption).trusted().map(|key| &key.public).collect();
        files.push((format!("{KEYS_MARK}{}", digest(&json!(keys).to_string(), 8)), "-".into(), &[ApiServer]));
        let stored = find(&secret_key(home, ApiServer)).and_then(|secret| secret.data.as_ref());
        let earlier = stored.into_iter().flat_map(|data| data.keys()).filter(|name| name.starts_with(KEYS_MARK));
        let earlier_marks = earlier.map(|name| (name.clone(), "-".into())).collect();
        files.extend(request.iter().map(|request| (REQUEST.to_owned(), request.clone(), &[ApiServer, Etcd][..])));

        let admin = Leaf::client("kubernetes-admin", Some(&*Role::Admin.group()));
        let admin = issue(&kubeconfig_key(home), "tls", &authorities.cluster, &admin)?;
        let bundle = &authorities.cluster.bundle;
        let kubeconfig = UserAccess {
            home: home.clone(),
            user: "admin".into(),
            server: address.users.https_url(),
            server_name: address.server_name.clone(),
            bundle: bundle.clone(),
            pair: admin.clone(),
        }
        .to_kubeconfig();
        let data =
            [("value", &kubeconfig), ("tls.crt", &admin.public), ("tls.key", &admin.private), ("ca.crt", bundle)];
        let data = data.into_iter().chain(request.iter().map(|request| (REQUEST, request)));
        Ok(Self {
            files,
            earlier_marks,
            admin: cluster_api_secret(home, "kubeconfig", &secret::data(data)),
            renew_at,
            expire_at,
        })
    }

    pub fn objects(&self, home: &Home) -> [Object; 3] {
        let secret = |holder, more: &Files| {
            let data = secret::data(more.clone().into_iter().chain(self.of_pod(holder)));
            Object::verbatim(secret_key(home, holder), json!({ "type": "Opaque", "data": data }))
        };
        [secret(ApiServer, &self.earlier_marks), secret(Etcd, &Files::new()), self.admin.clone()]
    }

    /// Whether the templates of the tenant's workloads are for these files.
    pub fn are_in_templates(&self, home: &Home, inventory: &Inventory) -> bool {
        [(super::control_plane::key(home), ApiServer), (etcd::key(home), Etcd)].into_iter().all(|(key, holder)| {
            let files = |workload: Workload| workload.template.metadata?.annotations?.remove(FILES_ANNOTATION);
            inventory.workload(&key).is_none_or(|workload| files(workload) == Some(self.digest(holder)))
        })
    }

    /// A volume with the files of `holder` and no others.
    pub(super) fn volume(&self, home: &Home, name: &str, holder: Holder) -> Value {
        let own = self.files.iter().filter(|(file, _, holders)| holders.contains(&holder) && file != REQUEST);
        let items: Vec<_> = own.map(|(file, ..)| json!({ "key": file, "path": file })).collect();
        let secret = json!({ "secretName": secret_key(home, holder).name, "items": items, "defaultMode": 0o440 });
        json!({ "name": name, "secret": secret })
    }

    /// For [`FILES_ANNOTATION`] on the pod of `holder`.
    pub(super) fn digest(&self, holder: Holder) -> String {
        let mut files = self.of_pod(holder);
        // etcd reads its certificate anew for each connection, and a restart would interrupt a lone member.
        files.retain(|name, _| !name.starts_with("member.") && name != REQUEST);
        digest(&json!(files).to_string(), 16)
    }

    fn of_pod(&self, holder: Holder) -> Files {
        let same_pod = |other: &Holder| (*other == Etcd) == (holder == Etcd);
        let files = self.files.iter().filter(|(.., holders)| holders.iter().any(same_pod));
        files.map(|(name, content, _)| (name.clone(), content.clone())).collect()
    }
}

/// Each kind of pod has a Secret of its own.
pub fn secret_key(home: &Home, holder: Holder) -> Key {
    home.key(kind::SECRET, home.name.data(if holder == Etcd { "etcdcerts" } else { "certs" }))
}

/// What a user's kubeconfig is made of.
#[derive(Clone)]
pub struct UserAccess {
    pub home: Home,
    pub user: String,
    pub server: String,
    pub server_name: Option<String>,
    pub bundle: String,
    pub pair: KeyPair,
}

impl UserAccess {
    pub fn to_kubeconfig(&self) -> String {
        self.kubeconfig_with(Proof::Certificate(&self.pair))
    }

    /// The names in it hold the namespace, so that the kubeconfigs of any two tenants can be merged.
    pub fn kubeconfig_with(&self, proof: Proof) -> String {
        let name = format!("{}/{}", self.home.namespace, self.home.name.as_str());
        Kubeconfig {
            user: &format!("{}@{name}", self.user),
            name: &name,
            server: self.server.clone(),
            server_name: self.server_name.as_deref(),
            trust: Trust::Bundle(&self.bundle),
            proof,
        }
        .to_yaml()
    }
}
