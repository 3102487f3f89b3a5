//! When the worker's pod is ready, which is when load balancers send it traffic.

use std::time::Duration;

use berth_api::roles::port;
use berth_net::health::Health;
use berth_net::socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::membership::{JoinState, has_serving_certificate};
use super::settings::{CNI_DIRECTORY, KUBELET_HEALTH_PORT};

const KUBE_PROXY_HEALTH_PORT: u16 = 10256;
const QUICK_POLL: Duration = Duration::from_millis(100);
const SLOW_POLL: Duration = Duration::from_secs(1);
const ANSWER_DEADLINE: Duration = Duration::from_secs(5);
/// The tenant can move or remove what is waited for, and its worker is then ready without.
const EQUIPMENT_DEADLINE: Duration = Duration::from_mins(2);
/// A large image or a long init container must not keep the worker from being ready.
const PODS_DEADLINE: Duration = Duration::from_mins(1);

/// Does not return. `awaits_kube_proxy` is unknown until the operator has seen the Node.
pub async fn report(
    health: &Health,
    pods_restarted: impl AsyncFnOnce(Duration),
    mut join_state: watch::Receiver<JoinState>,
    awaits_kube_proxy: watch::Receiver<Option<bool>>,
) {
    drop(join_state.wait_for(|now| *now == JoinState::Joined).await);
    let joined_at = Instant::now();
    // Only at the start: routes stay in the kernel while the programs that keep them are replaced.
    let equipped = async {
        while !is_equipped(&awaits_kube_proxy).await {
            sleep(QUICK_POLL).await;
        }
    };
    if timeout(EQUIPMENT_DEADLINE, equipped).await.is_err() {
        tracing::warn!(
            "no longer waiting for the pod network, the agent, kube-proxy and the kubelet's serving certificate"
        );
    }
    // While there is no pod network, the kubelet doubles its pause between tries to mount a pod's volumes.
    pods_restarted(joined_at.elapsed() + PODS_DEADLINE).await;
    loop {
        let joined = *join_state.borrow() == JoinState::Joined;
        let ready = joined && is_healthy(KUBELET_HEALTH_PORT, "/healthz").await;
        health.set_ready(ready);
        sleep(if ready { SLOW_POLL } else { QUICK_POLL }).await;
    }
}

async fn is_equipped(awaits_kube_proxy: &watch::Receiver<Option<bool>>) -> bool {
    let Some(awaits_kube_proxy) = *awaits_kube_proxy.borrow() else { return false };
    let has_pod_network = std::fs::read_dir(CNI_DIRECTORY).is_ok_and(|mut files| files.next().is_some());
    has_pod_network
        && has_serving_certificate()
        && is_healthy(port::AGENT_HEALTH, "/readyz").await
        && (!awaits_kube_proxy || is_healthy(KUBE_PROXY_HEALTH_PORT, "/healthz").await)
}

async fn is_healthy(port: u16, path: &str) -> bool {
    let ask = async {
        let mut stream = socket::connect("127.0.0.1", port, SLOW_POLL).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut status = [0; b"HTTP/1.0 200".len()];
        stream.read_exact(&mut status).await?;
        std::io::Result::Ok(status.ends_with(b" 200"))
    };
    matches!(timeout(ANSWER_DEADLINE, ask).await, Ok(Ok(true)))
}
