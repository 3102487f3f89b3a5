//! One tenant in memory, reconciled by the planners that the operator calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::names::SET_LABEL;
use berth_api::settings::Settings;
use berth_api::{DataStore, TenantCluster};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::api::{carry_out, typed};
use crate::Error;
use crate::data_store;
use crate::inside::Inside;
use crate::objects::drift::HASH_ANNOTATION;
use crate::objects::{Inventory, Key, Object, count, kind, merged};
use crate::reconcile::{Action, Next, Pass, Verb, status};
use crate::render::ids::PodIds;
use crate::render::secret;
use crate::tenant::address::Address;
use crate::tenant::authorities::Authorities;
use crate::tenant::planners::control_plane::{self, Around, Observed};
use crate::tenant::planners::{Basics, Plan};
use crate::tenant::{Home, Management, Tenant};
use crate::verdict::Cause;

const MOST_PASSES: usize = 16;

pub struct Fixture {
    pub resource: TenantCluster,
    pub settings: Settings,
    pub management: Management,
    /// The tenant's set.
    pub inventory: Inventory,
    pub pods: Vec<Pod>,
    /// Those that others have made.
    pub secrets: BTreeMap<Key, Secret>,
    pub data_stores: Vec<DataStore>,
    pub now: Timestamp,
    /// As they were last applied, in the order in which they were made.
    pub applied: Vec<Object>,
    /// The actions so far that destroy data.
    pub erased: Vec<String>,
}

pub struct Planned {
    pub outside: Vec<Object>,
    pub address: Address,
    pub renew_at: Timestamp,
}

pub fn resource(namespace: &str, name: &str, spec: &Value) -> TenantCluster {
    let uid = format!("uid-{namespace}-{name}");
    typed(&json!({ "metadata": { "namespace": namespace, "name": name, "uid": uid, "generation": 1 }, "spec": spec }))
}

impl Fixture {
    pub fn new(spec: &Value) -> Self {
        let settings =
            Settings { image: "registry.test/berth:1".into(), privileged_workers: true, ..Settings::default() };
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let ready =
            json!({ "type": "Ready", "status": "True", "reason": "Ready", "message": "", "lastTransitionTime": now });
        let store = typed(&json!({
            "metadata": { "name": "shared" },
            "spec": { "driver": "MySQL", "connectionSecret": "admin", "namespaceSelector": {} },
            "status": { "conditions": [ready] },
        }));
        let admin = typed(&json!({ "data": secret::data([("url", "mysql://admin:sesame@db")]) }));
        Self {
            resource: resource("team", "demo", spec),
            secrets: [(data_store::secret_key(&store, &settings), admin)].into(),
            data_stores: vec![store],
            settings,
            management: Management::default(),
            inventory: Inventory::default(),
            pods: Vec::new(),
            now,
            applied: Vec::new(),
            erased: Vec::new(),
        }
    }

    pub fn basics<'a>(&'a self, pass: &'a Pass) -> Basics<'a> {
        let (inventory, pods) = (self.inventory.clone(), self.pods.clone());
        Basics {
            resource: &self.resource,
            settings: &self.settings,
            pass,
            policy: None,
            ids: PodIds::default(),
            inventory,
            pods,
            events: Vec::new(),
        }
    }

