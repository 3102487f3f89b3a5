//! The namespace of a management cluster that requests are aimed at.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_api::settings::{OPERATOR, SETTINGS_CONFIG_MAP, SETTINGS_KEY, Settings};
use berth_api::{TenantCluster, WorkerPool};
use berth_kube::{Cluster, Query};
use berth_plan::objects::{Key, Kind, kind, text};

use crate::Reporter;

#[derive(Clone)]
pub struct Target {
    pub cluster: Cluster,
    pub namespace: String,
    /// For each wait.
    pub timeout: Duration,
    pub reporter: Arc<dyn Reporter>,
}

impl Target {
    pub fn key(&self, kind: Kind, name: &str) -> Key {
        Key::new(kind, &self.namespace, name)
    }

    pub async fn tenant(&self, name: &str) -> Result<TenantCluster> {
        if let Some(tenant) = self.cluster.get_as(&self.key(kind::TENANT_CLUSTER, name)).await? {
            return Ok(tenant);
        }
        self.require_berth().await?;
        bail!("there is no tenant {name} in namespace {}; `berth list -A` shows all", self.namespace)
    }

    pub async fn pools_of(&self, tenant: &str) -> Result<Vec<WorkerPool>> {
        let mut pools = self.cluster.all::<WorkerPool>(Query::within(&self.namespace)).await?;
        pools.retain(|pool| *pool.spec.cluster == *tenant);
        Ok(pools)
    }

    /// The settings of the Berth that is installed, in whichever namespace.
    pub async fn settings(&self) -> Result<Option<Settings>> {
        let binding = self.cluster.get(&Key::new(kind::CLUSTER_ROLE_BINDING, "", OPERATOR)).await?;
        let Some(binding) = binding else { return Ok(None) };
        let key = Key::new(kind::CONFIG_MAP, text(&binding["subjects"][0]["namespace"]), SETTINGS_CONFIG_MAP);
        let Some(found) = self.cluster.get(&key).await? else { return Ok(None) };
        let stored = serde_json::from_str(text(&found["data"][SETTINGS_KEY])).and_then(Settings::from_stored);
        stored.map(Some).with_context(|| format!("{key} is damaged: delete it"))
    }

    pub async fn has_berth(&self) -> Result<bool> {
        Ok(!self.cluster.kinds(&kind::TENANT_CLUSTER.api_version).await?.is_empty())
    }

    pub async fn require_berth(&self) -> Result<()> {
        anyhow::ensure!(
            self.has_berth().await?,
            "Berth is not installed in this cluster: run `berth install`, or add --sandbox"
        );
        Ok(())
    }
}

/// For a command that changes a tenant's spec or deletes it, which its BerthControlPlane would take back.
pub fn require_unmanaged(tenant: &TenantCluster) -> Result<()> {
    let Some(owner) = berth_plan::cluster_api::owner(tenant, kind::BERTH_CONTROL_PLANE) else { return Ok(()) };
    bail!("Cluster API keeps this tenant, through {owner}: change or delete its Cluster instead")
}
