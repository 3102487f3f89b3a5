//! Whether the next version's kubelet would start on this node, which must be known before the node is drained.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_api::minors::{Machine, Minor, containerd_major};
use berth_api::operation::protocol::TaskConfig;
use berth_api::version::Version;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Config};
use tokio::time::timeout;

use crate::programs::{command, run};
use crate::{cgroup_version, cri};

const DEADLINE: Duration = Duration::from_secs(30);

pub struct Fit {
    /// kubeadm does not look at the kubelet's settings, and must be told itself.
    pub overlooks_cgroup_v1: bool,
}

pub async fn check(config: &TaskConfig) -> Result<Fit> {
    let minor = Minor::of(config.version.as_deref().and_then(Version::reported).context("the task has no version")?);
    let overlooks_cgroup_v1 = minor.refuses_cgroup_v1 && cgroup_version::is_v1();
    // Another runtime has another socket.
    let containerd = async { containerd_major(&cri::Runtime::connect().await.ok()?.version().await.ok()?) };
    let machine =
        Machine { lacks_cgroup_v2: overlooks_cgroup_v1 && !allows_cgroup_v1().await?, containerd: containerd.await };
    match minor.obstacle(machine) {
        Some(why) => bail!("the node is {why}"),
        None => Ok(Fit { overlooks_cgroup_v1 }),
    }
}

/// kubeadm replaces the node's settings by the cluster's, and only drop-ins stay.
async fn allows_cgroup_v1() -> Result<bool> {
    let start = run(&mut command("systemctl show kubelet --property=ExecStart --value")).await?;
    let drop_ins = start.split(' ').find_map(|word| word.strip_prefix("--config-dir="));
    if let Some(is_allowed) = drop_ins.and_then(cgroup_version::drop_ins_allow_v1) {
        return Ok(is_allowed);
    }
    let read = async {
        let kubeconfig = Kubeconfig::read_from("/etc/kubernetes/kubelet.conf")?;
        let client = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?.try_into()?;
        anyhow::Ok(timeout(DEADLINE, Api::<ConfigMap>::namespaced(client, "kube-system").get("kubelet-config")).await??)
    };
    let files =
        Box::pin(read).await.context("cannot read the cluster's kubelet configuration")?.data.unwrap_or_default();
    Ok(files.get("kubelet").and_then(|file| cgroup_version::allows_v1(file)) == Some(true))
}
