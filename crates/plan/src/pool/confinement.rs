//! What keeps a tenant's admin from being root on a management node. Privilege is granted, never assumed.

use berth_api::names::PRIVILEGED_WORKERS_LABEL;
use berth_api::pool::{Confinement, WorkerPoolSpec};
use berth_api::settings::Settings;
use berth_api::shared::Level;
use berth_api::workers::VirtualWorkers;
use k8s_openapi::api::core::v1::{Namespace, PodSpec};

use crate::objects::Typed;

/// Only the platform's admin makes RuntimeClasses, so the name is theirs.
pub(super) fn is_kata(runtime_class: Option<&str>) -> bool {
    runtime_class.is_some_and(|class| class.contains("kata"))
}

/// A worker mounts and makes cgroups, so whatever its security context, it is as good as root unless one of these holds.
fn of_pods(host_users: Option<bool>, runtime_class: Option<&str>) -> Confinement {
    match host_users {
        _ if is_kata(runtime_class) => Confinement::Kata,
        Some(false) => Confinement::UserNamespace,
        _ => Confinement::Privileged,
    }
}

pub fn of_template(pods: &PodSpec) -> Confinement {
    of_pods(pods.host_users, pods.runtime_class_name.as_deref())
}

pub fn of(spec: &WorkerPoolSpec) -> Confinement {
    match (&spec.hosts, spec.shared.as_ref().map(|it| it.pod_security)) {
        (Some(_), _) => Confinement::Machine,
        (None, Some(Level::Baseline)) => Confinement::Baseline,
        (None, Some(Level::Restricted)) => Confinement::Restricted,
        (None, None) => of_pods(spec.r#virtual.host_users, spec.r#virtual.runtime_class_name.as_deref()),
    }
}

/// Why a new pool cannot be privileged, if it cannot.
pub fn missing_grant(namespace: &Namespace, settings: &Settings) -> Option<String> {
    let is_granted = namespace.label(PRIVILEGED_WORKERS_LABEL).map_or(settings.privileged_workers, |it| it == "true");
    (!is_granted).then(|| {
        format!(
            "virtual workers would be privileged, so the tenant's admin could become root on a management node. Use \
             shared workers (`berth create --shared`), hosts, or a runtime that confines them (virtual.runtimeClassName \
             or virtual.hostUsers), or have the platform's admin run `kubectl label namespace {} \
             {PRIVILEGED_WORKERS_LABEL}=true --overwrite`",
            namespace.name()
        )
    })
}

/// Returns why `workers` are refused, if they are. Those that `run` confined then stay so. Those that run privileged
/// need no grant.
pub fn hold_unless_granted(
    workers: &mut VirtualWorkers,
    run: Option<&PodSpec>,
    namespace: &Namespace,
    settings: &Settings,
) -> Option<String> {
    let asked = of_pods(workers.host_users, workers.runtime_class_name.as_deref());
    if asked != Confinement::Privileged || run.map(of_template) == Some(asked) {
        return None;
    }
    let refusal = missing_grant(namespace, settings)?;
    if let Some(run) = run {
        workers.host_users = run.host_users;
        workers.runtime_class_name = run.runtime_class_name.as_deref().map(Into::into);
    }
    Some(refusal)
}
