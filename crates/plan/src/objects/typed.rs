//! Objects as the types of k8s-openapi and `berth_api`, in which planners read them.

use berth_api::cluster_api::{BerthCluster, BerthControlPlane, BerthMachine};
use berth_api::{
    AccessRequest, Backup, DataStore, Host, JoinToken, Operation, Restore, TenantClaim, TenantCluster, TenantPolicy,
    TenantPool, WorkerPool,
};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    ConfigMap, ContainerStatus, Event, LimitRange, Namespace, Node, NodeAddress, NodeCondition, NodeSystemInfo,
    PersistentVolume, PersistentVolumeClaim, Pod, PodCondition, ResourceQuota, Secret, Service, ServiceAccount, Taint,
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Key, Kind, kind};

/// An object whose kind is known.
pub trait Typed: Resource<DynamicType = ()> + DeserializeOwned {
    const KIND: Kind;

    fn from_json(found: &Value) -> Option<Self> {
        Self::deserialize(found).ok()
    }

    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    /// Empty for a kind that has none.
    fn namespace_name(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn key(&self) -> Key {
        self.key_beside(Self::KIND, self.name())
    }

    /// Of another object in its namespace.
    fn key_beside(&self, kind: Kind, name: &str) -> Key {
        Key::new(kind, self.namespace_name(), name)
    }

    fn label(&self, name: &str) -> Option<&str> {
        self.meta().labels.as_ref()?.get(name).map(String::as_str)
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.meta().annotations.as_ref()?.get(name).map(String::as_str)
    }

    fn created_at(&self) -> Timestamp {
        self.meta().creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default()
    }

    fn deleted_at(&self) -> Option<Timestamp> {
        self.meta().deletion_timestamp.as_ref().map(|time| time.0)
    }

    fn is_deleted(&self) -> bool {
        self.deleted_at().is_some()
    }
}

macro_rules! typed {
    ($($type:ty => $kind:ident),+ $(,)?) => {
        $(impl Typed for $type {
            const KIND: Kind = kind::$kind;
        })+
    };
}

typed! {
    AccessRequest => ACCESS_REQUEST,
    Backup => BACKUP,
    BerthCluster => BERTH_CLUSTER,
    BerthControlPlane => BERTH_CONTROL_PLANE,
    BerthMachine => BERTH_MACHINE,
    CertificateSigningRequest => SIGNING_REQUEST,
    ConfigMap => CONFIG_MAP,
    DaemonSet => DAEMON_SET,
    DataStore => DATA_STORE,
    Deployment => DEPLOYMENT,
    EndpointSlice => ENDPOINT_SLICE,
    Event => EVENT,
    Host => HOST,
    JoinToken => JOIN_TOKEN,
    Lease => LEASE,
    LimitRange => LIMIT_RANGE,
    Namespace => NAMESPACE,
    Node => NODE,
    Operation => OPERATION,
    PersistentVolume => VOLUME,
    PersistentVolumeClaim => CLAIM,
    Pod => POD,
    ResourceQuota => RESOURCE_QUOTA,
    Restore => RESTORE,
    Secret => SECRET,
    Service => SERVICE,
    ServiceAccount => SERVICE_ACCOUNT,
    ServiceCIDR => SERVICE_CIDR,
    StatefulSet => STATEFUL_SET,
    StorageClass => STORAGE_CLASS,
    TenantClaim => TENANT_CLAIM,
    TenantCluster => TENANT_CLUSTER,
    TenantPolicy => TENANT_POLICY,
    TenantPool => TENANT_POOL,
    WorkerPool => WORKER_POOL,
}

/// The items of a list that may be missing.
pub fn listed<T>(list: Option<&Vec<T>>) -> &[T] {
    list.map_or(&[], Vec::as_slice)
}

/// Secrets and ConfigMaps.
pub trait HasFiles {
    /// The value of one key, if it is there and is text.
    fn file(&self, name: &str) -> Option<String>;
}

impl HasFiles for Secret {
    fn file(&self, name: &str) -> Option<String> {
        String::from_utf8(self.data.as_ref()?.get(name)?.0.clone()).ok()
    }
}

impl HasFiles for ConfigMap {
    fn file(&self, name: &str) -> Option<String> {
        self.data.as_ref()?.get(name).cloned()
    }
}

pub trait PodExt {
    fn phase(&self) -> &str;
    fn ip(&self) -> Option<&str>;
    fn condition(&self, kind: &str) -> Option<&PodCondition>;
    /// Init containers first.
    fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> + Clone;
    fn is_ready(&self) -> bool;

    fn has_ended(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }

    fn container_status(&self, name: &str) -> Option<&ContainerStatus> {
        self.container_statuses().find(|status| status.name == name)
    }
}

impl PodExt for Pod {
    fn phase(&self) -> &str {
        self.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
    }

    fn ip(&self) -> Option<&str> {
        self.status.as_ref()?.pod_ip.as_deref()
    }

    fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
    }

    fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> + Clone {
        self.status.iter().flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses).flatten())
    }

    fn is_ready(&self) -> bool {
        !self.is_deleted() && self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }
}

pub trait NodeExt {
    fn ready_condition(&self) -> Option<&NodeCondition>;
    fn is_ready(&self) -> bool;
    fn is_cordoned(&self) -> bool;
    fn addresses(&self) -> &[NodeAddress];
    fn taints(&self) -> &[Taint];
    fn system(&self) -> NodeSystemInfo;
}

impl NodeExt for Node {
    fn ready_condition(&self) -> Option<&NodeCondition> {
        self.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
    }

    fn is_ready(&self) -> bool {
        !self.is_deleted() && self.ready_condition().is_some_and(|ready| ready.status == "True")
    }

    fn is_cordoned(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
    }

    fn addresses(&self) -> &[NodeAddress] {
        listed(self.status.as_ref().and_then(|status| status.addresses.as_ref()))
    }

    fn taints(&self) -> &[Taint] {
        listed(self.spec.as_ref().and_then(|spec| spec.taints.as_ref()))
    }

    fn system(&self) -> NodeSystemInfo {
        self.status.as_ref().and_then(|status| status.node_info.clone()).unwrap_or_default()
    }
}
