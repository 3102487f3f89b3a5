//! What the machine is, from `/proc`, `/sys` and `/etc`. What cannot be read is left empty.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_api::host::{Disk, Interface, Inventory};

use super::firewall;
use super::join::KUBELET_KUBECONFIG;
use super::runtime::{self, Runtime};
use crate::{cgroup_version, cri};

const MOST_LISTED: usize = 64;
/// Pods bring these and take them away, which is no news about the machine.
const PASSING: [&str; 10] = ["lo", "veth", "berth", "cni", "cali", "cilium", "lxc", "flannel", "kube-", "tunl"];

/// A firewall's rules change seldom, and each trial makes an interface come and go.
const TRIAL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct InventoryReader {
    /// Of a host in a pool, asked for again only after containerd was away.
    runtime: Runtime,
    /// When the firewall was last tried, and whether it blocked.
    firewall: Option<(Instant, bool)>,
}

impl InventoryReader {
    pub async fn survey(&mut self, agent: &str, is_bound: bool) -> Inventory {
        if !is_bound || self.runtime.version.is_none() || tokio::net::UnixStream::connect(cri::SOCKET).await.is_err() {
            self.runtime = runtime::inspect().await.unwrap_or_default();
        }
        let in_other_cluster = !is_bound && Path::new(KUBELET_KUBECONFIG).exists();
        let is_vacant = !is_bound && !in_other_cluster;
        if self.firewall.is_none_or(|(tried, _)| tried.elapsed() > TRIAL_INTERVAL) && is_vacant {
            let outcome = tokio::task::spawn_blocking(firewall::blocks_pods).await.map_err(Into::into).flatten();
            let blocks = outcome.inspect_err(|error| tracing::warn!("cannot try the firewall: {error:#}"));
            self.firewall = Some((Instant::now(), blocks.unwrap_or_default()));
        }
        let (release, memory, processors) = (read("/etc/os-release"), read("/proc/meminfo"), read("/proc/cpuinfo"));
        let mebibytes = |name| field(&memory, name, ':').trim_end_matches(" kB").parse().map_or(0, |it: u64| it >> 10);
        Inventory {
            hostname: hostname(),
            architecture: if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }.into(),
            os: field(&release, "ID", '='),
            os_version: field(&release, "VERSION_ID", '='),
            kernel: read("/proc/sys/kernel/osrelease"),
            cpus: saturated(processors.lines().filter(|line| line.starts_with("processor")).count()),
            cpu_model: field(&processors, "model name", ':'),
            memory: saturated(mebibytes("MemTotal")),
            swap: saturated(mebibytes("SwapTotal")),
            runtime: self.runtime.version.clone(),
            has_other_cgroup_driver: self.runtime.has_other_cgroup_driver,
            missing_plugins: self.runtime.missing_plugins.clone(),
            has_cgroup_v1: cgroup_version::is_v1(),
            allows_cgroup_v1: cgroup_version::drop_ins_allow_v1(cgroup_version::DROP_INS) == Some(true),
            firewall_blocks_pods: is_vacant && self.firewall.is_some_and(|(_, blocks)| blocks),
            in_other_cluster,
            disks: entries("/sys/block").filter_map(disk).take(MOST_LISTED).collect(),
            interfaces: entries("/sys/class/net").filter_map(interface).take(MOST_LISTED).collect(),
            agent: agent.to_owned(),
        }
    }
}

pub fn hostname() -> String {
    read("/proc/sys/kernel/hostname").to_ascii_lowercase()
}

fn saturated(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn field(text: &str, name: &str, separator: char) -> String {
    let found = text.lines().filter_map(|line| line.split_once(separator)).find(|(key, _)| key.trim() == name);
    found.map(|(_, value)| value.trim().trim_matches(['"', '\'']).to_owned()).unwrap_or_default()
}

fn entries(directory: &str) -> impl Iterator<Item = (String, PathBuf)> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut all: Vec<_> = all.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect();
    all.sort();
    all.into_iter()
}

/// Loop and mapper devices have no `device`.
fn disk((name, path): (String, PathBuf)) -> Option<Disk> {
    let sectors: u64 = read(path.join("size")).parse().ok().filter(|it| *it > 0 && path.join("device").exists())?;
    Some(Disk { name, size: saturated(sectors >> 21), rotational: read(path.join("queue/rotational")) == "1" })
}

/// With IPv4 addresses only, since a machine's temporary IPv6 ones keep changing.
fn interface((name, path): (String, PathBuf)) -> Option<Interface> {
    let own = nix::ifaddrs::getifaddrs().into_iter().flatten().filter(|it| it.interface_name == name);
    let addresses = own.filter_map(|it| Some(it.address?.as_sockaddr_in()?.ip().to_string())).take(8).collect();
    let mac = Some(read(path.join("address"))).filter(|_| !PASSING.iter().any(|lead| name.starts_with(lead)))?;
    Some(Interface { name, mac, addresses })
}
