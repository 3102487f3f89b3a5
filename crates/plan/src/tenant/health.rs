//! Whether a tenant's parts work, from what was seen of them.

use berth_api::Reason;
use berth_api::condition::{ADDONS_APPLIED, CONTROL_PLANE_READY, CREDENTIALS_READY, ENDPOINT_READY, STORAGE_READY};
use berth_api::names::COMPONENT_LABEL;
use berth_api::roles::ELECTED;
use berth_api::tenant::TenantClusterSpec;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, Pod};

use super::{CONTROL_PLANE, ETCD, Home, control_plane, etcd};
use crate::diagnosis::{Evidence, restarting};
use crate::objects::{Inventory, Key, PodExt, Typed, kind};
use crate::render::flags::turns_off;
use crate::verdict::{Cause, Verdict};

/// What `Ready` sums up, each before those that depend on it.
pub const READY_PARTS: [&str; 5] =
    [CREDENTIALS_READY, ENDPOINT_READY, STORAGE_READY, CONTROL_PLANE_READY, ADDONS_APPLIED];

/// After a lease has run out: the time that a successor takes, and some difference between clocks.
const SUCCESSION: SignedDuration = SignedDuration::from_secs(30);

/// A tenant's workloads in the management cluster.
pub struct Workloads<'a> {
    pub storage: Evidence<'a>,
    pub control_plane: Evidence<'a>,
}

impl<'a> Workloads<'a> {
    pub fn new(home: &Home, inventory: &Inventory, pods: &'a [Pod], events: &'a [Event]) -> Self {
        let evidence = |what, key: Key, component: &str| Evidence {
            what,
            workload: inventory.workload(&key),
            pods: pods.iter().filter(|pod| pod.label(COMPONENT_LABEL) == Some(component)).collect(),
            claims: if component == ETCD { inventory.all() } else { Vec::new() },
            events,
        };
        Self {
            storage: evidence("etcd", etcd::key(home), ETCD),
            control_plane: evidence("the control plane", control_plane::key(home), CONTROL_PLANE),
        }
    }

    /// Only fresh reads can tell that no write will follow.
    pub fn control_plane_has_stopped(&self) -> bool {
        let is_idle = |it: &crate::objects::Workload| it.is_observed && it.wanted == 0 && it.replicas == 0;
        self.control_plane.pods.iter().all(|pod| pod.has_ended()) && self.control_plane.workload.iter().any(is_idle)
    }

    pub fn api_server_ready(&self) -> Verdict {
        if ready_pods(&self.control_plane) > 0 { Ok(()) } else { Err(self.control_plane.cause()) }
    }

    /// Names a container that keeps restarting. `None` where there are no pods.
    pub fn stable(&self, now: Timestamp) -> Option<Verdict> {
        let pods = self.storage.pods.iter().chain(&self.control_plane.pods);
        let mut pods = pods.filter(|pod| !pod.is_deleted()).peekable();
        pods.peek()?;
        Some(pods.flat_map(|pod| restarting(pod, now)).next().map_or(Ok(()), |(_, cause)| Err(cause)))
    }

    /// Fails if each API server that is ready is so only between restarts.
    pub fn api_server_lasts(&self, now: Timestamp) -> Verdict {
        let ready = self.control_plane.pods.iter().filter(|pod| pod.is_ready());
        let faults = ready.map(|pod| restarting(pod, now).find(|(name, _)| *name == control_plane::API_SERVER));
        faults.collect::<Option<Vec<_>>>().into_iter().flatten().next().map_or(Ok(()), |(_, cause)| Err(cause))
    }

    pub fn up_to_date(&self) -> Verdict {
        let storage = self.storage.workload.as_ref().map_or(Ok(()), |_| rolled_out(&self.storage));
        storage.and_then(|()| rolled_out(&self.control_plane))
    }
}

pub fn ready_pods(evidence: &Evidence) -> i32 {
    evidence.pods.iter().map(|pod| i32::from(pod.is_ready())).sum()
}

/// Whether the workload has all its pods, ready and of its newest template, and no others but those that are stopping.
pub fn rolled_out(evidence: &Evidence) -> Verdict {
    let done = (evidence.workload.as_ref())
        .is_some_and(|it| it.is_observed && [it.updated, it.replicas, ready_pods(evidence)] == [it.wanted; 3]);
    if done {
        return Ok(());
    }
    Err(evidence.fault().unwrap_or_else(|| Cause::new(Reason::RollingOut, format!("{} is rolling out", evidence.what))))
}

/// The Leases in the tenant by which its controller manager and scheduler show that they work.
pub fn leases(spec: &TenantClusterSpec) -> Vec<Key> {
    let settings = &spec.control_plane;
    (ELECTED.into_iter().zip([&settings.controller_manager, &settings.scheduler]))
        .filter(|(_, component)| !turns_off(&component.extra_args, "leader-elect"))
        .map(|(name, _)| Key::new(kind::LEASE, "kube-system", name))
        .collect()
}

/// Whether the pod that holds `lease` no longer exists, so that its successor need not wait for it to expire.
pub fn is_abandoned(lease: &Lease, pods: &[&Pod]) -> bool {
    // A host name, which may be cut short, then an underscore and a random id.
    let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()?.split_once('_'));
    holder.is_some_and(|(host, _)| !pods.iter().any(|pod| pod.name().starts_with(host)))
}

pub fn has_leader(key: &Key, lease: Option<&Lease>, now: Timestamp) -> Verdict {
    let spec = lease.and_then(|lease| lease.spec.clone()).unwrap_or_default();
    // A flag sets it. One that was given up lasts a second, and its successor needs as long as any.
    let seconds = spec.lease_duration_seconds.unwrap_or_default().max(15);
    match spec.renew_time.map(|time| time.0) {
        Some(renewed) if now.duration_since(renewed) < SignedDuration::from_secs(seconds.into()) + SUCCESSION => Ok(()),
        _ => Err(Cause::new(Reason::NoLeader, format!("{} has not taken the lead yet", key.name))),
    }
}
