//! The files and arguments that containerd and the kubelet are started with.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, ensure};
use berth_api::roles::WorkerConfig;
use serde_json::{Value, json};

use crate::files;

pub const CONTAINERD_CONFIG: &str = "/run/berth/containerd.toml";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
pub const KUBELET_HEALTH_PORT: u16 = 10248;
/// The kubelet writes these three.
pub const KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";

const KUBELET_CONFIG: &str = "/run/berth/kubelet.json";
const BOOTSTRAP_KUBECONFIG: &str = "/run/berth/bootstrap.json";
const RESOLV_CONF: &str = "/run/berth/resolv.conf";
const CAP_SYS_RESOURCE: u32 = 24;

pub fn write(config: &WorkerConfig) -> anyhow::Result<()> {
    let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
    let may_lower_oom_scores = has_capability(&read("/proc/self/status")?, CAP_SYS_RESOURCE);
    files::replace(CONTAINERD_CONFIG, &toml(&[], &containerd(config, may_lower_oom_scores)))?;
    files::replace(KUBELET_CONFIG, &format!("{:#}\n", kubelet(config)))?;
    files::replace(BOOTSTRAP_KUBECONFIG, &format!("{:#}\n", bootstrap_kubeconfig(config)))?;
    files::replace(RESOLV_CONF, &name_servers(&read("/etc/resolv.conf")?))?;
    fs::create_dir_all("/etc/cni/net.d").context("cannot make /etc/cni/net.d")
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
    Ok(arguments)
}

fn containerd(config: &WorkerConfig, may_lower_oom_scores: bool) -> Value {
    let runc = json!({"runtime_type": "io.containerd.runc.v2", "options": {"SystemdCgroup": false}});
    json!({
        "version": 2,
        "grpc": {"address": CONTAINERD_SOCKET},
        "plugins": {"io.containerd.grpc.v1.cri": {
            "sandbox_image": config.pause_image,
            "restrict_oom_score_adj": !may_lower_oom_scores,
            // Profiles are loaded into the kernel that the worker shares.
            "disable_apparmor": true,
            "registry": {"config_path": "/etc/containerd/certs.d"},
            "cni": {"bin_dir": "/opt/cni/bin", "conf_dir": "/etc/cni/net.d"},
            "containerd": {"default_runtime_name": "runc", "runtimes": {"runc": runc}},
        }},
    })
}

fn kubelet(config: &WorkerConfig) -> Value {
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
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "cgroupDriver": "cgroupfs",
        "serializeImagePulls": false,
        // The kernel, the swap and the disk are the computer's, and its own kubelet looks after them.
        "failCgroupV1": false,
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi", "nodefs.available": "0%", "imagefs.available": "0%"},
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

fn has_capability(process_status: &str, capability: u32) -> bool {
    let effective = process_status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|mask| mask >> capability & 1 == 1)
}

/// Objects become tables. TOML reads keys, strings, numbers and booleans as JSON writes them.
fn toml(path: &[String], table: &Value) -> String {
    let mut lines = if path.is_empty() { Vec::new() } else { vec![format!("[{}]\n", path.join("."))] };
    let entries = table.as_object().into_iter().flatten().map(|(key, value)| (json!(key).to_string(), value));
    let (tables, values): (Vec<_>, Vec<_>) = entries.partition(|(_, value)| value.is_object());
    lines.extend(values.into_iter().map(|(key, value)| format!("{key} = {value}\n")));
    lines.extend(tables.into_iter().map(|(key, table)| toml(&[path, &[key]].concat(), table)));
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_toml_string() {
        let written = toml(&[], &json!({"a.b": {"image": "x\"\n[evil]"}, "version": 2}));
        assert_eq!(written, "\"version\" = 2\n[\"a.b\"]\n\"image\" = \"x\\\"\\n[evil]\"\n");
    }

    #[test]
    fn only_name_servers_are_kept() {
        let pod = "search team.svc.cluster.local\nnameserver 10.96.0.10\noptions ndots:5\n";
        assert_eq!(name_servers(pod), "nameserver 10.96.0.10\n");
    }

    #[test]
    fn finds_a_capability_in_the_mask() {
        assert!(has_capability("CapPrm:\t0\nCapEff:\t000001ffffffffff\n", CAP_SYS_RESOURCE));
        assert!(!has_capability("CapEff:\t000001fffeffffff\n", CAP_SYS_RESOURCE));
    }
}
