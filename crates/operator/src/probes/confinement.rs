//! Whether the management nodes can confine workers. A new pool waits for the first result.

use std::convert::Infallible;
use std::mem::replace;
use std::time::Duration;

use anyhow::Result;
use berth_kube::Query;
use berth_plan::diagnosis::Evidence;
use berth_plan::objects::{NodeExt, Object, Selection, Typed, kind};
use berth_plan::probes::confinement as probe;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use tokio::time::{sleep, timeout};

use super::{FAILURES_UNTIL_UNKNOWN, INTERVAL, POLL, RETRY_PAUSE, remove};
use crate::Operator;

const SHORT_PAUSE: Duration = Duration::from_secs(10);
const POD_DEADLINE: Duration = Duration::from_mins(2);
/// For a run that has only the API to wait for, on top of that.
const API_DEADLINE: Duration = Duration::from_mins(2);

pub(super) async fn keep_probing(operator: &Operator) -> Infallible {
    let mut failures = 0;
    loop {
        let (mut seen, has_nodes) = (operator.network.changes(), has_prepared_nodes(operator));
        let pause = timeout(POD_DEADLINE + API_DEADLINE, Box::pin(run(operator, has_nodes, &mut failures))).await;
        let pause = pause.map_err(Into::into).flatten().unwrap_or_else(|error| {
            tracing::warn!("cannot tell whether workers can be confined: {error:#}");
            SHORT_PAUSE
        });
        let nodes_change = async {
            while replace(&mut seen, operator.network.changes()) == seen || has_prepared_nodes(operator) == has_nodes {
                sleep(POLL).await;
            }
        };
        timeout(pause, nodes_change).await.ok();
    }
}

fn prepared_nodes(operator: &Operator) -> impl Iterator<Item = Node> {
    let nodes = operator.cache.select(&Selection::all(kind::NODE)).into_iter().flatten();
    nodes.filter_map(|it| Node::from_json(&it)).filter(probe::is_prepared)
}

fn has_prepared_nodes(operator: &Operator) -> bool {
    prepared_nodes(operator).next().is_some()
}

/// `failures` counts the pods in a row that told nothing. Returns the time until the next run.
async fn run(operator: &Operator, has_nodes: bool, failures: &mut u32) -> Result<Duration> {
    let (Operator { settings, management, .. }, set) = (operator, super::set(operator).await?);
    let record = async |obstacle: Option<&str>| management.apply(&set.stamp(probe::result(settings, obstacle))).await;
    if !has_nodes {
        record(Some(&probe::no_nodes())).await?;
        return remove(operator, &probe::pod_key(settings)).await.map(|()| INTERVAL);
    }
    let last = management.find::<ConfigMap>(&probe::result_key(settings)).await?;
    if last.is_some_and(|last| probe::verdict(&last).is_err_and(|it| it.message == probe::no_nodes())) {
        remove(operator, &probe::result_key(settings)).await?;
    }
    let ready: Vec<_> = prepared_nodes(operator).filter(NodeExt::is_ready).collect();
    let outcome = match ready.iter().cycle().nth(usize::try_from(*failures)?) {
        Some(node) => try_on(operator, &set.stamp(probe::object(settings, node.name()))).await?,
        None => Err("no management node that is labelled for them is ready".into()),
    };
    *failures = if outcome.is_ok() { 0 } else { *failures + 1 };
    // One node that is slow must not make new pools privileged.
    let pause = if (1..FAILURES_UNTIL_UNKNOWN).contains(failures) {
        SHORT_PAUSE
    } else {
        let obstacle = outcome.unwrap_or_else(Some);
        record(obstacle.as_deref()).await?;
        if obstacle.is_some() { RETRY_PAUSE } else { INTERVAL }
    };
    remove(operator, &probe::pod_key(settings)).await.map(|()| pause)
}

async fn try_on(operator: &Operator, pod: &Object) -> Result<Result<Option<String>, String>> {
    Ok(match timeout(POD_DEADLINE, super::run(operator, pod, probe::outcome)).await {
        Ok(ended) => ended.map_err(|error| format!("the probe failed: {error:#}")).flatten(),
        Err(_) => Err(why_stuck(operator, pod).await?),
    })
}

async fn why_stuck(Operator { management, .. }: &Operator, pod: &Object) -> Result<String> {
    let about = format!("type=Warning,involvedObject.name={}", pod.key.name);
    let query = Query { namespace: pod.key.namespace.as_deref(), fields: &about, ..Query::default() };
    let (pod, warnings) = tokio::try_join!(management.find(&pod.key), management.all(query))?;
    let fault = Evidence::of_pod("the probe", pod.as_ref(), &warnings).fault();
    Ok(fault.map_or("the probe's pod does not end, and nothing says why".into(), |it| it.message))
}
