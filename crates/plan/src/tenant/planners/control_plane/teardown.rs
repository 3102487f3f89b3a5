//! Removes all that belongs to a deleted tenant, except what it retains.

use berth_api::Reason;
use berth_api::condition::{CONTROL_PLANE_READY, ENDPOINT_READY, READY, STORAGE_READY, TUNNEL_READY};
use berth_api::names::COMPONENT_LABEL;
use berth_api::tenant::{Record, TransferPurpose};
use serde_json::json;

use super::super::Plan;
use super::Observed;
use super::erase::erase;
use crate::backup_job::BACKUP_JOB;
use crate::cluster_api::control_plane::MOVE_LABEL;
use crate::objects::{Inventory, Key, Typed, is_terminating, kind};
use crate::reconcile::{Api, Event, Members, Next};
use crate::render::flags::comma_separated;
use crate::tenant::record;
use crate::tenant::retention::{self, Retention};
use crate::verdict::Cause;
use crate::{Error, Result, drain};

pub fn plan(observed: &Observed, plan: &mut Plan) -> Result<Next> {
    if observed.basics.resource.spec.deletion.protected {
        let cause = Cause::new(Reason::Protected, "the tenant is deleted as soon as spec.deletion.protected is false");
        plan.conditions.set(READY, Err(cause));
        return Ok(Next::SETTLED);
    }
    let left = remove(observed, plan).inspect_err(|error| plan.conditions.set(READY, Err(error.cause())))?;
    let Some(first) = left.first() else { return Ok(Next::Released) };
    plan.conditions.set(READY, Err(drain::still_there(first)));
    Ok(Next::WATCHING)
}

/// Returns what was still there.
fn remove(observed: &Observed, plan: &mut Plan) -> Result<Vec<Key>> {
    let Observed { basics, around } = observed;
    let (resource, home, inventory) = (basics.resource, basics.home(), &basics.inventory);
    let mut left = delete_all(&around.dependents, plan)?;
    let retention = retention::decide(resource, inventory);
    let retains = !matches!(retention, Retention::Erase(_));
    // Tokens are revoked through the API, and must not be kept with the data.
    if retains && left.iter().any(|key| key.kind == kind::JOIN_TOKEN) {
        return Ok(left);
    }
    if !retains {
        left.extend(delete_all(&around.volumes, plan)?);
    }
    left.extend(delete_all(&around.published, plan)?);

    let is_spared = |key, found| {
        retains
            && home.holds_data(key)
            && !(retention == Retention::Unrecorded && retention::is_marked(resource, found))
    };
    let kept: Vec<_> = inventory.0.iter().filter(|(key, it)| is_spared(key, it)).map(|it| it.0.clone()).collect();
    let members = Members::new(Api::Management, home.set.clone(), inventory);
    members.prune(&mut plan.actions, |key| key.kind != kind::DEPLOYMENT && key.kind != kind::STATEFUL_SET)?;
    report_stopped(plan);
    let workloads = basics.workloads();
    drain::hurry(&mut plan.actions, workloads.storage.pods)?;
    // One that still ran could write to what is being erased.
    let api_servers = drain::hurry(&mut plan.actions, workloads.control_plane.pods)?;
    if !api_servers.is_empty() {
        return Ok([api_servers, left].concat());
    }
    let jobs = basics.pods.iter().filter(|pod| pod.label(COMPONENT_LABEL) == Some(BACKUP_JOB));
    left.extend(drain::hurry(&mut plan.actions, jobs)?);
    let pending = match &retention {
        Retention::Erase(record) => erase_all(observed, record, plan)?,
        Retention::Retain(record) => leave_record(observed, record, plan)?,
        Retention::Foreign | Retention::Unrecorded => Vec::new(),
    };
    if !pending.is_empty() {
        return Ok([pending, left].concat());
    }
    // Or `clusterctl move` would take the keys that are retained away from their volume.
    let movable = kept.iter().filter(|key| inventory.0[key]["metadata"]["labels"][MOVE_LABEL].is_string());
    let unlabel =
        |key: &Key| Api::Management.patch(key.clone(), json!({ "metadata": { "labels": { MOVE_LABEL: null } } }));
    plan.actions.run_all(movable.map(unlabel))?;
    members.prune(&mut plan.actions, |key| kept.contains(key))?;
    left.extend(inventory.0.keys().filter(|key| !kept.contains(key)).cloned());
    left.extend(drain::hurry(&mut plan.actions, &basics.pods)?);
    if !kept.is_empty() && !matches!(retention, Retention::Retain(_)) {
        let message = format!("these are not known to be the tenant's, and stay: {}", comma_separated(&kept));
        plan.events.extend(left.is_empty().then(|| Event::warning("DataKept", message)));
    }
    Ok(left)
}

/// The planners that report on these parts have left a deleted tenant.
fn report_stopped(plan: &mut Plan) {
    for kind in [CONTROL_PLANE_READY, STORAGE_READY, ENDPOINT_READY] {
        plan.conditions.set(kind, Err(Cause::new(Reason::Deleting, "the tenant is being deleted")));
    }
    plan.conditions.remove(TUNNEL_READY);
    (plan.status.ready_replicas, plan.status.tunnel) = (Some(0), None);
}

pub(super) fn delete_all(inventory: &Inventory, plan: &mut Plan) -> Result<Vec<Key>> {
    let staying = inventory.0.iter().filter(|(_, found)| !is_terminating(found));
    plan.actions.run_all(staying.map(|(key, found)| Api::Management.delete_at(key, found)))?;
    Ok(inventory.0.keys().cloned().collect())
}

/// The data in every place that the record names. Returns what it waits for.
fn erase_all(observed: &Observed, record: &Record, plan: &mut Plan) -> Result<Vec<Key>> {
    let (mut waiting, deleted) = (Vec::new(), observed.basics.resource.deleted_at().unwrap_or_default());
    let moves = record.transfer.iter().chain(&record.leftovers).filter(|it| it.purpose == TransferPurpose::Move);
    for storage in moves.map(|it| &it.other).chain([&record.storage]).cloned() {
        match erase(observed, Record { storage, ..record.clone() }, deleted, plan) {
            // The node may be gone for good.
            Err(Error::Plan(cause)) if cause.reason == Reason::DataLeftOnNode => {
                plan.events.push(Event::warning(cause.reason.as_str(), cause.message));
            }
            Err(Error::Plan(cause)) => {
                let message = format!("{cause}. To leave the data there, set spec.deletion.data to Retain");
                return Err(Cause::new(cause.reason, message).into());
            }
            erasing => waiting.extend(erasing?),
        }
    }
    Ok(waiting)
}

/// The next tenant has only the ConfigMap, which lags behind the status and may have been deleted.
fn leave_record(observed: &Observed, record: &Record, plan: &mut Plan) -> Result<Vec<Key>> {
    let home = observed.basics.home();
    let object = home.set.stamp(record::object(&home, record));
    let key = object.key.clone();
    if observed.basics.inventory.0.get(&key).is_some_and(|found| found["data"] == object.body["data"]) {
        return Ok(Vec::new());
    }
    match plan.run(Api::Management.overwrite(object)) {
        // The namespace is being deleted, and the data with it.
        Err(error) if error.status().is_some_and(|it| it.message.contains("being terminated")) => Ok(Vec::new()),
        applied => applied.map(|()| vec![key]),
    }
}
