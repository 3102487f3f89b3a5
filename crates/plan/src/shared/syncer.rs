//! The syncer's Deployment, and what it needs beside the tenant's control plane.

use std::net::IpAddr;

use berth_api::Reason;
use berth_api::address::HostPort;
use berth_api::names::digest;
use berth_api::pod::{Container, PodSettings};
use berth_api::roles::port;
use berth_api::shared::{NODE_DOMAIN, SYNCER_ADDRESS, SYNCER_USER, SharedWorkers, SyncerConfig};
use berth_api::volume::SERVER_NAME;
use berth_pki::{KeyPair, Leaf};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Secret, Service};
use serde_json::{Value, json};

use super::namespace::{self, peer};
use crate::objects::{HasFiles, Inventory, Key, Object, kind, merged};
use crate::pool::Pool;
use crate::render::pod::{self, http, probe};
use crate::render::secret;
use crate::tenant::credentials::FILES_ANNOTATION;
use crate::tenant::isolation::tcp;
use crate::tenant::{ApiAccess, CONTROL_PLANE, Management, Tenant};
use crate::verdict::Cause;

const ROLE: &str = "syncer";
const FILES: &str = "/etc/berth";
const LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);
/// The name by which the API server knows the metrics API.
pub const METRICS_SERVICE: &str = "berth-syncer";

/// The name is also that of its Secret, its ServiceAccount and the Service of the API.
pub fn key(pool: &Pool) -> Key {
    Key::new(kind::DEPLOYMENT, &pool.namespace, pool.name.workload(ROLE))
}

pub struct Syncer<'a> {
    pub pool: &'a Pool<'a>,
    pub workers: &'a SharedWorkers,
    pub tenant: &'a Tenant<'a>,
    pub access: &'a ApiAccess,
    pub management: &'a Management,
    /// The cluster address of the Service that nodes come in by, if that has their ports.
    pub service_ip: Option<&'a str>,
    /// The pool's set.
    pub inventory: &'a Inventory,
}

