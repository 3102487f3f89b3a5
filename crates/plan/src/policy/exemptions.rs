//! The admission policy by which only the operator can mark a tenant as one that a TenantPolicy's sleep, backups and
//! expiry leave out.

use berth_api::GROUP;
use berth_api::restore::DRILL_ANNOTATION;
use berth_api::tenant_pool::SPARE_LABEL;
use serde_json::json;

use crate::objects::Object;
use crate::render::admission::{self, refusal};

/// CEL. No shipped role has this right, and whoever has it can change the count of an expiry anyway.
pub(super) fn is_operator() -> String {
    format!(
        "authorizer.group('{GROUP}').resource('tenantclusters').subresource('status').namespace(request.namespace)\
         .check('patch').allowed()"
    )
}

pub fn objects() -> [Object; 2] {
    let only_by_operator = |(part, key): (&str, &str)| {
        let [new, old] = ["object", "oldObject"].map(|it| format!("{it}.metadata.?{part}[?'{key}']"));
        let allowed = format!("!{new}.hasValue() || (oldObject != null && {new} == {old}) || {}", is_operator());
        refusal(&allowed, &format!("'only Berth sets {key}'"))
    };
    let writes = json!({ "apiGroups": [GROUP], "apiVersions": ["*"], "resources": ["tenantclusters"], "operations": ["CREATE", "UPDATE"] });
    let validations = [("labels", SPARE_LABEL), ("annotations", DRILL_ANNOTATION)].map(only_by_operator);
    let policy = json!({ "matchConstraints": { "resourceRules": [writes] }, "validations": validations });
    admission::enforced("berth-exemptions", &policy)
}
