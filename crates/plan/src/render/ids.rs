//! The user and the group that unprivileged pods run as.

use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};

use crate::objects::{Typed, merged};

const NOBODY: u32 = 65532;
/// OpenShift gives each namespace blocks of ids, as `FIRST/COUNT` or `FIRST-LAST`, and refuses pods with others.
const USERS_ANNOTATION: &str = "openshift.io/sa.scc.uid-range";
const GROUPS_ANNOTATION: &str = "openshift.io/sa.scc.supplemental-groups";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodIds {
    user: u32,
    group: u32,
}

impl Default for PodIds {
    fn default() -> Self {
        Self { user: NOBODY, group: NOBODY }
    }
}

impl PodIds {
    pub fn of(namespace: &Namespace) -> Self {
        let first = |annotation| namespace.annotation(annotation)?.split(['/', '-']).next()?.trim().parse().ok();
        let user = first(USERS_ANNOTATION).unwrap_or(NOBODY);
        Self { user, group: first(GROUPS_ANNOTATION).unwrap_or(user) }
    }

    /// The pod's part of the `restricted` Pod Security level.
    pub fn security_context(self) -> Value {
        let Self { user, group } = self;
        let ids = json!({ "runAsUser": user, "runAsGroup": group, "fsGroup": group, "fsGroupChangePolicy": "OnRootMismatch" });
        merged(as_the_image_says(), ids)
    }
}

/// The same for Berth's own image with no claim or Secret, which runs as any user but root.
pub fn as_the_image_says() -> Value {
    json!({ "runAsNonRoot": true, "seccompProfile": { "type": "RuntimeDefault" } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_the_first_of_the_namespaces_blocks() {
        for (users, groups, expected) in [
            (None, None, (NOBODY, NOBODY)),
            (Some("1000620000/10000"), None, (1_000_620_000, 1_000_620_000)),
            (Some("2000-2999"), Some("5000/10,7000/10"), (2000, 5000)),
        ] {
            let annotations =
                berth_api::without_empty_fields(json!({ USERS_ANNOTATION: users, GROUPS_ANNOTATION: groups }));
            let PodIds { user, group } =
                PodIds::of(&Namespace::from_json(&json!({ "metadata": { "annotations": annotations } })).unwrap());
            assert_eq!((user, group), expected);
        }
    }
}
