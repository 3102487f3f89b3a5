//! Connects pods across nodes: the reference CNI plugins on each node, and VXLAN between them.
//!
//! ```text
//! pod ─ veth ─ routing ─ berth.vxlan ═ UDP between InternalIPs ═ berth.vxlan ─ routing ─ veth ─ pod
//! ```
//!
//! Everything follows from the Nodes' pod ranges and addresses, so nothing is written to the API. Of a node's range,
//! the first address is its VXLAN device's, the second is its pods' gateway, and pods get the rest.

mod cni;
pub mod forwarding;
pub mod senders;
#[cfg(test)]
mod tests;
mod vxlan;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use berth_api::address::HostPort;
use berth_api::roles::PodNetworkConfig;
use berth_net::health::Health;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::{Client, Config};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::cni::FILE as CNI_FILE;
use super::netlink::Netlink;
use super::watch::{follow, unlisted};
use super::{REPAIR_INTERVAL, RETRY_PAUSE, network_policy};
use crate::files;
use crate::repeated_errors::RepeatedErrors;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// Mounted here even when the pod network is off.
const CNI_DIRECTORY: &str = "/etc/cni/net.d";
/// Assumed when no interface has the node's address.
const USUAL_MTU: u32 = 1500;
/// The watcher limits its watches, but not its lists. Longer than a watch that has nothing to say.
const READ_DEADLINE: Duration = Duration::from_mins(6);

/// A node that has pod ranges.
#[derive(Clone, Debug, PartialEq)]
struct Member {
    ranges: Vec<IpNet>,
    addresses: Vec<IpAddr>,
}

type Members = BTreeMap<String, Member>;

impl Member {
    fn of(node: &Node, tenant_ranges: &[IpNet]) -> Option<Self> {
        let ranges = node.spec.as_ref()?.pod_cidrs.iter().flatten().filter_map(|range| range.parse::<IpNet>().ok());
        let ranges: Vec<_> = ranges.filter(|range| tenant_ranges.iter().any(|all| all.contains(range))).collect();
        let addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let addresses = addresses.filter(|it| it.type_ == "InternalIP").filter_map(|it| it.address.parse().ok());
        (!ranges.is_empty()).then(|| Self { ranges, addresses: addresses.collect() })
    }
}

/// Uses the node-local address, since `kubernetes.default` waits for kube-proxy.
pub fn client(local_api: SocketAddr, ca: &Path) -> anyhow::Result<Client> {
    let mut config = Config::new(HostPort::from_ip(local_api.ip(), local_api.port()).https_url().parse()?);
    // Without a list, kube wants the system's roots, which the image does not have.
    config.root_cert = Some(Vec::new());
    config.root_cert_file = Some(ca.to_owned());
    config.read_timeout = Some(READ_DEADLINE);
    config.auth_info.token_file = Some(TOKEN.to_owned());
    config.try_into().context("cannot make a client for the tenant's API")
}

/// Does not return. The agent is not ready while its pods cannot reach those of other nodes, or lack their policies.
pub async fn keep(config: &PodNetworkConfig, own_name: &str, client: Client, health: &Health) {
    let ((nodes, mut new_nodes), (own_ranges, new_ranges)) = (unlisted(), watch::channel(Vec::new()));
    let (is_enforced, mut enforcement) = watch::channel(false);
    let enforce = async {
        if config.enforces_policies {
            return network_policy::keep(client.clone(), new_ranges, &is_enforced).await;
        }
        super::insist("stop enforcing NetworkPolicies", || async { network_policy::remove() }).await;
        is_enforced.send_replace(true);
    };
    let repair = async {
        let mut repeated_errors = RepeatedErrors::default();
        loop {
            let known = new_nodes.borrow_and_update().clone().unwrap_or_default();
            let members: Members = known.into_iter().map(|((_, name), member)| (name, member)).collect();
            let ranges = members.get(own_name).map(|own| own.ranges.clone()).unwrap_or_default();
            own_ranges.send_if_modified(|known| std::mem::replace(known, ranges.clone()) != ranges);
            let admits_pods = *enforcement.borrow_and_update();
            let round = timeout(6 * REPAIR_INTERVAL, apply(config, own_name, &members, admits_pods)).await;
            let round = round.context("netlink does not answer").flatten();
            health.set_ready((round.is_ok() || members.len() < 2) && (admits_pods || ranges.is_empty()));
            let pause = if let Err(error) = round {
                repeated_errors.note("set up the pod network", &error);
                RETRY_PAUSE
            } else {
                repeated_errors = RepeatedErrors::default();
                REPAIR_INTERVAL
            };
            tokio::select! {
                _ = new_nodes.changed() => {}
                _ = enforcement.changed() => {}
                () = sleep(pause) => {}
            }
        }
    };
    tokio::join!(follow(client.clone(), &nodes, |node| Member::of(&node, &config.cidrs)), enforce, repair);
}

/// Until it `admits_pods`, the node's runtime finds no network, and starts none.
async fn apply(config: &PodNetworkConfig, own_name: &str, members: &Members, admits_pods: bool) -> anyhow::Result<()> {
    let Some(own) = members.get(own_name) else { return Ok(()) };
    let address = *own.addresses.first().context("the Node has no InternalIP")?;
    let netlink = Netlink::open()?;
    let link_mtu = netlink.mtu_at(address).await?;
    let mtu = config.mtu.unwrap_or_else(|| link_mtu.unwrap_or(USUAL_MTU).saturating_sub(vxlan::overhead(address)));

    let device =
        vxlan::Device { ranges: &own.ranges, address, holds_address: link_mtu.is_some(), port: config.port, mtu };
    let peers = members.iter().filter(|(name, _)| *name != own_name).map(|(_, peer)| peer);
    // A node without VXLAN can still run pods, so that failure does not hold back the plugins' settings.
    let overlay = async {
        // First, so that the port is never open to all.
        let nodes = members.values().flat_map(|it| it.addresses.clone()).collect();
        senders::allow_only(&nodes, config.port, &config.cidrs)?;
        device.keep(&netlink, peers).await
    };
    let overlay = overlay.await;
    let conflist = cni::conflist(&config.cidrs, &own.ranges, mtu)?;
    if admits_pods {
        cni::publish(config, &format!("{conflist:#}\n"))?;
    }
    overlay.and(forwarding::allow(&config.cidrs))
}

/// Leaves the node to another CNI.
pub async fn remove() -> anyhow::Result<()> {
    remove_from(Path::new(CNI_DIRECTORY)).await
}

async fn remove_from(cni_directory: &Path) -> anyhow::Result<()> {
    files::remove(cni_directory.join(cni::FILE))?;
    vxlan::remove(&Netlink::open()?).await?;
    senders::remove().and(forwarding::allow(&[])).and(network_policy::remove())
}
