//! A tunnel agent for each Node. The syncer can reach more than the tenant may, so it checks every address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use berth_api::roles::{AGENT_SERVICE_ACCOUNT, TUNNEL_AUDIENCE, port};
use berth_api::shared::SYNCER_ADDRESS;
use berth_api::shared::workloads::open_policies;
use berth_net::dial::{Dialer, Proxies};
use berth_net::socket;
use berth_net::tls::Trust;
use berth_net::tunnel::{Agent, Node, Target};
use berth_plan::inside::SYSTEM;
use berth_plan::objects::{Key, kind, text};
use futures::future::BoxFuture;
use http::Method;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;
use tokio::net::TcpStream;

use crate::translate::network_policy;
use crate::{Syncer, What};

const PATIENCE: Duration = Duration::from_secs(5);

pub fn agent(syncer: &Arc<Syncer>, node: &str) -> Result<Agent> {
    let (config, names) = (&syncer.config, syncer.config.names.clone());
    Ok(Agent {
        dialer: Dialer::new(&config.tunnel.to_string(), &Proxies::builder().build())?,
        trust: Trust { ca: config.files.join("ca.crt"), name: names.tunnel() },
        node: Arc::new(SharedWorker { syncer: syncer.clone(), name: node.into() }),
        replica_name: Box::new(move |id| names.replica(id)),
        sessions: Gauge::default(),
    })
}

struct SharedWorker {
    syncer: Arc<Syncer>,
    name: String,
}

impl SharedWorker {
    /// The tenant's own pods and Services, and what those pods could dial themselves.
    fn may_dial(&self, address: IpAddr, port: u16) -> bool {
        let (syncer, [_, egress]) = (&self.syncer, open_policies());
        let is_local = address.is_loopback() || address.is_unspecified();
        let is_open = || {
            syncer.find(&kind::NETWORK_POLICY, &egress).is_some_and(|it| network_policy::is_open(&it, address, port))
        };
        syncer.has_address(What::Pod, address) || syncer.has_address(What::Service, address) || (!is_local && is_open())
    }
}

impl Node for SharedWorker {
    fn token(&self) -> BoxFuture<'_, io::Result<String>> {
        Box::pin(async {
            let bound = json!({ "apiVersion": "v1", "kind": "Node", "name": self.name });
            let request = json!({ "spec": { "audiences": [TUNNEL_AUDIENCE], "expirationSeconds": 600, "boundObjectRef": bound } });
            let account = Key::new(kind::SERVICE_ACCOUNT, SYSTEM, AGENT_SERVICE_ACCOUNT);
            let answer = self.syncer.tenant.send_to(&account, Method::POST, "token", &request).await;
            Ok(text(&answer.map_err(io::Error::other)?["status"]["token"]).into())
        })
    }

    fn dial<'a>(&'a self, target: Target<'a>) -> BoxFuture<'a, io::Result<TcpStream>> {
        Box::pin(async move {
            if (target.is_own_machine || target.host == SYNCER_ADDRESS) && target.port == port::KUBELET {
                return socket::connect_any([(Ipv4Addr::LOCALHOST, port::KUBELET).into()], PATIENCE).await;
            }
            let found = tokio::net::lookup_host((target.host, target.port)).await?;
            let allowed: Vec<SocketAddr> =
                found.filter(|it| self.may_dial(it.ip().to_canonical(), it.port())).collect();
            if allowed.is_empty() {
                return Err(io::Error::other("it is none of the tenant's pods or Services, and is closed to them"));
            }
            socket::connect_any(allowed, PATIENCE).await
        })
    }
}
