//! Takes from the machine what a tenant left in the places where Kubernetes puts things.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use berth_api::host::protocol::HostState;
use berth_api::roles::{LOCAL_API_V4, LOCAL_API_V6};
use nix::mount::{MntFlags, umount2};

use super::join::{self, BINARIES, JOIN_DIRECTORY, KUBELET_DROP_IN};
use super::state_file::StateFile;
use crate::files;
use crate::node::pod_network::CNI_FILE;
use crate::programs::{command, exists, reboot, run as execute, run_with};

/// Emptied and not removed, since some are mount points.
const DIRECTORIES: [&str; 13] = [
    "/etc/cni/net.d",
    "/etc/kubernetes",
    "/run/containerd",
    "/var/lib/cni",
    "/var/lib/containerd",
    "/var/lib/kubelet",
    "/var/log/containers",
    "/var/log/pods",
    "/run/netns",
    "/run/cni",
    "/run/berth/ipam",
    JOIN_DIRECTORY,
    BINARIES,
];
const REBOOT_DEADLINE: Duration = Duration::from_mins(10);
/// Of the pod networks that are likely to have run.
const INTERFACES: [&str; 7] = ["berth", "cni", "cali", "cilium_", "flannel", "kube-ipvs", "vxlan.calico"];

pub async fn run(binding: &str, state_file: &StateFile) -> Result<()> {
    // A machine that never began to join has nothing of the tenant's, and may have things of its own.
    if state_file.read().holds.is_some() {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        if state_file.read().tainted_boot.is_none() && has_another_pod_network() {
            state_file.write(HostState { tainted_boot: Some(boot.clone()), ..state_file.read() })?;
        }
        state_file.step("stopping the tenant's pods", stop_pods()).await?;
        state_file.step("erasing the tenant's files and images", erase()).await?;
        state_file.step("resetting the network", reset_network()).await?;
        if state_file.read().tainted_boot == Some(boot) {
            state_file
                .step("rebooting, to clear the tenant's pod network from the kernel", reboot(REBOOT_DEADLINE))
                .await?;
        }
        execute(&mut command("systemctl start containerd")).await?;
    }
    state_file.write(HostState { cleaned: Some(binding.to_owned()), ..HostState::default() })
}

/// Such a network can leave programs and maps in the kernel, which would translate the next tenant's Services.
fn has_another_pod_network() -> bool {
    let mut files = fs::read_dir("/etc/cni/net.d").into_iter().flatten().flatten().map(|entry| entry.path());
    files.any(|file| {
        !file.ends_with(CNI_FILE)
            && file.extension().is_some_and(|it| ["conf", "conflist", "json"].iter().any(|known| it == *known))
    })
}

async fn stop_pods() -> Result<()> {
    if Path::new(KUBELET_DROP_IN).exists() {
        execute(&mut command("systemctl disable --now kubelet")).await?;
    }
    if Path::new(BINARIES).join("kubeadm").exists() {
        // What these leave undone is done below, with less grace.
        let _ = execute(&mut command("systemctl start containerd")).await;
        if let Err(error) = execute(&mut join::kubeadm_reset()).await {
            tracing::warn!("{error:#}");
        }
    }
    // These fail where there is nothing to stop.
    let _ = execute(&mut command("systemctl kill --signal=KILL kubepods.slice")).await;
    let _ = execute(&mut command("systemctl kill --signal=KILL containerd")).await;
    execute(&mut command("systemctl stop containerd")).await?;
    files::remove(KUBELET_DROP_IN)?;
    execute(&mut command("systemctl daemon-reload")).await.map(drop)
}

/// Nothing is deleted while anything is mounted below it, which could be a volume of somebody else's.
async fn erase() -> Result<()> {
    // The table of mounts has the real paths, and some of these may be links to a larger disk.
    let directories: Vec<_> = DIRECTORIES.iter().flat_map(fs::canonicalize).collect();
    let below = |mount: &PathBuf| directories.iter().any(|it| mount.starts_with(it) && mount != it);
    for mount in mounts()?.into_iter().rev().filter(below) {
        let _ = umount2(&mount, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
    }
    if let Some(mount) = mounts()?.into_iter().find(below) {
        anyhow::bail!("{} cannot be unmounted", mount.display());
    }
    // On a thread, since it can take minutes, and the agent must go on reporting.
    let empty = move || {
        let entries = directories.iter().flat_map(fs::read_dir).flatten();
        entries.into_iter().try_for_each(|entry| files::remove_tree(entry?.path()))
    };
    tokio::task::spawn_blocking(empty).await?
}

fn mounts() -> Result<Vec<PathBuf>> {
    Ok(crate::mounts::all()?.into_iter().map(|mount| mount.point).collect())
}

async fn reset_network() -> Result<()> {
    join::set_hosts_line(None)?;
    for entry in fs::read_dir("/sys/class/net")?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if INTERFACES.iter().any(|lead| name.starts_with(lead)) && entry.path().exists() {
            execute(command("ip link delete dev").arg(name)).await?;
        }
    }
    crate::node::pod_network::senders::remove()?;
    crate::node::pod_network::forwarding::allow(&[])?;
    crate::node::network_policy::remove()?;
    crate::node::node_ports::remove()?;
    // These fail where the address or the table is not there.
    for address in [format!("{LOCAL_API_V4}/32"), format!("{LOCAL_API_V6}/128")] {
        let _ = execute(command("ip address delete").args([&address, "dev", "lo"])).await;
    }
    for family in ["ip", "ip6"] {
        let _ = execute(command("nft delete table").args([family, "kube-proxy"])).await;
    }
    for tool in ["iptables", "ip6tables"].into_iter().filter(|tool| exists(tool)) {
        let saved = execute(&mut command(&format!("{tool}-save"))).await?;
        let kept = without_kubernetes(&saved);
        if kept != saved {
            run_with(&mut command(&format!("{tool}-restore --wait")), &kept).await?;
        }
    }
    Ok(())
}

/// The machine's own firewall stays.
fn without_kubernetes(rules: &str) -> String {
    let is_theirs = |word: &str| ["KUBE-", "CNI-"].iter().any(|lead| word.trim_start_matches(':').starts_with(lead));
    rules.split_inclusive('\n').filter(|line| !line.split(' ').any(is_theirs)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chains_of_kubernetes_and_the_jumps_to_them_go() {
        let saved = "*filter\n:INPUT DROP [0:0]\n:KUBE-FIREWALL - [0:0]\n-A INPUT -j KUBE-FIREWALL\n-A INPUT -p tcp -j ACCEPT\nCOMMIT\n";
        assert_eq!(without_kubernetes(saved), "*filter\n:INPUT DROP [0:0]\n-A INPUT -p tcp -j ACCEPT\nCOMMIT\n");
    }
}
