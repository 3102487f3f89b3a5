//! Removes all that belongs to a deleted tenant, except what it retains.

use berth_api::TenantCluster;
use berth_api::condition::READY;
use berth_api::tenant::{DataPolicy, Record};
use berth_plan::cluster_api::control_plane::MOVE_LABEL;
use berth_plan::courier::COURIER;
use berth_plan::objects::{Key, is_terminating, kind, name};
use berth_plan::tenant::{CONTROL_PLANE, Home, record};
use berth_plan::verdict::Cause;
use jiff::Timestamp;
use serde_json::json;

use super::{Report, storage};
use crate::client::{Keeper, Query};
use crate::runtime::controller::{Controlled, Outcome};
use crate::{Operator, Result};

pub async fn run(resource: &TenantCluster, operator: &Operator, report: &mut Report) -> Result<Outcome> {
    if resource.spec.deletion.protected {
        let cause = Cause::new("Protected", "the tenant is deleted as soon as spec.deletion.protected is false");
        report.conditions.set(READY, Err(cause));
        return Ok(Outcome::SETTLED);
    }
    // So that it looks out for the moment when this tenant is gone.
    resource.spec.storage.data_store.iter().for_each(|name| operator.triggers.wake(&berth_plan::data_store::key(name)));
    let left =
        remove(resource, operator).await.inspect_err(|error| report.conditions.set(READY, Err(error.cause())))?;
    let Some(first) = left.first() else { return Ok(Outcome::Released) };
    report.conditions.set(READY, Err(Cause::new("Deleting", format!("waiting for {first} to go"))));
    operator.triggers.follow(&resource.key(), left);
    Ok(Outcome::WATCHING)
}

/// Returns what was still there.
async fn remove(resource: &TenantCluster, operator: &Operator) -> Result<Vec<Key>> {
    let (home, management) = (Home::of(resource), &operator.management);
    let mut left = Vec::new();
    for kind in [kind::BACKUP, kind::JOIN_TOKEN, kind::OPERATION, kind::WORKER_POOL] {
        let all = management.list(&kind, Query::within(&home.namespace)).await?;
        for dependent in all.iter().filter(|it| it["spec"]["cluster"] == home.name.as_str()) {
            let key = home.key(kind.clone(), name(dependent));
            if !is_terminating(dependent) {
                management.delete(&key, dependent).await?;
            }
            left.push(key);
        }
    }
    let mut keeper = Keeper::observe(management, home.set.clone()).await?;
    let retains =
        resource.spec.deletion.data == DataPolicy::Retain || record::is_unadopted(resource, &keeper.inventory);
    // Tokens are revoked through the API, and must not be kept with the data.
    if retains && left.iter().any(|key| key.kind == kind::JOIN_TOKEN) {
        return Ok(left);
    }
    operator.connections.close(&resource.key());

    left.extend(crate::pool::leftovers::remove(resource, retains, management).await?);

    let spared = |key: &Key| retains && home.holds_data(key);
    // An API server that has lost its datastore takes its whole grace period to stop.
    keeper.prune(|key| key.kind != kind::DEPLOYMENT).await?;
    let api_servers = management.hurry_pods(&home.namespace, &home.selector(CONTROL_PLANE)).await?;
    if !api_servers.is_empty() {
        return Ok([api_servers, left].concat());
    }
    left.extend(management.hurry_pods(&home.namespace, &home.selector(COURIER)).await?);
    let (mut erasing, deleted) =
        (Vec::new(), resource.metadata.deletion_timestamp.as_ref().map_or(Timestamp::MIN, |it| it.0));
    if let Some(record) = record::existing(resource, &keeper.inventory).ok().flatten().filter(|_| !retains) {
        for storage in record.transfer.iter().map(|it| &it.other).chain([&record.storage]).cloned() {
            let place = (Record { storage, ..record.clone() }, deleted);
            erasing.extend(storage::erase(resource, place, operator, &keeper.inventory).await?);
        }
    }
    if !erasing.is_empty() {
        return Ok([erasing, left].concat());
    }
    // Or `clusterctl move` would take the keys that are retained away from their volume.
    for (key, _) in
        keeper.unwanted().filter(|(key, it)| spared(key) && it["metadata"]["labels"][MOVE_LABEL].is_string())
    {
        management.patch(key, &json!({ "metadata": { "labels": { MOVE_LABEL: null } } })).await?;
    }
    keeper.prune(spared).await?;
    left.extend(keeper.unwanted().map(|(key, _)| key.clone()).filter(|key| !spared(key)));
    left.extend(management.hurry_pods(&home.namespace, &home.set.selector()).await?);
    Ok(left)
}
