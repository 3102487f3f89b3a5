//! Berth's controllers. Each gathers what a planner of `berth_plan` needs, and carries out its plan.
//!
//! ```text
//! watches ─► caches ─► changes ─► runtime::triggers ─► runtime::reconcile ─► controllers::* ─► a plan
//!               ▲                                              │
//!               └────────────── runtime::actions ◄─────────────┘
//! ```

mod alarms;
mod caches;
mod changes;
mod connections;
mod controllers;
mod hosts;
mod network;
pub mod probes;
mod quotas;
mod retry_later;
mod reviews;
mod runtime;
mod starts;
mod visits;

use std::sync::{Arc, Weak};

use anyhow::Context;
use berth_api::roles::{POD_NAME_VARIABLE, port};
use berth_api::settings::Settings;
use berth_kube::cache::Cache;
use berth_kube::election::Election;
use berth_kube::{Cluster, transport};
use berth_net::health::Health;
use berth_net::holdings::ProcessMetrics;
use berth_net::socket::{any_address, listen, raise_descriptor_limit};
use kube::runtime::events::{Recorder, Reporter};
use prometheus_client::registry::Registry;
use tokio::runtime::{Builder, Handle};

use crate::alarms::Alarms;
use crate::connections::Connections;
use crate::hosts::heartbeats::Heartbeats;
use crate::network::Network;
use crate::retry_later::UserNames;
use crate::runtime::lanes::Awaited;
use crate::runtime::metrics::Metrics;
use crate::runtime::rollouts::Rollouts;
use crate::runtime::triggers::Triggers;
use crate::starts::Starts;
use crate::visits::Visitors;

/// Not one a core, since each has its own heap, and a node may have hundreds.
const THREADS: usize = 4;
/// On an Event that the operator writes in the management cluster: the reporting controller.
const EVENT_REPORTER: &str = "berth.dev/operator";

/// What the controllers share.
struct Operator {
    settings: Settings,
    management: Cluster,
    cache: Arc<Cache>,
    network: Network,
    connections: Connections,
    heartbeats: Heartbeats,
    visitors: Visitors,
    user_names: UserNames,
    alarms: Alarms,
    triggers: Arc<Triggers>,
    awaited: Awaited,
    rollouts: Rollouts,
    starts: Starts,
    metrics: Metrics,
    recorder: Recorder,
}

/// Serves until SIGTERM, or until another replica takes the lead.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    raise_descriptor_limit();
    let runtime = Builder::new_multi_thread().worker_threads(THREADS).enable_all().build()?;
    let for_election = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let result = runtime.block_on(serve(settings, for_election.handle().clone()));
    runtime.shutdown_background();
    for_election.shutdown_background();
    result
}

async fn serve(settings: Settings, for_election: Handle) -> anyhow::Result<()> {
    let name = std::env::var(POD_NAME_VARIABLE).with_context(|| format!("{POD_NAME_VARIABLE} must be set"))?;
    let config = kube::Config::infer().await.context("cannot find the management cluster")?;
    let election = Election::new(for_election, &config, &settings.namespace, name.clone())?;
    let mut registry = Registry::default();
    let operator = Operator::new(settings, &config, name, &mut registry)?;
    registry.register_collector(Box::new(ProcessMetrics));
    let health = Health::new(registry);
    if operator.settings.metrics_need_token {
        health.guard_metrics("127.0.0.1".into(), port::REVIEW, "/".into());
    }
    health.set_started();
    tokio::spawn(reviews::serve(listen(any_address(port::REVIEW))?, operator.management.clone()));

    let lead = async {
        let health = health.clone();
        election.win(move || health.set_ready(true)).await?;
        operator.metrics.leader.set(1);
        tokio::select! {
            error = election.hold() => Err(error),
            result = control(&operator) => result,
        }
    };
    tokio::select! {
        result = lead => return result,
        result = health.clone().serve(any_address(port::HEALTH)) => result?,
        () = berth_net::terminated() => {}
    }
    election.resign().await
}

/// Returns only with an error. Dropping it stops the controllers.
async fn control(operator: &Arc<Operator>) -> anyhow::Result<()> {
    let (own, of_cluster_api) = (controllers::own(operator), controllers::of_cluster_api(operator));
    caches::fill(&operator.cache).await?;
    let (visits, mut tasks) =
        (listen(any_address(port::VISITS))?, own.into_iter().collect::<tokio::task::JoinSet<_>>());
    tasks.spawn(of_cluster_api);
    tasks.spawn(caches::keep_once_defined(operator.clone()));
    tokio::select! {
        never = visits::serve(visits, operator.clone()) => match never {},
        never = retry_later::serve(listen(any_address(port::RETRY_LATER))?, operator.clone()) => match never {},
        never = hosts::server::serve(operator.clone()) => match never {},
        never = Box::pin(probes::keep_probing(operator)) => match never {},
        never = Box::pin(quotas::keep_remainders(operator)) => match never {},
        never = operator.pass_start_permits_on() => match never {},
        _ = tasks.join_next() => anyhow::bail!("a controller has stopped"),
    }
}

impl Operator {
    fn new(
        settings: Settings,
        config: &kube::Config,
        name: String,
        registry: &mut Registry,
    ) -> anyhow::Result<Arc<Self>> {
        let connect =
            || transport::connect(config, usize::MAX).context("cannot make a client for the management cluster");
        let (client, for_watches, triggers) = (connect()?, connect()?, Arc::<Triggers>::default());
        let reporter = Reporter { controller: EVENT_REPORTER.into(), instance: Some(name) };
        Ok(Arc::new_cyclic(|operator: &Weak<Self>| {
            let operator = operator.clone();
            let cache =
                Cache::new(for_watches, move |change| drop(operator.upgrade().inspect(|it| changes::note(it, change))));
            Self {
                rollouts: Rollouts::new(settings.rollouts_at_once.into()),
                starts: Starts::new(),
                settings,
                management: Cluster::new(client.clone()).writing_through(cache.clone()),
                cache,
                network: Network::default(),
                connections: Connections::new(triggers.clone()),
                heartbeats: Heartbeats::default(),
                visitors: Visitors::default(),
                user_names: UserNames::default(),
                alarms: Alarms::default(),
                triggers,
                awaited: Awaited::default(),
                metrics: Metrics::new(registry),
                recorder: Recorder::new(client, reporter),
            }
        }))
    }
}
