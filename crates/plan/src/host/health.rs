//! What follows from a host's report: its checks, its labels and its progress.

use berth_api::Reason;
use berth_api::host::protocol::HostState;
use berth_api::host::{Check, Inventory, LABEL_PREFIX, Phase};
use berth_api::minors::{Machine, Minor};
use berth_api::roles::{LOCAL_API_V4, port};
use berth_api::tenant::TenantClusterSpec;
use berth_api::version::Version;
use jiff::SignedDuration;
use serde_json::{Map, Value};

use crate::verdict::{Cause, Verdict};

const LEAST_MEMORY: u32 = 900;
/// Well within the five minutes by which certificates are dated back.
const MOST_SKEW: SignedDuration = SignedDuration::from_mins(1);

pub fn checks(name: &str, inventory: &Inventory, skew: SignedDuration) -> Vec<Check> {
    let Inventory { hostname, memory, swap, .. } = inventory;
    let firewall = format!(
        "its firewall drops TCP to {LOCAL_API_V4}, where pods reach the API: allow that from any source, since each tenant \
         has its own pod range, and from the other nodes UDP port {} and TCP port 10250",
        port::VXLAN
    );
    let faults = [
        ("Size", *memory < LEAST_MEMORY, format!("it has {memory} MiB of memory, and a worker needs {LEAST_MEMORY}")),
        ("Swap", *swap > 0, "it has swap, with which the kubelet does not start: turn it off for good".into()),
        ("Clock", skew.abs() > MOST_SKEW, "its clock is over a minute off: set up time synchronisation".into()),
        (
            "Runtime",
            inventory.runtime.is_none(),
            "containerd does not answer: install and start it, with its CRI plugin on".into(),
        ),
        ("Firewall", inventory.firewall_blocks_pods, firewall),
        ("Hostname", hostname != name, format!("it is now called {hostname}: change that back, or enrol it again")),
        ("Vacant", inventory.in_other_cluster, "it is a node of another cluster: run `kubeadm reset` on it".into()),
    ];
    faults.map(|(name, fails, why)| Check { name: name.into(), passed: !fails, reason: fails.then_some(why) }).into()
}

/// Why it cannot be a worker of this tenant, whatever other tenants could do with it.
pub fn obstacle(inventory: &Inventory, tenant: &TenantClusterSpec, version: Version) -> Option<String> {
    let is_allowed = inventory.allows_cgroup_v1 || tenant.kubelet.allows_cgroup_v1();
    let machine =
        Machine { lacks_cgroup_v2: inventory.has_cgroup_v1 && !is_allowed, containerd: inventory.containerd() };
    let lacks_plugins = tenant.addons.pod_network.enabled.0 && !inventory.missing_plugins.is_empty();
    let plugins = lacks_plugins.then(|| format!("without the CNI plugins {}", inventory.missing_plugins.join(" and ")));
    let wants_systemd =
        tenant.kubelet.config.as_ref().and_then(|it| it.get("cgroupDriver")).is_none_or(|it| it == "systemd");
    let driver = (wants_systemd && inventory.has_other_cgroup_driver)
        .then(|| "with a containerd that does not leave cgroups to systemd (set SystemdCgroup = true for runc)".into());
    Minor::of(version).obstacle(machine).or(plugins).or(driver)
}

pub fn healthy(checks: &[Check]) -> Verdict {
    let reasons: Vec<_> = checks.iter().filter_map(|check| check.reason.as_deref()).collect();
    if reasons.is_empty() { Ok(()) } else { Err(Cause::new(Reason::CheckFailed, reasons.join("; "))) }
}

/// A value that cannot be a label's is null, which removes the label.
pub fn labels(name: &str, inventory: &Inventory) -> Map<String, Value> {
    let has_ssd = inventory.disks.iter().any(|disk| !disk.rotational);
    let derived = [
        ("name", name.to_owned()),
        ("arch", inventory.architecture.clone()),
        ("os", inventory.os.clone()),
        ("os-version", inventory.os_version.clone()),
        ("cpus", inventory.cpus.to_string()),
        ("memory-gib", inventory.memory.div_ceil(1024).to_string()),
        ("disks", inventory.disks.len().to_string()),
        ("ssd", has_ssd.to_string()),
    ];
    let is_legal = |value: &String| {
        let is_inner = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        let has_ends = value.trim_matches(['-', '_', '.']) == value;
        (1..64).contains(&value.len()) && value.chars().all(is_inner) && has_ends
    };
    derived
        .map(|(name, value)| (format!("{LABEL_PREFIX}{name}"), Some(value).filter(is_legal).into()))
        .into_iter()
        .collect()
}

pub fn settled(phase: Phase, host_state: &HostState) -> Verdict {
    let (reason, failed) = match phase {
        Phase::Pending | Phase::Free | Phase::Joined => return Ok(()),
        Phase::Draining => return Err(Cause::new(Reason::Draining, "its pods are being moved")),
        Phase::Joining => (Reason::Joining, Reason::JoinFailed),
        Phase::Cleaning => (Reason::Cleaning, Reason::CleaningFailed),
    };
    Err(match (&host_state.failure, &host_state.step) {
        (Some(output), _) => Cause::new(failed, output),
        (None, step) => Cause::new(reason, step.as_deref().unwrap_or("the agent is about to begin")),
    })
}
