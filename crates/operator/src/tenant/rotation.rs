//! Takes each rotation to its next stage, once the tenant is ready for that.

use std::collections::BTreeSet;

use berth_api::TenantCluster;
use berth_api::condition::CREDENTIALS_CURRENT;
use berth_plan::inside::{SYSTEM, mover};
use berth_plan::objects::{Key, is_terminating, kind, name};
use berth_plan::tenant::authorities::Purpose;
use berth_plan::tenant::health::Workloads;
use berth_plan::tenant::rotation::{self, Gate, Step, listed};
use jiff::Timestamp;
use serde_json::json;

use super::Report;
use super::outside::Built;
use crate::Result;
use crate::client::{Cluster, Query};
use crate::connections::Reach;

/// Returns the keys whose stage has ended.
pub async fn check(
    resource: &TenantCluster,
    operator: &crate::Operator,
    built: &Built<'_>,
    workloads: &Workloads<'_>,
    report: &mut Report,
) -> Result<Vec<Purpose>> {
    let (authorities, rolled_out) = (&built.authorities, workloads.up_to_date());
    let credentials = report.status.credentials.get_or_insert_default();
    rotation::note_finished(resource, authorities, &rolled_out, &mut credentials.rotated);
    // A pod that is stopping still signs and encrypts with the keys that it was started with.
    let is_quiet = rolled_out.is_ok() && !workloads.control_plane.pods.iter().any(|pod| is_terminating(pod));

    let (steps, mut done, mut verdict) =
        (rotation::steps(authorities, report.now), Vec::new(), authorities.accepted.clone());
    let has_work = !steps.is_empty() || credentials.older_pods.is_some();
    let reach = if is_quiet && has_work { Reach::find(operator, resource).await? } else { None };
    let cluster = reach.as_ref().map(|reach| &reach.connection.cluster);
    for step in steps {
        let waiting = match cluster {
            // What holds up one key must not hold up the others.
            Some(cluster) => pass(&step, cluster, built).await.unwrap_or_else(|it| Some(format!("the tenant: {it}"))),
            None => Some("the tenant's pods to roll".to_owned()),
        };
        if waiting.is_none() {
            done.push(step.purpose);
        }
        verdict = verdict.and(Err(step.waiting_for(waiting.as_deref().unwrap_or("nothing"))));
    }
    if let Some((cluster, since)) = cluster.zip(authorities.ring(Purpose::Cluster).progress.moved_at)
        && let Ok(pods) = older_pods(cluster, since).await
    {
        credentials.older_pods = pods;
    }
    report.conditions.set(CREDENTIALS_CURRENT, verdict);
    Ok(done)
}

/// Returns what is still waited for.
async fn pass(step: &Step, cluster: &Cluster, built: &Built<'_>) -> Result<Option<String>> {
    let waiting = wait_at(step.gate, cluster, built).await?;
    if waiting.is_none() && step.drops_a_published_authority() {
        forget_old_authorities(cluster).await?;
    }
    Ok(waiting)
}

async fn wait_at(gate: Gate, cluster: &Cluster, built: &Built<'_>) -> Result<Option<String>> {
    match gate {
        Gate::Open => Ok(None),
        Gate::SecretsRewritten => rewrite_secrets(cluster).await.map(|()| None),
        Gate::PodsRestarted(since) => {
            let pods = older_pods(cluster, since).await?;
            Ok(pods.map(|pods| format!("an hour to pass or these pods to be restarted: {pods}")))
        }
        Gate::NodesMoved => {
            let Some(config) = mover::config(&built.authorities) else { return Ok(None) };
            let mut unmoved = BTreeSet::new();
            cluster.each(&kind::NODE, Query::default(), |node| unmoved.extend([name(&node).to_owned()])).await?;
            let strike = |pod| _ = mover::moved_node(&pod, &config).map(|node| unmoved.remove(node));
            cluster.each(&kind::POD, Query::within(SYSTEM).labels(&mover::selector()), strike).await?;
            Ok(listed(&Vec::from_iter(unmoved)).map(|nodes| format!("these nodes: {nodes}")))
        }
    }
}

async fn older_pods(cluster: &Cluster, since: Timestamp) -> Result<Option<String>> {
    let mut older = Vec::new();
    cluster.each(&kind::POD, Query::default(), |pod| older.extend(rotation::older_pod(&pod, since))).await?;
    Ok(listed(&older))
}

/// The API server stores an object again, though nothing in it changes, if it is under an old key.
async fn rewrite_secrets(cluster: &Cluster) -> Result<()> {
    for key in cluster.keys(&kind::SECRET).await? {
        match cluster.patch(&key, &json!({})).await {
            Err(error) if !error.has_code(404) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// The API server only ever adds CAs to this ConfigMap, and makes it again when it is gone.
async fn forget_old_authorities(cluster: &Cluster) -> Result<()> {
    let key = Key::new(kind::CONFIG_MAP, SYSTEM, "extension-apiserver-authentication");
    match cluster.get(&key).await? {
        Some(found) => cluster.delete(&key, &found).await,
        None => Ok(()),
    }
}
