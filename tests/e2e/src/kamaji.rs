//! Kamaji's operator, in a test's namespace. It runs without its webhooks, which would refuse a Kubernetes newer than itself.

use std::process::Command;

use anyhow::{Context, Result};
use berth_api::data_store::Driver;
use berth_pki::{Authority, KeyPair};
use berth_plan::objects::{merged, text};
use berth_plan::render::images::KINE_VERSION;
use berth_plan::render::secret::{self, encode};
use serde_json::{Value, json};

use crate::databases::{Database, PASSWORD, push_etcd};
use crate::tools::KAMAJI;
use crate::{Kubectl, Run, Space, eventually};

const API_VERSION: &str = "kamaji.clastix.io/v1alpha1";
const CERTIFICATES: &str = "/tmp/k8s-webhook-server/serving-certs";

pub struct Kamaji<'a>(&'a Space);

impl<'a> Kamaji<'a> {
    /// With the DataStores `etcd` and `postgres`.
    pub fn install(space: &'a Space) -> Result<Self> {
        let etcd = Database::start_with(space, Driver::Etcd, &push_etcd(space.lab)?, rsa_authority()?)?;
        let databases = &[etcd, Database::start(space, Driver::PostgreSQL)?];
        let ((version, module), kubectl) = (KAMAJI.source("github.com/clastix/kamaji")?, &space.kubectl);
        kubectl.command("apply --server-side --filename").arg(module.join("charts/kamaji/crds")).run()?;
        for kind in ["datastores", "tenantcontrolplanes"] {
            kubectl.run(&format!("wait crd/{kind}.kamaji.clastix.io --for=condition=Established"))?;
        }
        for database in databases {
            kubectl.apply(&data_store(database)?)?;
        }
        let (access, namespace) = (&space.lab.access, space.name());
        let image = space.lab.push(&format!("kamaji:{version}"), || Ok(vec![(KAMAJI.path()?, "/kamaji".into())]))?;
        let words = format!(
            "/kamaji manager --disable-telemetry --leader-elect=false --datastore={} --pod-namespace={namespace} \
             --serviceaccount-name=kamaji --kine-image={}/k3s-io/kine:{KINE_VERSION}",
            databases[0].name, access.registry
        );
        // It does not start without a certificate for its webhooks.
        let mount = json!({ "name": "tls", "mountPath": CERTIFICATES });
        let container = json!({ "name": "kamaji", "image": image, "command": words.split(' ').collect::<Vec<_>>(), "volumeMounts": [mount] });
        let volume = json!({ "name": "tls", "secret": { "secretName": databases[0].name } });
        let spec = json!({ "serviceAccountName": "kamaji", "containers": [container], "volumes": [volume] });
        kubectl.run("create serviceaccount kamaji")?;
        kubectl.run("delete clusterrolebinding kamaji --ignore-not-found")?;
        kubectl.run(&format!(
            "create clusterrolebinding kamaji --clusterrole=cluster-admin --serviceaccount={namespace}:kamaji"
        ))?;
        kubectl.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "kamaji" }, "spec": spec }))?;
        Ok(Self(space))
    }

    pub fn kubeconfig(&self, name: &str) -> Result<String> {
        let found = self.0.kubectl.get(&format!("secret {name}-admin-kubeconfig"))?;
        secret::read(&found, "super-admin.conf").context("Kamaji has not written it yet")
    }

    /// Creates a TenantControlPlane at a node port, with `own` laid over its spec. Returns its admin's kubectl.
    pub fn create(&self, name: &str, port: u16, own: Value) -> Result<Kubectl> {
        let (space, access) = (self.0, &self.0.lab.access);
        let address = access.gateway_for_machines.ip();
        let deployment = json!({ "replicas": 1, "registrySettings": { "registry": access.registry } });
        let spec = json!({
            "controlPlane": { "deployment": deployment, "service": { "serviceType": "NodePort" } },
            "kubernetes": { "version": access.default_version, "kubelet": { "cgroupfs": "systemd" } },
            "networkProfile": {
                "address": address,
                "port": port,
                "podCidr": "10.246.0.0/16",
                "serviceCidr": "10.97.0.0/16",
                "dnsServiceIPs": ["10.97.0.10"],
            },
        });
        let metadata = json!({ "name": name });
        space.kubectl.apply(
            &json!({ "apiVersion": API_VERSION, "kind": "TenantControlPlane", "metadata": metadata, "spec": merged(spec, own) }),
        )?;
        let kubeconfig = eventually(|| self.kubeconfig(name))?;
        let kubectl = space.reach(name, &kubeconfig, ("management", &format!("{address} {port}")))?;
        eventually(|| kubectl.within("kube-system").get("configmap kubelet-config"))?;
        eventually(|| kubectl.within("kube-public").get("configmap cluster-info"))?;
        // Its controller manager can start well after its API server.
        eventually(|| kubectl.get("serviceaccount default"))?;
        Ok(kubectl)
    }
}

/// Its finalizers would keep the namespace for good once its operator is gone.
impl Drop for Kamaji<'_> {
    fn drop(&mut self) {
        let kubectl = &self.0.kubectl;
        if std::env::var_os(crate::space::KEEP_VARIABLE).is_some() {
            return;
        }
        let _ = kubectl.run("delete tenantcontrolplanes --all --timeout=1m");
        for found in kubectl.list("secrets,tenantcontrolplanes").unwrap_or_default() {
            let resource = format!("{}/{}", text(&found["kind"]), text(&found["metadata"]["name"]));
            let _ = kubectl.patch(&resource, &json!({ "metadata": { "finalizers": null } }));
        }
        let _ = kubectl.run("delete clusterrolebinding/kamaji");
    }
}

/// Kamaji issues its tenants' certificates for etcd, and reads no other kind of key.
fn rsa_authority() -> Result<Authority> {
    let private = Command::new("openssl").args(["genrsa", "-traditional"]).run()?;
    let public =
        Command::new("openssl").args("req -x509 -subj /CN=etcd -key /dev/stdin".split(' ')).run_with(&private)?;
    Ok(Authority::load(KeyPair { public, private }, jiff::Timestamp::now())?)
}

fn data_store(database: &Database) -> Result<Value> {
    let content = |text: &str| json!({ "content": encode(text) });
    let [root, ca] = database
        .root_identity()?
        .map(|pair| json!({ "certificate": content(&pair.public), "privateKey": content(&pair.private) }));
    let mut spec = json!({
        "driver": "etcd",
        "endpoints": [database.address],
        "tlsConfig": { "certificateAuthority": ca, "clientCertificate": root },
    });
    if database.driver == Driver::Etcd {
        database.enable_access_control()?;
    } else {
        database.as_root("ALTER ROLE admin SUPERUSER")?;
        let login = json!({ "username": content("admin"), "password": content(PASSWORD) });
        spec = merged(spec, json!({ "driver": "PostgreSQL", "basicAuth": login }));
    }
    Ok(json!({ "apiVersion": API_VERSION, "kind": "DataStore", "metadata": { "name": database.name }, "spec": spec }))
}
