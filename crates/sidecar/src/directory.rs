//! Answers the tunnel server's questions from the tenant's API.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use berth_api::gateway::replica_id;
use berth_api::roles::{AGENT_SERVICE_ACCOUNT, TUNNEL_AUDIENCE, TunnelServerConfig, port};
use berth_net::tunnel::{Directory, Route};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::nodes::Nodes;

const NODE_EXTRA: &str = "authentication.kubernetes.io/node-name";

pub struct Cluster {
    pub client: Client,
    pub nodes: watch::Receiver<Nodes>,
    /// This replica's.
    pub address: IpAddr,
    pub config: TunnelServerConfig,
}

impl Directory for Cluster {
    async fn admit(&self, token: &str) -> Result<String, String> {
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: Some(vec![TUNNEL_AUDIENCE.to_owned()]) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await.map_err(|error| {
            tracing::debug!(%error, "cannot review a token");
            "the API server cannot review tokens yet"
        })?;
        let node = agent_node(review.status.unwrap_or_default())?;
        // A token outlives its Node for as long as its pod does.
        let mut nodes = self.nodes.clone();
        match timeout(Duration::from_secs(1), nodes.wait_for(|nodes| nodes.contains(&node))).await {
            Ok(Ok(_)) => Ok(node),
            _ => Err(format!("there is no Node {node}")),
        }
    }

    fn route(&self, host: &str) -> Result<Route, String> {
        self.nodes.borrow().route(host)
    }

    /// The address comes from the management cluster's DNS, which the tenant cannot write.
    async fn other_replica(&self, server_name: &str) -> Option<SocketAddr> {
        let (replicas, names) = (self.config.replicas.as_deref()?, &self.config.names);
        let (_, id) = server_name.split_once('.')?.0.rsplit_once("-r")?;
        if id == replica_id(self.address) || names.replica(id) != server_name {
            return None;
        }
        let mut addresses = tokio::net::lookup_host((replicas, port::TUNNEL)).await.ok()?;
        // An address of the other family may be this replica's own, and the connection would go round for ever.
        addresses.find(|address| address.is_ipv4() == self.address.is_ipv4() && replica_id(address.ip()) == id)
    }
}

fn agent_node(review: TokenReviewStatus) -> Result<String, String> {
    let for_us = review.audiences.iter().flatten().any(|audience| audience == TUNNEL_AUDIENCE);
    if review.authenticated != Some(true) || !for_us {
        return Err(format!("the token is not this cluster's, has expired, or lacks the audience {TUNNEL_AUDIENCE}"));
    }
    let (user, agent) =
        (review.user.unwrap_or_default(), format!("system:serviceaccount:kube-system:{AGENT_SERVICE_ACCOUNT}"));
    if user.username.as_ref() != Some(&agent) {
        return Err(format!("the token is not that of {agent}"));
    }
    let node = user.extra.and_then(|mut extra| extra.remove(NODE_EXTRA)?.pop());
    node.ok_or_else(|| "the token is not bound to a pod on a node".to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn admits_only_the_agent_with_its_audience_and_a_node() {
        let good = json!({
            "authenticated": true,
            "audiences": ["berth-tunnel"],
            "user": {"username": "system:serviceaccount:kube-system:berth-agent", "extra": {NODE_EXTRA: ["a"]}},
        });
        assert_eq!(agent_node(from_value(good.clone()).unwrap()), Ok("a".into()));
        for (field, value) in [
            ("/authenticated", json!(false)),
            ("/audiences", json!(["https://kubernetes.default.svc"])),
            ("/user/username", json!("system:serviceaccount:default:berth-agent")),
            ("/user/extra", json!({})),
        ] {
            let mut bad = good.clone();
            *bad.pointer_mut(field).unwrap() = value;
            assert!(agent_node(from_value(bad).unwrap()).is_err(), "{field}");
        }
    }
}
