//! What the control plane's planner is told, and which objects that takes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_api::tenant::{Backend, StorageRecord, TransferStage};
use berth_api::{Backup, DataStore, Reason, Restore, TenantCluster};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret, Service};

use super::super::{Admission, Basics};
use crate::objects::{Inventory, Key, Typed, kind};
use crate::policy::effective;
use crate::pool::volume_servers::VolumeServers;
use crate::tenant::etcd::{member_config, volume};
use crate::tenant::storage::{Link, spec_of};
use crate::tenant::upgrade::Kubelet;
use crate::tenant::{Management, authorities, record};
use crate::{Result, data_store};

pub struct Observed<'a> {
    pub basics: Basics<'a>,
    pub around: Around,
}

/// The objects that are not the tenant's own.
#[derive(Default)]
pub struct Around {
    pub namespace: Namespace,
    /// The namespace's tenants, if its policy limits their number.
    pub neighbours: Vec<TenantCluster>,
    pub management: Arc<Management>,
    pub gateway: Option<Service>,
    /// What the operator's probe has found, at [`crate::probes::network::result_key`].
    pub network_probe: Option<ConfigMap>,
    /// All tenants that hold gateway names of their own choosing, if this one asks for any.
    pub name_holders: Vec<TenantCluster>,
    /// Those of [`Observed::irreplaceable`] that somebody else has made.
    pub foreign: Vec<Key>,
    /// Those of [`Observed::data_stores`] that exist.
    pub data_stores: Vec<DataStore>,
    /// Those of [`Observed::secrets`] that exist.
    pub secrets: BTreeMap<Key, Secret>,
    /// The claims, or the namespace, that hold the volumes of its pools. Only for a tenant that is new or deleted.
    pub volumes: Inventory,
    /// Those that name it.
    pub backups: Vec<Backup>,
    pub restores: Vec<Restore>,
    /// While it is being restored.
    pub volume_servers: VolumeServers,
    /// If [`Observed::needs_kubelets`], and it can be asked.
    pub kubelets: Option<Result<Vec<Kubelet>>>,
    /// The pods and the Nodes of [`Observed::host_paths`] that exist.
    pub erasers: Vec<Pod>,
    pub nodes: BTreeSet<String>,
    /// For a deleted tenant: the resources of [`DEPENDENTS`] that name it, and its load balancers.
    pub dependents: Inventory,
    /// Its load balancers, its routes and its Secret for Argo CD.
    pub published: Inventory,
}

/// They are deleted with their tenant. A Restore is not, since GitOps would make it again, and it would run again.
pub const DEPENDENTS: [crate::objects::Kind; 5] =
    [kind::ACCESS_REQUEST, kind::BACKUP, kind::JOIN_TOKEN, kind::OPERATION, kind::WORKER_POOL];

impl Observed<'_> {
    /// The members that must not be taken for missing when they have only lost their label.
    pub fn irreplaceable(&self) -> Vec<Key> {
        let home = self.basics.home();
        let of_storage = |place: StorageRecord| {
            if place.backend.is_managed_etcd() { member_config::key(&home) } else { Link::key(&home, &place) }
        };
        let fixed = authorities::keys(&home).into_iter().chain([record::key(&home)]);
        fixed.chain(self.places().into_iter().map(of_storage)).collect()
    }

    pub fn data_stores(&self) -> BTreeSet<String> {
        self.named_by(Backend::DataStore)
            .chain(self.basics.resource.spec.storage.data_store.as_deref().map(Into::into))
            .collect()
    }

    /// Those that the spec and its DataStores name.
    pub fn secrets(&self) -> BTreeSet<Key> {
        let Basics { resource, settings, .. } = self.basics;
        let databases = self.named_by(Backend::ConnectionSecret);
        let databases = databases.chain(resource.spec.storage.connection_secret.as_deref().map(Into::into));
        (databases.map(|name| resource.key_beside(kind::SECRET, &name)))
            .chain(authorities::sources(resource).into_iter().map(|(_, key)| key))
            .chain(self.around.data_stores.iter().map(|store| data_store::secret_key(store, settings)))
            .collect()
    }

    /// The pod that erases each directory which is to go, and the name of its node.
    pub fn host_paths(&self) -> Vec<(Key, String)> {
        let resource = self.basics.resource;
        let is_clearing =
            resource.record().and_then(|it| it.transfer.as_ref()).is_some_and(|it| it.stage == TransferStage::Clearing);
        let places = self.places().into_iter().filter(|_| is_clearing || resource.is_deleted());
        let eraser = |place| {
            Some((volume::eraser_key(&self.basics.home(), &place), spec_of(&place).etcd.volume.host_path?.node.0))
        };
        places.filter_map(eraser).collect()
    }

    pub fn needs_kubelets(&self) -> bool {
        !self.basics.resource.is_deleted()
            && self.admission().whole.is_err_and(|it| it.reason == Reason::UpgradeWaiting)
    }

    pub(super) fn admission(&self) -> Admission {
        let Self { basics: Basics { resource, settings, policy, inventory, .. }, around } = self;
        let default_version = effective::default_version(settings, policy.as_ref());
        Admission::decide(
            resource,
            default_version,
            policy.as_ref(),
            inventory,
            &around.neighbours,
            around.kubelets.as_ref(),
        )
    }

    /// Wherever the record says that data is, or is on its way to.
    fn places(&self) -> Vec<StorageRecord> {
        let Ok(Some(record)) = record::existing(self.basics.resource, &self.basics.inventory) else {
            return Vec::new();
        };
        record.transfer.into_iter().chain(record.leftovers).map(|it| it.other).chain([record.storage]).collect()
    }

    fn named_by(&self, backend: Backend) -> impl Iterator<Item = String> {
        self.places().into_iter().filter(move |it| it.backend == backend).filter_map(|it| it.place)
    }
}
