//! The init of a virtual worker: makes a container fit to be a node, then keeps containerd and a kubelet running.

mod agent_image;
mod capacity;
mod cgroups;
mod containerd;
mod daemon;
mod disk;
mod evictor;
mod machine;
mod membership;
mod orders;
mod pods;
mod readiness;
pub mod runc;
mod settings;
pub mod user_namespace;
mod volumes;

use std::time::Duration;

use anyhow::{Context, ensure};
use berth_api::roles::{POD_IP_VARIABLE, POD_NAME_VARIABLE, WorkerConfig, port};
use berth_net::health::Health;
use berth_net::socket::any_address;
use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::time::{MissedTickBehavior, interval, sleep};

use self::containerd::Setup;
use self::daemon::Daemon;
use self::membership::JoinState;
pub use self::volumes::serve_snapshot;
use crate::repeated_errors::RepeatedErrors;

/// After that, the kubelet is left to pull it.
const IMPORT_TRIES: u8 = 10;
const QUICK_POLL: Duration = Duration::from_millis(50);
/// How often the mounted Secrets are read again.
const SECRETS_INTERVAL: Duration = Duration::from_secs(10);

pub struct Worker {
    config: WorkerConfig,
    name: String,
    daemons: Daemons,
}

struct Daemons {
    containerd: Daemon,
    kubelet: Daemon,
    setup: Setup,
}

/// Namespaces belong to threads, so this comes before the runtime.
pub fn prepare(config: WorkerConfig) -> anyhow::Result<Worker> {
    ensure!(std::process::id() == 1, "a virtual worker rearranges its mounts, so it runs only as PID 1 of a container");
    let (name, address) = (crate::variable(POD_NAME_VARIABLE)?, crate::variable(POD_IP_VARIABLE)?);
    let address = address.parse().with_context(|| format!("{POD_IP_VARIABLE} is not an IP address"))?;
    let kubelet = Daemon::new("kubelet", settings::kubelet_arguments(&config, &name, address)?);
    let mut containerd = Daemon::new("containerd", vec![format!("--config={}", containerd::CONFIG)]);
    let is_confined = user_namespace::is_entered()?;
    let hint = if is_confined { "" } else { "; is it privileged?" };
    let capacity = machine::prepare(config.max_processes, is_confined)
        .with_context(|| format!("cannot make this container a node{hint}"))?;
    capacity.require_enough()?;
    settings::write(&config, &capacity, is_confined)?;
    machine::drop_images_of_another_kind(is_confined)?;
    let mut setup = Setup::new(&config, machine::has_overlays()?, is_confined)?;
    setup.refresh(&config, &mut containerd)?;
    Ok(Worker { config, name, daemons: Daemons { containerd, kubelet, setup } })
}

impl Worker {
    pub async fn supervise(self) -> anyhow::Result<()> {
        let Self { config, name, mut daemons } = self;
        let health = Health::new(Registry::default());
        health.set_started();
        let (join_state, told) = (watch::Sender::new(JoinState::Outside), orders::Told::default());
        let restart_kubelet = Notify::new();
        let boot = jiff::Timestamp::now();
        let pods_restarted = async |deadline| pods::restarted(&config, &name, boot, deadline).await;
        let result = tokio::select! {
            result = daemons.keep_running(&config, join_state.subscribe(), &restart_kubelet) => result,
            result = membership::keep(&config, &join_state) => result,
            () = orders::follow(&config, &name, join_state.subscribe(), &told, &restart_kubelet) => Ok(()),
            () = membership::retry_serving_request(join_state.subscribe(), &restart_kubelet) => Ok(()),
            () = disk::guard(&config, &name) => Ok(()),
            () = volumes::sizes::guard(&config, &name, told.mebibytes.subscribe()) => Ok(()),
            result = volumes::serve_own(&config) => result,
            () = readiness::report(&health, pods_restarted, join_state.subscribe(), told.awaits_kube_proxy.subscribe()) => Ok(()),
            result = health.clone().serve(any_address(port::HEALTH)) => result.map_err(Into::into),
            () = berth_net::terminated() => Ok(()),
        };
        // The kubelet goes first, so that it does not report its runtime's end.
        daemons.kubelet.stop(&mut daemons.containerd).await;
        daemons.containerd.stop(&mut daemons.kubelet).await;
        daemon::end_all_others(&mut daemons.containerd, &mut daemons.kubelet).await;
        result
    }
}

impl Daemons {
    async fn keep_running(
        &mut self,
        config: &WorkerConfig,
        mut join_state: watch::Receiver<JoinState>,
        restart_kubelet: &Notify,
    ) -> anyhow::Result<()> {
        let Self { containerd, kubelet, setup } = self;
        let (mut exits, mut secrets_due) = (signal(SignalKind::child())?, interval(SECRETS_INTERVAL));
        secrets_due.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut errors, mut import_tries) = (RepeatedErrors::default(), IMPORT_TRIES);
        loop {
            daemon::reap([containerd, kubelet]);
            if let Some(failure) = containerd.failure_to_start().or(kubelet.failure_to_start()) {
                // With no more output, so that the pod's status, and then the pool's, ends with the program's own words.
                tracing::error!("{failure}");
                std::process::exit(1);
            }
            containerd.keep_running()?;
            let has_runtime = kubelet.is_running() || tokio::net::UnixStream::connect(crate::cri::SOCKET).await.is_ok();
            if has_runtime && import_tries > 0 {
                let outcome = agent_image::import(&config.agent_image, setup.snapshotter()).await;
                import_tries = if outcome.is_ok() { 0 } else { import_tries - 1 };
                outcome.unwrap_or_else(|error| errors.note("import the agent's image", &error));
            }
            let now = *join_state.borrow_and_update();
            match now {
                JoinState::Outside => kubelet.stop(containerd).await,
                JoinState::Refused => {
                    kubelet.stop(containerd).await;
                    membership::forget()?;
                }
                JoinState::Joining | JoinState::Joined => {
                    // A kubelet that finds no runtime exits.
                    if has_runtime {
                        kubelet.keep_running()?;
                    }
                }
            }
            tokio::select! {
                _ = exits.recv() => {}
                _ = join_state.changed() => {}
                () = restart_kubelet.notified() => kubelet.stop(containerd).await,
                _ = secrets_due.tick() => match setup.refresh(config, containerd) {
                    // Containers run on while containerd is away.
                    Ok(true) => containerd.stop(kubelet).await,
                    Ok(false) => {}
                    Err(error) => errors.note("take up a changed Secret", &error),
                },
                () = sleep(QUICK_POLL), if !containerd.is_running() || !kubelet.is_running() => {}
            }
        }
    }
}
