//! The namespace in which a tenant's pods run. It holds none of the tenant's keys, and its volumes outlast the pool.

use berth_api::TenantPolicy;
use berth_api::names::{COMPONENT_LABEL, Name, SET_LABEL};
use berth_api::roles::port;
use berth_api::shared::workloads::{
    COMPONENT, OBJECTS_OWNER, OPEN_LABELS, PODS_OWNER, VOLUME_SERVERS_OWNER, open_policies,
};
use berth_api::shared::{Level, SharedWorkers};
use k8s_openapi::api::core::v1::{LimitRange, Namespace, ResourceQuota};
use serde_json::{Value, json};

use super::guard::{PRIORITY_ANNOTATION, SYNCER_ROLE};
use super::{quota, syncer};
use crate::objects::{Key, Kind, Object, Set, Typed, kind};
use crate::policy::namespaces::POD_SECURITY_LABEL;
use crate::pool::Pool;
use crate::render::quantity::times;
use crate::render::rbac;
use crate::tenant::isolation::{as_json, node_ports, outward, tcp};
use crate::tenant::{CONTROL_PLANE, Home, Management};

const KINDS: &[Kind] = &[
    kind::CONFIG_MAP,
    kind::LIMIT_RANGE,
    kind::NAMESPACE,
    kind::NETWORK_POLICY,
    kind::RESOURCE_QUOTA,
    kind::ROLE_BINDING,
];
/// How many of these each pod of the capacity adds to the quota. They all take room in the management cluster's store.
const PER_POD: [(&str, i32); 7] = [
    ("count/pods", 5),
    ("count/configmaps", 3),
    ("count/secrets", 4),
    ("count/endpointslices.discovery.k8s.io", 4),
    ("count/networkpolicies.networking.k8s.io", 2),
    ("count/poddisruptionbudgets.policy", 1),
    ("persistentvolumeclaims", 1),
];

/// It has no owner, since that would be in another namespace.
pub fn set(home: &Home) -> Set {
    Set::new(COMPONENT, &home.full_name(), KINDS)
}

pub fn key(home: &Home) -> Key {
    Key::new(kind::NAMESPACE, "", format!("berth-{}", home.full_name().short()))
}

pub fn is_of_workloads(namespace: &Namespace) -> bool {
    namespace.label(SET_LABEL).and_then(|id| id.split_once('.')).is_some_and(|(role, _)| role == COMPONENT)
}

/// Selects the pods with these labels in another namespace.
pub(super) fn peer(namespace: &str, labels: &Value) -> Value {
    let named = json!({ "matchLabels": { "kubernetes.io/metadata.name": namespace } });
    json!({ "namespaceSelector": named, "podSelector": { "matchLabels": labels } })
}

pub struct Workloads<'a> {
    pub pool: &'a Pool<'a>,
    pub workers: &'a SharedWorkers,
    pub home: &'a Home,
    pub policy: Option<&'a TenantPolicy>,
    /// Those of the pool's namespace.
    pub quotas: &'a [ResourceQuota],
    pub limit_ranges: &'a [LimitRange],
    pub management: &'a Management,
    pub runs_pods: bool,
    pub runs_syncer: bool,
    /// Whether a backup reads the volumes or a restore fills them, which takes a pod for each that runs as root.
    pub carries_volumes: bool,
}

