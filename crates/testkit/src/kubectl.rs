//! kubectl, aimed at one cluster and one namespace.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_plan::objects::{condition, items, merged, text};
use berth_plan::render::secret::{self, Files};
use serde_json::{Value, json};

use crate::{Background, Run, eventually};

#[derive(Clone)]
pub struct Kubectl {
    program: PathBuf,
    /// The program's first arguments, where it runs kubectl somewhere else.
    lead_in: Vec<String>,
    pub kubeconfig: PathBuf,
    pub namespace: String,
}

impl Kubectl {
    pub fn new(program: PathBuf, kubeconfig: PathBuf) -> Self {
        Self { program, lead_in: Vec::new(), kubeconfig, namespace: "default".into() }
    }

    /// The same through another program, which runs kubectl somewhere else when it is given `lead_in`.
    pub fn run_by(self, program: PathBuf, lead_in: Vec<String>) -> Self {
        Self { program, lead_in, ..self }
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    pub fn with_kubeconfig(&self, kubeconfig: impl Into<PathBuf>) -> Self {
        Self { kubeconfig: kubeconfig.into(), namespace: "default".into(), ..self.clone() }
    }

    /// As another user, whom its own may impersonate. `file` becomes that user's kubeconfig.
    pub fn acting_as(&self, user: &str, groups: &[&str], file: PathBuf) -> Result<Self> {
        let mut config: Value = serde_json::from_str(&self.run("config view --raw --flatten --output=json")?)?;
        let identity = json!({ "as": user, "as-groups": ([groups, &["system:authenticated"]].concat()) });
        config["users"][0]["user"] = merged(config["users"][0]["user"].take(), identity);
        std::fs::write(&file, config.to_string())?;
        Ok(self.with_kubeconfig(file).within(&self.namespace))
    }

    /// Aimed at one of the cluster's API servers, at an address that its certificate need not name.
    pub fn through(&self, address: &str) -> Self {
        let mut aimed = self.clone();
        aimed.lead_in.extend([format!("--server=https://{address}"), "--tls-server-name=kubernetes".into()]);
        aimed
    }

    /// `words` is split at spaces. Add words that hold spaces to the result.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.lead_in).env("KUBECONFIG", &self.kubeconfig).env("NO_PROXY", "*");
        command.arg("--cache-dir").arg(self.kubeconfig_cache()).args(["--namespace", &self.namespace]);
        command.args(words.split_whitespace());
        command
    }

    pub fn run(&self, words: &str) -> Result<String> {
        self.command(words).run()
    }

    /// An address on loopback, which leads to the pod's port for as long as the process is kept.
    pub fn forward(&self, pod: &str, port: u16) -> Result<(Background, String)> {
        let forward = self.command(&format!("port-forward --address=127.0.0.1 {pod} :{port}")).start()?;
        let address =
            eventually(|| Ok(forward.stdout()?.split(' ').nth(2).context("no port is forwarded")?.to_owned()))?;
        Ok((forward, address))
    }

    /// Runs a shell script in a pod, such as `web-0` or `deploy/web`.
    pub fn shell(&self, pod: &str, script: &str) -> Result<String> {
        // kubectl reports success, with the output so far, if the connection to the node closes midway.
        const END: &str = "(end of script)";
        let printed =
            self.command("exec").args([pod, "--", "sh", "-c", r#"sh -c "$1" && echo "$0""#, END, script]).run()?;
        let whole =
            printed.strip_suffix(END).with_context(|| format!("`{script}` in {pod} was cut off after: {printed}"))?;
        Ok(whole.trim().into())
    }

    /// `what` names one object, such as `tc demo`.
    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.command("get --output=json").args(what.split_whitespace()).run()?)?)
    }

    /// `what` names kinds and perhaps a selector, such as `pods -l app=web`.
    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(items(&self.get(what)?["items"]).to_vec())
    }

    pub fn apply(&self, object: &Value) -> Result<()> {
        self.apply_yaml(&object.to_string())
    }

    pub fn apply_yaml(&self, yaml: &str) -> Result<()> {
        self.command("apply --filename=-").run_with(yaml).map(drop)
    }

    pub fn put_secret(&self, name: &str, files: &Files) -> Result<()> {
        let metadata = json!({ "name": name });
        self.apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": secret::data(files) }))
    }

    /// A JSON merge patch.
    pub fn patch(&self, what: &str, patch: &Value) -> Result<()> {
        self.command(&format!("patch {what} --type=merge --patch")).arg(patch.to_string()).run().map(drop)
    }

    /// The same for the status. It writes as Berth, which could not remove a field that another manager owns.
    pub fn patch_status(&self, what: &str, change: &Value) -> Result<()> {
        eventually(|| {
            let mut apply = self.command("apply --server-side --force-conflicts --field-manager=berth");
            let changed = merged(self.get(what)?, json!({ "status": change }));
            apply.args(["--subresource=status", "--filename=-"]).run_with(&changed.to_string()).map(drop)
        })
    }

    /// Waits until the conditions are all true of the object's present spec, and returns the object.
    pub fn wait_until(&self, what: &str, conditions: &[&str]) -> Result<Value> {
        eventually(|| {
            let object = self.get(what)?;
            for kind in conditions {
                let found = current(&object, kind);
                ensure!(found["status"] == "True", "{kind} of {what} is {found}");
            }
            Ok(object)
        })
    }

    /// Waits until the condition is false for `reason`, and returns its message.
    pub fn wait_for_fault(&self, what: &str, kind: &str, reason: &str) -> Result<String> {
        eventually(|| {
            let object = self.get(what)?;
            let found = current(&object, kind);
            ensure!(found["status"] == "False" && found["reason"] == reason, "{kind} of {what} is {found}");
            Ok(text(&found["message"]).to_owned())
        })
    }

    pub fn wait_until_gone(&self, what: &str) -> Result<()> {
        eventually(|| {
            let left = self.run(&format!("get {what} --ignore-not-found --output=name"))?;
            ensure!(left.is_empty(), "these are left: {left}");
            Ok(())
        })
    }

    /// kubectl keeps what it discovers by address, which all tenants behind the gateway share.
    fn kubeconfig_cache(&self) -> PathBuf {
        let place = berth_api::names::digest(&self.kubeconfig.to_string_lossy(), 12);
        std::env::temp_dir().join("berth-e2e-cache").join(place)
    }
}

fn current<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let is_current =
        |it: &&Value| it.get("observedGeneration").is_none_or(|seen| *seen == object["metadata"]["generation"]);
    condition(object, kind).filter(is_current).unwrap_or(&Value::Null)
}
