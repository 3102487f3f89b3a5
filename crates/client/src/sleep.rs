//! Puts tenants to sleep, and wakes them.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use berth_api::condition::{self, Conditioned, READY};
use berth_api::names::{COMPONENT_LABEL, Name, TENANT_LABEL};
use berth_api::tenant::{SLEEP_ANNOTATION, WAKE_ANNOTATION};
use berth_api::{Reason, TenantCluster};
use berth_kube::Query;
use berth_plan::objects::{PodExt, Typed, kind};
use berth_plan::tenant::planners::is_waking;
use berth_plan::tenant::{ETCD, suspension};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::wait::{Check, REQUESTED};
use crate::{Target, harmless};

/// The reasons of a pool that somebody has to mend.
const LASTING_FAULTS: [Reason; 7] = [
    Reason::Forbidden,
    Reason::NetworkOverlap,
    Reason::ImageNotPulled,
    Reason::ContainerFailed,
    Reason::ContainerRefused,
    Reason::QuotaExceeded,
    Reason::PodRefused,
];
/// Time for the kubelet to try a pull or a container again.
const TIME_TO_PASS: Duration = Duration::from_secs(30);

/// When each pool was first seen with such a fault. It is not forgotten, since a crash loop shows only now and then.
#[derive(Default)]
struct Faults(Mutex<BTreeMap<String, Instant>>);

impl Faults {
    fn has_lasted(&self, pool: &str, now: Instant) -> bool {
        let first = *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(pool.to_owned()).or_insert(now);
        now.duration_since(first) >= TIME_TO_PASS
    }
}

/// Returns the request, for [`wait_until_asleep`].
pub async fn ask_to_sleep(target: &Target, name: &str) -> Result<String> {
    if let Some(obstacle) = target.tenant(name).await?.spec.storage.backend().obstacle_to_sleep() {
        bail!(obstacle);
    }
    ask(target, name, SLEEP_ANNOTATION).await
}

pub async fn wait_until_asleep(target: &Target, name: &str, request: &str) -> Result<()> {
    let own = format!("{TENANT_LABEL}={}", Name::new(name).short());
    let check = async || {
        let tenant = target.tenant(name).await?;
        let is_asleep = tenant.is_asleep();
        let status = tenant.status.and_then(|status| status.sleep).unwrap_or_default();
        if status.heard_sleep.as_deref() != Some(request) {
            return Ok(Check::NotYet(status.kept_awake.unwrap_or(REQUESTED.into())));
        } else if !is_asleep {
            bail!(
                "the tenant woke before it had stopped. Either somebody asked for that, or a client such as a dashboard \
                 connected, or work on its nodes is unfinished"
            );
        }
        let pods = target.cluster.all::<Pod>(Query::within(&target.namespace).labels(&own)).await?;
        let is_light = pods.iter().any(|pod| !pod.is_deleted() && suspension::is_asked_of(pod));
        let stays = |pod: &Pod| is_light && (suspension::is_asked_of(pod) || pod.label(COMPONENT_LABEL) == Some(ETCD));
        let running = pods.iter().find(|pod| !pod.has_ended() && !stays(pod));
        Ok(running.map_or(Check::Done(()), |pod| Check::NotYet(format!("{} is stopping", pod.name()))))
    };
    target.wait_for(&format!("{name} to fall asleep"), check).await
}

/// Also if its spec keeps it asleep. Returns the request, for [`wait_until_awake`].
pub async fn ask_to_wake(target: &Target, name: &str) -> Result<String> {
    if target.tenant(name).await?.spec.sleep.asleep {
        let change = json!({ "spec": { "sleep": { "asleep": null } } });
        target.cluster.patch(&target.key(kind::TENANT_CLUSTER, name), &change).await?;
    }
    ask(target, name, WAKE_ANNOTATION).await
}

/// With its virtual workers, except those of pools that somebody has to mend.
pub async fn wait_until_awake(target: &Target, name: &str, request: &str) -> Result<()> {
    control_plane_back(target, name, request).await?;
    let faults = Faults::default();
    let check = async || workers_back(target, name, &faults).await;
    for fault in target.wait_for(&format!("the workers of {name}"), check).await? {
        target.reporter.note(&format!("warning: {}", harmless(&fault)));
    }
    Ok(())
}

/// Returns at once unless the tenant is on its way back from a sleep.
pub async fn wait_while_waking(target: &Target, name: &str) -> Result<()> {
    if is_waking(&target.tenant(name).await?) {
        target.wait_until::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, name), &[READY]).await?;
    }
    Ok(())
}

impl Target {
    /// For work that needs the tenant to run.
    pub async fn awake_tenant(&self, name: &str) -> Result<TenantCluster> {
        let tenant = self.tenant(name).await?;
        if !tenant.is_asleep() {
            return Ok(tenant);
        }
        control_plane_back(self, name, &ask(self, name, WAKE_ANNOTATION).await?).await
    }
}

/// Gives the annotation a new value, and returns that.
async fn ask(target: &Target, tenant: &str, annotation: &str) -> Result<String> {
    ensure!(!target.tenant(tenant).await?.spec.paused, "tenant {tenant} is paused: set spec.paused to false first");
    let request = Timestamp::now().to_string();
    let change = json!({ "metadata": { "annotations": { annotation: request } } });
    target.cluster.patch(&target.key(kind::TENANT_CLUSTER, tenant), &change).await?;
    Ok(request)
}

async fn control_plane_back(target: &Target, name: &str, request: &str) -> Result<TenantCluster> {
    let check = async || {
        let seen = target.tenant(name).await?.status.and_then(|status| status.sleep?.heard_wake);
        Ok(if seen.as_deref() == Some(request) { Check::Done(()) } else { Check::NotYet(REQUESTED.into()) })
    };
    target.wait_for(&format!("{name} to wake"), check).await?;
    target.wait_until(&target.key(kind::TENANT_CLUSTER, name), &[READY]).await
}

/// A virtual worker is ready once its agent is connected and its pods have started again. Returns what is wrong with
/// the pools that no waiting would mend.
async fn workers_back(target: &Target, tenant: &str, faults: &Faults) -> Result<Check<Vec<String>>> {
    let (mut broken, mut awaited) = (Vec::new(), Vec::new());
    for pool in target.pools_of(tenant).await?.iter().filter(|pool| pool.spec.hosts.is_none()) {
        let count = pool.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or_default();
        if count >= pool.spec.replicas || pool.is_deleted() {
            continue;
        }
        let ready = condition::find(pool.conditions(), READY);
        let why = ready.map_or("the operator has not looked at it yet", |it| &it.message);
        let why = format!("pool {}: {why}", pool.name());
        let has_fault = ready.and_then(Reason::of).is_some_and(|it| LASTING_FAULTS.contains(&it));
        if has_fault && faults.has_lasted(pool.name(), Instant::now()) {
            broken.push(why);
        } else {
            awaited.push(why);
        }
    }
    Ok(awaited.into_iter().next().map_or(Check::Done(broken), Check::NotYet))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pool_has_time_for_its_fault_to_pass() {
        let (faults, began) = (Faults::default(), Instant::now());
        let sights = [("a", 0), ("a", 29), ("b", 29), ("a", 30), ("b", 30)];
        let lasted = sights.map(|(pool, second)| faults.has_lasted(pool, began + Duration::from_secs(second)));
        assert_eq!(lasted, [false, false, false, true, false]);
    }
}
