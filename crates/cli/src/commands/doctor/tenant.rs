//! The checks of one tenant.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::TenantCluster;
use berth_api::condition::{
    self, CREDENTIALS_READY, Condition, Conditioned, ISOLATED, READY, TUNNEL_READY, UP_TO_DATE,
};
use berth_api::roles::LOCAL_API_V4;
use berth_api::version::Version;
use berth_client::access;
use berth_kube::{Cluster, Query};
use berth_plan::objects::{NodeExt, PodExt, Typed};
use berth_plan::tenant::credentials::UserAccess;
use berth_plan::tenant::health::READY_PARTS;
use berth_plan::tenant::upgrade::kubelet_of;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};

use super::Finding;
use super::advice::next_step;
use crate::target::Target;

const CA_NOTICE: SignedDuration = SignedDuration::from_hours(180 * 24);
/// Renewal is due at once, and takes seconds.
const RENEWAL_GRACE: SignedDuration = SignedDuration::from_mins(10);
const MOST_NAMED: usize = 5;

pub async fn check(target: &Target, tenant: &TenantCluster) -> Vec<Finding> {
    let mut findings = vec![state(tenant), certificates(tenant, Timestamp::now())];
    findings.extend(other_faults(tenant));
    findings.extend(super::pools::check(target, tenant).await);
    if tenant.is_asleep() || !condition::is_true(tenant.conditions(), READY) {
        return findings;
    }
    let inside = async {
        let cluster = Cluster::new(access::client(&reach(target, tenant, &mut findings).await?).await?);
        let nodes = cluster.all::<Node>(Query::default()).await?;
        findings.extend([readiness(&nodes), skew(tenant, &nodes), tunnel(tenant, &cluster, &nodes).await]);
        findings.extend(dns(&cluster, &nodes).await?);
        anyhow::Ok(())
    };
    if let Err(error) = Box::pin(inside).await {
        findings.push(Finding::or_unknown("nodes", Err(error)));
    }
    findings
}

fn state(tenant: &TenantCluster) -> Finding {
    let fault = |kind| condition::find(tenant.conditions(), kind).filter(|it| it.status != "True");
    match (fault(READY), fault(UP_TO_DATE)) {
        _ if tenant.spec.paused => {
            Finding::warning("tenant", "it is paused, and nothing is renewed", "set spec.paused to false")
        }
        _ if tenant.is_handed_over() => Finding::ok("tenant", "it was handed over, and no longer runs here"),
        _ if tenant.is_asleep() => Finding::ok("tenant", "it sleeps, so its nodes are not checked"),
        _ if tenant.current(READY).is_none() => {
            Finding::failure("tenant", "the operator has not looked at its spec", "mend the operator first")
        }
        (Some(fault), _) => Finding::failure("tenant", &fault.message, mend(tenant, fault)),
        (None, Some(fault)) => Finding::warning("tenant", &fault.message, mend(tenant, fault)),
        (None, None) => {
            Finding::ok("tenant", format!("it is ready, at {}", tenant.version().map(|it| it.0).unwrap_or_default()))
        }
    }
}

/// What is wrong although the tenant serves, such as its backups or its manifests.
fn other_faults(tenant: &TenantCluster) -> Vec<Finding> {
    // The last is among the checks of the management cluster.
    let is_covered = |kind| [READY, UP_TO_DATE, TUNNEL_READY, ISOLATED].contains(&kind) || READY_PARTS.contains(&kind);
    let faults = tenant.conditions().iter().filter(|it| it.status == "False" && !is_covered(&it.type_));
    faults.map(|it| Finding::warning("tenant", format!("{}: {}", it.type_, it.message), mend(tenant, it))).collect()
}

fn mend(tenant: &TenantCluster, fault: &Condition) -> String {
    let resource = format!("tenantcluster {} -n {}", tenant.name(), tenant.namespace_name());
    next_step(fault, tenant.name(), &resource)
}

