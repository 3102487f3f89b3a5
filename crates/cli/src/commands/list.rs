//! `berth list`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::condition::{self, Conditioned, READY, UP_TO_DATE};
use berth_api::{TenantCluster, WorkerPool};
use berth_client::Target;
use berth_kube::Query;
use berth_plan::objects::{Typed, kind};
use futures::future::join_all;
use kube::ResourceExt;
use serde_json::Value;

use crate::kubeconfigs;
use crate::output::{self, Listing, age, harmless, row};
use crate::target::Global;

const COLUMNS: [&str; 11] = [
    "CONTEXT",
    "NAMESPACE",
    "NAME",
    "STATUS",
    "UP-TO-DATE",
    "VERSION",
    "REPLICAS",
    "WORKERS",
    "AGE",
    "ENDPOINT",
    "MESSAGE",
];
/// On each item that `berth list --all-contexts -o json` prints: the kubeconfig context that it came from. It is never
/// stored. You may select by it.
const CONTEXT_ANNOTATION: &str = "berth.dev/context";
const TIME_FOR_A_CONTEXT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// List the tenants of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Ask every cluster of the kubeconfig that has Berth, for every namespace unless one is named
    #[arg(long, conflicts_with_all = ["context", "sandbox"])]
    all_contexts: bool,
    /// List only the tenants with these labels
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,
    /// Print data, or more columns
    #[arg(short, long)]
    output: Option<Listing>,
}

#[derive(Default)]
struct Found {
    context: String,
    tenants: Vec<Value>,
    pools: Vec<WorkerPool>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        if self.all_contexts {
            return self.run_everywhere(global).await;
        }
        let target = global.target().await?;
        target.require_berth().await?;
        let found = self.ask(&target, self.all_namespaces).await?;
        if found.tenants.is_empty() && self.data().is_none() {
            let place = if self.all_namespaces { String::new() } else { format!(" in namespace {}", target.namespace) };
            eprintln!("No tenants{place}. Create one with `{} create NAME`.", global.invocation());
            return Ok(());
        }
        self.print(vec![found], if self.all_namespaces { 1 } else { 2 })
    }

    /// Prints what the others have before it fails for those that do not answer.
    async fn run_everywhere(&self, global: &Global) -> Result<()> {
        let contexts = kubeconfigs::contexts(global.kubeconfig.as_deref())?;
        ensure!(!contexts.is_empty(), "the kubeconfig has no context: set KUBECONFIG");
        let (is_everywhere, limit) =
            (self.all_namespaces || global.namespace.is_none(), TIME_FOR_A_CONTEXT.min(global.timeout));
        let ask = async |context: &String| {
            let answer = async {
                let target = global.in_context(context).await?;
                if target.has_berth().await? { self.ask(&target, is_everywhere).await } else { Ok(Found::default()) }
            };
            tokio::time::timeout(limit, answer).await.with_context(|| format!("no answer in {limit:?}")).flatten()
        };
        let (mut all, mut silent, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (context, answer) in contexts.iter().zip(join_all(contexts.iter().map(ask)).await) {
            let Ok(mut found) = answer.inspect_err(|error| eprintln!("{}", harmless(&format!("{context}: {error:#}"))))
            else {
                silent.push(harmless(context));
                continue;
            };
            // Several contexts may lead to one cluster.
            found.tenants.retain(|tenant| seen.insert(tenant["metadata"]["uid"].to_string()));
            for tenant in &mut found.tenants {
                tenant["metadata"]["annotations"][CONTEXT_ANNOTATION] = context.clone().into();
            }
            all.push(Found { context: context.clone(), ..found });
        }
        self.print(all, 0)?;
        ensure!(silent.is_empty(), "the list lacks the tenants of {}", silent.join(", "));
        Ok(())
    }

    fn data(&self) -> Option<output::Data> {
        self.output.and_then(Listing::data)
    }

    async fn ask(&self, target: &Target, is_everywhere: bool) -> Result<Found> {
        let place = if is_everywhere { Query::default() } else { Query::within(&target.namespace) };
        let tenants = target.cluster.list(&kind::TENANT_CLUSTER, place.labels(&self.selector)).await?;
        let needs_pools = self.data().is_none() && !tenants.is_empty();
        let pools = if needs_pools { target.cluster.list_as(&kind::WORKER_POOL, place).await? } else { Vec::new() };
        Ok(Found { tenants, pools, ..Found::default() })
    }

    fn print(&self, all: Vec<Found>, first_column: usize) -> Result<()> {
        if let Some(data) = self.data() {
            return data.print_list(all.into_iter().flat_map(|found| found.tenants).collect());
        }
        let mut rows = vec![row(&COLUMNS)];
        for Found { context, tenants, pools } in &all {
            for tenant in tenants {
                let tenant =
                    TenantCluster::from_json(tenant).context("a tenant cannot be read: upgrade this command")?;
                rows.push([vec![context.clone()], cells(&tenant, pools)].concat());
            }
        }
        let shown = first_column..COLUMNS.len() - if self.output == Some(Listing::Wide) { 0 } else { 2 };
        output::print(&output::table(rows.into_iter().map(|row| row[shown.clone()].to_vec())))
    }
}

