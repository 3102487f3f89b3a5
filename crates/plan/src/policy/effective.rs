//! From a spec and a policy to the spec that Berth acts on. Nothing else in Berth looks at what a policy allows or
//! overrides.
//!
//! A policy never stops what runs. Where a running tenant's spec is forbidden, it goes on with the values that it last
//! ran with, and a pool keeps the workers that it has.

use std::collections::BTreeMap;

use berth_api::minors::MINORS;
use berth_api::pod::PodSettings;
use berth_api::policy::{Allowed, Placement, PolicyEffect, StorageKind, WorkerKind, WorkerOverrides};
use berth_api::settings::Settings;
use berth_api::shared::{Level, SharedWorkers};
use berth_api::tenant::{Backend, Endpoint, Storage, TenantClusterSpec, Tunnel, TunnelProvider};
use berth_api::version::{DEFAULT_VERSION, Version, VersionText};
use berth_api::workers::VirtualWorkers;
use berth_api::{Reason, TenantCluster, TenantPolicy, WorkerPool};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PodSpec};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::namespaces::POD_SECURITY_LABEL;
use super::{fields, lifecycle};
use crate::objects::{HasFiles, Inventory, Key, Object, Typed, kind, text};
use crate::pool::confinement;
use crate::render::flags;
use crate::tenant::Home;
use crate::verdict::{Cause, Verdict};

const FILE: &str = "admitted.json";

pub struct Effective<R> {
    /// A copy with the effective spec.
    pub resource: R,
    pub effect: Option<PolicyEffect>,
    /// `None` where nothing could forbid it.
    pub allowed: Option<Verdict>,
    /// Whether the namespace or the policy would refuse its pods, so that none that runs may be replaced.
    pub is_irreplaceable: bool,
}

/// What a tenant last ran with, of the fields that can be refused later.
#[derive(Serialize, Deserialize)]
pub struct Admitted {
    pub version: VersionText,
    endpoint: Endpoint,
    tunnel: Tunnel,
    /// That which is in use, and during a move the next.
    #[serde(default)]
    pub storage: Vec<Storage>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    fields: BTreeMap<String, Value>,
}

impl Admitted {
    pub fn find(home: &Home, inventory: &Inventory) -> Option<Self> {
        serde_json::from_str(&inventory.get::<ConfigMap>(&Self::key(home))?.file(FILE)?).ok()
    }

    pub fn object(resource: &TenantCluster, next: Option<&Storage>) -> Object {
        let (home, spec) = (&Home::of(resource), &resource.spec);
        let storage = [&spec.storage].into_iter().chain(next).cloned().collect();
        let admitted = Self {
            version: resource.version().unwrap_or_else(|| VersionText(DEFAULT_VERSION.to_string())),
            endpoint: spec.endpoint.clone(),
            tunnel: spec.tunnel.clone(),
            storage,
            fields: fields::in_use(&json!(spec)),
        };
        Object::verbatim(Self::key(home), json!({ "data": { FILE: json!(admitted).to_string() } }))
    }

    fn key(home: &Home) -> Key {
        home.key(kind::CONFIG_MAP, home.name.data("admitted"))
    }
}

