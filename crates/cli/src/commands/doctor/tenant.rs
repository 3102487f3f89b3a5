//! The checks of one tenant.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_api::TenantCluster;
use berth_api::condition::{self, Conditioned, READY, TUNNEL_READY};
use berth_api::roles::LOCAL_API_V4;
use berth_api::version::Version;
use berth_client::{access, diagnosis};
use berth_kube::{Cluster, Query};
use berth_plan::objects::{NodeExt, PodExt, Typed};
use berth_plan::tenant::credentials::UserAccess;
use berth_plan::tenant::upgrade::kubelet_of;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};

use super::{Finding, Level};
use crate::target::Target;

const MOST_NAMED: usize = 5;
/// After a restore or a wake, agents and kubelets take some seconds to find the API again, and to report that.
const TIME_TO_SETTLE: Duration = Duration::from_secs(30);
const BETWEEN_CHECKS: Duration = Duration::from_secs(3);

/// A tenant that has only just become ready is checked again until it passes or has had its time.
pub async fn check(target: &Target, tenant: &TenantCluster) -> Vec<Finding> {
    let deadline = Instant::now() + time_left_to_settle(tenant, Timestamp::now());
    let mut findings = check_once(target, tenant).await;
    while findings.iter().any(|it| it.level == Level::Failure) && Instant::now() < deadline {
        tokio::time::sleep(BETWEEN_CHECKS).await;
        let Ok(tenant) = target.tenant(tenant.name()).await else { break };
        findings = check_once(target, &tenant).await;
    }
    findings
}

fn time_left_to_settle(tenant: &TenantCluster, now: Timestamp) -> Duration {
    let ready = condition::find(tenant.conditions(), READY).filter(|it| it.status == "True");
    let age = ready.map(|it| now.duration_since(it.last_transition_time.0).unsigned_abs());
    age.map_or(Duration::ZERO, |age| TIME_TO_SETTLE.saturating_sub(age))
}

async fn check_once(target: &Target, tenant: &TenantCluster) -> Vec<Finding> {
    let mut findings = diagnosis::tenant::check(tenant);
    match target.pools_of(tenant.name()).await {
        Ok(pools) => findings.extend(pools.iter().map(|pool| diagnosis::pool::state(pool, tenant))),
        Err(error) => findings.push(Finding::or_unknown(diagnosis::pool::CHECK, Err(error))),
    }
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
        return Finding::failure("tunnel", &fault.message, diagnosis::tenant::mend(tenant, fault));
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

    use super::*;

    fn tenant(status: &Value) -> TenantCluster {
        serde_json::from_value(json!({ "metadata": {}, "spec": {}, "status": status })).unwrap()
    }

    #[test]
    fn only_a_tenant_that_has_just_become_ready_gets_time_to_settle() {
        let left = |status, age| {
            let ready = json!({ "type": READY, "status": status, "reason": "", "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH });
            time_left_to_settle(&tenant(&json!({ "conditions": [ready] })), Timestamp::from_second(age).unwrap())
                .as_secs()
        };
        assert_eq!([left("True", 1), left("True", 31), left("False", 1)], [29, 0, 0]);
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
