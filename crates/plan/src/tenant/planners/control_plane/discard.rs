//! Removes what is left of a store that has lost its data, so that a restore can found a new one.

use berth_api::Reason;
use berth_api::condition::{CONTROL_PLANE_READY, STORAGE_READY, UP_TO_DATE};

use super::super::{Basics, Plan};
use crate::objects::{Key, is_terminating, kind};
use crate::reconcile::{Api, Next};
use crate::tenant::control_plane;
use crate::tenant::etcd::{self, member_config};
use crate::verdict::Cause;
use crate::{Result, drain};

pub fn plan(basics: &Basics, plan: &mut Plan) -> Result<Next> {
    let (home, workloads) = (basics.home(), basics.workloads());
    for kind in [CONTROL_PLANE_READY, STORAGE_READY, UP_TO_DATE] {
        plan.conditions
            .set(kind, Err(Cause::new(Reason::Restoring, "what is left of the lost store is being removed")));
    }
    // An API server that lived on would write to the new etcd, which has the same name.
    let is_gone = remove(basics, |key| *key == control_plane::key(&home), plan)?
        & drain::hurry(&mut plan.actions, workloads.control_plane.pods)?.is_empty()
        && remove(basics, |key| *key == etcd::key(&home), plan)?
            & drain::hurry(&mut plan.actions, workloads.storage.pods)?.is_empty()
        && remove(basics, |key| key.kind == kind::CLAIM || *key == member_config::key(&home), plan)?;
    if let Some(record) = plan.status.record.as_mut().filter(|_| is_gone && plan.actions.require_fresh_reads()) {
        record.discards_store = false;
    }
    Ok(Next::RETRYING)
}

/// Returns whether none is left.
fn remove(basics: &Basics, is_chosen: impl Fn(&Key) -> bool, plan: &mut Plan) -> Result<bool> {
    let chosen: Vec<_> = basics.inventory.0.iter().filter(|(key, _)| is_chosen(key)).collect();
    let staying = chosen.iter().filter(|(_, found)| !is_terminating(found));
    plan.actions.run_all(staying.map(|(key, found)| Api::Management.delete_at(key, found)))?;
    Ok(chosen.is_empty())
}
