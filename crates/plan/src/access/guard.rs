//! The admission policy by which a request for a certificate has its writer's name, and a role that RBAC gives them.

use berth_api::GROUP;
use serde_json::json;

use crate::objects::{Key, Object, kind};
use crate::render::admission::{self, refusal};

const NAME: &str = "berth-access";
/// On `tenantclusters/ROLE`.
pub const VERB: &str = "connect";

pub fn keys() -> [Key; 2] {
    [kind::ADMISSION_POLICY, kind::ADMISSION_BINDING].map(|kind| Key::new(kind, "", NAME))
}

pub fn objects() -> [Object; 2] {
    let on = |resource, operations: &[&str]| json!({ "apiGroups": [GROUP], "apiVersions": ["*"], "resources": [resource], "operations": operations });
    let tenants = format!("authorizer.group('{GROUP}').resource('tenantclusters').namespace(request.namespace)");
    let is_own = "variables.user in ['', request.userInfo.username]";
    let validations = [
        refusal(
            // As a tool that restores the management cluster may.
            &format!(
                "request.operation != 'CREATE' || {is_own} \
                 || authorizer.group('').resource('users').name(variables.user).check('impersonate').allowed()"
            ),
            "'the spec names the user ' + string(variables.user) + ', and you are ' + request.userInfo.username",
        ),
        refusal(
            &format!(
                "request.resource.resource != 'accessrequests' \
                 || {tenants}.subresource(variables.spec.role).name(variables.spec.cluster).check('{VERB}').allowed()"
            ),
            &format!(
                "'you lack the verb {VERB} on tenantclusters/' + string(variables.spec.role) + ' for this tenant'"
            ),
        ),
        refusal(
            &format!("request.operation != 'DELETE' || {is_own} || {tenants}.check('delete').allowed()"),
            "'this claim is held by ' + string(variables.user) + ', and you may not delete tenants'",
        ),
    ];
    let policy = json!({
        "matchConstraints": { "resourceRules": [on("accessrequests", &["CREATE"]), on("tenantclaims", &["CREATE", "DELETE"])] },
        "variables": [
            { "name": "spec", "expression": "dyn(request.operation == 'DELETE' ? oldObject.spec : object.spec)" },
            { "name": "user", "expression": "dyn(variables.spec.?holder.orValue(variables.spec)).?user.orValue('')" },
        ],
        "validations": validations,
    });
    admission::enforced(NAME, &policy)
}