/// `neighbours` are the namespace's tenants, and matter only if the policy limits their number.
pub fn tenant(
    asked: &TenantCluster,
    policy: Option<&TenantPolicy>,
    admitted: Option<&Admitted>,
    neighbours: &[TenantCluster],
) -> Effective<TenantCluster> {
    let mut resource = asked.clone();
    // An upgrade that is under way goes on when the field is removed.
    resource.spec.version = asked.spec.version.clone().or(admitted.map(|it| it.version.clone()));
    let Some(policy) = policy else {
        return Effective { resource, effect: None, allowed: None, is_irreplaceable: false };
    };
    let [version, exposure, tunnel, storage] = refusals(&resource, &policy.spec.allowed);
    let (spec, rules) = (&mut resource.spec, &policy.spec);
    let mut changes = Changes::default();
    let refused_fields = fields::refused(&json!(spec), &rules.allowed);
    if let Some(admitted) = admitted {
        let mut held = json!(spec);
        let put_back =
            refused_fields.iter().filter_map(|(path, _)| fields::put_back(&mut held, path, &admitted.fields));
        changes.0.extend(put_back.map(|field| format!("spec.{field}")));
        *spec = serde_json::from_value(held).unwrap_or_else(|_| spec.clone());
    }
    let sleep = lifecycle::sleep(asked, policy);
    changes.set("sleep.afterIdle", &mut spec.sleep.after_idle, Some(sleep.after_idle));
    changes.set("sleep.schedule", &mut spec.sleep.schedule, Some(sleep.schedule));
    changes.set("sleep.depth", &mut spec.sleep.depth, Some(sleep.depth));
    changes.set("backup", &mut spec.backup, Some(lifecycle::backup(asked, Some(policy))));
    changes.place("controlPlane.pod", &mut spec.control_plane.pod, &rules.overrides.control_plane);
    if spec.storage.backend().is_managed_etcd() {
        changes.place("storage.etcd.pod", &mut spec.storage.etcd.pod, &rules.overrides.control_plane);
    }

    if rules.allowed.tunnels.as_ref().is_some_and(|allowed| !allowed.contains(&TunnelProvider::None)) {
        let flags = &mut spec.control_plane.api_server.extra_args;
        let kept = flags.iter().filter(|flag| flags::name(flag) != "egress-selector-config-file").cloned().collect();
        changes.set("controlPlane.apiServer.extraArgs", flags, Some(kept));
    }

    if let Some(admitted) = admitted {
        changes.set("version", &mut spec.version, version.as_ref().map(|_| Some(admitted.version.clone())));
        changes.set("endpoint", &mut spec.endpoint, exposure.as_ref().map(|_| admitted.endpoint.clone()));
        changes.set("tunnel", &mut spec.tunnel, tunnel.as_ref().map(|_| admitted.tunnel.clone()));
    }
    let has_run = |tenant: &TenantCluster| tenant.status.as_ref().is_some_and(|status| status.record.is_some());
    let rank = |tenant: &TenantCluster| (!has_run(tenant), tenant.creation_timestamp(), tenant.name_any());
    let is_allowed = |other: &TenantCluster| {
        refusals(other, &rules.allowed) == [const { None }; 4]
            && fields::refused(&json!(other.spec), &rules.allowed).is_empty()
    };
    let takes_a_place = |other: &&TenantCluster| has_run(other) || is_allowed(other);
    let ahead =
        neighbours.iter().filter(takes_a_place).filter(|other| other.uid() != asked.uid() && rank(other) < rank(asked));
    let ahead = ahead.count();
    let count = rules.limits.tenants.filter(|most| ahead >= usize::from(*most));
    let count = count.map(|most| format!("the namespace may have at most {most} tenants"));

    let consequence = if admitted.is_some() { "It goes on as it ran" } else { "It is not started" };
    let of_fields = refused_fields.into_iter().map(|(_, why)| Some(why));
    let refusals = [version, exposure, tunnel, storage].into_iter().chain(of_fields).chain([count]);
    changes.into_effective(resource, policy, refusals, consequence)
}

fn refusals(resource: &TenantCluster, allowed: &Allowed) -> [Option<String>; 4] {
    let (spec, asked) = (&resource.spec, resource.version().filter(|asked| !allows_version(allowed, asked)));
    [
        asked.zip(allowed.versions.as_ref()).map(|(asked, patterns)| not_among("version", &asked, patterns)),
        refusal("endpoint.type", spec.endpoint.exposure, allowed.exposures.as_deref()),
        refusal("tunnel.provider", spec.tunnel.provider, allowed.tunnels.as_deref()),
        refusal("storage", storage_kind(spec), allowed.storage.as_deref()),
    ]
}

fn allows_version(allowed: &Allowed, version: &str) -> bool {
    let dotted = |text: &str| format!("{}.", text.trim_start_matches('v'));
    allowed.versions.as_ref().is_none_or(|patterns| patterns.iter().any(|it| dotted(version).starts_with(&dotted(it))))
}

