//! `berth describe`.

use anyhow::Result;
use berth_api::condition::{self, Conditioned, READY, UP_TO_DATE};
use berth_api::tenant::{Backend, StorageRecord, StorageStatus};
use berth_api::{TenantCluster, WorkerPool};
use berth_client::time::last_seen;
use berth_kube::Query;
use berth_plan::objects::{kind, text};
use berth_plan::render::flags::comma_separated;
use kube::ResourceExt;
use serde_json::Value;

use crate::output::{self, Data, age, row, section, table};
use crate::target::Global;

const MOST_EVENTS: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// Print the TenantCluster as data
    #[arg(short, long)]
    output: Option<Data>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        let tenant = target.tenant(&self.name).await?;
        if let Some(format) = self.output {
            return format.print_resource(&tenant);
        }
        let pools = target.pools_of(&self.name).await?;
        let about = format!("involvedObject.uid={}", tenant.uid().unwrap_or_default());
        // Not everybody who may read a tenant may read Events.
        let events = target.cluster.list(&kind::EVENT, Query::within(&target.namespace).fields(&about)).await;
        let sections = [
            Some(table(summary(&tenant))),
            section(&["CONDITION", "STATUS", "REASON", "SINCE", "MESSAGE"], conditions(&tenant)),
            section(&["POOL", "WORKERS", "CONFINEMENT", "STATUS", "MESSAGE"], pools.iter().map(pool).collect()),
            section(&["OVERRIDDEN", "OF", "BY POLICY"], overrides(&tenant, &pools)),
            section(&["EVENT", "TYPE", "AGE", "MESSAGE"], latest(events.unwrap_or_default())),
        ];
        output::print(&sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n"))
    }
}

fn summary(tenant: &TenantCluster) -> Vec<Vec<String>> {
    let (spec, mut status) = (&tenant.spec, tenant.status.clone().unwrap_or_default());
    // What its members last did, while none of them runs.
    status
        .storage
        .iter_mut()
        .filter(|_| tenant.is_asleep() || tenant.is_handed_over())
        .for_each(|storage| storage.members.clear());
    let state = match condition::find(tenant.conditions(), READY) {
        None => "the operator has not looked at it yet; is it running?".to_owned(),
        Some(ready) if ready.status == "True" => "Ready".to_owned(),
        Some(_) if tenant.is_asleep() => "Asleep".to_owned(),
        Some(ready) => format!("Not ready: {}", ready.message),
    };
    let version = match (status.version, tenant.version()) {
        (Some(running), Some(wanted)) if !running.ends_with(&*wanted) => {
            Some(format!("{running}, changing to {}", &*wanted))
        }
        (running, wanted) => running.or(wanted.map(|it| it.0)),
    };
    let record = status.record.as_ref();
    let lines = [
        ("Name:", Some(tenant.name_any())),
        ("Namespace:", tenant.namespace()),
        ("Status:", Some(state)),
        ("Version:", version),
        ("Endpoint:", status.endpoint.map(|url| format!("{url} ({:?})", spec.endpoint.exposure))),
        ("For nodes:", status.nodes.map(|nodes| nodes.address)),
        ("Replicas:", Some(format!("{} of {} ready", status.ready_replicas.unwrap_or_default(), spec.replicas))),
        (
            "Tunnel:",
            status
                .tunnel
                .map(|it| format!("{:?}, {} of {} agents ready", spec.tunnel.provider, it.ready_agents, it.agents)),
        ),
        ("Storage:", record.map(|record| storage(&record.storage, &status.storage.unwrap_or_default()))),
        ("Pod ranges:", record.map(|record| comma_separated(&record.pod_cidrs))),
        ("Service ranges:", record.map(|record| comma_separated(&record.service_cidrs))),
        ("Kept awake:", status.sleep.and_then(|sleep| sleep.kept_awake)),
        ("Apps:", Some(status.urls.join(", ")).filter(|urls| !urls.is_empty())),
        ("Expires:", status.expires_at.map(|time| time.to_string())),
        ("Policy:", status.policy.map(|policy| policy.name)),
        ("Age:", Some(age(tenant.creation_timestamp().map(|time| time.0)))),
    ];
    lines.into_iter().filter_map(|(label, value)| Some(vec![label.to_owned(), value?])).collect()
}

/// Where the data is, which during a move is not yet where the spec says.
fn storage(record: &StorageRecord, status: &StorageStatus) -> String {
    let name = record.place.as_deref().unwrap_or_default();
    match record.backend {
        Backend::DataStore => format!("DataStore {name}, account {}", status.account.as_deref().unwrap_or("pending")),
        Backend::ConnectionSecret => format!("the database in Secret {name}"),
        backend @ (Backend::Claim | Backend::HostPath | Backend::EmptyDir) => {
            let members = status.members.iter().map(|member| format!(", {} {:?}", member.name, member.role));
            let volume = if backend == Backend::Claim { "a PVC".to_owned() } else { format!("{backend:?}") };
            format!("etcd on {volume}{}", members.collect::<String>())
        }
    }
}

fn conditions(tenant: &TenantCluster) -> Vec<Vec<String>> {
    let rows = tenant.conditions().iter().map(|it| {
        let reason = if it.reason == it.type_ { "-" } else { &it.reason };
        row(&[&it.type_, &it.status, reason, &age(Some(it.last_transition_time.0)), &it.message])
    });
    rows.collect()
}

fn pool(pool: &WorkerPool) -> Vec<String> {
    let ready = pool.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or_default();
    let mut found = [READY, UP_TO_DATE].into_iter().filter_map(|kind| condition::find(pool.conditions(), kind));
    let telling = found.clone().find(|it| it.status != "True").or_else(|| found.next());
    let (reason, message) = telling.map_or(("New", ""), |it| (&it.reason, &it.message));
    let confinement = pool.status.as_ref().and_then(|it| it.confinement).map_or("-".into(), |it| it.to_string());
    row(&[&pool.name_any(), &format!("{ready}/{}", pool.spec.replicas), &confinement, reason, message])
}

fn overrides(tenant: &TenantCluster, pools: &[WorkerPool]) -> Vec<Vec<String>> {
    let own = ("the tenant".to_owned(), tenant.status.as_ref().and_then(|status| status.policy.as_ref()));
    let of_pools = pools
        .iter()
        .map(|pool| (format!("pool {}", pool.name_any()), pool.status.as_ref().and_then(|it| it.policy.as_ref())));
    let mut rows = Vec::new();
    for (owner, effect) in [own].into_iter().chain(of_pools).filter_map(|(owner, effect)| Some((owner, effect?))) {
        rows.extend(effect.overridden.iter().map(|field| row(&[field, &owner, &effect.name])));
    }
    rows
}

fn latest(mut events: Vec<Value>) -> Vec<Vec<String>> {
    events.sort_by_key(last_seen);
    let shown = events.iter().skip(events.len().saturating_sub(MOST_EVENTS));
    shown.map(|it| row(&[text(&it["reason"]), text(&it["type"]), &age(last_seen(it)), text(&it["message"])])).collect()
}
