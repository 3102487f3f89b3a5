//! The fields by which a spec brings in programs of its own choosing, and what a policy refuses of them.

use std::collections::BTreeMap;

use berth_api::policy::Allowed;
use serde_json::{Value, json};

use crate::objects::{items, merged};
use crate::spec_path::values;

/// Those that name an image, a registry or a repository of charts.
pub const SOURCES_OF_A_TENANT: [&str; 15] = [
    "addons.charts[].repository",
    "addons.coreDNS.image",
    "addons.kubeProxy.image",
    "addons.metrics.image",
    "controlPlane.apiServer.image",
    "controlPlane.controllerManager.image",
    "controlPlane.extraContainers[].image",
    "controlPlane.scheduler.image",
    "controlPlane.sidecar.image",
    "images.registry",
    "storage.etcd.image",
    "storage.kine.image",
    "tunnel.agent.image",
    "tunnel.konnectivity.agent.image",
    "tunnel.konnectivity.server.image",
];
pub const SOURCES_OF_WORKERS: [&str; 2] = ["virtual.image", "virtual.images.registry"];

/// The fields of a tenant that a policy can forbid outright, each with whether it does.
pub fn switches(allowed: &Allowed) -> [(&'static str, bool); 3] {
    [
        ("controlPlane.extraContainers", !allowed.extra_containers.0),
        ("controlPlane.extraVolumes", !allowed.extra_containers.0),
        ("kubelet.config", !allowed.kubelet_config.0),
    ]
}

/// The path of each source that is refused, and why.
pub fn refused_sources(spec: &Value, paths: &[&'static str], allowed: &Allowed) -> Vec<(&'static str, String)> {
    let Some(registries) = &allowed.registries else { return Vec::new() };
    let is_allowed = |source: &str| {
        let place = format!("{}/", source.split_once("://").map_or(source, |(_, place)| place));
        registries.iter().any(|registry| place.starts_with(&format!("{}/", registry.0)))
    };
    let refusal = |path: &&'static str| {
        let source = values(spec, path).into_iter().filter_map(Value::as_str).find(|source| !is_allowed(source))?;
        Some((*path, super::effective::not_among(path, &source, registries)))
    };
    paths.iter().filter_map(refusal).collect()
}

/// The same for all of a tenant's fields.
pub fn refused(spec: &Value, allowed: &Allowed) -> Vec<(&'static str, String)> {
    let switches = switches(allowed).into_iter().filter(|(path, is_off)| *is_off && set_at(spec, path).is_some());
    let switches = switches.map(|(path, _)| (path, format!("{path} is not allowed")));
    switches.chain(refused_sources(spec, &SOURCES_OF_A_TENANT, allowed)).collect()
}

/// What a tenant's spec has in these fields, by [`field_of`].
pub fn in_use(spec: &Value) -> BTreeMap<String, Value> {
    let paths = SOURCES_OF_A_TENANT.into_iter().chain(switches(&Allowed::default()).map(|(path, _)| path));
    paths.map(field_of).filter_map(|field| Some((field.to_owned(), set_at(spec, field)?.clone()))).collect()
}

/// Gives the field of `path` the value that was [`in_use`]. Returns the field if that has changed it.
pub fn put_back(spec: &mut Value, path: &'static str, used: &BTreeMap<String, Value>) -> Option<&'static str> {
    let field = field_of(path);
    let (asked, used) = (set_at(spec, field), used.get(field));
    let held = match asked {
        Some(Value::Array(asked)) => Some(held_items(asked, used.map(items).unwrap_or_default(), path)),
        _ => used.cloned(),
    };
    let field = Some(field).filter(|_| asked != held.as_ref())?;
    let (holder, name) = field.rsplit_once('.')?;
    let holder = spec.pointer_mut(&format!("/{}", holder.replace('.', "/")))?.as_object_mut()?;
    holder.remove(name);
    holder.extend(held.map(|value| (name.to_owned(), value)));
    Some(field)
}

/// An item that the spec has dropped stays out: it may name a Secret that the spec's writer may not get.
fn held_items(asked: &[Value], used: &[Value], path: &str) -> Value {
    let held = |item: &Value| {
        let Some((_, source)) = path.split_once("[].") else { return used.contains(item).then(|| item.clone()) };
        let before = used.iter().find(|it| it["name"] == item["name"] && it["namespace"] == item["namespace"])?;
        Some(merged(item.clone(), json!({ source: before[source] })))
    };
    asked.iter().filter_map(held).collect()
}

fn field_of(path: &str) -> &str {
    path.split_once("[]").map_or(path, |(list, _)| list)
}

fn set_at<'a>(spec: &'a Value, field: &str) -> Option<&'a Value> {
    values(spec, field).pop().filter(|value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()))
}
