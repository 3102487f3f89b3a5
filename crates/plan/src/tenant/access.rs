//! The API server's files for OIDC and for audit logging.

use berth_api::tenant::{Audit, AuditLevel, AuditRule, ControlPlane, Oidc};
use berth_api::without_empty_fields;
use serde_json::{Value, json};

use super::credentials::path;
use crate::objects::merged;
use crate::render::kubeconfig::yaml;

const AUTHENTICATION: &str = "authentication.yaml";
const AUDIT: &str = "audit.yaml";

pub fn files(settings: &ControlPlane) -> impl Iterator<Item = (&'static str, String)> {
    let files =
        [(AUTHENTICATION, settings.oidc.as_ref().map(authentication)), (AUDIT, settings.audit.as_ref().map(audit))];
    files.into_iter().filter_map(|(name, content)| Some((name, yaml(&without_empty_fields(content?)))))
}

pub fn flags(settings: &ControlPlane) -> Vec<String> {
    let oidc = settings.oidc.iter().flat_map(|_| flags! { "authentication-config" => path(AUTHENTICATION) });
    // To stdout, which it has to itself: the API server's own log goes to stderr.
    let audit =
        settings.audit.iter().flat_map(|_| flags! { "audit-policy-file" => path(AUDIT), "audit-log-path" => "-" });
    oidc.chain(audit).collect()
}

fn authentication(oidc: &Oidc) -> Value {
    let required = oidc.required_claims.iter().map(|(claim, value)| json!({ "claim": claim, "requiredValue": value }));
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1beta1",
        "kind": "AuthenticationConfiguration",
        "jwt": [{
            "issuer": { "url": oidc.issuer_url, "audiences": [oidc.client_id], "certificateAuthority": oidc.ca_bundle },
            "claimValidationRules": required.collect::<Value>(),
            "claimMappings": {
                "username": { "claim": oidc.username_claim, "prefix": oidc.username_prefix },
                "groups": { "claim": oidc.groups_claim, "prefix": oidc.groups_prefix },
            },
        }],
    })
}

fn audit(audit: &Audit) -> Value {
    let of = |level, kinds: &[&str]| AuditRule {
        level,
        kinds: kinds.iter().map(|&it| it.into()).collect(),
        ..AuditRule::default()
    };
    let sensitive = ["secrets", "configmaps", "serviceaccounts/token", "tokenreviews.authentication.k8s.io"];
    let at_most_metadata = if audit.level == AuditLevel::None { AuditLevel::None } else { AuditLevel::Metadata };
    let mut rules: Vec<_> = audit.rules.iter().map(rule).collect();
    rules.push(json!({ "level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/metrics"] }));
    let own =
        [of(AuditLevel::None, &["leases.coordination.k8s.io"]), of(at_most_metadata, &sensitive), of(audit.level, &[])];
    rules.extend(own.iter().map(rule));
    json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules })
}

fn rule(rule: &AuditRule) -> Value {
    let resources = rule.kinds.iter().map(|kind| {
        let (whole, part) = kind.split_at(kind.find('/').unwrap_or(kind.len()));
        let (resource, group) = whole.split_once('.').unwrap_or((whole, ""));
        json!({ "group": group, "resources": [format!("{resource}{part}")] })
    });
    merged(json!(rule), json!({ "kinds": null, "resources": resources.collect::<Value>() }))
}
