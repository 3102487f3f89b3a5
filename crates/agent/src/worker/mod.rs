//! The init of a virtual worker: makes a container fit to be a node, then keeps containerd and a kubelet running.

mod cgroups;
mod daemon;
mod machine;
mod membership;
mod settings;

use std::time::Duration;

use anyhow::{Context, ensure};
use berth_api::roles::{POD_IP_VARIABLE, POD_NAME_VARIABLE, WorkerConfig, port};
use berth_net::health::Health;
use berth_net::socket::{self, any_address};
use prometheus_client::registry::Registry;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::daemon::Daemon;
use self::membership::Standing;

const QUICK_POLL: Duration = Duration::from_millis(50);
const SLOW_POLL: Duration = Duration::from_secs(1);

pub struct Worker {
    config: WorkerConfig,
    containerd: Daemon,
    kubelet: Daemon,
}

/// Namespaces belong to threads, so this comes before the runtime.
pub fn prepare(config: WorkerConfig) -> anyhow::Result<Worker> {
    ensure!(std::process::id() == 1, "a virtual worker rearranges its mounts, so it runs only as PID 1 of a container");
    let (name, address) = (crate::variable(POD_NAME_VARIABLE)?, crate::variable(POD_IP_VARIABLE)?);
    let address = address.parse().with_context(|| format!("{POD_IP_VARIABLE} is not an IP address"))?;
    let kubelet = Daemon::new("kubelet", settings::kubelet_arguments(&config, &name, address)?);
    let containerd = Daemon::new("containerd", vec![format!("--config={}", settings::CONTAINERD_CONFIG)]);
    machine::prepare().context("cannot make this container a node; is it privileged?")?;
    settings::write(&config)?;
    Ok(Worker { config, containerd, kubelet })
}

impl Worker {
    pub async fn supervise(self) -> anyhow::Result<()> {
        let Self { config, mut containerd, mut kubelet } = self;
        let health = Health::new(Registry::default());
        health.set_started();
        let standing = watch::Sender::new(Standing::Outside);
        let result = tokio::select! {
            result = keep_running(&mut containerd, &mut kubelet, standing.subscribe()) => result,
            result = membership::keep(&config, &standing) => result,
            () = report_readiness(&health, standing.subscribe()) => Ok(()),
            result = health.clone().serve(any_address(port::HEALTH)) => result.map_err(Into::into),
            () = berth_net::terminated() => Ok(()),
        };
        // The kubelet goes first, so that it does not report its runtime's end. Nested pods end with this process.
        kubelet.stop(&mut containerd).await;
        containerd.stop(&mut kubelet).await;
        result
    }
}

async fn keep_running(
    containerd: &mut Daemon,
    kubelet: &mut Daemon,
    mut standing: watch::Receiver<Standing>,
) -> anyhow::Result<()> {
    let mut exits = signal(SignalKind::child())?;
    loop {
        daemon::reap([containerd, kubelet]);
        containerd.keep_running()?;
        let now = *standing.borrow_and_update();
        match now {
            Standing::Outside => kubelet.stop(containerd).await,
            Standing::Refused => {
                kubelet.stop(containerd).await;
                membership::forget()?;
            }
            Standing::Joining | Standing::Joined => {
                // A kubelet that finds no runtime exits.
                if !kubelet.is_running() && tokio::net::UnixStream::connect(settings::CONTAINERD_SOCKET).await.is_ok() {
                    kubelet.keep_running()?;
                }
            }
        }
        tokio::select! {
            _ = exits.recv() => {}
            _ = standing.changed() => {}
            () = sleep(QUICK_POLL), if !containerd.is_running() || !kubelet.is_running() => {}
        }
    }
}

async fn report_readiness(health: &Health, standing: watch::Receiver<Standing>) {
    loop {
        let joined = *standing.borrow() == Standing::Joined;
        let ready = joined && matches!(timeout(Duration::from_secs(5), kubelet_is_healthy()).await, Ok(Ok(true)));
        health.set_ready(ready);
        sleep(if ready { SLOW_POLL } else { 2 * QUICK_POLL }).await;
    }
}

async fn kubelet_is_healthy() -> std::io::Result<bool> {
    let mut stream = socket::connect("127.0.0.1", settings::KUBELET_HEALTH_PORT, SLOW_POLL).await?;
    stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
    let mut status = [0; b"HTTP/1.0 200".len()];
    stream.read_exact(&mut status).await?;
    Ok(status.ends_with(b" 200"))
}