impl Syncer<'_> {
    fn object(&self, kind: crate::objects::Kind, body: Value) -> Object {
        Object::new(kind, &self.pool.namespace, key(self.pool).name, body)
    }

    /// The tenant's `kubernetes.default` gets its address.
    pub fn service(&self) -> Object {
        let ports = json!([{ "name": "https", "port": 443, "targetPort": port::API, "protocol": "TCP" }]);
        self.object(
            kind::SERVICE,
            json!({ "spec": { "selector": self.tenant.home.labels(CONTROL_PLANE), "ports": ports } }),
        )
    }

    /// What the Deployments of many pools depend on.
    pub fn surroundings(&self) -> Value {
        json!([self.service_ip, self.management.service_ranges])
    }

    /// They add to those that the tenant has anyway.
    pub fn network_policies(&self) -> [Object; 2] {
        let (home, name) = (&self.tenant.home, &self.pool.name);
        let pods = peer(&namespace::key(home).name, &json!({}));
        // By port, since many networks match no address of a node. Its tunnel agents check what they dial themselves.
        let mut api_ports = [&[443], &self.management.api_ports[..]].concat();
        api_ports.dedup();
        let of_syncer = json!({
            "podSelector": { "matchLabels": self.pool.labels() },
            "policyTypes": ["Egress"],
            "egress": [{ "to": [pods] }, { "ports": tcp(&api_ports) }],
        });
        let of_api = json!({
            "podSelector": { "matchLabels": home.labels(CONTROL_PLANE) },
            "policyTypes": ["Ingress"],
            "ingress": [{ "from": [pods], "ports": tcp(&[port::API]) }],
        });
        [(name.workload(ROLE), of_syncer), (name.workload("pods"), of_api)]
            .map(|(name, spec)| home.object(kind::NETWORK_POLICY, name, json!({ "spec": spec })))
    }

    /// [`Self::service`] must exist.
    pub fn objects(&self, is_running: bool, now: Timestamp) -> Result<[Object; 3], Cause> {
        let (key, signer) = (key(self.pool), &self.access.signer);
        let api = self.inventory.get::<Service>(&self.service().key).and_then(|it| it.spec?.cluster_ip?.parse().ok());
        let api = api.ok_or_else(|| Cause::new(Reason::Starting, "the Service of the API has no address yet"))?;
        let pair = self.identity(now)?;
        let files = secret::data([("ca.crt", &signer.bundle), ("tls.crt", &pair.public), ("tls.key", &pair.private)]);
        let mark = digest(&json!([signer.bundle, pair.public]).to_string(), 16);
        let deployment = pod::keeping_berth_image(&self.tenant.settings.image, self.inventory.0.get(&key), |berth| {
            let spec = json!({
                "replicas": u8::from(is_running),
                "selector": { "matchLabels": self.pool.labels() },
                "revisionHistoryLimit": 1,
                "strategy": { "type": "Recreate" },
                "template": self.template(&self.config(api, berth), &mark),
            });
            self.object(kind::DEPLOYMENT, json!({ "spec": spec }))
        });
        Ok([
            self.object(kind::SERVICE_ACCOUNT, json!({})),
            self.object(kind::SECRET, json!({ "data": files })),
            deployment,
        ])
    }

    /// It acts for every kubelet and reads every Secret that a pod names, so a narrower role would keep nothing from it.
    fn identity(&self, now: Timestamp) -> Result<KeyPair, Cause> {
        let stored = self.inventory.get::<Secret>(&Key { kind: kind::SECRET, ..key(self.pool) });
        let [certificate, key] = ["tls.crt", "tls.key"].map(|file| stored.as_ref()?.file(file));
        let existing = certificate.zip(key).map(|(public, private)| KeyPair { public, private });
        let metrics = format!("{METRICS_SERVICE}.kube-system.svc");
        let names = [format!("*.{NODE_DOMAIN}"), SYNCER_ADDRESS.into(), SERVER_NAME.into(), metrics];
        let leaf = Leaf::server(SYNCER_USER, names).also_client().in_group("system:masters");
        let issued = self.access.signer.authority.ensure(&leaf, existing, LIFETIME, now);
        Ok(issued.map_err(|why| Cause::new(Reason::NotIssued, format!("the syncer's certificate: {why}")))?.0)
    }

    fn config(&self, api: IpAddr, berth: &str) -> SyncerConfig {
        let (tenant, tunnel) = (self.tenant, &self.access.address.tunnel);
        // Straight to the Service, since its name may be in no DNS, or lead to a private address that is closed.
        let direct = self.service_ip.filter(|_| tunnel.ip().is_none()).and_then(|ip| ip.parse().ok());
        let mut service_ranges = self.management.service_ranges.clone();
        service_ranges.retain(|range| range.addr().is_ipv6() == api.is_ipv6());
        service_ranges.sort();
        SyncerConfig {
            namespace: namespace::key(&tenant.home).name,
            nodes: self.pool.selector(),
            workers: self.workers.clone(),
            api,
            files: FILES.into(),
            keys: super::keys_mark(&self.access.signer),
            names: tenant.gateway_names.clone(),
            tunnel: direct.map_or_else(|| tunnel.clone(), |ip| HostPort::from_ip(ip, tunnel.port())),
            domain: tenant.record.domain.clone(),
            service_ranges,
            image: berth.into(),
            pull_policy: tenant.images.pull_policy,
            pull_secrets: tenant.images.pull_secret_names().into(),
            enforces_policies: tenant.spec.addons.network_policy.enabled.0,
            serves_metrics: tenant.spec.addons.metrics.enabled.0,
        }
    }

    /// It has the labels of a worker, so that node ports, load balancers and backups find it as they do those.
    fn template(&self, config: &SyncerConfig, files: &str) -> Value {
        let (tenant, name) = (self.tenant, key(self.pool).name);
        let own = json!({
            "resources": {
                "requests": { "cpu": "50m", "memory": "32Mi", "ephemeral-storage": "0" },
                "limits": { "memory": "1Gi", "ephemeral-storage": self.workers.whole_capacity()["ephemeral-storage"] },
            },
            "securityContext": pod::confined(&[]),
            "volumeMounts": [pod::read_only_mount("files", FILES), pod::mount("scratch", "/tmp")],
            "readinessProbe": probe(http(port::HEALTH, "/readyz"), 2, 3),
            "livenessProbe": probe(http(port::HEALTH, "/livez"), 20, 3),
        });
        let container = merged(pod::berth_role(ROLE, &config.image, config), own);
        let spec = json!({
            "serviceAccountName": name,
            "automountServiceAccountToken": true,
            "terminationGracePeriodSeconds": 5,
            "securityContext": tenant.ids.security_context(),
            "containers": [pod::container(container, &Container::default(), &tenant.images)],
            "volumes": [
                { "name": "files", "secret": { "secretName": name, "defaultMode": 0o440 } },
                { "name": "scratch", "emptyDir": {} },
            ],
        });
        // It holds keys, so it runs where the control plane does.
        let PodSettings { node_selector, tolerations, priority_class_name, affinity, .. } =
            tenant.spec.control_plane.pod.clone();
        let place = PodSettings { node_selector, tolerations, priority_class_name, affinity, ..PodSettings::default() };
        let metadata = self.pool.set().with_common(&tenant.spec.common_metadata).metadata();
        let own = json!({ "labels": self.pool.labels(), "annotations": { FILES_ANNOTATION: files } });
        pod::template(merged(metadata, own), spec, &place, &tenant.images)
    }
}