impl Workloads<'_> {
    pub fn namespace(&self) -> Object {
        let is_restricted = self.workers.pod_security == Level::Restricted && !self.carries_volumes;
        let metadata = json!({
            "labels": { COMPONENT_LABEL: COMPONENT, POD_SECURITY_LABEL: if is_restricted { "restricted" } else { "baseline" } },
            "annotations": { PRIORITY_ANNOTATION: self.workers.priority_class_name },
        });
        Object::global(kind::NAMESPACE, key(self.home).name, json!({ "metadata": metadata }))
    }

    /// What bounds the pods. It must be there before [`Self::permissions`].
    pub fn limits(&self) -> Vec<Object> {
        let capacity = self.workers.whole_capacity();
        let of_containers = self.limit_ranges.iter().flat_map(|it| &it.spec).flat_map(|it| &it.limits);
        let theirs: Vec<_> = of_containers.filter(|it| it.type_ == "Container").map(|it| json!(it)).collect();
        // Of several defaults for one resource, any may be taken.
        let unless_set = |list: &str, defaults: &[(&str, &str)]| -> Value {
            let chosen = |name: &str| theirs.iter().find_map(|it| it[list][name].as_str());
            defaults.iter().map(|(name, own)| (*name, chosen(name).unwrap_or(own))).collect()
        };
        let defaults = json!({
            "type": "Container",
            "default": unless_set("default", &["memory", "ephemeral-storage"].map(|name| (name, capacity[name]))),
            // A pod that asks for nothing reserves nothing, as in any cluster.
            "defaultRequest": unless_set("defaultRequest", &["cpu", "memory", "ephemeral-storage"].map(|name| (name, "0"))),
        });
        let mut objects = vec![
            self.object(kind::RESOURCE_QUOTA, "berth", json!({ "spec": { "hard": self.quota() } })),
            self.object(kind::LIMIT_RANGE, "berth", json!({ "spec": { "limits": [defaults] } })),
        ];
        // So that a pool is no way around the limits of its own namespace.
        objects.extend(
            self.quotas.iter().map(quota::copy).map(|(name, body)| self.object(kind::RESOURCE_QUOTA, &name, body)),
        );
        let copy = |it: &LimitRange| {
            self.object(kind::LIMIT_RANGE, &Name::new(it.name()).data("copy"), json!({ "spec": it.spec }))
        };
        objects.extend(self.limit_ranges.iter().map(copy));
        objects.into_iter().chain(self.network_policies()).collect()
    }

    /// What the syncer needs in order to make anything.
    pub fn permissions(&self) -> Vec<Object> {
        let role = json!({ "apiGroup": kind::ROLE.group(), "kind": "ClusterRole", "name": SYNCER_ROLE });
        let account = rbac::service_account(&self.pool.namespace, &syncer::key(self.pool).name);
        let owners = [OBJECTS_OWNER].into_iter().chain(self.runs_pods.then_some(PODS_OWNER));
        let owners = owners.chain(self.runs_syncer.then_some(VOLUME_SERVERS_OWNER));
        let owners = owners.map(|name| self.object(kind::CONFIG_MAP, name, json!({})));
        let binding = self.object(kind::ROLE_BINDING, SYNCER_ROLE, json!({ "roleRef": role, "subjects": [account] }));
        owners.chain([binding]).collect()
    }

    fn object(&self, kind: Kind, name: &str, body: Value) -> Object {
        Object::new(kind, &key(self.home).name, name, body)
    }

    fn quota(&self) -> Value {
        let (capacity, workers) = (self.workers.whole_capacity(), self.pool.resource.spec.replicas);
        // A restore fills new claims beside those in use.
        let spare = if self.carries_volumes { 2 } else { 1 };
        let mut hard = json!({ "services.loadbalancers": "0", "services.nodeports": "0" });
        for (&name, amount) in &capacity {
            let (name, factor) = match name {
                "services" => (name.to_owned(), workers),
                "pods" => (name.to_owned(), workers * spare),
                "storage" => ("requests.storage".into(), workers * spare),
                _ => (format!("requests.{name}"), workers),
            };
            hard[name] = times(amount, factor).into();
        }
        for (name, count) in PER_POD {
            hard[name] = times(capacity["pods"], count * workers.max(1) * spare).into();
        }
        hard
    }

    /// Policies add up. So these open the network only to pods that none of the tenant's own selects, and the syncer
    /// narrows the tenant's to what these allow.
    fn network_policies(&self) -> [Object; 3] {
        let isolation = self.policy.map(|policy| policy.spec.isolation.clone()).unwrap_or_default();
        let (home, own) = (self.home, json!([{ "podSelector": {} }]));
        let to_api = json!({ "to": [peer(&home.namespace, &home.labels(CONTROL_PLANE))], "ports": tcp(&[port::API]) });
        let syncer = [peer(&home.namespace, &self.pool.labels())];
        let to_node_ports = json!({ "to": syncer, "ports": node_ports() });
        let [ingress, egress] = if isolation.enabled.0 {
            [
                [vec![json!({ "from": own })], as_json(&isolation.allow_ingress)].concat(),
                [vec![json!({ "to": own }), to_api, to_node_ports], outward(self.management, &isolation)].concat(),
            ]
        } else {
            [vec![json!({})], vec![json!({}), to_api]]
        };
        // It stands for the nodes, which reach every pod.
        let from_syncer = json!([{ "from": syncer }]);
        let open = |index: usize| json!({ "matchLabels": { OPEN_LABELS[index]: "true" } });
        let [for_ingress, for_egress] = open_policies();
        [
            (
                "berth-closed",
                json!({ "podSelector": {}, "policyTypes": ["Ingress", "Egress"], "ingress": from_syncer }),
            ),
            (&for_ingress, json!({ "podSelector": open(0), "policyTypes": ["Ingress"], "ingress": ingress })),
            (&for_egress, json!({ "podSelector": open(1), "policyTypes": ["Egress"], "egress": egress })),
        ]
        .map(|(name, spec)| self.object(kind::NETWORK_POLICY, name, json!({ "spec": spec })))
    }
}
