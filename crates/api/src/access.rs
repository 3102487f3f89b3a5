//! `AccessRequest`: a person's way into a tenant.
//!
//! Kubernetes' own CertificateSigningRequest belongs to no namespace, so a RoleBinding could not grant it.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::pod::ObjectName;
use crate::span::Span;

/// Put before a name from the management cluster, so that it cannot pass for one of the tenant's own.
pub const USER_PREFIX: &str = "management:";

checked_string! {
    /// A certificate signing request in PEM form. Only its public key counts.
    SigningRequest, 8192,
    "self.contains('-----BEGIN CERTIFICATE REQUEST-----')" => "must be a certificate signing request in PEM form, not in base64"
}

/// Who asks for which rights in which tenant.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "berth.dev",
    version = "v1alpha1",
    kind = "AccessRequest",
    doc = "Asks for a short-lived certificate for a tenant. Berth answers in the status, and deletes it after ten minutes.",
    namespaced,
    status = "AccessRequestStatus",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(name = "User", type_ = "string", json_path = ".spec.user"),
    printcolumn(name = "Role", type_ = "string", json_path = ".spec.role"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "self == oldSelf" => "cannot be changed: create another AccessRequest";
    "!has(self.identity) || self.role == 'admin'" => "needs the role admin", at ".identity";
]))]
pub struct AccessRequestSpec {
    /// The TenantCluster.
    pub cluster: ObjectName,
    /// Your name in the management cluster, as `kubectl auth whoami` prints it. Any other is refused.
    #[schemars(length(min = 1, max = 1024))]
    pub user: String,
    /// Your rights in the tenant. It takes the verb connect on tenantclusters/ROLE. An editor can act as any
    /// ServiceAccount, so that role guards against mistakes and no more.
    pub role: Role,
    /// For a key that you keep.
    pub request: SigningRequest,
    /// How long the certificate works, if not 24h. A policy may shorten it.
    pub ttl: Option<Span>,
    /// Makes the certificate that of another user, who has only the rights that the tenant's RBAC gives.
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Viewer,
    Editor,
    Admin,
}

impl Role {
    /// The mightiest first.
    pub const ALL: [Self; 3] = [Self::Admin, Self::Editor, Self::Viewer];

    /// In the tenant.
    pub fn group(self) -> String {
        format!("berth:{self}s")
    }

    /// The tenant's ClusterRole that its group has.
    pub fn cluster_role(self) -> &'static str {
        match self {
            Self::Viewer => "view",
            Self::Editor => "edit",
            Self::Admin => "cluster-admin",
        }
    }
}

checked_string! {
    /// A group in the tenant.
    Group, 256,
    "self != '' && self != 'system:masters'" => "cannot be empty or system:masters, which no RBAC limits: use berth:admins"
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// The user's name in the tenant.
    #[schemars(length(min = 1, max = 1024), extend("x-kubernetes-validations" = rules![
        "!self.startsWith('management:')" => "cannot begin with management:, which is for the asker's own name"
    ]))]
    pub user: String,
    /// The user's groups.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub groups: Vec<Group>,
}

/// Berth's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AccessRequestStatus {
    /// Ready is true once the request is signed.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// All that a kubeconfig needs but the key.
    pub access: Option<Access>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// The client certificate, in PEM form.
    pub certificate: String,
    /// When it stops working.
    #[schemars(with = "String")]
    pub expires_at: Timestamp,
    /// The URL of the tenant's API.
    pub server: String,
    /// The TLS server name to send, if not the URL's host.
    pub server_name: Option<String>,
    /// The CAs to trust, in PEM form.
    pub ca_bundle: String,
}
