//! Creates tenants and other resources.

use anyhow::{Result, anyhow, bail};
use berth_api::condition::{READY, TUNNEL_READY};
use berth_api::tenant::Exposure;
use berth_api::version::Version;
use berth_api::{TenantCluster, WorkerPool, without_empty_fields};
use berth_kube::Query;
use berth_plan::objects::{Key, Object, drift, is_terminating, kind};
use berth_plan::policy::effective::{self, Existing};
use berth_plan::{policy, probes};
use serde_json::json;

use crate::Target;

/// The usual choices for a new tenant. What is unset is left to Berth's defaults.
#[derive(Clone, Default)]
pub struct TenantRequest {
    pub name: String,
    pub version: Option<Version>,
    /// In a pool of the same name.
    pub workers: u16,
    /// Whether they are shared, and not virtual.
    pub is_shared: bool,
    pub replicas: Option<u16>,
    pub exposure: Option<Exposure>,
    pub data_store: Option<String>,
}

impl TenantRequest {
    /// With only what the user chose, so that they are fit to keep in git.
    pub fn resources(&self, namespace: Option<&str>) -> Vec<Object> {
        let spec = json!({
            "version": self.version.map(|version| version.to_string()),
            "replicas": self.replicas,
            "storage": self.data_store.as_ref().map(|name| json!({ "dataStore": name })),
            "endpoint": self.exposure.map(|exposure| json!({ "type": exposure })),
        });
        let key = |kind| Key { kind, namespace: namespace.map(str::to_owned), name: self.name.clone() };
        let tenant = Object::verbatim(key(kind::TENANT_CLUSTER), without_empty_fields(json!({ "spec": spec })));
        let pool = (self.workers > 0 || self.is_shared)
            .then(|| pool(key(kind::WORKER_POOL), &self.name, self.workers, self.is_shared));
        [tenant].into_iter().chain(pool).collect()
    }

    pub async fn create(&self, target: &Target) -> Result<()> {
        target.require_berth().await?;
        if self.workers > 0 && !self.is_shared {
            require_grant(target, &self.name).await?;
        }
        for object in self.resources(Some(&target.namespace)) {
            resource(target, &object).await?;
        }
        Ok(())
    }

    /// Until a pod can run, if it has workers.
    pub async fn wait(&self, target: &Target) -> Result<()> {
        let key = target.key(kind::TENANT_CLUSTER, &self.name);
        target.wait_until::<TenantCluster>(&key, &[READY]).await?;
        if self.workers > 0 {
            target.wait_until::<WorkerPool>(&target.key(kind::WORKER_POOL, &self.name), &[READY]).await?;
            target
                .wait_for_conditions::<TenantCluster>("the tunnel to the workers", &key, &[READY, TUNNEL_READY])
                .await?;
        }
        Ok(())
    }
}

pub fn pool(key: Key, tenant: &str, workers: u16, is_shared: bool) -> Object {
    let kind = if is_shared { "shared" } else { "virtual" };
    Object::verbatim(key, json!({ "spec": { "cluster": tenant, "replicas": workers, kind: {} } }))
}

/// Fails if a new virtual `pool` would be refused. Whoever may not read what that depends on hears it from the pool.
pub async fn require_grant(target: &Target, pool: &str) -> Result<()> {
    let (namespace, pool) = (target.key(kind::NAMESPACE, &target.namespace), target.key(kind::WORKER_POOL, pool));
    let (Ok(Some(namespace)), Ok(Some(settings)), Ok(policies), Ok(None)) = tokio::join!(
        target.cluster.find(&namespace),
        target.settings(),
        target.cluster.all(Query::default()),
        target.cluster.get(&pool),
    ) else {
        return Ok(());
    };
    let (policy, new) =
        (policy::holding(&policies, &namespace, &settings), serde_json::from_value(json!({ "cluster": "new" }))?);
    let Ok(Some(probed)) = target.cluster.find(&probes::confinement::result_key(&settings)).await else {
        return Ok(());
    };
    let (pool, nodes) = (WorkerPool::new(&pool.name, new), probes::confinement::verdict(&probed));
    let judged = effective::pool(&pool, &Existing::default(), (&settings, policy), Some(&nodes), &namespace, &[]);
    judged.allowed.filter(|_| judged.is_irreplaceable).unwrap_or(Ok(())).map_err(|cause| anyhow!(cause.message))
}

/// What already exists as it was asked for is fine, so that a command which was interrupted can be run again.
pub async fn resource(target: &Target, object: &Object) -> Result<()> {
    let key = &object.key;
    match target.cluster.create(object).await {
        Err(error) if error.has_code(409) => {}
        created => return Ok(created.map(drop)?),
    }
    let found = target.cluster.get(key).await?.unwrap_or_default();
    if is_terminating(&found) {
        bail!("{key} is still being deleted: wait for that, or choose another name");
    }
    if !drift::is_current(&object.body["spec"], &found["spec"]) {
        bail!("{key} exists with other settings: choose another name, or change it");
    }
    target.reporter.note(&format!("{key} exists already."));
    Ok(())
}
