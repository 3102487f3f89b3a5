//! The node agent. The tunnel and the pod network fail and recover independently.
//!
//! It leaves its address, device and routes in place when it stops, so that replacing it does not disturb pods.

mod addresses;
mod netlink;
pub mod network_policy;
mod nftables;
pub mod node_ports;
pub mod pod_network;
#[cfg(test)]
pub mod test_machine;
mod watch;

use std::convert::Infallible;
use std::future::pending;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_api::roles::{AgentConfig, NODE_NAME_VARIABLE, PoliciesConfig, port};
use berth_net::dial::{Dialer, Proxies};
use berth_net::health::Health;
use berth_net::relay::{self, Wrapping};
use berth_net::tls::Trust;
use berth_net::{socket, tunnel};
use k8s_openapi::api::core::v1::Node;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::oneshot;
use tokio::time::sleep;

use self::netlink::Netlink;
use crate::repeated_errors::RepeatedErrors;

/// How often the node is checked for changes that others made.
const REPAIR_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CLUSTER_CA: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";

pub async fn serve(config: AgentConfig) -> anyhow::Result<()> {
    socket::raise_descriptor_limit();
    let (proxies, mut registry) = (Proxies::from_env(), Registry::default());
    let trust = Trust { ca: config.ca.clone(), name: config.names.tunnel() };
    let sessions = Gauge::default();
    if let Some(tunnel) = &config.tunnel {
        let names = config.names.clone();
        registry.register("berth_agent_tunnel_sessions", "Replicas that this agent is connected to", sessions.clone());
        let agent = tunnel::Agent {
            dialer: Dialer::new(&tunnel.server.to_string(), &proxies)?,
            trust: trust.clone(),
            node: std::sync::Arc::new(tunnel::Machine { token: tunnel.token.clone() }),
            replica_name: Box::new(move |id| names.replica(id)),
            sessions: sessions.clone(),
        };
        tokio::spawn(agent.run());
    }
    let health = Health::new(registry);
    if config.tunnel.is_some() {
        health.ready_only_while(move || sessions.get() > 0);
    }
    health.set_started();

    let upstream = Dialer::new(&config.local_api.upstream.to_string(), &proxies)?;
    let wrapping = config.local_api.relay.then(|| Wrapping { trust, server_name: config.names.relay() });
    let (listening, local_api) = oneshot::channel();
    if let Some(port) = config.local_api.second_port {
        let address = (config.local_api.listen.ip(), port).into();
        tokio::spawn(serve_local_api(address, upstream.clone(), wrapping.clone(), oneshot::channel().0));
    }
    tokio::spawn(serve_local_api(config.local_api.listen, upstream, wrapping, listening));

    let network = async {
        // Until the node has the address, packets for it would leave by the default route.
        local_api.await?;
        health.set_ready(true);
        let (client, name) =
            (pod_network::client(config.local_api.listen, &config.ca)?, crate::variable(NODE_NAME_VARIABLE)?);
        let pods = async {
            match &config.pod_network {
                Some(network) => pod_network::keep(network, &name, client.clone(), &health).await,
                None => insist("remove the pod network", pod_network::remove).await,
            }
        };
        tokio::join!(pods, node_ports::keep_closed(client.clone(), &config.services_for_virtual_workers, &name));
        pending().await
    };
    tokio::select! {
        result = network => result,
        result = health.clone().serve((Ipv4Addr::LOCALHOST, port::AGENT_HEALTH).into()) => Ok(result?),
        () = berth_net::terminated() => Ok(()),
    }
}

/// See [`crate::run_policies`].
pub async fn enforce_alone(config: PoliciesConfig) -> anyhow::Result<()> {
    let client = pod_network::client(config.api, CLUSTER_CA.as_ref())?;
    let (nodes, name) = (kube::Api::<Node>::all(client.clone()), crate::variable(NODE_NAME_VARIABLE)?);
    let node = insist("read this Node", || async { Ok(nodes.get(&name).await?) }).await;
    let ranges = node.spec.and_then(|spec| spec.pod_cidrs).unwrap_or_default();
    let ranges = tokio::sync::watch::Sender::new(ranges.iter().map(|it| it.parse()).collect::<Result<_, _>>()?);
    let is_enforced = tokio::sync::watch::Sender::new(false);
    tokio::select! {
        () = network_policy::keep(client, ranges.subscribe(), &is_enforced) => Ok(()),
        () = berth_net::terminated() => Ok(()),
    }
}

async fn serve_local_api(
    address: SocketAddr,
    upstream: Dialer,
    wrapping: Option<Wrapping>,
    listening: oneshot::Sender<()>,
) -> Infallible {
    let claim = || async { Netlink::open()?.add_to_loopback(address.ip()).await };
    let listener = insist("serve the node-local API address", || async {
        claim().await?;
        // The node may be, or have been, a control plane.
        Ok(socket::listen_beside_others(address)?)
    })
    .await;
    let _ = listening.send(());
    tokio::spawn(relay::forward(listener, upstream, wrapping));
    loop {
        sleep(REPAIR_INTERVAL).await;
        insist("keep the node-local API address", claim).await;
    }
}

/// Repeats `attempt` until it succeeds, logging each new cause of failure.
async fn insist<T, F: Future<Output = anyhow::Result<T>>>(goal: &str, attempt: impl Fn() -> F) -> T {
    let mut repeated_errors = RepeatedErrors::default();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => repeated_errors.note(goal, &error),
        }
        sleep(RETRY_PAUSE).await;
    }
}
