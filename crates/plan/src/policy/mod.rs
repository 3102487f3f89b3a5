//! Which policy holds in a namespace, and what follows from it.

mod admission;
pub mod effective;
pub mod exemptions;
mod fields;
pub mod lifecycle;
pub mod namespaces;
pub mod planner;
#[cfg(test)]
mod tests;

use berth_api::settings::Settings;
use berth_api::{Reason, TenantPolicy};
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::objects::Typed;
use crate::verdict::Cause;

pub const ROLE: &str = "policy";

/// The one policy that holds: of those that select `namespace`, that of the highest priority, then the first by name.
pub fn holding<'a>(
    policies: &'a [TenantPolicy],
    namespace: &Namespace,
    settings: &Settings,
) -> Option<&'a TenantPolicy> {
    let candidates = policies.iter().filter(|policy| selects(policy, namespace, settings));
    candidates.min_by_key(|policy| (std::cmp::Reverse(policy.spec.priority), policy.name_any()))
}

pub fn selects(policy: &TenantPolicy, namespace: &Namespace, settings: &Settings) -> bool {
    // A quota or a Pod Security level in these could stop the management cluster, or Berth.
    let is_spared = namespace.name().starts_with("kube-") || namespace.name() == settings.namespace;
    // That of a tenant's pods follows the policy of the tenant's own.
    let is_spared = is_spared || crate::shared::namespace::is_of_workloads(namespace);
    !is_spared && !policy.is_deleted() && selector(policy).is_ok_and(|it| it.matches(namespace.labels()))
}

pub fn selector(policy: &TenantPolicy) -> Result<Selector, Cause> {
    let selector = Selector::try_from(policy.spec.namespace_selector.clone());
    selector.map_err(|why| Cause::new(Reason::BadSelector, format!("namespaceSelector selects nothing: {why}")))
}
