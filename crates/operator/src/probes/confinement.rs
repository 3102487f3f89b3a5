//! Whether the management nodes can confine workers. A new pool waits for the first result, so there always is one soon.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use berth_kube::Query;
use berth_plan::objects::{Object, Selection, Typed, kind};
use berth_plan::probes::confinement as probe;
use k8s_openapi::api::core::v1::{ConfigMap, Event, Node};
use tokio::time::{sleep, timeout};

use super::{FAILURES_UNTIL_UNKNOWN, INTERVAL, POLL, RETRY_PAUSE, remove};
use crate::Operator;

const POD_DEADLINE: Duration = Duration::from_mins(2);
/// For a run that has only the API to wait for, on top of that.
const API_DEADLINE: Duration = Duration::from_mins(2);

pub(super) async fn keep_probing(operator: &Operator) -> Infallible {
    let mut failures = 0;
    loop {
        let has_nodes = has_prepared_nodes(operator);
        let passed = timeout(POD_DEADLINE + API_DEADLINE, Box::pin(run(operator, has_nodes, &mut failures))).await;
        let pause = match passed.map_err(Into::into).flatten() {
            Ok(passed) if passed || !has_nodes => INTERVAL,
            Ok(_) => RETRY_PAUSE,
            Err(error) => {
                tracing::warn!("cannot tell whether workers can be confined: {error:#}");
                5 * POLL
            }
        };
        let nodes_change = async {
            while has_prepared_nodes(operator) == has_nodes {
                sleep(POLL).await;
            }
        };
        timeout(pause, nodes_change).await.ok();
    }
}

fn has_prepared_nodes(operator: &Operator) -> bool {
    let nodes = operator.cache.select(&Selection::all(kind::NODE)).unwrap_or_default();
    nodes.iter().filter_map(Node::from_json).any(|node| probe::is_prepared(&node))
}

/// `failures` counts the pods in a row that did not end. Returns whether this one passed.
async fn run(operator: &Operator, has_nodes: bool, failures: &mut u32) -> Result<bool> {
    let (Operator { settings, management, .. }, set) = (operator, super::set(operator).await?);
    let (pod, key) = (set.stamp(probe::object(settings)), probe::result_key(settings));
    let record = async |obstacle: Option<&str>| management.apply(&set.stamp(probe::result(settings, obstacle))).await;
    if !has_nodes {
        record(Some(&probe::no_nodes())).await?;
        return remove(operator, &pod.key).await.map(|()| false);
    }
    let last = management.find::<ConfigMap>(&key).await?.as_ref().map(probe::verdict);
    if last.as_ref().is_some_and(|last| last.as_ref().is_err_and(|it| it.message == probe::no_nodes())) {
        remove(operator, &key).await?;
    }
    let ended = match timeout(POD_DEADLINE, super::run(operator, &pod, probe::outcome)).await {
        Ok(ended) => ended.map_err(|error| format!("the probe failed: {error:#}")),
        Err(_) => Err(why_stuck(operator, &pod).await?),
    };
    *failures = if ended.is_ok() { 0 } else { *failures + 1 };
    let outcome = ended.flatten();
    // One node that is slow must not make new pools privileged.
    if last != Some(Ok(())) || !(1..FAILURES_UNTIL_UNKNOWN).contains(failures) {
        record(outcome.as_ref().err().map(String::as_str)).await?;
    }
    remove(operator, &pod.key).await.map(|()| outcome.is_ok())
}

async fn why_stuck(operator: &Operator, pod: &Object) -> Result<String> {
    let about = format!("type=Warning,involvedObject.name={}", pod.key.name);
    let query = Query { namespace: pod.key.namespace.as_deref(), fields: &about, ..Query::default() };
    let warnings: Vec<Event> = operator.management.all(query).await?;
    let last = warnings.into_iter().max_by_key(Typed::created_at).and_then(|it| it.message);
    Ok(format!("the probe's pod does not start: {}", last.as_deref().unwrap_or("nothing says why")))
}
