//! Finds out whether the management cluster enforces NetworkPolicies. Its API takes them either way.
//!
//! A pod dials two ports of the operator, of which its policy allows one. Its exit code is the result.

use std::net::IpAddr;

use berth_api::Reason;
use berth_api::roles::{ProbeConfig, port};
use berth_api::settings::Settings;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use serde_json::json;

use crate::diagnosis::last_end;
use crate::install;
use crate::objects::{HasFiles, Key, Object, PodExt, kind};
use crate::render::pod;
use crate::tenant::isolation::{berth_pods, tcp};
use crate::verdict::{Cause, Verdict};

const ROLE: &str = "probe";
const NAME: &str = "berth-network-probe";
const RESULT: &str = "policiesEnforced";

pub fn result_key(settings: &Settings) -> Key {
    Key::new(kind::CONFIG_MAP, &settings.namespace, NAME)
}

pub fn result(settings: &Settings, is_enforced: bool) -> Object {
    Object::verbatim(result_key(settings), json!({ "data": { RESULT: is_enforced.to_string() } }))
}

/// From the ConfigMap at [`result_key`].
pub fn verdict(result: &ConfigMap) -> Verdict {
    let message = "the management cluster does not enforce NetworkPolicies, so tenants' pods can reach its network and each other";
    let is_enforced = result.file(RESULT).is_some_and(|it| it == "true");
    is_enforced.then_some(()).ok_or_else(|| Cause::new(Reason::PoliciesNotEnforced, message))
}

/// The policy, and then the pod.
pub fn objects(settings: &Settings, operator: IpAddr) -> [Object; 2] {
    let policy = json!({
        "podSelector": { "matchLabels": install::labels(ROLE) },
        "policyTypes": ["Egress"],
        "egress": [{ "to": [berth_pods(settings, "operator")], "ports": tcp(&[port::REVIEW]) }],
    });
    let config = ProbeConfig { allowed: (operator, port::REVIEW).into(), forbidden: (operator, port::HEALTH).into() };
    let body = super::pod(settings, ROLE, pod::berth_role(ROLE, &settings.image, &config), json!({}));
    [(kind::NETWORK_POLICY, json!({ "spec": policy })), (kind::POD, body)]
        .map(|(kind, body)| Object::new(kind, &settings.namespace, NAME, body))
}

/// Whether policies are enforced, or why that is not known. `None` until the pod has ended.
pub fn outcome(pod: &Pod) -> Option<Result<bool, String>> {
    let end = pod.container_statuses().find_map(last_end)?;
    Some(match end.exit_code {
        0 => Ok(true),
        ProbeConfig::NOT_ENFORCED => Ok(false),
        code => Err(format!("its pod ended with code {code}: {}", end.message.as_deref().unwrap_or_default().trim())),
    })
}
