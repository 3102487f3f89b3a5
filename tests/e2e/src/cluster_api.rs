//! Cluster API's core and its kubeadm bootstrap provider, installed beside Berth's providers by the real `clusterctl`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use berth_pki::{Authority, Leaf};
use berth_plan::objects::{name, text};
use berth_plan::render::secret;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::tools::{CLUSTER_API, CLUSTERCTL, KUBEADM_BOOTSTRAP, Tool};
use crate::{Lab, Run, Space};

/// Each with its name, its type, its label and its directory in upstream's source.
const PROVIDERS: [(Tool, [&str; 4]); 2] = [
    (CLUSTER_API, ["cluster-api", "CoreProvider", "cluster-api", "core"]),
    (KUBEADM_BOOTSTRAP, ["kubeadm", "BootstrapProvider", "bootstrap-kubeadm", "bootstrap/kubeadm"]),
];

pub struct Clusterctl<'a> {
    space: &'a Space,
    program: PathBuf,
    configuration: PathBuf,
}

impl<'a> Clusterctl<'a> {
    /// Installs all providers, unless the sandbox has them.
    pub fn init(space: &'a Space) -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (lab, repositories) = (space.lab, space.path("repositories"));
        let mut settings: Value = serde_saphyr::from_str(&lab.bare_berth("cluster-api").arg(&repositories).run()?)?;
        let is_installed = lab.kubectl.within("berth-cluster-api").run("get providers infrastructure-berth").is_ok();
        for (tool, names) in PROVIDERS.into_iter().filter(|_| !is_installed) {
            let entry = publish(lab, tool, names, &repositories)?;
            settings["providers"].as_array_mut().into_iter().for_each(|providers| providers.push(entry.clone()));
        }
        let configuration = space.file("clusterctl.yaml", &settings.to_string())?;
        let clusterctl = Self { space, program: CLUSTERCTL.path()?, configuration };
        if !is_installed {
            pass_for_cert_manager(lab)?;
            let providers = "--core cluster-api --bootstrap kubeadm --control-plane berth --infrastructure berth";
            clusterctl.command(&format!("init {providers} --wait-providers")).env("CLUSTER_TOPOLOGY", "true").run()?;
        }
        Ok(clusterctl)
    }

    /// `words` is split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.env("KUBECONFIG", &self.space.kubectl.kubeconfig).env("XDG_CONFIG_HOME", self.space.path("home"));
        command.envs([("NO_PROXY", "*"), ("CLUSTERCTL_DISABLE_VERSIONCHECK", "true"), ("GOPROXY", "off")]);
        command.arg("--config").arg(&self.configuration).args(words.split_whitespace());
        command
    }
}

/// Pushes a provider's image and writes its repository. Returns its entry in clusterctl's configuration.
fn publish(lab: &Lab, tool: Tool, [provider, kind, label, source]: [&str; 4], repositories: &Path) -> Result<Value> {
    let (version, module) = tool.source("sigs.k8s.io/cluster-api")?;
    let program = format!("{}=/manager", tool.path()?.display());
    let image = lab.bare_berth(&format!("sandbox push cluster-api/{label}:{version}")).arg(program).run()?;
    let manifests = lab.kubectl.command("kustomize").arg(module.join(source).join("config/default")).run()?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&manifests)?;
    for deployment in objects.iter_mut().filter(|it| it["kind"] == "Deployment") {
        let manager = &mut deployment["spec"]["template"]["spec"]["containers"][0];
        // Beside other tests, its probes would time out and restart it.
        (manager["image"], manager["livenessProbe"]) = (image.as_str().into(), Value::Null);
        manager["readinessProbe"]["timeoutSeconds"] = 10.into();
    }
    certify(&mut objects)?;

    let (place, documents) = (repositories.join(label).join(version), objects.iter().map(Value::to_string));
    fs::create_dir_all(&place)?;
    fs::write(place.join("metadata.yaml"), fs::read(module.join("metadata.yaml"))?)?;
    fs::write(
        place.join("components.yaml"),
        documents.map(|it| format!("---\n# a document\n{it}\n")).collect::<Vec<_>>().concat(),
    )?;
    Ok(json!({ "name": provider, "type": kind, "url": place.join("components.yaml") }))
}

/// Does for the provider's webhooks what cert-manager would.
fn certify(objects: &mut Vec<Value>) -> Result<()> {
    let (now, asked) =
        (Timestamp::now(), objects.iter().find(|it| it["kind"] == "Certificate").cloned().unwrap_or_default());
    let authority = Authority::generate(name(&asked), now)?;
    let leaf = Leaf::server("webhook", [text(&asked["spec"]["dnsNames"][0]).to_owned()]);
    let (pair, bundle) = (authority.issue(&leaf, SignedDuration::MAX, now)?, secret::encode(&authority.pair().public));
    for object in objects.iter_mut() {
        if let Some(conversion) = object.pointer_mut("/spec/conversion/webhook/clientConfig") {
            conversion["caBundle"] = bundle.as_str().into();
        }
        for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
            webhook["clientConfig"]["caBundle"] = bundle.as_str().into();
        }
    }
    let metadata = json!({ "name": asked["spec"]["secretName"], "namespace": asked["metadata"]["namespace"] });
    let data = secret::data([("tls.crt", pair.public), ("tls.key", pair.private)]);
    objects.push(json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data }));
    Ok(())
}

/// clusterctl downloads cert-manager unless the cluster takes its two kinds.
fn pass_for_cert_manager(lab: &Lab) -> Result<()> {
    for (kind, plural) in [("Certificate", "certificates"), ("Issuer", "issuers")] {
        let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        let spec = json!({
            "group": "cert-manager.io",
            "scope": "Namespaced",
            "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        });
        let metadata = json!({ "name": format!("{plural}.cert-manager.io") });
        let definition = json!({ "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec });
        lab.kubectl.apply(&definition)?;
        lab.kubectl.run(&format!("wait crd/{plural}.cert-manager.io --for=condition=Established"))?;
    }
    Ok(())
}
