//! A tenant under test.

use anyhow::Result;
use berth_api::names::Name;
use serde_json::{Value, json};

use crate::{BUSYBOX, Kubectl, Processes, Space};

pub struct Tenant<'a> {
    pub space: &'a Space,
    pub name: String,
    /// The tenant's own API, as its admin, with the kubeconfig of the time when this was made.
    pub kubectl: Kubectl,
}

impl Tenant<'_> {
    /// How kubectl names it in the management cluster.
    pub fn resource(&self) -> String {
        format!("tc {}", self.name)
    }

    /// Merges `change` into the spec, and does not wait.
    pub fn edit(&self, change: &Value) -> Result<()> {
        self.space.kubectl.patch(&self.resource(), &json!({ "spec": change }))
    }

    /// Merges `change` into the spec, and waits until it has taken effect.
    pub fn change(&self, change: &Value) -> Result<Value> {
        self.edit(change)?;
        self.wait_until(&["Ready", "UpToDate"])
    }

    pub fn wait_until(&self, conditions: &[&str]) -> Result<Value> {
        self.space.kubectl.wait_until(&self.resource(), conditions)
    }

    /// Returns the condition's message.
    pub fn wait_for_fault(&self, condition: &str, reason: &str) -> Result<String> {
        self.space.kubectl.wait_for_fault(&self.resource(), condition, reason)
    }

    /// Its pods in the management cluster: those of `control-plane`, `etcd` or `worker`.
    pub fn pods(&self, component: &str) -> Result<Vec<Value>> {
        let tenant = Name::new(&self.name).short();
        self.space.kubectl.list(&format!("pods -l berth.dev/tenant={tenant},app.kubernetes.io/component={component}"))
    }

    /// Waits until its status shows `expected` at a JSON pointer.
    pub fn wait_for_status(&self, pointer: &str, expected: &str) -> Result<()> {
        crate::eventually(|| {
            let status = self.space.kubectl.get(&self.resource())?["status"].take();
            let found = status.pointer(pointer).and_then(Value::as_str);
            anyhow::ensure!(found.is_some_and(|it| it.contains(expected)), "{pointer} is {found:?}: {status}");
            Ok(())
        })
    }

    /// Waits until the programs of its control plane are stopped, as in light sleep.
    pub fn wait_until_suspended(&self) -> Result<()> {
        crate::eventually(|| {
            let programs =
                Processes::of(&self.pods("control-plane")?)?.only("comm", |name| name.starts_with("kube-"))?;
            anyhow::ensure!(programs.running().is_empty(), "these run: {:?}", programs.running());
            Ok(())
        })
    }

    /// Waits until one of its LoadBalancer Services has an address.
    pub fn load_balancer(&self, service: &str) -> Result<String> {
        crate::eventually(|| {
            let status = self.kubectl.get(&format!("service {service}"))?["status"].take();
            let address = status["loadBalancer"]["ingress"][0]["ip"].as_str();
            address.map(str::to_owned).ok_or_else(|| anyhow::anyhow!("{service} has no address"))
        })
    }

    /// Runs a Deployment of web servers that answer with their pod's name, behind a Service on port 80.
    pub fn serve_web(&self, name: &str, replicas: u32) -> Result<()> {
        let labels = json!({ "app": name });
        let script = "mkdir -p /www; hostname >/www/index.html; httpd -p 8080 -h /www; trap 'sleep 3; exit' TERM; sleep 1d & wait";
        let container = json!({
            "name": "web",
            "image": BUSYBOX,
            "command": ["sh", "-c", script],
            "readinessProbe": { "httpGet": { "port": 8080 }, "periodSeconds": 2, "timeoutSeconds": 10 },
        });
        let template = json!({ "metadata": { "labels": labels }, "spec": { "containers": [container] } });
        let deployment = json!({ "replicas": replicas, "selector": { "matchLabels": labels }, "template": template });
        let service = json!({ "selector": labels, "ports": [{ "port": 80, "targetPort": 8080 }] });
        let items = [("apps/v1", "Deployment", deployment), ("v1", "Service", service)].map(|(version, kind, spec)| {
            json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name }, "spec": spec })
        });
        self.kubectl.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": items }))?;
        self.kubectl.run(&format!("rollout status deploy/{name} --timeout=5m")).map(drop)
    }
}
