//! The StatefulSet of virtual workers.

use std::collections::BTreeMap;

use berth_api::names::POOL_LABEL;
use berth_api::roles::{WORKER_STATE_DIRECTORY, WorkerConfig, port};
use berth_api::version::Version;
use berth_api::workers::VirtualWorkers;
use k8s_openapi::api::core::v1::LimitRange;
use serde_json::{Value, json};

use super::containerd::Pulling;
use super::resources::{self, Resources};
use super::runtime_class::NEEDS_USER_NAMESPACE_ANNOTATION;
use super::{Pool, WORKER, claims, confinement};
use crate::objects::{Inventory, Key, Object, kind, merged};
use crate::render::flags::with_extra;
use crate::render::images::node_image;
use crate::render::pod::{self, http, probe};
use crate::tenant::Tenant;
use crate::tenant::address::Address;

const BOOTSTRAP_DIRECTORY: &str = "/etc/berth";

pub struct Workers<'a> {
    pub pool: &'a Pool<'a>,
    pub tenant: &'a Tenant<'a>,
    pub address: &'a Address,
    /// What every API server has reached. No kubelet may be newer.
    pub version: Version,
    /// That of the tenant's status.
    pub agent_image: Option<&'a str>,
    /// The cluster address of the Service that nodes come in by, if that has their ports.
    pub service_ip: Option<&'a str>,
    /// Those of the pool's namespace.
    pub limit_ranges: &'a [LimitRange],
}

impl Workers<'_> {
    pub fn object(&self, replicas: i32, inventory: &Inventory) -> Object {
        let (pool, key) = (self.pool, self.pool.workers_key());
        pod::keeping_berth_image(&self.tenant.settings.image, inventory.0.get(&key), |berth| {
            let spec = json!({
                "replicas": replicas,
                "podManagementPolicy": "Parallel",
                // Berth replaces each pod itself, once its Node is drained.
                "updateStrategy": { "type": "OnDelete" },
                "selector": { "matchLabels": pool.labels() },
                "template": self.template(berth),
                "volumeClaimTemplates": claims::templates(pool, inventory.0.get(&key)),
            });
            Object::new(kind::STATEFUL_SET, &pool.namespace, &key.name, json!({ "spec": spec }))
        })
    }

    /// So that a drain of management nodes, or their autoscaler, takes one worker at a time.
    pub fn budget(&self, replicas: i32) -> Option<Object> {
        let selector = json!({ "matchLabels": self.pool.labels() });
        let spec = json!({ "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": selector });
        let key = Key { kind: kind::DISRUPTION_BUDGET, ..self.pool.workers_key() };
        (replicas > 1).then(|| Object::verbatim(key, json!({ "spec": spec })))
    }

    /// What the workers of many pools depend on.
    pub fn surroundings(&self) -> Value {
        json!([self.service_ip, resources::default_limits(self.limit_ranges)])
    }

    fn config(&self, berth: &str, pause_image: String, pulling: Pulling, resources: &Resources) -> WorkerConfig {
        let settings = &self.pool.resource.spec.r#virtual;
        WorkerConfig {
            server: self.address.nodes.https_url(),
            ca: format!("{BOOTSTRAP_DIRECTORY}/ca.crt").into(),
            token: format!("{BOOTSTRAP_DIRECTORY}/token").into(),
            volume_identity: (settings.volumes.enabled.0).then(|| {
                super::volume_servers::IDENTITY_FILES.map(|file| format!("{BOOTSTRAP_DIRECTORY}/{file}").into())
            }),
            cluster_dns: vec![self.tenant.dns_service_ip()],
            cluster_domain: self.tenant.record.domain.clone(),
            pause_image,
            agent_image: self.agent_image.unwrap_or(berth).to_owned(),
            node_labels: BTreeMap::from([(POOL_LABEL.to_owned(), self.pool.name.short())]),
            kubelet_flags: with_extra(Vec::new(), &settings.kubelet.extra_args),
            registries: pulling.registries,
            logins: pulling.logins,
            proxy: pulling.proxy,
            collects_images: settings.image_claim.is_some(),
            disk_mebibytes: resources.disk_mebibytes,
            max_processes: resources.max_processes,
        }
    }

    fn template(&self, berth: &str) -> Value {
        let Self { pool, tenant, address, .. } = self;
        let settings = &pool.resource.spec.r#virtual;
        let (images, pulling) = (tenant.images.overridden_by(&settings.images), Pulling::of(&settings.containerd));
        // Kata shares an emptyDir from outside its virtual machine, and sockets and mounts do not work on that.
        let is_kata = confinement::is_kata(settings.runtime_class_name.as_deref());
        let state = (!is_kata)
            .then(|| (json!({ "name": "state", "emptyDir": {} }), pod::mount("state", WORKER_STATE_DIRECTORY)));
        let bootstrap = (
            json!({ "name": "bootstrap", "secret": { "secretName": pool.secret_key().name, "defaultMode": 0o400 } }),
            pod::read_only_mount("bootstrap", BOOTSTRAP_DIRECTORY),
        );
        let (volumes, mut mounts): (Vec<_>, Vec<_>) =
            [Some(bootstrap), state, pulling.volume()].into_iter().flatten().unzip();
        mounts.extend(claims::mounts(pool).chain(pod::secret_mounts(&settings.pod)));

        let powers = settings.security_context.as_ref();
        let powers = powers.map_or_else(|| confinement::default_security_context(settings), |context| json!(context));
        let own = json!({
            "securityContext": merged(json!({ "runAsUser": 0 }), powers),
            "volumeMounts": mounts,
            // Load balancers need a moment to stop sending it traffic.
            "lifecycle": { "preStop": { "sleep": { "seconds": 5 } } },
            "readinessProbe": probe(http(port::HEALTH, "/readyz"), 2, 3),
        });
        let resources = Resources::of(settings, self.limit_ranges);
        let config = self.config(berth, images.pause(self.version), pulling, &resources);
        let container = merged(pod::berth_role(WORKER, &node_image(berth, self.version), &config), own);
        let mut container = pod::container(container, &settings.container, &images);
        container["resources"] = resources.container;
        // Straight to the Service, since its names may be in no DNS, or lead to a private address that is closed.
        let mut names = vec![address.nodes.host(), address.tunnel.host()];
        names.dedup();
        let aliases = self.service_ip.filter(|_| address.nodes.ip().is_none());
        let spec = json!({
            "nodeSelector": architecture(settings),
            "hostAliases": [aliases.map(|ip| json!({ "ip": ip, "hostnames": names }))],
            "runtimeClassName": settings.runtime_class_name,
            "hostUsers": settings.host_users,
            "resources": resources.pod,
            "topologySpreadConstraints": pod::spread(&pool.labels()),
            "containers": [container],
            "volumes": volumes,
        });
        let mut metadata = pool.set().with_common(&tenant.spec.common_metadata).metadata();
        if settings.host_users == Some(false) {
            metadata["annotations"][NEEDS_USER_NAMESPACE_ANNOTATION] = json!("true");
        }
        pod::template(merged(metadata, json!({ "labels": pool.labels() })), spec, &settings.pod, &images)
    }
}

/// Every push of Berth's image of workers has amd64, and only some have arm64.
fn architecture(settings: &VirtualWorkers) -> Value {
    const LABEL: &str = "kubernetes.io/arch";
    let is_chosen = settings.container.image.is_some() || settings.pod.node_selector.contains_key(LABEL);
    if is_chosen { json!({}) } else { json!({ LABEL: "amd64" }) }
}
