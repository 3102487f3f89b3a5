//! `berth scale`.

use anyhow::{Result, bail};
use berth_api::condition::{READY, UP_TO_DATE};
use berth_api::{TenantCluster, WorkerPool};
use berth_client::{create, require_unmanaged};
use berth_plan::cluster_api;
use berth_plan::objects::{Key, kind};
use kube::ResourceExt;
use serde_json::json;

use crate::target::{Global, Target};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("count").required(true).multiple(true))]
pub struct Options {
    name: String,
    /// How many workers the pool has. A tenant with no pool gets one of virtual workers
    #[arg(long, group = "count", value_parser = clap::value_parser!(u16).range(..=1000))]
    workers: Option<u16>,
    /// Which pool, if the tenant has several
    #[arg(long, requires = "workers")]
    pool: Option<String>,
    /// How many control-plane pods the tenant has
    #[arg(long, group = "count", value_parser = clap::value_parser!(u16).range(1..=15))]
    replicas: Option<u16>,
    /// Return once the resources are changed
    #[arg(long)]
    no_wait: bool,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        let tenant = target.awake_tenant(&self.name).await?;
        self.replicas.map_or(Ok(()), |_| require_unmanaged(&tenant))?;
        let pool = match self.workers {
            Some(workers) => Some(self.scale_pool(&target, workers).await?),
            None => None,
        };
        if let Some(replicas) = self.replicas {
            let key = target.key(kind::TENANT_CLUSTER, &self.name);
            target.cluster.patch(&key, &json!({ "spec": { "replicas": replicas } })).await?;
            if !self.no_wait {
                target.wait_until::<TenantCluster>(&key, &[READY, UP_TO_DATE]).await?;
            }
        }
        if let Some(key) = pool.filter(|_| !self.no_wait) {
            target.wait_until::<WorkerPool>(&key, &[READY]).await?;
        }
        Ok(())
    }

    async fn scale_pool(&self, target: &Target, workers: u16) -> Result<Key> {
        let (name, pools) = (&self.name, target.pools_of(&self.name).await?);
        let is_own = |pool: &&WorkerPool| cluster_api::owner(*pool, kind::BERTH_MACHINE).is_none();
        let pools: Vec<_> = pools.iter().filter(is_own).map(ResourceExt::name_any).collect();
        let chosen = match (&self.pool, &pools[..]) {
            (Some(pool), _) if pools.contains(pool) => pool,
            (Some(pool), _) => bail!("tenant {name} has no pool {pool}; `berth describe {name}` lists its pools"),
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
