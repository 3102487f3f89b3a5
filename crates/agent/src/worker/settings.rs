//! The files and arguments that the kubelet is started with.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, ensure};
use berth_api::roles::{UNPREPARED_TAINT, WorkerConfig};
use serde_json::{Value, json};

use super::capacity::Capacity;
use super::disk;
use crate::{cri, files};

pub const CNI_DIRECTORY: &str = "/etc/cni/net.d";
pub const KUBELET_HEALTH_PORT: u16 = 10248;
/// The kubelet writes these three.
pub const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";

const KUBELET_CONFIG: &str = "/run/berth/kubelet.json";
const BOOTSTRAP_KUBECONFIG: &str = "/run/berth/bootstrap.json";
const RESOLV_CONF: &str = "/run/berth/resolv.conf";

pub fn write(config: &WorkerConfig, capacity: &Capacity, is_confined: bool) -> anyhow::Result<()> {
    let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
    let mut reserved = capacity.reserved();
    reserved["ephemeral-storage"] = disk::reserved(config)?.to_string().into();
    let mut kubelet = kubelet(config, &reserved);
    if is_confined {
        // It cannot lower its score, and would log that without end.
        kubelet["oomScoreAdj"] = read("/proc/self/oom_score_adj")?.trim().parse::<i32>()?.into();
    }
    files::replace(KUBELET_CONFIG, &format!("{kubelet:#}\n"))?;
    files::replace(BOOTSTRAP_KUBECONFIG, &format!("{:#}\n", bootstrap_kubeconfig(config)))?;
    files::replace(RESOLV_CONF, &name_servers(&read("/etc/resolv.conf")?))?;
    fs::create_dir_all(CNI_DIRECTORY).with_context(|| format!("cannot make {CNI_DIRECTORY}"))
}

pub fn kubelet_arguments(config: &WorkerConfig, name: &str, address: IpAddr) -> anyhow::Result<Vec<String>> {
    let mut arguments = vec![
        format!("--config={KUBELET_CONFIG}"),
        format!("--kubeconfig={KUBECONFIG}"),
        format!("--bootstrap-kubeconfig={BOOTSTRAP_KUBECONFIG}"),
        format!("--hostname-override={name}"),
        format!("--node-ip={address}"),
    ];
    for (key, value) in &config.node_labels {
        ensure!(
            !key.contains([',', '=']) && !value.contains([',', '=']),
            "{key:?}: {value:?} is not a valid node label"
        );
        arguments.push(format!("--node-labels={key}={value}"));
    }
    arguments.extend(config.kubelet_flags.iter().cloned());
    Ok(arguments)
}

fn kubelet(config: &WorkerConfig, reserved: &Value) -> Value {
    // Not a share, since a claim can be a directory of a disk that is large and nearly full.
    let spare_for_images = if config.collects_images { "200Mi" } else { "0%" };
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": config.ca},
        },
        "authorization": {"mode": "Webhook"},
        "readOnlyPort": 0,
        "healthzPort": KUBELET_HEALTH_PORT,
        "rotateCertificates": true,
        "serverTLSBootstrap": true,
        "clusterDNS": config.cluster_dns,
        "clusterDomain": config.cluster_domain,
        "resolvConf": RESOLV_CONF,
        "containerRuntimeEndpoint": format!("unix://{}", cri::SOCKET),
        "cgroupDriver": "cgroupfs",
        "serializeImagePulls": false,
        "registerWithTaints": [{"key": UNPREPARED_TAINT, "effect": "NoSchedule"}],
        "systemReserved": reserved,
        "podPidsLimit": config.max_processes / 2,
        // The kernel, the swap and the disk are the computer's. The worker itself keeps to its part of the disk.
        "failCgroupV1": false,
        "failSwapOn": false,
        "imageGCHighThresholdPercent": if config.collects_images { 85 } else { 100 },
        "evictionHard": {"memory.available": "100Mi", "nodefs.available": "0%", "imagefs.available": spare_for_images},
        // By default, one glimpse of a pod that ran out of memory closes the worker to new pods for five minutes.
        "evictionPressureTransitionPeriod": "30s",
    })
}

fn bootstrap_kubeconfig(config: &WorkerConfig) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tenant", "cluster": {"server": config.server, "certificate-authority": config.ca}}],
        "users": [{"name": "bootstrap", "user": {"tokenFile": config.token}}],
        "contexts": [{"name": "tenant", "context": {"cluster": "tenant", "user": "bootstrap"}}],
        "current-context": "tenant",
    })
}

/// The search domains are the management cluster's, and would be handed on to the tenant's pods.
fn name_servers(resolv_conf: &str) -> String {
    let servers = resolv_conf.lines().filter(|line| line.split_whitespace().next() == Some("nameserver"));
    servers.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_name_servers_are_kept() {
        let pod = "search team.svc.cluster.local\nnameserver 10.96.0.10\noptions ndots:5\n";
        assert_eq!(name_servers(pod), "nameserver 10.96.0.10\n");
    }
}
