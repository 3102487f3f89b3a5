//! The tenant's metrics API, for `kubectl top` and autoscalers. The figures are the management cluster's.

use std::collections::BTreeMap;

use anyhow::Result;
use berth_kube::Query;
use berth_plan::objects::{Kind, items, kind, name, text};
use berth_plan::render::quantity;
use http::{StatusCode, Uri};
use serde_json::{Value, json};

use super::{Response, plain};
use crate::translate::pod::HOSTS;
use crate::{Syncer, What};

const VERSION: &str = "metrics.k8s.io/v1beta1";

/// By the names of the management cluster's pods. Fails if that has no metrics API.
pub async fn measured(syncer: &Syncer) -> Result<BTreeMap<String, Value>> {
    let kind = Kind { api_version: VERSION.into(), name: "PodMetrics".into(), ..kind::POD };
    let all = syncer.management.list(&kind, Query::within(&syncer.config.namespace)).await?;
    Ok(all.into_iter().map(|it| (name(&it).to_owned(), it)).collect())
}

pub async fn answer(syncer: &Syncer, uri: &Uri) -> Result<Response> {
    let missing = || plain(StatusCode::NOT_FOUND, format!("there are no metrics at {}", uri.path()));
    let Some(path) = uri.path().strip_prefix("/apis/").and_then(|it| it.strip_prefix(VERSION)) else {
        return Ok(missing());
    };
    let parts: Vec<_> = path.split('/').filter(|it| !it.is_empty()).collect();
    let (kind, namespace, only) = match parts[..] {
        [] => return Ok(super::json(&discovery())),
        ["nodes", ref only @ ..] => (kind::NODE, None, only),
        ["pods"] => (kind::POD, None, &[][..]),
        ["namespaces", namespace, "pods", ref only @ ..] => (kind::POD, Some(namespace), only),
        _ => return Ok(missing()),
    };
    let asked: BTreeMap<_, _> = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
    let [labels, fields] = ["labelSelector", "fieldSelector"].map(|name| asked.get(name).map_or("", |it| it));
    let selected = syncer.tenant.list(&kind, Query { namespace, labels, fields, only_metadata: true }).await?;
    let (measured, kind_name) = (measured(syncer).await?, format!("{}Metrics", kind.name));
    let usage = |object: &Value| {
        let mut usage =
            if kind == kind::POD { of_pod(&measured, object)? } else { of_node(syncer, &measured, name(object))? };
        let own = &object["metadata"];
        usage["metadata"] = json!({ "name": own["name"], "namespace": own["namespace"], "labels": own["labels"] });
        (usage["apiVersion"], usage["kind"]) = (VERSION.into(), json!(kind_name));
        Some(usage)
    };
    let found: Vec<_> =
        selected.iter().filter(|it| only.iter().all(|own| name(it) == *own)).filter_map(usage).collect();
    Ok(match (only, found.first()) {
        ([], _) => super::json(
            &json!({ "apiVersion": VERSION, "kind": format!("{kind_name}List"), "metadata": {}, "items": found }),
        ),
        (_, one) => one.map_or_else(missing, super::json),
    })
}

fn discovery() -> Value {
    let resource = |name, kind, namespaced| json!({ "name": name, "singularName": "", "kind": kind, "namespaced": namespaced, "verbs": ["get", "list"] });
    let resources = [resource("nodes", "NodeMetrics", false), resource("pods", "PodMetrics", true)];
    json!({ "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": VERSION, "resources": resources })
}

fn of_pod(measured: &BTreeMap<String, Value>, pod: &Value) -> Option<Value> {
    let found = measured.get(&What::Pod.of(pod).management_name())?;
    let containers: Vec<_> = items(&found["containers"]).iter().filter(|it| it["name"] != HOSTS).collect();
    Some(json!({ "timestamp": found["timestamp"], "window": found["window"], "containers": containers }))
}

/// The sum of its pods.
fn of_node(syncer: &Syncer, measured: &BTreeMap<String, Value>, node: &str) -> Option<Value> {
    syncer.inside.get(&kind::NODE, "", node)?;
    let on_it = syncer.inside.all(&kind::POD, None).filter(|pod| pod["spec"]["nodeName"] == node);
    let pods: Vec<_> = on_it.filter_map(|pod| of_pod(measured, &pod)).collect();
    let containers = || pods.iter().flat_map(|pod| items(&pod["containers"]));
    let sum = |resource: &str| {
        containers().filter_map(|it| quantity::value(text(&it["usage"][resource]))).fold(0.0, |sum, it| sum + it)
    };
    let usage = json!({ "cpu": format!("{:.0}n", sum("cpu") * 1e9), "memory": format!("{:.0}", sum("memory")) });
    let window = pods.first().map_or("0s", |pod| text(&pod["window"]));
    Some(json!({ "timestamp": jiff::Timestamp::now(), "window": window, "usage": usage }))
}
