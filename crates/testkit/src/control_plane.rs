//! Kubernetes' own programs, as processes.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use berth_pki::{Authority, Leaf, SigningKey};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tempfile::TempDir;

use crate::isolation::{self, ADDRESS};
use crate::{Background, Kubectl, Run, eventually, tools};

const ADMIN_TOKEN: &str = "admin";

pub struct ControlPlane {
    /// As the cluster's admin.
    pub kubectl: Kubectl,
    pub scheduler: Background,
    _programs: [Background; 3],
    files: TempDir,
}

impl ControlPlane {
    /// A program can have one, since it has the usual ports. See [`isolation::enter`].
    pub fn start() -> Result<Self> {
        let (etcd, kubernetes) = (tools::ETCD.path()?, tools::kubernetes()?);
        isolation::enter()?;
        let files = tempfile::tempdir()?;
        write_credentials(files.path())?;
        let start = |program: &Path, flags: &str| {
            Command::new(program).current_dir(&files).args(flags.split_whitespace()).start()
        };
        let store = start(&etcd, "--data-dir=etcd --quota-backend-bytes=8589934592")?;
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS} --service-cluster-ip-range=10.96.0.0/16
            --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens --authorization-mode=RBAC
            --service-account-issuer=https://{ADDRESS} --service-account-key-file=sa.pub
            --service-account-signing-key-file=sa.key --allow-privileged"
        );
        let api_server = start(&kubernetes.join("kube-apiserver"), &flags)?;
        let kubectl = Kubectl::new(kubernetes.join("kubectl"), files.path().join("admin.conf"));
        write_kubeconfig(&kubectl.kubeconfig, ADMIN_TOKEN)?;
        eventually(|| kubectl.run("get --raw /readyz")).with_context(|| api_server.last_messages())?;

        // At their usual 20 requests a second, they would be what tests and benchmarks wait for.
        let flags =
            "--kubeconfig=admin.conf --leader-elect=false --secure-port=0 --kube-api-qps=1000 --kube-api-burst=1000";
        // These fail again and again for a pod that has an address and no node.
        let chosen = format!("{flags} --controllers=*,-endpoints-controller,-endpointslice-controller");
        let controllers = start(&kubernetes.join("kube-controller-manager"), &chosen)?;
        let scheduler = start(&kubernetes.join("kube-scheduler"), flags)?;
        Ok(Self { kubectl, scheduler, _programs: [store, api_server, controllers], files })
    }

    /// With the rights of a ServiceAccount.
    pub fn kubectl_as(&self, namespace: &str, account: &str) -> Result<Kubectl> {
        let token = self.kubectl.within(namespace).run(&format!("create token {account} --duration=24h"))?;
        let file = self.files.path().join(format!("{namespace}.{account}.conf"));
        write_kubeconfig(&file, &token).map(|()| self.kubectl.with_kubeconfig(file))
    }
}

fn write_credentials(directory: &Path) -> Result<()> {
    let (authority, signer) = (Authority::generate("test", Timestamp::now())?, SigningKey::generate()?);
    let leaf = Leaf::server("api", [ADDRESS.to_owned()]);
    let pair = authority.issue(&leaf, SignedDuration::from_hours(24), Timestamp::now())?;
    let files = [
        ("ca.crt", authority.pair().public.clone()),
        ("tls.crt", pair.public),
        ("tls.key", pair.private),
        ("sa.pub", signer.public_pem()),
        ("sa.key", signer.private_pem()),
        ("tokens", format!("{ADMIN_TOKEN},admin,admin,system:masters\n")),
    ];
    Ok(files.into_iter().try_for_each(|(name, content)| fs::write(directory.join(name), content))?)
}

/// `file` is beside the credentials.
fn write_kubeconfig(file: &Path, token: &str) -> Result<()> {
    let cluster =
        json!({ "server": format!("https://{ADDRESS}:6443"), "certificate-authority": file.with_file_name("ca.crt") });
    let config = json!({
        "clusters": [{ "name": "test", "cluster": cluster }],
        "users": [{ "name": "test", "user": { "token": token } }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        "current-context": "test",
    });
    Ok(fs::write(file, config.to_string())?)
}
