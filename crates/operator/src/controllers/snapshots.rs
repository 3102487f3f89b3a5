//! Observes the CSI snapshots of a backup's or a fork's job.

use berth_kube::Result;
use berth_plan::backup::snapshots::{self, Observed};
use berth_plan::objects::{Filter, Key, Selection, Typed, kind};
use k8s_openapi::api::core::v1::Pod;

use crate::runtime::context::Context;

pub async fn observe(job: Option<&Pod>, tenant: &Key, context: &Context<'_>) -> Result<Observed> {
    let mut observed = Observed::default();
    match job {
        None => {
            observed.snapshot_classes = context.read.select(Selection::all(kind::VOLUME_SNAPSHOT_CLASS)).await?;
            if !observed.snapshot_classes.is_empty() {
                observed.storage_classes = context.read.all(None, Filter::All).await?;
            }
        }
        Some(job) if snapshots::has_asked(job) => {
            observed.inventory = context.read.inventory(&snapshots::set(job)).await?;
            observed.volume_servers = super::pool::volume_servers(tenant, context).await?;
            let uids = observed.inventory.0.values().filter_map(|it| it["metadata"]["uid"].as_str().map(Into::into));
            observed.events = context.warnings(job.namespace_name(), uids.collect()).await?;
        }
        Some(_) => {}
    }
    Ok(observed)
}
