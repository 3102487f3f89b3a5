//! What the operator does when a cached object changes.

use berth_api::condition::{self, Condition, READY};
use berth_api::{DataStore, GROUP, Reason, TenantCluster};
use berth_kube::cache::{Change, Packed};
use berth_plan::data_store::planner::as_tenants_see;
use berth_plan::objects::{Key, Typed, kind};
use berth_plan::tenant::planners::{is_waking, sleep};
use serde_json::Value;

use crate::Operator;
use crate::runtime::triggers::Extent;

pub fn note(operator: &Operator, change: &Change) {
    let key = &change.key;
    operator.network.note(&key.kind);
    if key.kind.group() != GROUP {
        return operator.triggers.changed(&change.tags, &key.kind, &Extent::Whole);
    }
    let Some(new) = change.new else {
        forget(operator, key);
        return operator.triggers.changed(&change.tags, &key.kind, &Extent::Whole);
    };
    let (old, conditions) = (change.old.map(Packed::unpack), &new["status"]["conditions"]);
    let conditions: Vec<Condition> = serde_json::from_value(conditions.clone()).unwrap_or_default();
    let ready = condition::find(&conditions, READY);
    operator.metrics.set_ready(
        key,
        ready.is_some_and(|it| {
            it.status == "True" || matches!(Reason::of(it), Some(Reason::Asleep | Reason::HandedOver))
        }),
    );

    let read = |object| (key.kind == kind::TENANT_CLUSTER).then(|| TenantCluster::from_json(object)).flatten();
    let (before, after) = (old.as_ref().and_then(read), read(new));
    after.as_ref().inspect(|after| note_tenant(operator, before.as_ref(), after));
    let extent = match (old.as_ref().filter(|old| differ_only_in_status(old, new)), before.as_ref().zip(after.as_ref()))
    {
        (None, _) => Extent::Whole,
        (Some(_), Some((before, after))) => Extent::TenantStatus(before, after),
        (Some(_), None) if key.kind == kind::TENANT_POLICY => Extent::Nothing,
        (Some(old), None) if key.kind == kind::DATA_STORE => {
            let [old, new] = [old, new].map(|store| DataStore::from_json(store).as_ref().map(as_tenants_see));
            if old == new { Extent::Nothing } else { Extent::Status }
        }
        (Some(_), None) => Extent::Status,
    };
    operator.triggers.note_resource(key, new, old.is_none());
    operator.triggers.changed(&change.tags, &key.kind, &extent);
}

fn differ_only_in_status(old: &Value, new: &Value) -> bool {
    let parts = ["uid", "generation", "labels", "annotations", "finalizers", "ownerReferences", "deletionTimestamp"];
    // No controller removes that, so somebody else has replaced the status.
    let is_wiped = new["status"]["observedGeneration"].is_null() && !old["status"]["observedGeneration"].is_null();
    !is_wiped && parts.iter().all(|part| old["metadata"][part] == new["metadata"][part])
}

fn note_tenant(operator: &Operator, before: Option<&TenantCluster>, tenant: &TenantCluster) {
    let key = tenant.key();
    operator.metrics.set_from_status(&key, &tenant.status.clone().unwrap_or_default());
    operator.user_names.note(tenant);
    operator.starts.note(before, tenant);
    let visits = operator.visitors.of(&key, tenant.is_asleep());
    if !(before.is_some_and(sleep::counts_idleness) && sleep::counts_idleness(tenant)) {
        operator.visitors.note(&key, false);
    }
    // An edit may be what wakes it.
    let is_edited = tenant.is_asleep()
        && before.is_some_and(|it| {
            it.metadata.generation != tenant.metadata.generation
                || it.metadata.annotations != tenant.metadata.annotations
        });
    operator.awaited.set(&key, visits.is_awaited || is_waking(tenant) || is_edited);
}

fn forget(operator: &Operator, key: &Key) {
    operator.triggers.forget(key);
    operator.connections.close(key);
    operator.metrics.forget(key);
    operator.visitors.forget(key);
    operator.user_names.forget(key);
    operator.alarms.forget(key);
    operator.awaited.set(key, false);
    operator.rollouts.forget(key);
    operator.starts.forget(key);
    if key.kind == kind::HOST {
        operator.heartbeats.forget(&key.name);
    }
}