fn certificates(tenant: &TenantCluster, now: Timestamp) -> Finding {
    const CHECK: &str = "certificates";
    let (name, times) =
        (tenant.name(), tenant.status.as_ref().and_then(|it| it.credentials.clone()).unwrap_or_default());
    if let Some(fault) = condition::find(tenant.conditions(), CREDENTIALS_READY).filter(|it| it.status != "True") {
        return Finding::failure(CHECK, &fault.message, "restore the Secret from a backup, or rotate the key");
    }
    let day = |time: Timestamp| time.strftime("%F").to_string();
    match (times.ca_expires_at, times.leaves_renew_at, times.leaves_expire_at) {
        (_, Some(due), Some(end)) if now.duration_since(due) > RENEWAL_GRACE => {
            let finding = if end < now { Finding::failure } else { Finding::warning };
            finding(
                CHECK,
                format!("their renewal is overdue, and they end on {}", day(end)),
                "let the operator work on the tenant",
            )
        }
        (Some(end), ..) if end.duration_since(now) < CA_NOTICE => Finding::warning(
            CHECK,
            format!("a CA ends on {}", day(end)),
            format!("run `berth rotate {name} ca`, and `etcd-ca` too"),
        ),
        (Some(ca), _, Some(end)) => {
            Finding::ok(CHECK, format!("they last until {}, and the CAs until {}", day(end), day(ca)))
        }
        _ => Finding::warning(CHECK, "none is issued yet", "mend the tenant first"),
    }
}

/// Goes on through a port-forward if the tenant's own address does not work from here.
async fn reach(target: &Target, tenant: &TenantCluster, findings: &mut Vec<Finding>) -> Result<UserAccess> {
    let wish = access::Wish { ttl: Some(Duration::from_mins(10)), ..access::Wish::default() };
    // It may be the operator that is broken.
    let direct = access::request(&target.within(Duration::from_secs(20)), tenant.name(), &wish).await?;
    if access::is_in_reach(&direct).await {
        findings.push(Finding::ok("API", format!("{} answers", direct.server)));
        return Ok(direct);
    }
    let mend = "check the tenant's spec.endpoint, DNS and firewalls; `berth connect` can go round them meanwhile";
    findings.push(Finding::failure("API", format!("{} does not answer this computer", direct.server), mend));
    access::forwarded(target, direct).await
}

fn some<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let names: Vec<_> = names.into_iter().collect();
    let more = if names.len() > MOST_NAMED { format!(" and {} more", names.len() - MOST_NAMED) } else { String::new() };
    (!names.is_empty()).then(|| names[..names.len().min(MOST_NAMED)].join(", ") + &more)
}

fn readiness(nodes: &[Node]) -> Finding {
    match some(nodes.iter().filter(|node| !node.is_ready()).map(Typed::name)) {
        Some(names) => {
            let mend =
                "see `kubectl describe node` in the tenant, and the kubelet's log on the machine or the worker's pod";
            Finding::failure("nodes", format!("not ready: {names}"), mend)
        }
        None if nodes.is_empty() => {
            Finding::warning("nodes", "it has none, so no pod can run", "run `berth scale NAME --workers 1`")
        }
        None => Finding::ok("nodes", format!("{0} of {0} are ready", nodes.len())),
    }
}

fn skew(tenant: &TenantCluster, nodes: &[Node]) -> Finding {
    let own = tenant.status.as_ref().and_then(|status| Version::reported(status.version.as_ref()?)).map(|it| it.minor);
    let minor = |node: &Node| kubelet_of(node).map(|(_, kubelet)| kubelet.minor);
    let among = |test: fn(u32, u32) -> bool| {
        some(
            nodes
                .iter()
                .filter(|node| minor(node).zip(own).is_some_and(|(kubelet, own)| test(kubelet, own)))
                .map(Typed::name),
        )
    };
    let mend = "bring both to one version with `berth upgrade`";
    match (among(|kubelet, own| kubelet > own || kubelet + 3 < own), among(|kubelet, own| kubelet + 3 == own)) {
        (Some(names), _) => {
            Finding::failure("kubelets", format!("too far from the control plane's version: {names}"), mend)
        }
        (None, Some(names)) => Finding::warning("kubelets", format!("these hold up the next upgrade: {names}"), mend),
        (None, None) => Finding::ok("kubelets", "their versions suit the control plane"),
    }
}

