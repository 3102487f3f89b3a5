//! ValidatingAdmissionPolicies of the management cluster.

use serde_json::{Value, json};

use crate::objects::{Object, kind};

/// A policy, and the binding by which it refuses.
pub fn enforced(name: &str, policy: &Value) -> [Object; 2] {
    let binding = json!({ "policyName": name, "validationActions": ["Deny"] });
    [
        Object::global(kind::ADMISSION_POLICY, name, json!({ "spec": policy })),
        Object::global(kind::ADMISSION_BINDING, name, json!({ "spec": binding })),
    ]
}

/// Both are CEL.
pub fn refusal(allowed: &str, message: &str) -> Value {
    json!({ "expression": allowed, "messageExpression": message, "reason": "Forbidden" })
}
