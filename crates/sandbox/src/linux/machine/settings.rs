//! What is on a new machine's disk, beyond Debian and Kubernetes' programs.

use std::fmt::Write;

use anyhow::Result;
use berth_api::names::CONFINED_RUNTIME;
use berth_api::roles::{POD_ADDRESS_DIRECTORY, POD_NETWORK};
use serde_json::{Value, json};

use crate::MachineName;
use crate::addresses::{DOMAIN, SWITCH, families, pod_ranges};
use crate::images::{self, CNI_DIRECTORY, PAUSE};
use crate::linux::cgroup;
use crate::state::State;

pub const DELEGATING_RUNC: &str = "/usr/local/sbin/delegating-runc";
/// Units that would touch the computer's kernel or devices, and servers that are installed only to be used elsewhere.
const MASKED: [&str; 24] = [
    "apt-daily-upgrade.timer",
    "apt-daily.timer",
    "console-getty.service",
    "dev-hugepages.mount",
    "docker-registry.service",
    "dpkg-db-backup.timer",
    "etcd.service",
    "fstrim.timer",
    "getty.target",
    "kmod-static-nodes.service",
    "ldconfig.service",
    "modprobe@.service",
    "proc-sys-fs-binfmt_misc.automount",
    "proc-sys-fs-binfmt_misc.mount",
    "sys-fs-fuse-connections.mount",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "systemd-binfmt.service",
    "systemd-firstboot.service",
    "systemd-modules-load.service",
    "systemd-pstore.service",
    "systemd-random-seed.service",
    "systemd-sysctl.service",
];

const KUBELET_UNIT: &str = "\
[Unit]
Description=Kubernetes node agent
After=containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --config-dir=/etc/kubelet.conf.d \\
    --kubeconfig=/etc/kubernetes/kubelet.conf --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
    $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
Restart=always
RestartSec=1

[Install]
WantedBy=multi-user.target
";

/// Paths and their content.
pub fn files(state: &State, name: &MachineName, identity: String) -> Result<Vec<(String, String)>> {
    let (machine, ipv6) = (state.machine(name)?, state.ipv6);
    let mut hosts = String::from("127.0.0.1 localhost\n::1 localhost\n");
    for address in machine.addresses(ipv6) {
        let _ = writeln!(hosts, "{address} {name}");
    }
    let mut files = vec![
        ("/etc/machine-id", identity),
        ("/etc/hostname", format!("{name}\n")),
        ("/etc/hosts", hosts),
        ("/etc/resolv.conf", format!("nameserver {SWITCH}\n")),
        ("/etc/containerd/config.toml", containerd()),
        (DELEGATING_RUNC, include_str!("delegating-runc.sh").into()),
        ("/etc/kubelet.conf.d/10-sandbox.conf", format!("{:#}\n", kubelet())),
        ("/etc/systemd/system/kubelet.service", KUBELET_UNIT.into()),
        ("/etc/systemd/system.conf.d/sandbox.conf", "[Manager]\nDefaultTimeoutStopSec=10s\n".into()),
        // So that busy pods do not starve the kubelet and containerd.
        ("/etc/systemd/system/system.slice.d/sandbox.conf", "[Slice]\nCPUWeight=2000\n".into()),
        ("/etc/systemd/journald.conf.d/sandbox.conf", "[Journal]\nReadKMsg=no\nAudit=\nSystemMaxUse=64M\n".into()),
    ];
    if state.is_management_node(name) {
        files.push(("/etc/cni/net.d/10-sandbox.conflist", format!("{:#}\n", pod_network(machine.number, ipv6))));
    }
    Ok(files.into_iter().map(|(path, content)| (path.into(), content)).chain([images::registry_settings()]).collect())
}

/// Paths and their targets.
pub fn links() -> impl Iterator<Item = (String, &'static str)> {
    let masked = MASKED.into_iter().map(|unit| (unit, "/dev/null"));
    let units = masked.chain([("multi-user.target.wants/kubelet.service", "../kubelet.service")]);
    units.map(|(unit, target)| (format!("/etc/systemd/system/{unit}"), target))
}

fn containerd() -> String {
    let delegation = if cgroup::is_v2() {
        "cgroup_writable = true".into()
    } else {
        format!("options.BinaryName = {DELEGATING_RUNC:?}")
    };
    format!(
        r#"version = 3

[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "{DOMAIN}/{PAUSE}"
registry.config_path = "/etc/containerd/certs.d"

[plugins."io.containerd.cri.v1.runtime"]
# Root may lack CAP_SYS_RESOURCE, where the computer is itself a container.
restrict_oom_score_adj = true
# Profiles would be loaded into the computer's kernel, and stay there.
disable_apparmor = true
disable_hugetlb_controller = true
cni.bin_dirs = ["{CNI_DIRECTORY}"]

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.{CONFINED_RUNTIME}]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
{delegation}
"#
    )
}

/// What holds for a machine whichever cluster it joins: the cgroups, the disk and the swap are the computer's, not its to manage.
fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "systemd",
        "failCgroupV1": false,
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {
            "memory.available": "100Mi",
            "nodefs.available": "0%",
            "nodefs.inodesFree": "0%",
            "imagefs.available": "0%",
            "imagefs.inodesFree": "0%",
        },
    })
}

/// Routed, not bridged: Services on a bridge need `br_netfilter`, and loading that changes the computer's firewall.
fn pod_network(number: u8, ipv6: bool) -> Value {
    let ranges: Vec<_> = families(&pod_ranges(number), ipv6).iter().map(|range| json!([{"subnet": range}])).collect();
    let routes: Vec<_> = families(&["0.0.0.0/0", "::/0"], ipv6).iter().map(|range| json!({"dst": range})).collect();
    let mut plugins = Vec::new();
    if ipv6 {
        // ptp would wait a second or two for duplicate address detection. tuning cannot come first in a chain.
        plugins.push(json!({"type": "loopback"}));
        plugins.push(json!({"type": "tuning", "sysctl": {"net.ipv6.conf.default.accept_dad": "0"}}));
    }
    // With the name and the records of a tenant's pod network, so that the same program can enforce policies.
    let addresses = json!({"type": "host-local", "dataDir": POD_ADDRESS_DIRECTORY, "ranges": ranges, "routes": routes});
    plugins.push(json!({"type": "ptp", "ipam": addresses}));
    plugins.push(json!({"type": "portmap", "capabilities": {"portMappings": true}}));
    json!({"cniVersion": "1.0.0", "name": POD_NETWORK, "plugins": plugins})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_ipv6_the_pod_network_asks_for_none() {
        let network = pod_network(crate::addresses::FIRST_NUMBER, false).to_string();
        assert!(!network.contains("::") && !network.contains("ipv6"), "{network}");
    }
}