    /// Once it has been planned.
    pub fn tenant(&self) -> Tenant<'_> {
        Tenant::new(&self.resource, &self.settings, self.resource.record().unwrap().clone(), PodIds::default()).unwrap()
    }

    /// The addons of a new tenant, after `change`.
    pub fn addons(mut self, inventory: &Inventory, change: impl FnOnce(&mut Inside)) -> Vec<Object> {
        let address = &self.plan().unwrap().address;
        let tenant = &self.tenant();
        let mut authorities = Authorities::stored(&tenant.home, &self.inventory, self.now).unwrap();
        authorities.cluster.bundle = "BUNDLE".into();
        let (authorities, version) = (&authorities, tenant.version);
        let mut inside =
            Inside { tenant, address, authorities, version, inventory, has_other_metrics: false, is_shared: false };
        change(&mut inside);
        inside.objects()
    }

    /// What the control plane's planner would do now.
    pub fn look(&self) -> Plan {
        let mut pass = Pass::default();
        pass.is_fresh = true;
        let balancer = json!({ "loadBalancer": { "ingress": [{ "ip": "192.0.2.1" }] } });
        let around = Around {
            management: Arc::new(self.management.clone()),
            gateway: Some(typed(&json!({ "spec": { "type": "LoadBalancer" }, "status": balancer }))),
            data_stores: self.data_stores.clone(),
            secrets: self.secrets.clone(),
            ..Around::default()
        };
        control_plane::plan(&Observed { basics: self.basics(&pass), around }, self.now)
    }

    /// Returns whether the plan was whole, so that its status was written.
    pub fn follow(&mut self, plan: &Plan) -> bool {
        plan.actions.iter().for_each(|action| self.carry_out(action));
        if !plan.actions.is_cut_short() {
            self.resource = status::merge(&self.resource, plan, &self.resource, true).unwrap();
        }
        !plan.actions.is_cut_short()
    }

    pub fn carry_out(&mut self, action: &Action) {
        let erases = match &action.verb {
            Verb::Delete(_) => Home::of(&self.resource).holds_data(&action.key),
            Verb::Create(_) => action.key.kind == kind::POD,
            verb => matches!(verb, Verb::EraseAccount(_)),
        };
        self.erased.extend(erases.then(|| action.to_string()));
        if let Verb::Apply(member) = &action.verb {
            match self.applied.iter_mut().find(|object| object.key == action.key) {
                Some(object) => object.clone_from(&member.object),
                None => self.applied.push(member.object.clone()),
            }
        }
        if action.key.kind != kind::POD {
            carry_out(&mut self.inventory, action);
        }
    }

    /// Passes, until a status is written.
    pub fn reconcile(&mut self) -> Plan {
        for _ in 0..MOST_PASSES {
            let plan = self.look();
            if self.follow(&plan) {
                return plan;
            }
        }
        panic!("each pass calls for another");
    }

    pub fn plan(&mut self) -> Result<Planned, Cause> {
        self.reconcile().error.as_ref().map(Error::cause).map_or(Ok(()), Err)?;
        let credentials = self.resource.status.as_ref().and_then(|status| status.credentials.as_ref());
        Ok(Planned {
            outside: self.applied.clone(),
            address: Address::last_found(&Home::of(&self.resource), &self.inventory).unwrap(),
            renew_at: credentials.unwrap().leaves_renew_at.unwrap(),
        })
    }

    /// Does the work of Kubernetes' controllers and of a kubelet.
    pub fn run_pods(&mut self) {
        self.pods.clear();
        let workloads =
            self.inventory.0.iter_mut().filter(|(key, _)| [kind::DEPLOYMENT, kind::STATEFUL_SET].contains(&key.kind));
        for (key, workload) in workloads {
            let replicas = count(&workload["spec"]["replicas"]);
            workload["status"] =
                json!({ "replicas": replicas, "readyReplicas": replicas, "updatedReplicas": replicas });
            let template = &workload["spec"]["template"];
            assert!(template["metadata"]["labels"][SET_LABEL].is_string());
            self.pods.extend((0..replicas).map(|number| {
                let metadata = json!({ "namespace": key.namespace, "name": format!("{}-{number}", key.name) });
                let containers = ["kube-apiserver", "etcd"]
                    .map(|name| json!({ "name": name, "ready": true, "restartCount": 0, "state": { "running": {} } }));
                let ready = json!({ "type": "Ready", "status": "True" });
                let status = json!({ "phase": "Running", "conditions": [ready], "containerStatuses": containers });
                typed::<Pod>(&merged(template.clone(), json!({ "metadata": metadata, "status": status })))
            }));
        }
    }

    /// Returns whether its finalizer could go.
    pub fn delete(&mut self) -> bool {
        self.resource.metadata.deletion_timestamp = Some(Time(self.now));
        self.pods.clear();
        (0..MOST_PASSES).any(|_| self.reconcile().next == Next::Released)
    }

    /// Another tenant of the same name, which finds what this one has left.
    pub fn succeeded_by(self, spec: &Value) -> Self {
        let mut next = Self { inventory: self.inventory, ..Self::new(spec) };
        next.resource.metadata.uid = Some("another".into());
        next
    }
}

impl Planned {
    /// The objects that `earlier` did not have as they are now, but for the digests that tell who has rendered them.
    pub fn changed_since(&self, earlier: &Self) -> Vec<String> {
        let digests = json!({ "metadata": { "annotations": { HASH_ANNOTATION: null, "berth.dev/rendered": null } } });
        let plain = |object: &Object| merged(object.body.clone(), digests.clone());
        let before: Vec<_> = earlier.outside.iter().map(plain).collect();
        self.outside.iter().filter(|object| !before.contains(&plain(object))).map(|it| it.key.to_string()).collect()
    }
}