fn cells(tenant: &TenantCluster, pools: &[WorkerPool]) -> Vec<String> {
    let status = tenant.status.clone().unwrap_or_default();
    let ready = condition::find(tenant.conditions(), READY);
    let own =
        pools.iter().filter(|pool| pool.namespace() == tenant.namespace() && *pool.spec.cluster == tenant.name_any());
    // The workers of a tenant that is not ready wait for it, which says nothing new.
    let of_pools = own.clone().filter(|_| tenant.is(READY)).filter_map(|pool| pool.current(UP_TO_DATE));
    let up_to_date = condition::find(tenant.conditions(), UP_TO_DATE);
    let behind = up_to_date.into_iter().chain(of_pools).find(|it| it.status != "True").or(up_to_date);
    let ready_workers: i32 = own.clone().filter_map(|pool| pool.status.as_ref()?.ready_replicas).sum();
    vec![
        tenant.namespace().unwrap_or_default(),
        tenant.name_any(),
        if tenant.spec.paused { "Paused" } else { ready.map_or("New", |it| &it.reason) }.to_owned(),
        behind.map_or("-", |it| &it.reason).to_owned(),
        status.version.or(tenant.version().map(|it| it.0)).unwrap_or_else(|| "-".into()),
        format!("{}/{}", status.ready_replicas.unwrap_or_default(), tenant.spec.replicas),
        format!("{ready_workers}/{}", own.map(|pool| pool.spec.replicas).sum::<i32>()),
        age(tenant.creation_timestamp().map(|time| time.0)),
        status.endpoint.unwrap_or_else(|| "-".into()),
        ready.into_iter().chain(behind).find(|it| it.status != "True").map(|it| it.message.clone()).unwrap_or_default(),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_conditions<K: Typed>(spec: &Value, up_to_date: &str) -> K {
        let conditions = [(READY, READY), (UP_TO_DATE, up_to_date)].map(|(kind, reason)| {
            let (status, time) = (if kind == reason { "True" } else { "False" }, jiff::Timestamp::UNIX_EPOCH);
            json!({ "type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": time })
        });
        K::from_json(&json!({ "metadata": { "name": "demo" }, "spec": spec, "status": { "conditions": conditions } }))
            .unwrap()
    }

    #[test]
    fn a_tenant_is_up_to_date_only_once_its_own_pools_are() {
        let shown = |tenant, owner, pool| {
            let pool = with_conditions(&json!({ "cluster": owner }), pool);
            cells(&with_conditions(&json!({}), tenant), &[pool]).swap_remove(3)
        };
        assert_eq!(shown("UpToDate", "demo", "RollingOut"), "RollingOut");
        assert_eq!(shown("UpToDate", "other", "RollingOut"), "UpToDate");
        assert_eq!(shown("Moving", "demo", "RollingOut"), "Moving");
    }
}
