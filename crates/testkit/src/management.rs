//! A control plane with Berth installed. The operator is a process, with the rights and the settings of its pod.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use berth_api::roles::{CONFIG_VARIABLE, POD_NAME_VARIABLE};
use berth_api::settings::{OPERATOR, SETTINGS_CONFIG_MAP, SETTINGS_KEY, Settings};
use berth_plan::objects::text;

use crate::control_plane::ControlPlane;
use crate::isolation::ADDRESS;
use crate::{Background, Kubectl, Namespace, Run, eventually};

pub struct Management {
    control_plane: ControlPlane,
    berth: PathBuf,
    operator: Background,
}

impl Management {
    /// Call it once and before all else, since it starts the calling program again in a network of its own.
    pub fn start(berth: PathBuf) -> Result<Self> {
        let control_plane = ControlPlane::start()?;
        let namespace = Settings::default().namespace;
        let mut install = Command::new(&berth);
        install.args(["install", "--dry-run", "--image=berth.test/berth:1", "--gateway-type=NodePort"]);
        install.arg("--privileged-workers");
        let manifests = install
            .args(["--gateway-address", &format!("{ADDRESS}:30443")])
            .args(["--gateway-node-address", ADDRESS])
            .run()?;
        let kubectl = control_plane.kubectl.within(&namespace);
        kubectl.command("create --validate=false --filename=-").run_with(&manifests)?;
        kubectl.run("wait crds --all --for=condition=Established --timeout=5m")?;

        let operator = start_operator(&control_plane, &berth)?;
        eventually(|| kubectl.get(&format!("lease {OPERATOR}"))).with_context(|| operator.last_messages())?;
        Ok(Self { control_plane, berth, operator })
    }

    /// As the cluster's admin.
    pub fn kubectl(&self) -> &Kubectl {
        &self.control_plane.kubectl
    }

    pub fn operator(&self) -> &Background {
        &self.operator
    }

    pub fn kill_operator(&mut self) {
        self.operator.kill();
    }

    /// After [`Self::kill_operator`]. It has the same pod name, and so leads at once.
    pub fn start_operator(&mut self) -> Result<()> {
        self.operator = start_operator(&self.control_plane, &self.berth)?;
        Ok(())
    }

    /// For a caller that reports on pods itself. The scheduler would say that they have no node.
    pub fn stop_scheduler(&mut self) {
        self.control_plane.scheduler.kill();
    }

    /// Runs `test` in a new namespace. If it fails, prints what the operator has said last.
    pub fn test(&self, name: &str, test: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
        let namespace = Namespace::create(self.control_plane.kubectl.within(name))?;
        // No pod can be made without it.
        eventually(|| namespace.kubectl.get("serviceaccount default"))?;
        test(&namespace).inspect_err(|_| eprintln!("{}", self.operator.last_messages()))
    }

    /// `berth`, aimed as `kubectl` is, then `words` split at spaces.
    pub fn berth(&self, kubectl: &Kubectl, words: &str) -> Command {
        let mut command = Command::new(&self.berth);
        command.env("KUBECONFIG", &kubectl.kubeconfig).env("NO_PROXY", "*");
        command.args(["--namespace", &kubectl.namespace]).args(words.split_whitespace());
        command
    }
}

fn start_operator(control_plane: &ControlPlane, berth: &Path) -> Result<Background> {
    let namespace = Settings::default().namespace;
    let settings = control_plane.kubectl.within(&namespace).get(&format!("configmap {SETTINGS_CONFIG_MAP}"))?;
    let mut operator = Command::new(berth);
    operator.args(["serve", "operator"]).env(CONFIG_VARIABLE, text(&settings["data"][SETTINGS_KEY]));
    operator.env("KUBECONFIG", control_plane.kubectl_as(&namespace, OPERATOR)?.kubeconfig);
    operator.envs([(POD_NAME_VARIABLE, OPERATOR), ("NO_PROXY", "*")]).start()
}