/// For a new tenant that names none: the installation's default, or else the newest that the policy allows.
pub fn default_version(settings: &Settings, policy: Option<&TenantPolicy>) -> Version {
    let usual = settings.default_version();
    let Some(allowed) = policy.map(|it| &it.spec.allowed).filter(|it| !allows_version(it, &usual.to_string())) else {
        return usual;
    };
    let named = allowed.versions.iter().flatten().filter_map(|pattern| pattern.parse().ok());
    let known = MINORS.into_iter().map(|minor| minor.version).filter(|it| allows_version(allowed, &it.to_string()));
    named.chain(known).max().unwrap_or(usual)
}

fn storage_kind(spec: &TenantClusterSpec) -> StorageKind {
    match spec.storage.backend() {
        Backend::DataStore => StorageKind::DataStore,
        Backend::ConnectionSecret => StorageKind::ConnectionSecret,
        Backend::HostPath => StorageKind::HostPath,
        Backend::Claim | Backend::EmptyDir => StorageKind::Etcd,
    }
}

/// What a pool has already.
#[derive(Default)]
pub struct Existing {
    /// The size of its StatefulSet, or the number of its hosts or Nodes.
    pub workers: i32,
    /// The template of its StatefulSet.
    pub pods: Option<PodSpec>,
}

