//! The standard conditions of Berth's kinds.

pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

/// The resource does its job. Every kind has it.
pub const READY: &str = "Ready";
/// The tenant's CAs and keys are sound, and its certificates are issued.
pub const CREDENTIALS_READY: &str = "CredentialsReady";
/// No rotation is under way, and the keys that the spec names are in use.
pub const CREDENTIALS_CURRENT: &str = "CredentialsCurrent";
/// The tenant has an address.
pub const ENDPOINT_READY: &str = "EndpointReady";
/// The tenant's datastore runs.
pub const STORAGE_READY: &str = "StorageReady";
/// The tenant's API answered, and its controller manager and scheduler work.
pub const CONTROL_PLANE_READY: &str = "ControlPlaneReady";
/// What nodes need in order to join, and the enabled addons, are in the tenant.
pub const ADDONS_APPLIED: &str = "AddonsApplied";
/// Every document of `addons.manifests` is in the tenant.
pub const MANIFESTS_APPLIED: &str = "ManifestsApplied";
/// Nothing that was dropped from `addons.manifests` waits for a decision on its data.
pub const MANIFESTS_PRUNED: &str = "ManifestsPruned";
/// Helm has installed every chart of `addons.charts` as the spec has it.
pub const CHARTS_APPLIED: &str = "ChartsApplied";
/// Every Ingress and HTTPRoute that is Berth's to serve is published whole.
pub const ROUTES_PUBLISHED: &str = "RoutesPublished";
/// Argo CD's Secret and the ClusterProfile are current, where the tenant has them.
pub const REGISTERED: &str = "Registered";
/// No container of the control plane or of its etcd keeps restarting.
pub const STABLE: &str = "Stable";
/// Every node runs a ready tunnel agent.
pub const TUNNEL_READY: &str = "TunnelReady";
/// Every LoadBalancer Service of the tenant has an address.
pub const LOAD_BALANCERS_READY: &str = "LoadBalancersReady";
/// The tenant's ranges have no address in common with the management cluster's, on which a virtual pool runs.
pub const NETWORK_DISTINCT: &str = "NetworkDistinct";
/// The pods run the current spec.
pub const UP_TO_DATE: &str = "UpToDate";
/// Berth has accepted the tenant's spec and written its objects in the management cluster.
pub const APPLIED: &str = "Applied";
/// The tenant's own etcd has the members and the version that it should have.
pub const ETCD_UP_TO_DATE: &str = "EtcdUpToDate";
/// False while a change to the addons waits for other tenants' rollouts, and otherwise absent.
pub const ADDONS_UP_TO_DATE: &str = "AddonsUpToDate";
/// The joined machines run the control plane's version.
pub const MACHINES_UP_TO_DATE: &str = "MachinesUpToDate";
/// A Restore's backup is whole, and fits its tenant.
pub const CHECKED: &str = "Checked";
/// The tenant has changed to a Restore's data.
pub const LOADED: &str = "Loaded";
/// The policy of the namespace allows the spec.
pub const ALLOWED: &str = "Allowed";
/// The last scheduled backup to the present target has succeeded.
pub const BACKED_UP: &str = "BackedUp";
/// The last drill has restored a scheduled backup.
pub const BACKUP_RESTORABLE: &str = "BackupRestorable";
/// No move or restore has left data that could not be erased.
pub const CLEANED_UP: &str = "CleanedUp";
/// Berth leaves the tenant alone.
pub const PAUSED: &str = "Paused";
/// Upstream still supports the tenant's minor.
pub const SUPPORTED: &str = "Supported";
/// False while a management node of the pool's workers allows too few inotify instances, and otherwise absent.
pub const NODE_LIMITS_SUFFICE: &str = "NodeLimitsSuffice";
/// The management cluster enforces a tenant's NetworkPolicies. A DataStore keeps its tenants apart, as far as its
/// version tells.
pub const ISOLATED: &str = "Isolated";
/// A DataStore's etcd is below its quota.
pub const WRITABLE: &str = "Writable";
/// No tenant holds up the deletion of a DataStore.
pub const REMOVABLE: &str = "Removable";
/// An admin has let a host into the inventory.
pub const APPROVED: &str = "Approved";
/// A host's agent is in touch.
pub const CONNECTED: &str = "Connected";
/// A host passes its checks.
pub const HEALTHY: &str = "Healthy";
/// A host has joined its pool's tenant, or is clean and has no pool.
pub const SETTLED: &str = "Settled";

/// What Cluster API calls a control plane that is ready.
pub const AVAILABLE: &str = "Available";
/// False if a Machine's bootstrap configuration asks for something that Berth's agent does not do, and otherwise absent.
pub const BOOTSTRAP_APPLIED: &str = "BootstrapApplied";
/// `clusterctl move` would keep a tenant's data.
pub const MOVABLE: &str = "Movable";

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

pub fn is_true(conditions: &[Condition], kind: &str) -> bool {
    find(conditions, kind).is_some_and(|condition| condition.status == "True")
}

/// A resource that reports conditions.
pub trait Conditioned: kube::Resource {
    fn conditions(&self) -> &[Condition];

    /// The condition, if it is about the spec as it is now.
    fn current(&self, kind: &str) -> Option<&Condition> {
        find(self.conditions(), kind).filter(|condition| condition.observed_generation == self.meta().generation)
    }

    fn is(&self, kind: &str) -> bool {
        self.current(kind).is_some_and(|condition| condition.status == "True")
    }
}

macro_rules! conditioned {
    ($($kind:ty),+) => {$(
        impl Conditioned for $kind {
            fn conditions(&self) -> &[Condition] {
                self.status.as_ref().map_or(&[], |status| &status.conditions)
            }
        }
    )+};
}

conditioned!(
    crate::TenantCluster,
    crate::WorkerPool,
    crate::JoinToken,
    crate::TenantPolicy,
    crate::DataStore,
    crate::Host,
    crate::Operation,
    crate::Backup,
    crate::Restore,
    crate::TenantPool,
    crate::TenantClaim,
    crate::AccessRequest,
    crate::cluster_api::BerthCluster,
    crate::cluster_api::BerthControlPlane,
    crate::cluster_api::BerthMachine
);
