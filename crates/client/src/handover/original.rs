//! A tenant that is to leave, as its management cluster has it.

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::backup_job::Manifest;
use berth_api::settings::Settings;
use berth_api::{TenantCluster, WorkerPool};
use berth_kube::Query;
use berth_plan::objects::{Inventory, Typed, kind};
use berth_plan::render::flags;
use berth_plan::render::ids::PodIds;
use berth_plan::tenant::storage::{self, Link};
use berth_plan::tenant::{Home, Tenant, authorities};
use serde_json::Value;

use crate::{Target, port_forward};

pub struct Original {
    pub resource: TenantCluster,
    pub settings: Settings,
    pub inventory: Inventory,
    pub pools: Vec<WorkerPool>,
    stored: (Value, Vec<Value>),
}

impl Original {
    pub async fn read(target: &Target, name: &str) -> Result<Self> {
        let (resource, cluster) = (target.tenant(name).await?, &target.cluster);
        let (key, set, of_pools) = (resource.key(), Home::of(&resource).set, kind::WORKER_POOL);
        let (stored, mut pools, inventory) = tokio::try_join!(
            cluster.get(&key),
            cluster.list(&of_pools, Query::within(&target.namespace)),
            cluster.inventory(&set),
        )?;
        pools.retain(|pool| pool["spec"]["cluster"] == name);
        Ok(Self {
            settings: target.settings().await?.context("Berth's settings are gone: run `berth install`")?,
            pools: pools.iter().filter_map(WorkerPool::from_json).collect(),
            stored: (stored.unwrap_or_default(), pools),
            resource,
            inventory,
        })
    }

    pub fn tenant(&self) -> Result<Tenant<'_>> {
        let record = self.resource.record().filter(|it| it.version.is_some()).context("it has no data yet")?;
        let tenant = Tenant::new(&self.resource, &self.settings, record.clone(), PodIds::default());
        let mut tenant = tenant.map_err(|cause| anyhow!(cause.message))?;
        tenant.link = Link::stored(&tenant.home, &record.storage, &self.inventory);
        Ok(tenant)
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let (tenant, (stored, pools)) = (self.tenant()?, &self.stored);
        let manifest = berth_plan::backup::manifest(&tenant, stored, pools, &self.inventory);
        let prefix = Some(storage::prefix(&tenant.record.storage, tenant.link.as_ref()));
        Ok(Manifest { prefix, ..manifest.map_err(|cause| anyhow!(cause.message))? })
    }

    /// Then its values may be bound to their keys.
    pub fn has_own_encryption(&self) -> bool {
        flags::values(&self.resource.spec.control_plane.api_server.extra_args, "encryption-provider-config").count() > 0
    }

    /// For a tenant that has stopped. What the other side was given must still be so.
    pub async fn require_unchanged(&self, target: &Target) -> Result<()> {
        let now = Self::read(target, self.resource.name()).await?;
        ensure!(now.manifest()? == self.manifest()?, "its spec, its pools or its keys have changed meanwhile");
        Ok(())
    }

    /// What keeps it from leaving, wherever to.
    pub async fn obstacles(&self, target: &Target) -> Result<Vec<String>> {
        let (resource, tenant) = (&self.resource, self.tenant()?);
        let is_upgrading = tenant.record.version != Some(tenant.version.to_string());
        let general = [
            (resource.is_deleted(), "it is being deleted"),
            (resource.spec.paused, "it is paused: set spec.paused to false"),
            (is_upgrading, "it is being upgraded: wait for that"),
            (authorities::is_rotating(&tenant.home, &self.inventory), "a key is being rotated: wait for that"),
            (tenant.record.active_transfer().is_some(), "its data is being moved or restored: wait for that"),
        ];
        let mut obstacles: Vec<_> =
            general.into_iter().filter(|(is_so, _)| *is_so).map(|(_, why)| why.into()).collect();
        for owner in resource.metadata.owner_references.iter().flatten() {
            obstacles.push(format!("it belongs to the {} {}, which would stay behind", owner.kind, owner.name));
        }
        for pool in &self.pools {
            let kind = [(pool.spec.hosts.is_some(), "hosts"), (pool.spec.shared.is_some(), "shared workers")];
            let kind = kind.into_iter().find(|(is_so, _)| *is_so).map(|(_, kind)| kind);
            obstacles.extend(kind.map(|it| format!("pool {} has {it}, which cannot follow: delete it", pool.name())));
        }
        obstacles.extend(
            port_forward::require_right(&target.cluster, &target.namespace).await.err().map(|it| it.to_string()),
        );
        Ok(obstacles)
    }
}
