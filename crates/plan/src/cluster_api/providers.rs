//! Berth as `clusterctl` knows it: two providers.
//!
//! They hold no workload. `clusterctl upgrade` deletes a provider's Services and makes them anew, which would take the
//! gateway's address from every tenant.

use berth_api::cluster_api::CONTRACT;
use berth_api::{GROUP, crds};
use serde_json::{Value, json};

use crate::objects::{Object, kind, merged, name, text};
use crate::render::rbac::{self, rule};

pub struct Provider {
    /// As in the name of its files.
    pub role: &'static str,
    /// As in clusterctl's configuration.
    pub kind: &'static str,
    plurals: &'static [&'static str],
}

pub const ALL: [Provider; 2] = [
    Provider {
        role: "control-plane",
        kind: "ControlPlaneProvider",
        plurals: &["berthcontrolplanes", "berthcontrolplanetemplates"],
    },
    Provider {
        role: "infrastructure",
        kind: "InfrastructureProvider",
        plurals: &["berthclusters", "berthclustertemplates", "berthmachines", "berthmachinetemplates"],
    },
];

impl Provider {
    /// Its name among all providers.
    pub fn label(&self) -> String {
        format!("{}-berth", self.role)
    }

    /// Lets Cluster API's own controllers make and read its kinds.
    pub fn aggregated_role(&self) -> Object {
        let verbs = ["get", "list", "watch", "create", "update", "patch", "delete"];
        let metadata = json!({ "labels": { "cluster.x-k8s.io/aggregate-to-manager": "true" } });
        let body = json!({ "metadata": metadata, "rules": [rule(GROUP, self.plurals, &verbs)] });
        Object::global(kind::CLUSTER_ROLE, format!("berth-cluster-api-{}", self.role), body)
    }

    pub fn components(&self) -> Vec<Value> {
        // Not Berth's own, which `clusterctl delete --include-namespace` would remove.
        let namespace = Object::global(kind::NAMESPACE, "berth-cluster-api", json!({}));
        let own = crds().into_iter().filter(|crd| self.plurals.contains(&text(&crd["spec"]["names"]["plural"])));
        let own = own.map(|crd| Object::global(kind::CRD, name(&crd).to_owned(), crd));
        let label = json!({ "metadata": { "labels": { "cluster.x-k8s.io/provider": self.label() } } });
        let all = [namespace].into_iter().chain(own).chain([self.aggregated_role()]);
        all.map(|object| merged(object.body, label.clone())).collect()
    }
}

/// The kubeadm bootstrap provider reads the control plane's version, and has no role that could be aggregated to.
/// This is in no provider's components, where clusterctl would change the account's namespace.
pub fn bootstrap_rights() -> [Object; 2] {
    let account = rbac::service_account("capi-kubeadm-bootstrap-system", "capi-kubeadm-bootstrap-manager");
    rbac::grant("berth-cluster-api-bootstrap", &[rule(GROUP, &["berthcontrolplanes"], &["get"])], &[account])
}

/// Tells `clusterctl` which contract this release keeps.
pub fn metadata() -> Value {
    let [major, minor] =
        [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR")].map(|it| it.parse::<u32>().ok());
    let series = json!({ "major": major, "minor": minor, "contract": CONTRACT });
    json!({ "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3", "kind": "Metadata", "releaseSeries": [series] })
}
