//! Erases the data that no Kubernetes object holds: an account in a DataStore, or a directory on a node.

use berth_api::Reason;
use berth_api::tenant::{Backend, Record, StorageRecord};
use jiff::{SignedDuration, Timestamp};
use kube::Resource;
use serde_json::json;

use super::super::Plan;
use super::{Observed, link};
use crate::objects::{Key, PodExt, Typed};
use crate::reconcile::{Api, Verb};
use crate::tenant::Tenant;
use crate::tenant::etcd::{self, volume};
use crate::tenant::storage::{self, Link};
use crate::verdict::Cause;
use crate::{Result, data_store, drain};

/// The node may be gone for good.
const PATIENCE: SignedDuration = SignedDuration::from_mins(3);

/// That at `record.storage`. Returns what it has been waiting for `since`.
pub fn erase(observed: &Observed, record: Record, since: Timestamp, plan: &mut Plan) -> Result<Vec<Key>> {
    match record.storage.backend {
        Backend::DataStore => account(observed, &record.storage, plan).map(|()| Vec::new()),
        Backend::HostPath => directory(observed, record, since, plan),
        Backend::Claim | Backend::EmptyDir | Backend::ConnectionSecret => Ok(Vec::new()),
    }
}

fn account(observed: &Observed, recorded: &StorageRecord, plan: &mut Plan) -> Result<()> {
    let (home, name) = (observed.basics.home(), recorded.place.as_deref().unwrap_or_default());
    let (Ok(identity), Some(store)) = (storage::identity(&home, recorded), link::find_store(observed, name)) else {
        return Ok(());
    };
    let erased = link::access(observed, store, plan.now).and_then(|access| {
        let action = Api::Management.action(store.key(), Verb::EraseAccount(Box::new((access.admin, identity))));
        plan.run(action).map_err(|error| error.cause())
    });
    let had_one = data_store::has_account(observed.basics.resource, name)
        || observed.basics.inventory.has(&Link::key(&home, recorded));
    match erased {
        Err(why) if had_one => Err(Cause::new(why.reason, format!("the tenant's data cannot be erased: {why}")).into()),
        // A tenant that never got an account is not held up by a server that never worked.
        _ => Ok(()),
    }
}

fn directory(
    Observed { basics, around }: &Observed,
    record: Record,
    since: Timestamp,
    plan: &mut Plan,
) -> Result<Vec<Key>> {
    let has_another_etcd =
        basics.resource.record().is_some_and(|it| it.storage.backend.is_managed_etcd() && it.storage != record.storage);
    let mut resource = basics.resource.clone();
    if storage::is_elsewhere(&resource.spec.storage, &record.storage) {
        resource.spec.storage = storage::spec_of(&record.storage);
    }
    let tenant =
        Tenant::new(&resource, basics.settings, record, basics.ids).ok().filter(|it| storage::check(it).is_ok());
    let Some(mut eraser) = tenant.as_ref().and_then(volume::eraser) else { return Ok(Vec::new()) };
    if !has_another_etcd {
        let key = etcd::key(&basics.home());
        plan.actions.run_all(basics.inventory.0.get(&key).map(|found| Api::Management.delete_at(&key, found)))?;
        let members = drain::hurry(&mut plan.actions, basics.workloads().storage.pods)?;
        if !members.is_empty() {
            return Ok(members);
        }
    }
    let key = eraser.key.clone();
    let found = around.erasers.iter().find(|pod| pod.name() == key.name);
    if let Some(of_an_earlier_try) = found.filter(|pod| pod.created_at().as_second() < since.as_second()) {
        return plan.run(Api::Management.delete(of_an_earlier_try)).map(|()| vec![key]);
    }
    let why = match found.map(PodExt::phase) {
        Some("Succeeded") => return Ok(Vec::new()),
        Some("Failed") => "its pod failed".to_owned(),
        Some(_) if plan.now.duration_since(since) > PATIENCE => "its pod did not run in time".to_owned(),
        Some(_) => return Ok(vec![key]),
        None => {
            eraser.body["metadata"]["ownerReferences"] = json!([resource.owner_ref(&())]);
            match plan.run(Api::Management.create(eraser)) {
                // As in a namespace that is being deleted.
                Err(error) if error.has_code(403) => error.to_string(),
                created => return created.map(|()| vec![key]),
            }
        }
    };
    let node = resource.spec.storage.etcd.volume.host_path.as_ref().map_or("", |it| &it.node);
    if !around.nodes.contains(node) {
        let message = format!("{key} has left the data on {node}, which is no node of the cluster any more");
        plan.events.push(crate::reconcile::Event::warning(Reason::DataLeftOnNode.as_str(), message));
        return Ok(Vec::new());
    }
    Err(Cause::new(Reason::DataLeftOnNode, format!("{key} has left the data on its node: {why}")).into())
}