/// `neighbours` are the namespace's pools, and matter only if the policy limits their workers. `nodes` says whether the
/// management nodes can confine workers, once that is known.
pub fn pool(
    asked: &WorkerPool,
    existing: &Existing,
    (settings, policy): (&Settings, Option<&TenantPolicy>),
    nodes: Option<&Verdict>,
    namespace: &Namespace,
    neighbours: &[WorkerPool],
) -> Effective<WorkerPool> {
    let (mut resource, mut changes) = (asked.clone(), Changes::default());
    let (spec, rules) = (&mut resource.spec, policy.map(|policy| policy.spec.clone()).unwrap_or_default());
    let labelled = namespace.label(POD_SECURITY_LABEL).unwrap_or_default().to_owned();
    let level = rules.pod_security.map_or(labelled, super::namespaces::label_value);
    let (mut security, kind) = (None, spec.kind());
    if let Some(workers) = &mut spec.shared {
        changes.of_shared(workers, rules.overrides.workers, level == "restricted");
    } else if kind == WorkerKind::Virtual {
        changes.of_virtual(&mut spec.r#virtual, rules.overrides.workers);
        let (workers, run) = (&mut spec.r#virtual, existing.pods.as_ref());
        let unknown = Err(Cause::new(Reason::Waiting, "Berth is finding out whether the nodes can confine workers"));
        if nodes.is_none() && run.is_none() && confinement::depends_on_nodes(workers, run) {
            return Effective { resource, effect: None, allowed: Some(unknown), is_irreplaceable: true };
        }
        let nodes = nodes.unwrap_or(&unknown);
        let contradiction = confinement::choose(workers, run, nodes);
        let needs_level = workers.security_context.is_none() || confinement::asks_for_privilege(workers);
        security = (needs_level && ["baseline", "restricted"].contains(&&*level))
            .then(|| format!("the namespace's Pod Security level is {level}, and virtual workers need privileged"))
            .or(contradiction)
            .or(confinement::hold_unless_granted(workers, run, namespace, (settings, nodes)));
    }
    let kind = refusal("the worker kind", kind, rules.allowed.workers.as_deref());

    let source =
        fields::refused_sources(&json!(spec), &fields::SOURCES_OF_WORKERS, &rules.allowed).pop().map(|it| it.1);
    let running = |pool: &WorkerPool| pool.status.as_ref().and_then(|status| status.replicas).unwrap_or_default();
    let age = |pool: &WorkerPool| (pool.creation_timestamp(), pool.name_any());
    let claim = |other: &WorkerPool| running(other).max(if age(other) < age(asked) { other.spec.replicas } else { 0 });
    let taken: i32 = neighbours.iter().filter(|other| other.uid() != asked.uid()).map(claim).sum();
    let room = rules.limits.workers.map_or(i32::MAX, |most| (i32::from(most) - taken).max(0));
    let count = rules.limits.workers.filter(|_| spec.replicas > room);
    let count =
        count.map(|most| format!("the namespace may have at most {most} workers, which leaves {room} for this pool"));
    let room = if kind.is_some() || security.is_some() || source.is_some() { 0 } else { room };
    let replicas = spec.replicas.min(room.max(existing.workers));
    changes.set("replicas", &mut spec.replicas, Some(replicas));

    let is_irreplaceable = security.is_some() || source.is_some();
    let Some(policy) = policy else {
        let allowed = security.map(|why| Err(Cause::new(Reason::Forbidden, why)));
        return Effective { resource, effect: None, allowed, is_irreplaceable };
    };
    let effective =
        changes.into_effective(resource, policy, [kind, security, source, count], "It gets no more workers");
    Effective { is_irreplaceable, ..effective }
}

fn refusal<T: PartialEq + Serialize + Copy>(field: &str, value: T, allowed: Option<&[T]>) -> Option<String> {
    allowed.filter(|allowed| !allowed.contains(&value)).map(|allowed| not_among(field, &value, allowed))
}

pub(super) fn not_among<T: Serialize>(field: &str, value: &impl Serialize, allowed: &[T]) -> String {
    format!("{field} {} is not allowed ({})", text(&json!(value)), alternatives(allowed))
}

pub(super) fn alternatives<T: Serialize>(allowed: &[T]) -> String {
    let allowed: Vec<_> = allowed.iter().map(|it| text(&json!(it)).to_owned()).collect();
    if allowed.is_empty() { "none is".to_owned() } else { format!("use {}", allowed.join(" or ")) }
}

/// The paths of the fields that were given another value.
#[derive(Default)]
struct Changes(Vec<String>);

impl Changes {
    fn set<T: PartialEq>(&mut self, path: &str, field: &mut T, value: Option<T>) {
        if let Some(value) = value.filter(|value| value != field) {
            *field = value;
            self.0.push(format!("spec.{path}"));
        }
    }

    fn place(&mut self, path: &str, pod: &mut PodSettings, placement: &Placement) {
        let Placement { affinity, node_selector, priority_class_name } = placement.clone();
        self.set(&format!("{path}.affinity"), &mut pod.affinity, affinity.map(Some));
        self.set(&format!("{path}.nodeSelector"), &mut pod.node_selector, node_selector);
        self.set(&format!("{path}.priorityClassName"), &mut pod.priority_class_name, priority_class_name.map(Some));
    }

    fn of_virtual(&mut self, workers: &mut VirtualWorkers, overrides: WorkerOverrides) {
        self.place("virtual.pod", &mut workers.pod, &overrides.placement);
        self.set("virtual.securityContext", &mut workers.security_context, overrides.security_context.map(Some));
        self.set("virtual.runtimeClassName", &mut workers.runtime_class_name, overrides.runtime_class_name.map(Some));
        self.set("virtual.hostUsers", &mut workers.host_users, overrides.host_users.map(Some));
    }

    fn of_shared(&mut self, workers: &mut SharedWorkers, overrides: WorkerOverrides, is_restricted: bool) {
        let Placement { affinity, node_selector, priority_class_name } = overrides.placement;
        self.set("shared.capacity", &mut workers.capacity, overrides.capacity);
        self.set("shared.nodeAffinity", &mut workers.node_affinity, affinity.map(|it| it.node_affinity));
        self.set("shared.nodeSelector", &mut workers.node_selector, node_selector);
        self.set("shared.priorityClassName", &mut workers.priority_class_name, priority_class_name.map(Some));
        self.set("shared.runtimeClassName", &mut workers.runtime_class_name, overrides.runtime_class_name.map(Some));
        self.set("shared.podSecurity", &mut workers.pod_security, is_restricted.then_some(Level::Restricted));
    }

    fn into_effective<R>(
        self,
        resource: R,
        policy: &TenantPolicy,
        refusals: impl IntoIterator<Item = Option<String>>,
        consequence: &str,
    ) -> Effective<R> {
        let (name, refusals) = (policy.name_any(), refusals.into_iter().flatten().collect::<Vec<_>>());
        let forbidden =
            || Cause::new(Reason::Forbidden, format!("policy {name}: {}. {consequence}", refusals.join("; ")));
        let allowed = if refusals.is_empty() { Ok(()) } else { Err(forbidden()) };
        let effect = Some(PolicyEffect { name, overridden: self.0 });
        Effective { resource, allowed: Some(allowed), effect, is_irreplaceable: false }
    }
}
