//! The few words and numbers that stand for a resource in a list.

use std::iter::Sum;

use berth_api::condition::{self, Condition, Conditioned, READY, UP_TO_DATE};
use berth_api::names::{COMPONENT_LABEL, Name, POOL_LABEL, TENANT_LABEL};
use berth_api::{Backup, Reason, TenantCluster, WorkerPool};
use berth_plan::objects::{PodExt, Typed, listed};
use berth_plan::pool::WORKER;
use berth_plan::render::quantity;
use berth_plan::tenant::{CONTROL_PLANE, ETCD};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use crate::mirror::{Mirrored, Selection};

/// Its name is a class of the style sheet, and a value of the list's filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    Ready,
    Working,
    Failing,
    Idle,
}

impl Tone {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy)]
pub struct State<'a> {
    pub tone: Tone,
    pub label: &'a str,
    pub message: &'a str,
}

impl<'a> State<'a> {
    pub fn plain(tone: Tone, label: &'a str) -> Self {
        Self { tone, label, message: "" }
    }

    pub fn of_condition(condition: Option<&'a Condition>) -> Self {
        let Some(condition) = condition else { return Self::plain(Tone::Working, "New") };
        let tone = match Reason::of(condition) {
            _ if condition.status == "True" => return Self::plain(Tone::Ready, "Ready"),
            Some(Reason::Asleep | Reason::HandedOver) => return Self::plain(Tone::Idle, &condition.reason),
            Some(reason) if reason.is_normal() => Tone::Working,
            _ => Tone::Failing,
        };
        Self { tone, label: &condition.reason, message: &condition.message }
    }

    /// One that is ready shows what keeps it from being up to date.
    pub fn of(resource: &'a impl Conditioned) -> Self {
        let [ready, up_to_date] = [READY, UP_TO_DATE].map(|kind| condition::find(resource.conditions(), kind));
        match Self::of_condition(ready) {
            state if resource.meta().deletion_timestamp.is_some() && state.tone != Tone::Failing => {
                Self::plain(Tone::Working, "Deleting")
            }
            Self { tone: Tone::Ready, .. } => Self::of_condition(up_to_date.or(ready)),
            state => state,
        }
    }

    /// One that is well itself shows the state of its worst pool.
    pub fn of_tenant(tenant: &'a TenantCluster, pools: &[&'a WorkerPool]) -> Self {
        let pool_that_is = |tone| pools.iter().map(|pool| Self::of(*pool)).find(|it| it.tone == tone);
        match Self::of(tenant) {
            _ if tenant.spec.paused => Self::plain(Tone::Idle, "Paused"),
            own @ Self { tone: Tone::Ready, .. } => {
                pool_that_is(Tone::Failing).or_else(|| pool_that_is(Tone::Working)).unwrap_or(own)
            }
            own => own,
        }
    }
}

/// The one that runs, or else the one that is asked for.
pub fn version(tenant: &TenantCluster) -> Option<String> {
    tenant.status.as_ref().and_then(|status| status.version.clone()).or_else(|| Some(tenant.version()?.0))
}

/// How many are ready, and how many are wanted.
pub fn workers<'a>(pools: impl IntoIterator<Item = &'a WorkerPool>) -> (i32, i32) {
    let ready = |pool: &WorkerPool| pool.status.as_ref().and_then(|it| it.ready_replicas).unwrap_or_default();
    pools.into_iter().fold((0, 0), |sum, pool| (sum.0 + ready(pool), sum.1 + pool.spec.replicas))
}

/// The status knows only of scheduled ones.
pub fn last_good_backup<'a>(tenant: &TenantCluster, own: impl IntoIterator<Item = &'a Backup>) -> Option<Timestamp> {
    // An older one is of an earlier tenant of that name.
    let good = own.into_iter().filter(|it| it.has_succeeded() && it.created_at() >= tenant.created_at());
    good.map(Typed::created_at).chain(tenant.status.as_ref().and_then(|status| status.last_backup_at)).max()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Requests {
    pub cores: f64,
    pub bytes: f64,
}

impl Sum for Requests {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self { cores: sum.cores + it.cores, bytes: sum.bytes + it.bytes })
    }
}

