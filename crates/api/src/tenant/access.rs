use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Oidc {
    /// The issuer, exactly as its tokens name it. The API server dials it from its own pod.
    #[serde(rename = "issuerURL")]
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = rules![
        "self.matches('^https://[^/?#@ ]+(/[^?# ]*)?$')" => "must be an https URL with no user, query or fragment"
    ]))]
    pub issuer_url: String,
    /// The audience that tokens must have.
    #[serde(rename = "clientID")]
    #[schemars(length(min = 1, max = 1024))]
    pub client_id: String,
    /// The claim that holds the user's name.
    #[serde(default = "subject")]
    #[schemars(length(min = 1, max = 256))]
    pub username_claim: String,
    /// Put before user names, so that none can pass for one of the cluster's own. It may be empty.
    #[serde(default = "prefix")]
    pub username_prefix: String,
    /// The claim that holds the user's groups.
    #[serde(default = "groups")]
    #[schemars(length(min = 1, max = 256))]
    pub groups_claim: String,
    /// Put before group names, likewise.
    #[serde(default = "prefix")]
    pub groups_prefix: String,
    /// Claims that tokens must have, with these values.
    #[serde(default)]
    pub required_claims: BTreeMap<String, String>,
    /// The CAs that the issuer's certificate comes from, in PEM form, if it is not a public one.
    #[schemars(length(max = 65536), extend("x-kubernetes-validations" = rules![
        "self.contains('-----BEGIN CERTIFICATE-----')" => "must hold certificates in PEM form, not in base64"
    ]))]
    pub ca_bundle: Option<String>,
}

fn subject() -> String {
    "sub".into()
}

fn groups() -> String {
    "groups".into()
}

fn prefix() -> String {
    "oidc:".into()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Audit {
    /// How much is logged of a request that no rule covers. Probes and leases are left out, and of Secrets, ConfigMaps
    /// and tokens only the metadata is logged.
    pub level: AuditLevel,
    /// The first rule that covers a request sets its level.
    #[schemars(length(max = 64))]
    pub rules: Vec<AuditRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AuditLevel {
    None,
    #[default]
    Metadata,
    Request,
    RequestResponse,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AuditRule {
    /// How much is logged.
    pub level: AuditLevel,
    /// The users that it covers. Like each list below, it covers all when empty.
    pub users: Vec<String>,
    /// The groups of those users.
    pub user_groups: Vec<String>,
    /// The verbs, such as create.
    pub verbs: Vec<String>,
    /// The namespaces.
    pub namespaces: Vec<String>,
    /// The resources, written as for kubectl: pods, pods/exec or deployments.apps.
    pub kinds: Vec<String>,
}
