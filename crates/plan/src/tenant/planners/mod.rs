//! The planners of a TenantCluster. Each has its own controller, so that nothing slow holds up a wake.
//!
//! | Planner            | Dials              | Owns                                                                  |
//! |--------------------|--------------------|-----------------------------------------------------------------------|
//! | [`control_plane`]  | a DataStore        | the objects in the management cluster, the record, `UpToDate`, deletion |
//! | [`sleep`]          | the API, when idle | `status.sleep`                                                        |
//! | [`etcd`]           | etcd               | etcd's members, `StorageReady` of an own etcd, `EtcdUpToDate`         |
//! | [`health`]         | the API            | `ControlPlaneReady`, `Stable`, the counts of pods                     |
//! | [`addons`]         | the API            | the objects in the tenant, their conditions, `TunnelReady`            |
//! | [`load_balancers`] | the API            | load balancers, `LoadBalancersReady`                                  |
//! | [`ingress`]        | the API            | published routes, `status.urls`, `RoutesPublished`                    |
//! | [`charts`]         | the API            | Helm's pods, `ChartsApplied`                                          |
//! | [`registration`]   |                    | Argo CD's Secret, the ClusterProfile, `Registered`                    |
//! | [`certificates`]   | the API            | the stages of rotations, `CredentialsCurrent`                         |
//! | [`machines`]       | the API            | the upgrade of joined machines, `MachinesUpToDate`                    |
//! | [`backups`]        |                    | scheduled Backups and drills, `BackedUp`, `BackupRestorable`          |
//!
//! Each has a function `inputs`: what it reads of the status. Only a change of that has it planned again, and its own
//! part is written only while that is unchanged. `Ready` is summed up at each write.

pub mod addons;
mod admission;
pub mod backups;
pub mod certificates;
pub mod charts;
pub mod control_plane;
pub mod etcd;
pub mod health;
pub mod ingress;
pub mod load_balancers;
pub mod machines;
pub mod manifests;
pub mod registration;
pub mod sleep;
mod summary;

use berth_api::names::COMPONENT_LABEL;
use berth_api::settings::Settings;
use berth_api::tenant::{SleepState, TenantClusterStatus};
use berth_api::{TenantCluster, TenantPolicy};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use serde_json::{Value, json};

pub(crate) use self::admission::Admission;
use super::health::Workloads;
use super::transfer::holds_the_api;
use super::{CONTROL_PLANE, Home, has_run};
use crate::objects::{Inventory, PodExt, Typed};
use crate::reconcile::Pass;
use crate::render::ids::PodIds;

pub type Plan = crate::reconcile::Plan<TenantClusterStatus>;

/// What most of them start from.
pub struct Basics<'a> {
    pub resource: &'a TenantCluster,
    pub settings: &'a Settings,
    pub pass: &'a Pass,
    /// The one that holds in its namespace.
    pub policy: Option<TenantPolicy>,
    /// Those of its namespace.
    pub ids: PodIds,
    /// The tenant's set, or the kinds of it that the planner reads.
    pub inventory: Inventory,
    pub pods: Vec<Pod>,
    /// Warnings about its pods, claims and workloads, while those are not rolled out.
    pub events: Vec<Event>,
}

impl<'a> Basics<'a> {
    /// For a planner that has nothing to do, and should not be woken by the tenant's objects.
    pub fn bare(resource: &'a TenantCluster, settings: &'a Settings, pass: &'a Pass) -> Self {
        Self {
            resource,
            settings,
            pass,
            policy: None,
            ids: PodIds::default(),
            inventory: Inventory::default(),
            pods: Vec::new(),
            events: Vec::new(),
        }
    }

    pub fn home(&self) -> Home {
        Home::of(self.resource)
    }

    pub fn workloads(&self) -> Workloads<'_> {
        Workloads::new(&self.home(), &self.inventory, &self.pods, &self.events)
    }

    /// Whether there is an API server to ask.
    pub fn has_api(&self) -> bool {
        let is_serving = |pod: &Pod| pod.label(COMPONENT_LABEL) == Some(CONTROL_PLANE) && pod.is_ready();
        should_serve(self.resource) && self.pods.iter().any(is_serving)
    }

    /// Whether its Service may not lead to a pod yet.
    pub fn has_just_got_its_api(&self, now: Timestamp) -> bool {
        let ready_since = |pod: &Pod| pod.condition("Ready")?.last_transition_time.as_ref().map(|time| time.0);
        let is_new = |pod: &Pod| ready_since(pod).is_some_and(|since| now.duration_since(since).as_secs() < 3);
        let mut serving = self.workloads().control_plane.pods.into_iter().filter(|pod| pod.is_ready());
        self.has_api() && !self.resource.api_answers() && serving.all(is_new)
    }
}

/// While it is not, only [`control_plane`] does anything.
pub fn is_managed(resource: &TenantCluster) -> bool {
    !resource.spec.paused && !resource.is_deleted() && !resource.is_handed_over()
}

/// Whether its API has run, and nothing keeps it from running now.
pub fn should_serve(resource: &TenantCluster) -> bool {
    is_managed(resource)
        && has_run(resource)
        && !resource.is_asleep()
        && resource.record().is_some_and(|it| !holds_the_api(it))
}

pub fn is_waking(resource: &TenantCluster) -> bool {
    resource.status.iter().flat_map(|status| &status.sleep).any(|sleep| sleep.state == SleepState::Waking)
}

/// The inputs of [`should_serve`] and of [`Admission`].
pub fn common_inputs(resource: &TenantCluster) -> Value {
    json!([resource.record(), resource.status.as_ref().and_then(|it| it.version.as_ref()), resource.is_asleep()])
}

fn resting(resource: &TenantCluster) -> crate::reconcile::Next {
    if resource.is_asleep() { crate::reconcile::Next::DORMANT } else { crate::reconcile::Next::SETTLED }
}
