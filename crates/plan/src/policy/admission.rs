//! What a policy forbids, as a ValidatingAdmissionPolicy, so that `kubectl apply` fails.
//!
//! It refuses only values that a write brings in. What was stored before stays editable, and [`super::effective`] judges it.

use berth_api::names::Name;
use berth_api::{GROUP, TenantPolicy};
use serde::Serialize;
use serde_json::{Value, json};

use super::effective::alternatives;
use super::exemptions::is_operator;
use super::fields::{SOURCES_OF_A_TENANT, SOURCES_OF_WORKERS, switches};
use crate::objects::{Object, Typed};
use crate::render::admission::{self, refusal};
use crate::spec_path::{cel, optional, part_of};

const KINDS: [&str; 6] = [
    "berthcontrolplanes",
    "berthcontrolplanetemplates",
    "tenantclusters",
    "tenantpools",
    "workerpools",
    "workerpools/scale",
];
/// Stands for the spec in a [`Check`]'s CEL.
const SPEC: &str = "SPEC";

struct Check {
    /// `spec` or `workers`.
    part: &'static str,
    field: &'static str,
    /// CEL for the list of values to judge.
    values: String,
    /// CEL for whether the value `v` is allowed. It can use `old`, the list before the write.
    allows: String,
    /// Without it, the message leaves out the value too.
    advice: Option<String>,
}

/// `namespaces` are those in which it holds.
pub fn objects(policy: &TenantPolicy, namespaces: &[String]) -> Vec<Object> {
    let checks = [tenant_checks(policy), worker_checks(policy)].into_iter().flatten().collect::<Vec<_>>();
    if checks.is_empty() || namespaces.is_empty() {
        return Vec::new();
    }
    let variable = |name: &str, expression: &str| json!({ "name": name, "expression": expression });
    let mut variables = vec![
        variable("has_spec", "request.resource.resource != 'workerpools'"),
        variable("has_workers", "!variables.has_spec || object.?spec.?template.?workers.hasValue()"),
    ];
    for part in ["spec", "workers"] {
        variables.push(variable(part, &part_of("object", part)));
        variables.push(variable(&format!("old_{part}"), &part_of("oldObject", part)));
    }
    let mut validations = Vec::new();
    for (index, Check { part, field, values, allows, advice }) in checks.iter().enumerate() {
        let [new, old] = ["", "old_"].map(|age| values.replace(SPEC, &format!("variables.{age}{part}")));
        let refused = format!(
            "dyn(!variables.has_{part} ? [] : [dyn(oldObject == null ? [] : {old})].map(old, dyn({new}).filter(v, !(v in old) && !({allows})))[0])"
        );
        variables.push(variable(&format!("refused{index}"), &refused));
        let start = format!("policy {}: {field} ", policy.name());
        let message = match advice {
            Some(advice) => {
                let end = json!(format!(" is not allowed ({advice})"));
                format!("{} + string(variables.refused{index}[0]) + {end}", json!(start))
            }
            None => json!(format!("{start}is not allowed")).to_string(),
        };
        validations.push(refusal(&format!("size(variables.refused{index}) == 0"), &message));
    }
    let places = json!({ "key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces });
    let writes =
        json!({ "apiGroups": [GROUP], "apiVersions": ["*"], "resources": KINDS, "operations": ["CREATE", "UPDATE"] });
    let spec = json!({
        "matchConstraints": { "namespaceSelector": { "matchExpressions": [places] }, "resourceRules": [writes] },
        "variables": variables,
        "validations": validations,
    });
    admission::enforced(&format!("berth-policy-{}", Name::new(policy.name()).short()), &spec).into()
}

fn tenant_checks(policy: &TenantPolicy) -> Vec<Check> {
    let allowed = &policy.spec.allowed;
    let or = |path, default| format!("[{}.orValue('{default}')]", optional(SPEC, path));
    let storage = format!(
        "[{} ? 'DataStore' : {} ? 'ConnectionSecret' : {} ? 'HostPath' : 'Etcd']",
        is_set("storage.dataStore"),
        is_set("storage.connectionSecret"),
        is_set("storage.etcd.volume.hostPath"),
    );
    let version = allowed.versions.as_ref().map(|patterns| {
        let starts: Value = patterns.iter().map(|it| format!("{}.", it.trim_start_matches('v'))).collect();
        let allows = format!("{starts}.exists(p, (v + '.').startsWith(p) || (v + '.').startsWith('v' + p))");
        Check {
            part: "spec",
            field: "version",
            values: cel(SPEC, "version"),
            allows,
            advice: Some(alternatives(patterns)),
        }
    });
    let lists = [
        version,
        among("spec", "endpoint.type", or("endpoint.type", "Gateway"), allowed.exposures.as_deref()),
        among("spec", "tunnel.provider", or("tunnel.provider", "Builtin"), allowed.tunnels.as_deref()),
        among("spec", "storage", storage, allowed.storage.as_deref()),
    ];
    let forbidden = |field, allows: &str| Check {
        part: "spec",
        field,
        values: cel(SPEC, field),
        allows: allows.into(),
        advice: None,
    };
    let switches =
        switches(allowed).into_iter().filter(|(_, is_off)| *is_off).map(|(it, _)| forbidden(it, "size(v) == 0"));
    // Either would outlast an expiry that is imposed. The operator passes on the pause of a Cluster.
    let lasting = [forbidden("deletion.protected", "!v"), forbidden("paused", &format!("!v || {}", is_operator()))];
    let lasting = lasting.into_iter().filter(|_| policy.spec.overrides.lifecycle.expire_after.is_some());
    lists
        .into_iter()
        .flatten()
        .chain(switches)
        .chain(lasting)
        .chain(sources(policy, "spec", &SOURCES_OF_A_TENANT))
        .collect()
}

fn worker_checks(policy: &TenantPolicy) -> Vec<Check> {
    let kind = format!("[{} ? 'Hosts' : {} ? 'Shared' : 'Virtual']", is_set("hosts"), is_set("shared"));
    // What the other pools take is more than an admission policy can see.
    let count = policy.spec.limits.workers.map(|most| Check {
        part: "workers",
        field: "replicas",
        values: cel(SPEC, "replicas"),
        allows: format!("v <= {most} || old.exists(before, v < before)"),
        advice: Some(format!("the namespace may have at most {most} workers")),
    });
    let kind = among("workers", "the worker kind", kind, policy.spec.allowed.workers.as_deref());
    kind.into_iter().chain(count).chain(sources(policy, "workers", &SOURCES_OF_WORKERS)).collect()
}

fn is_set(path: &str) -> String {
    format!("{}.hasValue()", optional(SPEC, path))
}

fn among<T: Serialize>(
    part: &'static str,
    field: &'static str,
    values: String,
    allowed: Option<&[T]>,
) -> Option<Check> {
    allowed.map(|allowed| Check {
        part,
        field,
        values,
        allows: format!("v in {}", json!(allowed)),
        advice: Some(alternatives(allowed)),
    })
}

fn sources(policy: &TenantPolicy, part: &'static str, paths: &[&'static str]) -> Vec<Check> {
    let Some(registries) = &policy.spec.allowed.registries else { return Vec::new() };
    let allows = format!(
        "{}.exists(r, (v.split('://')[size(v.split('://')) - 1] + '/').startsWith(r + '/'))",
        json!(registries)
    );
    let check = |field: &&'static str| Check {
        part,
        field,
        values: cel(SPEC, field),
        allows: allows.clone(),
        advice: Some(alternatives(registries)),
    };
    paths.iter().map(check).collect()
}
