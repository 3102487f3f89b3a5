//! Whether a pool does its job.

use std::collections::BTreeMap;

use berth_api::condition::{self, Conditioned, READY};
use berth_api::roles::{INOTIFY_ANNOTATION, LEAST_INOTIFY_INSTANCES, LEAST_SEND_BUFFER, SEND_BUFFER_ANNOTATION};
use berth_api::tenant::Record;
use berth_api::{Reason, TenantCluster};
use k8s_openapi::api::core::v1::{Node, Pod};

use super::Pool;
use super::steps::{NodeState, PodState, Worker};
use crate::diagnosis::Evidence;
use crate::objects::{Typed, Workload};
use crate::tenant::Management;
use crate::tenant::record::overlap;
use crate::verdict::{Cause, Verdict};

pub struct Verdicts {
    pub ready_workers: i32,
    pub ready: Verdict,
    pub up_to_date: Verdict,
}

/// `delay` says why a worker is not ready, and `blocker` why a pod could not be evicted.
pub fn judge(
    wanted: i32,
    workers: &BTreeMap<i32, Worker>,
    evidence: &Evidence,
    delay: Option<&str>,
    blocker: Option<&str>,
) -> Verdicts {
    let ready_workers = workers.range(..wanted).map(|(_, worker)| i32::from(worker.ready)).sum();
    let draining = |what| draining(what, blocker);
    let ready = if let Some(delay) = delay {
        let joining = || Cause::new(Reason::Joining, format!("{ready_workers} of {wanted} workers are ready; {delay}"));
        Err(evidence.fault().unwrap_or_else(joining))
    } else if workers.range(wanted..).next().is_some() {
        Err(draining("workers that are to be removed wait"))
    } else {
        Ok(())
    };
    let is_seen = evidence.workload.as_ref().is_some_and(|it| it.is_observed);
    let is_done =
        |worker: &Worker| worker.pod == PodState::Running { outdated: false } && worker.node == NodeState::Open;
    let up_to_date = match (is_seen && workers.values().all(is_done), blocker) {
        (true, _) => Ok(()),
        (false, Some(_)) => Err(draining("workers wait")),
        (false, None) => Err(Cause::new(Reason::RollingOut, "workers are being brought up to date")),
    };
    Verdicts { ready_workers, ready, up_to_date }
}

/// `blocker` says why a pod could not be evicted.
pub fn draining(who_waits: &str, blocker: Option<&str>) -> Cause {
    match blocker {
        Some(blocker) => Cause::new(Reason::DrainBlocked, format!("{who_waits} until drainTimeout for {blocker}")),
        None => Cause::new(Reason::Draining, format!("{who_waits} for their pods to move")),
    }
}

/// For a resource that can do nothing until its tenant works.
pub fn waiting_for(tenant: &TenantCluster) -> Cause {
    let why = match condition::find(tenant.conditions(), READY) {
        _ if tenant.spec.paused => "it is paused",
        Some(ready) if ready.status != "True" => &ready.message,
        _ => "it is starting",
    };
    Cause::new(Reason::WaitingForTenant, format!("the tenant is not ready: {why}"))
}

/// A worker has addresses of both networks, and could not tell them apart.
pub fn network_distinct(record: &Record, management: &Management) -> Verdict {
    for (field, ranges) in [("podCIDRs", &record.pod_cidrs), ("serviceCIDRs", &record.service_cidrs)] {
        for range in ranges {
            // The widest, since the list also has single addresses that come and go.
            let theirs =
                management.ranges.iter().filter(|it| overlap(it, range)).min_by_key(|it| (it.prefix_len(), *it));
            if let Some(theirs) = theirs {
                let advice = "virtual workers need a tenant with other ranges, which Berth chooses if none are given";
                let message =
                    format!("{range} in network.{field} overlaps {theirs} of the management cluster: {advice}");
                return Err(Cause::new(Reason::NetworkOverlap, message));
            }
        }
    }
    Ok(())
}

/// As the workers report it on their Nodes.
pub fn low_limit(nodes: &[Node], pods: &[Pod]) -> Option<Cause> {
    let limits = [
        (
            INOTIFY_ANNOTATION,
            LEAST_INOTIFY_INSTANCES,
            "fs.inotify.max_user_instances",
            "with a few workers there, pods fail with \"too many open files\": raise it",
        ),
        (
            SEND_BUFFER_ANNOTATION,
            LEAST_SEND_BUFFER,
            "net.core.wmem_default or net.core.wmem_max",
            "kube-proxy in a confined worker fails with \"Message too long\" as Services are added: raise both",
        ),
    ];
    limits.into_iter().find_map(|(annotation, least, setting, harm)| {
        nodes.iter().find_map(|node| {
            let limit = node.annotation(annotation)?.parse::<u32>().ok().filter(|it| *it < least)?;
            let place = pods.iter().find(|pod| pod.name() == node.name())?.spec.as_ref()?.node_name.as_ref()?;
            let message = format!("{setting} is {limit} on management node {place}, so {harm} to {least} or more");
            Some(Cause::new(Reason::LowLimit, message))
        })
    })
}

/// An API server drops the fields of a feature that is off, and the workers would then run unconfined.
pub fn settings_kept(pool: &Pool, workers: &Workload) -> Verdict {
    let (settings, stored) = (&pool.resource.spec.r#virtual, workers.template.spec.clone().unwrap_or_default());
    let features = [
        (settings.pod_resources.is_some() && stored.resources.is_none(), "podResources", "PodLevelResources"),
        (settings.host_users == Some(false) && stored.host_users.is_none(), "hostUsers", "UserNamespacesSupport"),
    ];
    let dropped = features.into_iter().find(|(is_dropped, ..)| *is_dropped);
    dropped.map_or(Ok(()), |(_, field, feature)| {
        let message = format!("the management cluster ignores virtual.{field}: turn on its feature gate {feature}");
        Err(Cause::new(Reason::FeatureOff, message))
    })
}