impl Requests {
    /// Of the containers that keep running. What the pod asks for as a whole takes their place.
    fn of(pod: &Pod) -> Self {
        let Some(spec) = pod.spec.as_ref().filter(|_| !pod.has_ended()) else { return Self::default() };
        let is_sidecar = |container: &&Container| container.restart_policy.as_deref() == Some("Always");
        let containers = spec.containers.iter().chain(listed(spec.init_containers.as_ref()).iter().filter(is_sidecar));
        let total = |name| {
            let amount =
                |it: Option<&ResourceRequirements>| quantity::value(&it?.requests.as_ref()?.get::<str>(name)?.0);
            let of_containers = containers.clone().filter_map(|container| amount(container.resources.as_ref()));
            amount(spec.resources.as_ref()).unwrap_or_else(|| of_containers.sum())
        };
        Self { cores: total("cpu"), bytes: total("memory") }
    }
}

/// A pod of a control plane, an etcd or a pool.
pub struct PodSummary {
    pub name: String,
    pub component: String,
    /// The short name of its pool if it is a worker, and else that of its tenant.
    owner: String,
    pub is_ready: bool,
    pub requests: Requests,
}

impl Mirrored for PodSummary {
    type Source = Pod;

    fn keep(pod: Pod) -> Self {
        let label = |name| pod.label(name).unwrap_or_default().to_owned();
        let component = label(COMPONENT_LABEL);
        let owner = label(if component == WORKER { POOL_LABEL } else { TENANT_LABEL });
        Self { name: pod.name().into(), component, owner, is_ready: pod.is_ready(), requests: Requests::of(&pod) }
    }
}

impl PodSummary {
    pub fn selection(namespace: &str) -> Selection {
        let labels = format!("{COMPONENT_LABEL} in ({CONTROL_PLANE},{ETCD},{WORKER})");
        Selection { labels, ..Selection::within(namespace) }
    }

    /// A test for the pods of a tenant and of its `pools`, among those of its namespace.
    pub fn belongs_to(tenant: &TenantCluster, pools: &[&WorkerPool]) -> impl Fn(&&Self) -> bool + use<> {
        let (tenant, pools): (_, Vec<_>) = (short_name(tenant), pools.iter().map(|pool| short_name(*pool)).collect());
        move |pod| if pod.component == WORKER { pools.contains(&pod.owner) } else { pod.owner == tenant }
    }

    pub fn is_worker_of(&self, pool: &WorkerPool) -> bool {
        self.component == WORKER && self.owner == short_name(pool)
    }
}

fn short_name(resource: &impl Typed) -> String {
    Name::new(resource.name()).short()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn resource<K: Typed>(reason: &str) -> K {
        let (status, time) = (if reason == READY { "True" } else { "False" }, Timestamp::UNIX_EPOCH);
        let ready =
            json!({ "type": READY, "status": status, "reason": reason, "message": "", "lastTransitionTime": time });
        K::from_json(&json!({ "metadata": {}, "spec": { "cluster": "demo" }, "status": { "conditions": [ready] } }))
            .unwrap()
    }

    #[test]
    fn a_tenant_is_ready_only_with_its_pools() {
        let label = |tenant, pools: [&str; 2]| {
            let pools: [WorkerPool; 2] = pools.map(resource);
            State::of_tenant(&resource(tenant), &pools.each_ref()).label.to_owned()
        };
        assert_eq!(label("Ready", ["Ready", "Ready"]), "Ready");
        assert_eq!(label("Ready", ["Ready", "Joining"]), "Joining");
        assert_eq!(label("Ready", ["Joining", "ImageNotPulled"]), "ImageNotPulled");
        assert_eq!(label("Asleep", ["Joining", "Ready"]), "Asleep");
    }

    #[test]
    fn a_pod_requests_what_its_lasting_containers_do_unless_it_says_so_itself() {
        let asks = json!({ "requests": { "cpu": "250m", "memory": "1Ki" } });
        let [usual, sidecar] =
            [None, Some("Always")].map(|it| json!({ "name": "a", "resources": asks, "restartPolicy": it }));
        let mut pod = json!({ "spec": { "containers": [usual], "initContainers": [usual, sidecar] } });
        assert_eq!(Requests::of(&Pod::from_json(&pod).unwrap()), Requests { cores: 0.5, bytes: 2048.0 });
        pod["spec"]["resources"] = json!({ "requests": { "cpu": "2" } });
        assert_eq!(Requests::of(&Pod::from_json(&pod).unwrap()), Requests { cores: 2.0, bytes: 2048.0 });
        pod["status"] = json!({ "phase": "Failed" });
        assert_eq!(Requests::of(&Pod::from_json(&pod).unwrap()), Requests::default());
    }
}
