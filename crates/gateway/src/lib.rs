//! The gateway role: one port for all tenants.
//!
//! ```text
//! TenantClusters ─┐
//!                 ├─► Table ─► berth_net::gateway
//! EndpointSlices ─┘       │
//! its own Services ───────┴─► apps
//! ```

mod apps;
mod router;
mod table;
mod tenant;

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use berth_api::names::SET_LABEL;
use berth_api::roles::{POD_NAME_VARIABLE, Review, port};
use berth_api::settings::Settings;
use berth_net::gateway::Gateway;
use berth_net::health::Health;
use berth_net::holdings::ProcessMetrics;
use berth_net::socket::{self, any_address};
use futures::StreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use prometheus_client::registry::Registry;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use crate::apps::Apps;
use crate::router::SharedTable;

/// After SIGTERM, new connections still come until every node has heard that this pod is going.
const LINGER: Duration = Duration::from_secs(5);
/// With [`LINGER`], it fits in the default grace period of a pod.
const DRAIN: Duration = Duration::from_secs(20);
/// Room for the kubelets and proxies of several thousand nodes.
const MOST_FOR_ONE_NAME: usize = 16_384;
/// The watcher limits its watches, but not its lists. Longer than a watch that has nothing to say.
const READ_DEADLINE: Duration = Duration::from_mins(6);

/// Serves until SIGTERM.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    socket::raise_descriptor_limit();
    // The kernel moves the bytes, so one thread goes far. More load is met with more replicas.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    result
}

async fn serve(settings: Settings) -> anyhow::Result<()> {
    let client = client().await.context("cannot make a client for the management cluster")?;
    let pod = std::env::var(POD_NAME_VARIABLE).with_context(|| format!("{POD_NAME_VARIABLE} must be set"))?;
    let (table, mut registry) = (SharedTable::new(&settings), Registry::default());
    let gateway = Gateway::new(table.clone(), MOST_FOR_ONE_NAME, &mut registry);
    let apps = Apps::new(table.clone(), &mut registry);
    registry.register_collector(Box::new(ProcessMetrics));
    let health = Health::new(registry);
    if settings.metrics_need_token {
        let Review { address, path } = settings.review("/".into());
        health.guard_metrics(address.host(), address.port(), path);
    }
    health.set_started();
    let listener = socket::listen(any_address(port::GATEWAY))?;

    let traffic = async {
        let mut terminated = pin!(berth_net::terminated());
        // A half-filled table would turn known names away.
        while !(table.lock().is_synced() && apps.is_synced()) {
            tokio::select! {
                () = sleep(Duration::from_millis(20)) => {}
                () = &mut terminated => return,
            }
        }
        health.set_ready(true);
        tracing::info!(port = port::GATEWAY, "the gateway is serving");
        let stop = async {
            terminated.await;
            health.set_ready(false);
            sleep(LINGER).await;
        };
        gateway.serve(listener, stop, DRAIN).await;
    };
    let everything = watcher::Config::default().page_size(100);
    let ours = everything.clone().labels(SET_LABEL);
    tokio::select! {
        () = traffic => Ok(()),
        never = table.report_visits(&pod) => match never {},
        result = health.clone().serve(any_address(port::HEALTH)) => Ok(result?),
        result = follow(Api::namespaced(client.clone(), &settings.namespace), ours.clone(), |event| apps.service_event(event)) => result,
        result = follow(Api::all(client.clone()), everything, |event| table.lock().tenant_event(event)) => result,
        result = follow(Api::all(client.clone()), ours, |event| table.lock().slice_event(event)) => result,
    }
}

async fn client() -> anyhow::Result<Client> {
    let mut config = kube::Config::infer().await?;
    config.read_timeout = Some(READ_DEADLINE);
    Ok(config.try_into()?)
}

async fn follow<K>(api: Api<K>, config: watcher::Config, apply: impl Fn(Event<K>)) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher(api, config).boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => apply(event),
            Err(error) => {
                tracing::warn!(%error, "cannot watch {}; routing by what is known", K::plural(&()));
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
    anyhow::bail!("the watch of {} ended", K::plural(&()))
}
