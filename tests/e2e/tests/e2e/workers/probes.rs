//! A pod for every node that serves HTTP and a webhook, and answers what is typed to it.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use berth_e2e::{Kubectl, Run, Space, eventually};
use berth_pki::{Authority, Leaf};
use berth_plan::objects::{is_ready, name, text};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::put;

const SCRIPT: &str = r#"
mkdir -p /www; echo "$NODE" >/www/index.html; head -c 1000000 /dev/urandom >/www/blob; httpd -p 8080 -h /www
/probe serve &
echo "started on $NODE"
while read -r line; do echo "heard $line"; done
"#;

pub struct Probes {
    /// Signs their certificates.
    pub ca: String,
    template: Value,
}

pub struct Probe {
    pub pod: String,
    pub node: String,
    pub ip: String,
}

impl Probes {
    pub fn new(space: &Space) -> Result<Self> {
        let now = Timestamp::now();
        let authority = Authority::generate("probes", now)?;
        let names = ["probe.default.svc".to_owned(), format!("probe.{}.svc", space.name())];
        let pair = authority.issue(&Leaf::server("probe", names), SignedDuration::from_hours(24), now)?;
        let container = json!({
            "name": "probe",
            "image": image(space)?,
            "command": ["sh", "-c", SCRIPT],
            "stdin": true,
            "resources": { "requests": { "cpu": "50m" } },
            "env": [
                { "name": "NODE", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
                { "name": "CERTIFICATE", "value": pair.public },
                { "name": "KEY", "value": pair.private },
            ],
        });
        let spec = json!({ "terminationGracePeriodSeconds": 1, "containers": [container] });
        let template = json!({ "metadata": { "labels": { "app": "probe" } }, "spec": spec });
        Ok(Self { ca: authority.pair().public.clone(), template })
    }

    /// A DaemonSet and a Service, both named `probe`.
    pub fn deploy(&self, kubectl: &Kubectl) -> Result<()> {
        let labels = &self.template["metadata"]["labels"];
        let pods = json!({ "selector": { "matchLabels": labels }, "template": self.template });
        let service = json!({ "selector": labels, "ports": [{ "port": 443, "targetPort": 8443 }] });
        let items = [("apps/v1", "DaemonSet", pods), ("v1", "Service", service)].map(|(version, kind, spec)| {
            json!({ "apiVersion": version, "kind": kind, "metadata": { "name": "probe" }, "spec": spec })
        });
        put(kubectl, &json!({ "apiVersion": "v1", "kind": "List", "items": items }))?;
        Ok(())
    }
}

impl Probe {
    /// Waits until the node's pod runs and an exec reaches it.
    pub fn on(kubectl: &Kubectl, node: &str) -> Result<Self> {
        eventually(|| {
            let pods = kubectl.list(&format!("pods -l app=probe --field-selector=spec.nodeName={node}"))?;
            let pod = pods.iter().find(|pod| is_ready(pod)).with_context(|| format!("no probe is ready on {node}"))?;
            let probe = Self { pod: name(pod).into(), node: node.into(), ip: text(&pod["status"]["podIP"]).into() };
            probe.exec(kubectl).map(|()| probe)
        })
    }

    pub fn exec(&self, kubectl: &Kubectl) -> Result<()> {
        let node = kubectl.run(&format!("exec {} -- cat /www/index.html", self.pod))?;
        ensure!(node == self.node, "an exec for {} ran on {node:?}", self.node);
        Ok(())
    }

    /// By its name in the tenant's DNS, with its certificate verified.
    pub fn reach_the_api(&self, kubectl: &Kubectl) -> Result<()> {
        let user = eventually(|| kubectl.run(&format!("exec {} -- /probe api", self.pod)))?;
        assert_eq!(user, "system:serviceaccount:default:default");
        Ok(())
    }
}

/// The tag follows the program, since nodes keep an image that they have pulled.
fn image(space: &Space) -> Result<String> {
    static PUSHED: Mutex<Option<String>> = Mutex::new(None);
    let mut pushed = PUSHED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(image) = &*pushed {
        return Ok(image.clone());
    }
    let program = env!("CARGO_BIN_EXE_berth-probe");
    let tag = Timestamp::try_from(std::fs::metadata(program)?.modified()?)?.as_second();
    let image = space.lab.bare_berth(&format!("sandbox push probe:{tag}")).arg(format!("{program}=/probe")).run()?;
    Ok(pushed.insert(image).clone())
}
