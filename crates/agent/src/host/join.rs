//! Makes the machine a worker, with a stock kubeadm.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_api::host::protocol::{Join, Standing};
use berth_api::roles::UNPREPARED_TAINT;
use serde_json::json;
use tokio::process::Command;

use super::ledger::Ledger;
use super::programs::{command, run as execute, sha256};
use crate::files;

pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const BINARIES: &str = "/opt/berth/kubernetes";
/// Holds the token while kubeadm runs.
pub const JOIN_DIRECTORY: &str = "/var/lib/berth-host/join";
pub const KUBELET_DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/90-berth.conf";
const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const HOSTS_MARK: &str = " # berth";

/// For a machine that has none from a package.
const KUBELET_UNIT: &str = "[Unit]\nDescription=Kubernetes node agent\n\n[Install]\nWantedBy=multi-user.target\n";
const KUBELET_SERVICE: &str = "\
[Unit]
After=containerd.service
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/opt/berth/kubernetes/kubelet --config=/var/lib/kubelet/config.yaml --config-dir=/etc/kubelet.conf.d \\
    --kubeconfig=/etc/kubernetes/kubelet.conf --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
    $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
Restart=always
RestartSec=2
";

pub async fn run(join: &Join, ledger: &Ledger) -> Result<()> {
    let (standing, holds) = (ledger.read(), Some(join.binding.clone()));
    if standing.holds != holds {
        ensure!(standing.holds.is_none() && !Path::new(KUBELET_KUBECONFIG).exists(), "the machine is not clean");
        ledger.write(Standing { holds: holds.clone(), ..Standing::default() })?;
    } else if standing.joined {
        return Ok(());
    }
    ledger.step("fetching kubeadm and the kubelet", fetch_programs(&join.programs)).await?;
    ledger.step("installing the kubelet's service", install_service()).await?;
    set_hosts_line(join.hosts_line.as_deref())?;
    // An earlier try may have got this far, and kubeadm would refuse the name of its own Node.
    if ![KUBELET_KUBECONFIG, CLIENT_CERTIFICATE].iter().all(|file| Path::new(file).exists()) {
        ledger.step("kubeadm join", kubeadm_join(join)).await?;
    }
    files::remove("/etc/kubernetes/bootstrap-kubelet.conf")?;
    files::remove_tree(JOIN_DIRECTORY)?;
    execute(&mut command("systemctl start kubelet")).await?;
    ledger.write(Standing { holds, joined: true, ..Standing::default() })
}

async fn fetch_programs(directory: &str) -> Result<()> {
    let fetch = |file: &str| {
        let mut curl = command("curl --fail --silent --show-error --location --globoff --max-filesize 500M --url");
        curl.arg(url::Url::parse(directory)?.join(file)?.as_str());
        anyhow::Ok(curl)
    };
    fs::create_dir_all(BINARIES)?;
    for name in ["kubeadm", "kubelet"] {
        let (path, listing) = (Path::new(BINARIES).join(name), execute(&mut fetch(&format!("{name}.sha256"))?).await);
        let wanted =
            listing.with_context(|| format!("{directory}{name}.sha256"))?.split_whitespace().next().map(str::to_owned);
        if wanted.is_some() && sha256(&path) == wanted {
            continue;
        }
        let draft = path.with_extension("draft");
        execute(fetch(name)?.arg("--output").arg(&draft)).await.with_context(|| format!("{directory}{name}"))?;
        ensure!(wanted.is_some() && sha256(&draft) == wanted, "{directory}{name} does not match its checksum");
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))?;
        fs::File::open(&draft)?.sync_all()?;
        fs::rename(draft, path)?;
    }
    Ok(())
}

async fn install_service() -> Result<()> {
    if execute(&mut command("systemctl cat kubelet.service")).await.is_err() {
        files::replace("/etc/systemd/system/kubelet.service", KUBELET_UNIT)?;
    }
    fs::create_dir_all("/etc/kubelet.conf.d")?;
    files::replace(KUBELET_DROP_IN, KUBELET_SERVICE)?;
    execute(&mut command("systemctl daemon-reload")).await?;
    execute(&mut command("systemctl enable kubelet")).await.map(drop)
}

/// In place, since the file may be a mount.
pub fn set_hosts_line(line: Option<&str>) -> Result<()> {
    let old = fs::read_to_string("/etc/hosts").unwrap_or_default();
    let others = old.lines().filter(|it| !it.ends_with(HOSTS_MARK)).map(str::to_owned);
    let new: String = others.chain(line.map(|line| format!("{line}{HOSTS_MARK}"))).map(|line| line + "\n").collect();
    if new == old { Ok(()) } else { fs::write("/etc/hosts", new).context("cannot write /etc/hosts") }
}

async fn kubeadm_join(join: &Join) -> Result<()> {
    execute(&mut kubeadm_reset()).await?;
    let [discovery, settings] = ["discovery.json", "settings.json"].map(|file| Path::new(JOIN_DIRECTORY).join(file));
    let cluster = json!({ "server": join.server, "certificate-authority-data": STANDARD.encode(&join.ca) });
    let kubeconfig = json!({ "apiVersion": "v1", "kind": "Config", "clusters": [{ "name": "", "cluster": cluster }] });
    files::replace(&discovery, &kubeconfig.to_string())?;
    let configuration = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": { "file": { "kubeConfigPath": discovery }, "tlsBootstrapToken": join.token },
        "nodeRegistration": {
            "name": join.name,
            "criSocket": format!("unix://{CONTAINERD_SOCKET}"),
            "taints": [{ "key": UNPREPARED_TAINT, "effect": "NoSchedule" }],
            "kubeletExtraArgs": [{ "name": "node-labels", "value": join.label }],
        },
    });
    files::replace(&settings, &configuration.to_string())?;
    execute(kubeadm().args(["join", "--config"]).arg(settings)).await.map(drop)
}

pub fn kubeadm_reset() -> Command {
    let mut reset = kubeadm();
    reset.args(["reset", "--force", "--cri-socket", &format!("unix://{CONTAINERD_SOCKET}")]);
    reset
}

/// It looks for the kubelet on its path.
fn kubeadm() -> Command {
    let mut kubeadm = Command::new(Path::new(BINARIES).join("kubeadm"));
    kubeadm.env("PATH", format!("{BINARIES}:{}", std::env::var("PATH").unwrap_or_default()));
    kubeadm
}