/// A firewall on a node shows in nothing else: the node and its agent dial out, and are ready.
async fn dns(cluster: &Cluster, nodes: &[Node]) -> Result<Option<Finding>> {
    let servers = cluster.all::<Pod>(Query::within("kube-system").labels("k8s-app=kube-dns")).await?;
    let stuck = servers.iter().filter(|pod| pod.phase() == "Running" && !pod.is_ready() && !pod.is_deleted());
    let places = stuck.filter_map(|pod| pod.spec.as_ref()?.node_name.as_deref());
    let names = some(places.filter(|place| nodes.iter().any(|node| node.name() == *place && node.is_ready())));
    let mend = format!("if that lasts, let the node's firewall allow TCP to {LOCAL_API_V4}");
    Ok(names.map(|names| Finding::warning("DNS", format!("CoreDNS runs and is not ready on {names}"), mend)))
}

/// Asks a kubelet, as `kubectl logs` would.
async fn tunnel(tenant: &TenantCluster, cluster: &Cluster, nodes: &[Node]) -> Finding {
    let Some(node) = nodes.iter().find(|node| node.is_ready()).map(Typed::name) else {
        return Finding::ok("tunnel", "no ready node needs it");
    };
    if let Some(fault) = condition::find(tenant.conditions(), TUNNEL_READY).filter(|it| it.status != "True") {
        return Finding::failure("tunnel", &fault.message, mend(tenant, fault));
    }
    let mend =
        "see the logs of the tunnel's agents in the tenant's kube-system; nodes must be able to dial the gateway";
    let ask = async {
        let request = kube::core::Request::new("/api/v1/nodes").get_subresource("proxy/healthz", node)?;
        let answer = tokio::time::timeout(std::time::Duration::from_secs(20), cluster.client.request_text(request));
        anyhow::Ok(answer.await.context("it does not answer")??)
    };
    match ask.await {
        Ok(_) => Finding::ok("tunnel", format!("the API server reaches the kubelet of {node}")),
        Err(error) => Finding::failure("tunnel", format!("the kubelet of {node} is out of reach: {error}"), mend),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::Level;
    use super::*;

    fn tenant(status: &Value) -> TenantCluster {
        serde_json::from_value(json!({ "metadata": {}, "spec": {}, "status": status })).unwrap()
    }

    #[test]
    fn certificates_get_worse_as_time_passes_without_a_renewal() {
        let day = |number: i64| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * number);
        let level = |ca, now| {
            let times = json!({ "caExpiresAt": day(ca), "leavesRenewAt": day(20), "leavesExpireAt": day(30) });
            certificates(&tenant(&json!({ "credentials": times })), day(now)).level
        };
        let levels = [level(999, 1), level(99, 1), level(999, 21), level(999, 31)];
        assert!(levels == [Level::Ok, Level::Warning, Level::Warning, Level::Failure]);
    }

    #[test]
    fn each_fault_is_found_once_and_has_its_own_next_step() {
        let fault = |kind, reason| json!({ "type": kind, "status": "False", "reason": reason, "message": "why", "lastTransitionTime": Timestamp::UNIX_EPOCH });
        let conditions = [
            fault("StorageReady", "NoSpace"),
            fault("BackedUp", "BadSchedule"),
            fault("ManifestsApplied", "BadDocument"),
        ];
        let found = other_faults(&tenant(&json!({ "conditions": conditions })));
        assert_eq!(found.iter().map(|it| &it.message).collect::<Vec<_>>(), ["BackedUp: why", "ManifestsApplied: why"]);
        assert_ne!(found[0].mend, found[1].mend);
    }

    #[test]
    fn a_kubelet_may_be_three_minors_older_and_none_newer() {
        let level = |kubelet: &str| {
            let node = json!({ "metadata": { "name": "a" }, "status": { "nodeInfo": { "kubeletVersion": kubelet } } });
            let node = Node::from_json(&node).unwrap();
            skew(&tenant(&json!({ "version": "v1.34.3" })), &[node]).level
        };
        let levels = ["v1.35.0", "v1.34.9", "v1.32.0", "v1.31.0", "v1.30.0"].map(level);
        assert!(levels == [Level::Failure, Level::Ok, Level::Ok, Level::Warning, Level::Failure]);
    }
}
