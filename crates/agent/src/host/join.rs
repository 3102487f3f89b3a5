//! Makes the machine a worker, with a stock kubeadm.

use std::fs;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_api::host::protocol::{HostState, Join};
use berth_api::join_token::discovery_file;
use berth_api::roles::UNPREPARED_TAINT;
use serde_json::json;
use tokio::process::Command;

use super::state_file::StateFile;
use crate::cri::SOCKET as CONTAINERD_SOCKET;
use crate::programs::{command, run as execute};
use crate::{files, releases};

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

pub async fn run(join: &Join, state_file: &StateFile) -> Result<()> {
    let (host_state, holds) = (state_file.read(), Some(join.binding.clone()));
    if host_state.holds != holds {
        ensure!(host_state.holds.is_none() && !Path::new(KUBELET_KUBECONFIG).exists(), "the machine is not clean");
        state_file.write(HostState { holds: holds.clone(), ..HostState::default() })?;
    } else if host_state.joined {
        return Ok(());
    }
    state_file
        .step(
            "fetching kubeadm and the kubelet",
            releases::fetch(&join.programs, &["kubeadm", "kubelet"], Path::new(BINARIES)),
        )
        .await?;
    state_file.step("installing the kubelet's service", install_service()).await?;
    set_hosts_line(join.hosts_line.as_deref())?;
    // An earlier try may have got this far, and kubeadm would refuse the name of its own Node.
    if ![KUBELET_KUBECONFIG, CLIENT_CERTIFICATE].iter().all(|file| Path::new(file).exists()) {
        state_file.step("kubeadm join", kubeadm_join(join)).await?;
    }
    files::remove("/etc/kubernetes/bootstrap-kubelet.conf")?;
    files::remove_tree(JOIN_DIRECTORY)?;
    execute(&mut command("systemctl start kubelet")).await?;
    state_file.write(HostState { holds, joined: true, ..HostState::default() })
}

async fn install_service() -> Result<()> {
    if execute(&mut command("systemctl cat kubelet.service")).await.is_err() {
        files::replace("/etc/systemd/system/kubelet.service", KUBELET_UNIT)?;
    }
    fs::create_dir_all(crate::cgroup_version::DROP_INS)?;
    files::replace(KUBELET_DROP_IN, KUBELET_SERVICE)?;
    execute(&mut command("systemctl daemon-reload")).await?;
    execute(&mut command("systemctl enable kubelet")).await.map(drop)
}

/// In place, since the file may be a mount, and cut only after it is written, so that it is never empty.
pub fn set_hosts_line(line: Option<&str>) -> Result<()> {
    let edit = || {
        let mut file = fs::File::options().read(true).write(true).create(true).truncate(false).open("/etc/hosts")?;
        let (mut old, own) = (Vec::new(), line.map(|line| format!("{line}{HOSTS_MARK}")));
        file.read_to_end(&mut old)?;
        let lines = old.split_inclusive(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
        let lines = lines.filter(|it| !it.ends_with(HOSTS_MARK.as_bytes())).chain(own.as_deref().map(str::as_bytes));
        let new = lines.flat_map(|line| [line, b"\n"]).collect::<Vec<_>>().concat();
        if new == old { Ok(()) } else { file.write_all_at(&new, 0).and_then(|()| file.set_len(new.len() as u64)) }
    };
    edit().context("cannot write /etc/hosts")
}

async fn kubeadm_join(join: &Join) -> Result<()> {
    execute(&mut kubeadm_reset()).await?;
    let [discovery, settings] = ["discovery.json", "settings.json"].map(|file| Path::new(JOIN_DIRECTORY).join(file));
    let kubeconfig = discovery_file(&join.server, &STANDARD.encode(&join.ca), &join.token);
    files::replace(&discovery, &kubeconfig.to_string())?;
    let configuration = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "discovery": { "file": { "kubeConfigPath": discovery }, "tlsBootstrapToken": join.token },
        "nodeRegistration": {
            "name": join.name,
            "criSocket": format!("unix://{CONTAINERD_SOCKET}"),
            "taints": [{ "key": UNPREPARED_TAINT, "effect": "NoSchedule" }],
            "ignorePreflightErrors": join.overlooks_cgroup_v1.then_some(["SystemVerification"]),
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
