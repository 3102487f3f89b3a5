//! `berth list`.

use anyhow::Result;
use berth_api::condition::{self, Conditioned, READY, UP_TO_DATE};
use berth_api::{TenantCluster, WorkerPool};
use berth_kube::Query;
use berth_plan::objects::kind;
use kube::ResourceExt;

use crate::output::{self, Listing, age, row};
use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    /// List the tenants of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// List only the tenants with these labels
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,
    /// Print data, or more columns
    #[arg(short, long)]
    output: Option<Listing>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        target.require_berth().await?;
        let place = if self.all_namespaces { Query::default() } else { Query::within(&target.namespace) };
        let query = place.labels(&self.selector);
        if let Some(data) = self.output.and_then(Listing::data) {
            return data.print_list(target.cluster.list(&kind::TENANT_CLUSTER, query).await?);
        }
        let tenants: Vec<TenantCluster> = target.cluster.list_as(&kind::TENANT_CLUSTER, query).await?;
        if tenants.is_empty() {
            let place = if self.all_namespaces { String::new() } else { format!(" in namespace {}", target.namespace) };
            eprintln!("No tenants{place}. Create one with `{} create NAME`.", global.invocation());
            return Ok(());
        }
        let pools: Vec<WorkerPool> = target.cluster.list_as(&kind::WORKER_POOL, place).await?;
        let header = row(&[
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
        ]);
        let shown = usize::from(!self.all_namespaces)..if self.output == Some(Listing::Wide) { 10 } else { 8 };
        let rows = [header].into_iter().chain(tenants.iter().map(|tenant| cells(tenant, &pools)));
        output::print(&output::table(rows.map(|row| row[shown.clone()].to_vec())))
    }
}

fn cells(tenant: &TenantCluster, pools: &[WorkerPool]) -> Vec<String> {
    let status = tenant.status.clone().unwrap_or_default();
    let ready = condition::find(tenant.conditions(), READY);
    let behind = condition::find(tenant.conditions(), UP_TO_DATE);
    let own =
        pools.iter().filter(|pool| pool.namespace() == tenant.namespace() && *pool.spec.cluster == tenant.name_any());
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
