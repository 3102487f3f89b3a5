//! The agent of one task: a privileged pod on its node, which may read and write one ConfigMap.

use berth_api::Operation;
use berth_api::names::{COMPONENT_LABEL, Name, digest};
use berth_api::operation::protocol::{ORDER, Order, Outcome, REPORT, Report, SCRATCH_DIRECTORY, TaskConfig};
use berth_api::pod::{Container, PodSettings};
use berth_api::roles::port;
use berth_api::settings::Settings;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::ResourceExt;
use serde_json::json;

use super::progress::{Seen, State, Task};
use super::runbook::{NodeGroup, Runbook};
use crate::diagnosis::Evidence;
use crate::host::endpoint::programs;
use crate::inside::SYSTEM;
use crate::objects::{HasFiles, Inventory, Key, Kind, NodeExt, Object, Set, Typed, kind, merged};
use crate::render::images::ImageSource;
use crate::render::pod;
use crate::render::rbac::{self, rule};
use crate::tenant::monitoring::scrape_annotations;
use crate::verdict::Cause;

pub const ROLE: &str = "task";
const KINDS: &[Kind] = &[kind::CONFIG_MAP, kind::POD, kind::ROLE, kind::ROLE_BINDING, kind::SERVICE_ACCOUNT];
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

fn namespace(operation: &Operation) -> String {
    if operation.spec.cluster.is_some() { SYSTEM.to_owned() } else { operation.namespace().unwrap_or_default() }
}

/// Those of all its tasks, in the cluster that it works on.
pub fn set(operation: &Operation) -> Set {
    let mut set = Set::new(ROLE, &Name::new(operation.name_any()), KINDS);
    set.namespace = Some(namespace(operation));
    set
}

pub struct Agent<'a> {
    operation: &'a Operation,
    runbook: &'a Runbook,
    node_group: &'a NodeGroup,
    task: &'a Task,
    name: String,
}

impl<'a> Agent<'a> {
    /// `None` while the task needs none.
    pub fn of(operation: &'a Operation, runbook: &'a Runbook, number: usize, task: &'a Task) -> Option<Self> {
        let node_group = runbook.node_groups.get(number)?;
        let is_at_work = matches!(task.state, State::Before | State::Running | State::Failed);
        let unique = digest(&json!([runbook.id, number, task.node]).to_string(), 10);
        let name = Name::new(operation.name_any()).workload(&unique);
        let is_needed = is_at_work && node_group.steps.iter().any(|step| step.action.is_on_the_node());
        is_needed.then_some(Self { operation, runbook, node_group, task, name })
    }

    pub fn key(&self, kind: Kind) -> Key {
        Key::new(kind, &namespace(self.operation), &self.name)
    }

    /// All but the pod.
    pub fn objects(&self) -> Vec<Object> {
        let (namespace, name, step) = (&namespace(self.operation), &self.name, self.task.current(self.node_group));
        let seconds = self.node_group.timeout(step).as_secs().unsigned_abs();
        let order = Order { id: self.task.order_id(), step: step.clone(), seconds };
        let order = (self.task.state == State::Running && step.action.is_on_the_node()).then_some(order);
        let own = merged(rule("", &["configmaps"], &["get", "patch"]), json!({ "resourceNames": [name] }));
        let mut objects = vec![
            Object::new(kind::CONFIG_MAP, namespace, name, json!({ "data": { ORDER: json!(order).to_string() } })),
            Object::new(kind::SERVICE_ACCOUNT, namespace, name, json!({})),
        ];
        objects.extend(rbac::grant_in(namespace, name, &[own], &[rbac::service_account(namespace, name)]));
        objects
    }

    pub fn pod(&self, node: &Node, settings: &Settings, images: &ImageSource) -> Result<Object, Cause> {
        let version = self.runbook.version.map(|version| version.to_string());
        let architecture = &node.system().architecture;
        let config = TaskConfig {
            config_map: self.name.clone(),
            actions: self.node_group.shown.clone(),
            programs: version.as_ref().map(|version| programs(settings, version, architecture)).transpose()?,
            version,
        };
        let own = json!({
            "resources": pod::requests("10m", "16Mi"),
            "securityContext": { "privileged": true, "runAsUser": 0 },
            "volumeMounts": [pod::mount("scratch", SCRATCH_DIRECTORY)],
        });
        let mut container = merged(pod::berth_role(ROLE, &self.runbook.image, &config), own);
        let of_root = [pod::variable("PATH", PATH), pod::variable("HOME", "/root")];
        container["env"].as_array_mut().into_iter().for_each(|env| env.extend(of_root.clone()));
        let chosen = Container { env: self.operation.spec.env.clone(), ..Container::default() };
        let spec = json!({
            "nodeName": self.task.node,
            "hostNetwork": true,
            "hostPID": true,
            "serviceAccountName": self.name,
            "automountServiceAccountToken": true,
            "priorityClassName": "system-node-critical",
            "tolerations": [{ "operator": "Exists" }],
            "terminationGracePeriodSeconds": 5,
            "containers": [pod::container(container, &chosen, images)],
            "volumes": [{ "name": "scratch", "emptyDir": {} }],
        });
        let labels = merged(json!(self.operation.labels()), json!({ COMPONENT_LABEL: ROLE }));
        let metadata = json!({ "labels": labels, "annotations": scrape_annotations(port::TASK_METRICS) });
        let body = pod::template(metadata, spec, &PodSettings::default(), images);
        Ok(Object::new(kind::POD, &namespace(self.operation), &self.name, body))
    }

    /// What has come of the step that it was ordered to take.
    pub fn progress(&self, inventory: &Inventory) -> Seen {
        let report = inventory.get::<ConfigMap>(&self.key(kind::CONFIG_MAP)).and_then(|found| found.file(REPORT));
        match serde_json::from_str::<Report>(&report.unwrap_or_default())
            .ok()
            .filter(|report| report.id == self.task.order_id())
        {
            Some(Report { outcome: Outcome::Done, boot, .. }) => Seen::Done(Some(boot.chars().take(64).collect())),
            Some(Report { outcome: Outcome::Failed(output), .. }) => Seen::Failed(output),
            Some(_) => Seen::Begun,
            None => {
                let pod = inventory.get::<Pod>(&self.key(kind::POD));
                let evidence = Evidence::of_pod("the agent", pod.as_ref(), &[]);
                Seen::Pending(evidence.fault().map_or("the agent has not begun".into(), |cause| cause.message))
            }
        }
    }
}

/// For a pod of any Operation on the same cluster.
pub fn is_agent(pod: &Pod, operation: &Operation) -> bool {
    let set = pod.label(berth_api::names::SET_LABEL).unwrap_or_default();
    set.split_once('.').is_some_and(|(role, _)| role == ROLE) && pod.namespace_name() == namespace(operation)
}
