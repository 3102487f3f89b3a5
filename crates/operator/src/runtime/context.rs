//! What a controller observes with. What it has dialled is kept for the plan's actions.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use berth_api::settings::Settings;
use berth_api::{Reason, TenantCluster, TenantPolicy};
use berth_kube::{Cluster, Reader, Result};
use berth_plan::objects::{Filter, Inventory, Key, Kind, Selection, Set, Typed, kind};
use berth_plan::policy;
use berth_plan::reconcile::Pass;
use berth_plan::tenant::address::{self, Address};
use berth_plan::tenant::authorities::{self, Signer};
use berth_plan::tenant::{ApiAccess, Home, services};
use berth_plan::verdict::Cause;
use berth_store::etcd::Client;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Event, Namespace, Secret, Service};

use crate::Operator;
use crate::connections::Connection;

pub type Lock = tokio::sync::Mutex<()>;

/// Lasts for one pass of a reconcile.
pub struct Context<'a> {
    pub operator: &'a Operator,
    pub settings: &'a Settings,
    pub read: Reader<'a>,
    pub pass: &'a Pass,
    pub tenant: OnceLock<Arc<Connection>>,
    /// The members of the tenant's etcd that have answered.
    pub etcd: OnceLock<BTreeMap<u8, Arc<Client>>>,
    guard: Mutex<Option<tokio::sync::MutexGuard<'static, ()>>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(operator: &'a Operator, read: Reader<'a>, pass: &'a Pass) -> Self {
        let (tenant, etcd, guard) = Default::default();
        Self { operator, settings: &operator.settings, read, pass, tenant, etcd, guard }
    }

    /// `None` until the tenant has its CA and an address, and while it sleeps.
    pub async fn connect(&self, tenant: &TenantCluster) -> Result<Option<(ApiAccess, &Cluster)>> {
        let found = if tenant.is_asleep() { None } else { self.access(tenant).await? };
        let Some((access, service)) = found else { return Ok(None) };
        let host = service.spec.and_then(|spec| spec.cluster_ip).unwrap_or_default();
        let connection = self.operator.connections.open(&tenant.key(), &access.signer, &host)?;
        Ok(Some((access, &self.tenant.get_or_init(|| connection).cluster)))
    }

    /// Without dialling, so also while it sleeps. With the Service of its API.
    pub async fn access(&self, tenant: &TenantCluster) -> Result<Option<(ApiAccess, Service)>> {
        if tenant.status.as_ref().is_none_or(|status| status.endpoint.is_none()) {
            return Ok(None);
        }
        let (home, read) = (Home::of(tenant), self.read.cached());
        let (Some(secret), Some(address), Some(service)) = (
            read.find::<Secret>(&authorities::cluster_key(&home)).await?,
            read.find::<ConfigMap>(&address::key(&home)).await?,
            read.find::<Service>(&services::api_key(&home)).await?,
        ) else {
            return Ok(None);
        };
        let (Ok(signer), Some(address)) = (Signer::read(&secret, Timestamp::now()), Address::read(&address)) else {
            return Ok(None);
        };
        Ok(Some((ApiAccess { address, signer }, service)))
    }

    /// The same, for a tenant whose API is thought to run.
    pub async fn api_of(&self, tenant: &TenantCluster) -> Result<&Cluster> {
        Ok(self.connect(tenant).await?.ok_or_else(|| Cause::new(Reason::Starting, "it is starting"))?.1)
    }

    pub async fn tenant_of(&self, resource: &(impl Typed + Sync), name: &str) -> Result<Option<TenantCluster>> {
        self.read.find(&resource.key_beside(kind::TENANT_CLUSTER, name)).await
    }

    /// A namespace, and the policy that holds in it.
    pub async fn policy(&self, namespace: &str) -> Result<(Namespace, Option<TenantPolicy>)> {
        let key = Key::new(kind::NAMESPACE, "", namespace);
        let (namespace, policies) = tokio::try_join!(self.read.find(&key), self.read.all(None, Filter::All))?;
        let namespace = namespace.unwrap_or_default();
        let policy = policy::holding(&policies, &namespace, self.settings).cloned();
        Ok((namespace, policy))
    }

    /// Whether the management cluster has a kind that not every cluster has. If not, its coming causes a reconcile.
    pub fn has_kind(&self, kind: &Kind) -> bool {
        if !self.read.cache.keeps(kind) {
            self.read.follow(&Selection::all(kind.clone()));
        }
        self.read.cache.keeps(kind)
    }

    /// The members of a set, of those of its kinds that the management cluster has.
    pub async fn inventory(&self, set: &Set) -> Result<Inventory> {
        let kinds: Vec<_> = set.kinds.iter().filter(|kind| self.has_kind(kind)).cloned().collect();
        self.read.inventory_of(set, &kinds).await
    }

    /// The resources of a kind whose spec names the tenant.
    pub async fn naming<K: Typed>(&self, namespace: &str, tenant: &str) -> Result<Vec<K>> {
        self.read.all(Some(namespace), Filter::Tenant(tenant.into())).await
    }

    /// The warning Events about the objects with these uids.
    pub async fn warnings(&self, namespace: &str, uids: Vec<String>) -> Result<Vec<Event>> {
        let mut warnings = Vec::new();
        for uid in uids {
            warnings.extend(self.read.cached().all(Some(namespace), Filter::About(uid)).await?);
        }
        Ok(warnings)
    }

    /// For counting what the plan may add to. It is held until the pass ends, or first writes to a tenant.
    pub async fn hold(&self, lock: &'static Lock) {
        let guard = lock.lock().await;
        *self.guard.lock().unwrap_or_else(PoisonError::into_inner) = Some(guard);
    }

    pub(super) fn release(&self) {
        self.guard.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}
