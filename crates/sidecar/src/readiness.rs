//! When a new replica should take traffic.
//!
//! While another replica can serve, it pays to wait for the agents, so that no `kubectl exec` fails during a rollout.
//! A lone replica must not wait: the nodes may need it before their agents can start.

use std::time::Duration;

use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api_server::ApiServer;
use crate::nodes::Nodes;
use crate::replicas::Replicas;

const POLL: Duration = Duration::from_millis(50);
const API_DEADLINE: Duration = Duration::from_mins(1);
const AGENT_DEADLINE: Duration = Duration::from_secs(20);

pub async fn wait(
    client: &Client,
    api_server: &ApiServer,
    replicas: &Replicas,
    nodes: &watch::Sender<Nodes>,
    has_agent: impl Fn(&str) -> bool,
) {
    let Ok(Some(others_exist)) = timeout(API_DEADLINE, others_exist(client, replicas)).await else { return };
    api_server.note_that_it_has_run();
    if !others_exist {
        return;
    }
    let missing = || nodes.borrow().expecting_agents().filter(|node| !has_agent(node)).count();
    let agents = async {
        while !nodes.borrow().synced || missing() > 0 {
            sleep(POLL).await;
        }
    };
    if timeout(AGENT_DEADLINE, agents).await.is_err() {
        tracing::warn!(nodes = missing(), "turning ready although some Ready nodes have no agent connected");
    }
}

/// `None` for a new tenant.
async fn others_exist(client: &Client, replicas: &Replicas) -> Option<bool> {
    // A new tenant refuses because it has no rules for the sidecar yet. But so does any API server that has not loaded
    // its rules, so a refusal counts only after one that everybody has, the right to read the version, is in force.
    let mut rules_loaded = false;
    loop {
        match replicas.others_exist().await {
            Ok(others) => return Some(others),
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {
                if rules_loaded {
                    return None;
                }
                rules_loaded = client.apiserver_version().await.is_ok();
            }
            Err(_) => {}
        }
        sleep(POLL).await;
    }
}
