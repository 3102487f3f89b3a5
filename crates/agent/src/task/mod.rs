//! The agent of one task of an Operation. It reads an order from its ConfigMap, carries it out, and reports there.
//!
//! A step's beginning is stored in the API before anything is done, and its end in the pod's volume before it is
//! reported. So an agent that comes back, after a kill or a reboot, knows what it may do again.

mod certificates;
mod fitness;
mod metrics;
mod steps;

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::operation::Action;
use berth_api::operation::protocol::{ORDER, Order, Outcome, REPORT, Report, SCRATCH_DIRECTORY, TaskConfig};
use berth_api::version::Version;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Config};
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use self::metrics::Metrics;
use crate::files;
use crate::repeated_errors::RepeatedErrors;

const POLL: Duration = Duration::from_millis(500);
const DEADLINE: Duration = Duration::from_secs(10);

struct Agent {
    config: TaskConfig,
    api: Api<ConfigMap>,
    metrics: Metrics,
}

pub async fn serve(config: TaskConfig) -> Result<()> {
    let cluster = Config::incluster().context("this role runs only in a pod")?;
    let api = Api::default_namespaced(Client::try_from(cluster.clone())?);
    let agent = Agent { config, api, metrics: Metrics::serve(cluster) };
    tokio::select! {
        never = agent.follow() => match never {},
        () = berth_net::terminated() => Ok(()),
    }
}

impl Agent {
    async fn follow(&self) -> Infallible {
        let mut repeated_errors = RepeatedErrors::default();
        loop {
            if let Err(error) = self.round().await {
                repeated_errors.note("follow the orders", &error);
            }
            sleep(POLL).await;
        }
    }

    async fn round(&self) -> Result<()> {
        let found = timeout(DEADLINE, self.api.get(&self.config.config_map)).await??;
        let field = |name| found.data.as_ref().and_then(|data| data.get(name)).map_or("", String::as_str);
        let Ok(order) = serde_json::from_str::<Order>(field(ORDER)) else { return Ok(()) };
        let parse = |text: &str| serde_json::from_str::<Report>(text).ok().filter(|report| report.id == order.id);
        let (reported, kept) = (parse(field(REPORT)), Path::new(SCRATCH_DIRECTORY).join("report.json"));
        if reported.as_ref().is_some_and(|report| report.outcome != Outcome::Begun) {
            return Ok(());
        }
        if let Some(report) = parse(&std::fs::read_to_string(&kept).unwrap_or_default()) {
            return self.report(&report, None).await;
        }

        let boot = std::fs::read_to_string("/proc/1/root/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        let mut report = Report { id: order.id.clone(), boot, outcome: Outcome::Begun };
        report.outcome = match (order.step.action, reported) {
            (Action::Reboot, Some(begun)) if begun.boot != report.boot => Outcome::Done,
            (Action::Run, Some(_)) => Outcome::Failed("its agent was stopped, so it may have run in part".into()),
            (Action::Install, _) if self.is_ahead_of_the_api().await? => {
                Outcome::Failed("the kubelet would be newer than the API server: upgrade that first".into())
            }
            _ => {
                // Fails if the order was taken back meanwhile.
                self.report(&report, found.metadata.resource_version.as_deref()).await?;
                self.carry_out(order).await
            }
        };
        // A full disk must not keep the operator from hearing of it.
        let stored = files::replace(&kept, &json!(report).to_string());
        self.report(&report, None).await.or(stored)
    }

    /// As after an upgrade of the control plane that failed, and was skipped.
    async fn is_ahead_of_the_api(&self) -> Result<bool> {
        let minor =
            self.config.version.as_deref().and_then(Version::reported).context("the task has no version")?.minor;
        // The cluster's address may lead to another node's API server, whose turn is yet to come.
        if let Ok(manifest) = std::fs::read_to_string("/proc/1/root/etc/kubernetes/manifests/kube-apiserver.yaml") {
            return Ok(manifest.contains(&format!("kube-apiserver:v1.{}.", minor - 1)));
        }
        let reported = timeout(DEADLINE, self.api.clone().into_client().apiserver_version()).await??.git_version;
        Ok(Version::reported(&reported).is_some_and(|api| api.minor < minor))
    }

    async fn report(&self, report: &Report, unchanged_since: Option<&str>) -> Result<()> {
        let mut patch = json!({ "data": { REPORT: json!(report).to_string() } });
        if let Some(version) = unchanged_since {
            patch["metadata"] = json!({ "resourceVersion": version });
        }
        timeout(DEADLINE, self.api.patch(&self.config.config_map, &PatchParams::default(), &Patch::Merge(patch)))
            .await??;
        Ok(())
    }

    async fn carry_out(&self, order: Order) -> Outcome {
        let (action, began, config) = (order.step.action, Instant::now(), self.config.clone());
        tracing::info!("{action:?} begins");
        let (sender, outcome) = tokio::sync::oneshot::channel();
        // On a thread of its own, which sees the node's files while the others keep the pod's.
        std::thread::spawn(move || {
            let work = || {
                unshare(CloneFlags::CLONE_FS)?;
                setns(std::fs::File::open("/proc/1/ns/mnt")?, CloneFlags::CLONE_NEWNS)
                    .context("cannot enter the node")?;
                crate::block_on(Box::pin(steps::take(&config, &order.step, began + Duration::from_secs(order.seconds))))
            };
            sender.send(work())
        });
        let outcome = outcome.await.context("the step's thread has ended").flatten();
        self.metrics.count(action, began.elapsed(), outcome.is_ok());
        let outcome = outcome.inspect_err(|error| tracing::warn!("{action:?} failed: {error:#}"));
        outcome.map_or_else(|error| Outcome::Failed(format!("{error:#}")), |()| Outcome::Done)
    }
}
