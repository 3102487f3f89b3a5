//! The StatefulSet of virtual workers.

use std::collections::BTreeMap;

use berth_api::names::POOL_LABEL;
use berth_api::roles::{WORKER_STATE_DIRECTORY, WorkerConfig, port};
use berth_api::version::Version;
use serde_json::{Value, json};

use super::{Pool, WORKER};
use crate::objects::{Inventory, Object, kind, merged};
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
    /// The cluster address of the gateway's Service.
    pub gateway_ip: Option<&'a str>,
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
            });
            Object::new(kind::STATEFUL_SET, &pool.namespace, &key.name, json!({ "spec": spec }))
        })
    }

    fn config(&self) -> WorkerConfig {
        WorkerConfig {
            server: self.address.nodes.https_url(),
            ca: format!("{BOOTSTRAP_DIRECTORY}/ca.crt").into(),
            token: format!("{BOOTSTRAP_DIRECTORY}/token").into(),
            cluster_dns: vec![self.tenant.dns_service_ip()],
            cluster_domain: self.tenant.record.domain.clone(),
            pause_image: self.tenant.images.pause(),
            node_labels: BTreeMap::from([(POOL_LABEL.to_owned(), self.pool.name.short())]),
        }
    }

    fn template(&self, berth: &str) -> Value {
        let Self { pool, tenant, address, .. } = self;
        let settings = &pool.resource.spec.r#virtual;
        let mut mounts =
            vec![pod::read_only_mount("bootstrap", BOOTSTRAP_DIRECTORY), pod::mount("state", WORKER_STATE_DIRECTORY)];
        mounts.extend(pod::secret_mounts(&settings.pod));
        let powers = settings.security_context.as_ref().map_or(json!({ "privileged": true }), |context| json!(context));
        let own = json!({
            "resources": pod::requests("100m", "256Mi"),
            "securityContext": merged(json!({ "runAsUser": 0 }), powers),
            "volumeMounts": mounts,
            "readinessProbe": probe(http(port::HEALTH, "/readyz"), 2, 3),
        });
        let container = merged(pod::berth_role(WORKER, &node_image(berth, self.version), &self.config()), own);
        // Straight to the gateway's Service, with or without DNS for its names.
        let aliases = self.gateway_ip.filter(|_| address.route.is_some());
        let spec = json!({
            "hostAliases": [aliases.map(|ip| json!({ "ip": ip, "hostnames": [address.nodes.host(), address.tunnel.host()] }))],
            "runtimeClassName": settings.runtime_class_name,
            "hostUsers": settings.host_users,
            "topologySpreadConstraints": pod::spread(&pool.labels()),
            "containers": [pod::container(container, &settings.container, &tenant.images)],
            "volumes": [
                { "name": "bootstrap", "secret": { "secretName": pool.secret_key().name, "defaultMode": 0o400 } },
                { "name": "state", "emptyDir": {} },
            ],
        });
        let metadata = pool.set().with_common(&tenant.spec.common_metadata).metadata();
        pod::template(merged(metadata, json!({ "labels": pool.labels() })), spec, &settings.pod, &tenant.images)
    }
}
