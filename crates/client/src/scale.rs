//! Changes how many workers or control-plane pods a tenant has.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use berth_api::condition::{READY, UP_TO_DATE};
use berth_api::{TenantCluster, WorkerPool};
use berth_plan::cluster_api;
use berth_plan::objects::{Key, kind};
use kube::ResourceExt;
use serde_json::json;

use crate::{Target, create, require_unmanaged};

pub const WORKERS: RangeInclusive<u16> = 0..=1000;
pub const REPLICAS: RangeInclusive<u16> = 1..=15;

/// What is unset stays as it is.
pub struct Scale {
    pub workers: Option<u16>,
    /// Needed if the tenant has several. One that has none gets a pool of virtual workers.
    pub pool: Option<String>,
    pub replicas: Option<u16>,
}

pub struct Changed {
    tenant: Option<Key>,
    pool: Option<Key>,
}

/// A pool that stands for a Machine of Cluster API is not.
pub fn is_scalable(pool: &WorkerPool) -> bool {
    cluster_api::owner(pool, kind::BERTH_MACHINE).is_none()
}

impl Scale {
    /// It wakes the tenant first.
    pub async fn apply(&self, target: &Target, name: &str) -> Result<Changed> {
        let tenant = target.awake_tenant(name).await?;
        self.replicas.map_or(Ok(()), |_| require_unmanaged(&tenant))?;
        let mut changed = Changed { tenant: None, pool: None };
        if let Some(workers) = self.workers {
            changed.pool = Some(self.scale_pool(target, name, workers).await?);
        }
        if let Some(replicas) = self.replicas {
            let key = changed.tenant.insert(target.key(kind::TENANT_CLUSTER, name));
            target.cluster.patch(key, &json!({ "spec": { "replicas": replicas } })).await?;
        }
        Ok(changed)
    }

    async fn scale_pool(&self, target: &Target, name: &str, workers: u16) -> Result<Key> {
        let pools = target.pools_of(name).await?;
        let pools: Vec<_> = pools.iter().filter(|pool| is_scalable(pool)).map(ResourceExt::name_any).collect();
        let chosen = match (&self.pool, &pools[..]) {
            (Some(pool), _) if pools.contains(pool) => pool,
            (Some(pool), _) => bail!(
                "tenant {name} has no pool {pool}; `berth describe {name} -n {}` lists its pools",
                target.namespace
            ),
            (None, [only]) => only,
            (None, []) => {
                let key = target.key(kind::WORKER_POOL, name);
                create::require_grant(target, name).await?;
                target.cluster.create(&create::pool(key.clone(), name, workers, false)).await?;
                return Ok(key);
            }
            (None, _) => bail!("tenant {name} has several pools: add --pool with one of {}", pools.join(", ")),
        };
        let key = target.key(kind::WORKER_POOL, chosen);
        target.cluster.patch(&key, &json!({ "spec": { "replicas": workers } })).await?;
        Ok(key)
    }
}

impl Changed {
    pub async fn wait(&self, target: &Target) -> Result<()> {
        if let Some(key) = &self.tenant {
            target.wait_until::<TenantCluster>(key, &[READY, UP_TO_DATE]).await?;
        }
        if let Some(key) = &self.pool {
            target.wait_until::<WorkerPool>(key, &[READY]).await?;
        }
        Ok(())
    }
}
