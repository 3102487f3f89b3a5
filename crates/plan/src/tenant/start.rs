//! When a tenant must wait to start. More starts at once than there are cores would only make all of them late.

use std::collections::BTreeMap;

use berth_api::condition::{self, APPLIED, CONTROL_PLANE_READY, Conditioned};
use berth_api::{Reason, TenantCluster};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::planners::is_waking;
use super::transfer::holds_the_api;
use super::{Home, control_plane};
use crate::objects::{Inventory, NodeExt, kind};
use crate::verdict::Cause;

/// A start waits only for those that are at least as urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// For a TenantPool.
    Spare,
    New,
    Wake,
}

/// What the operator knows of the computer that it runs on.
pub struct OwnMachine {
    pub node: String,
    pub cores: usize,
}

/// The cores that the management cluster's ready Nodes claim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cores {
    by_node: BTreeMap<String, usize>,
    /// Nodes in containers share a kernel, and each claims all of its cores.
    by_boot_id: BTreeMap<String, usize>,
}

impl Cores {
    pub fn add(&mut self, node: &Node) {
        let Some(status) = node.status.as_ref().filter(|_| node.is_ready()) else { return };
        let cores = status.capacity.as_ref().and_then(|capacity| capacity.get("cpu")?.0.parse().ok());
        let boot_id = status.node_info.as_ref().map(|info| info.boot_id.clone()).filter(|id| !id.is_empty());
        self.by_node.extend(cores.map(|cores| (node.name_any(), cores)));
        self.by_boot_id.extend(cores.map(|cores| (boot_id.unwrap_or_else(|| node.name_any()), cores)));
    }

    /// Where the operator's own Node claims more cores than it has, the others are taken to do the same.
    /// Without a Node, there is no limit.
    pub fn real(&self, own: &OwnMachine) -> usize {
        let claimed: usize = self.by_boot_id.values().sum();
        let overstated = self.by_node.get(&own.node).filter(|claim| **claim > own.cores);
        let real = overstated.map_or(claimed, |claim| claimed * own.cores / claim);
        if claimed == 0 { usize::MAX } else { real.max(1) }
    }
}

/// `None` unless the tenant is about to get its first objects, or its pods after a deep sleep.
pub fn urgency(resource: &TenantCluster, inventory: &Inventory) -> Option<Urgency> {
    let has_pods = inventory.workload(&control_plane::key(&Home::of(resource))).is_some_and(|it| it.wanted > 0);
    let is_spare = resource.owner_references().iter().any(|owner| owner.kind == kind::TENANT_POOL.name);
    match resource.record() {
        _ if has_pods || resource.is_asleep() => None,
        Some(record) => (is_waking(resource) && !holds_the_api(record)).then_some(Urgency::Wake),
        None => Some(if is_spare { Urgency::Spare } else { Urgency::New }),
    }
}

pub fn waiting() -> Cause {
    Cause::new(
        Reason::Starting,
        "it waits for other tenants to start, since the management cluster's CPU is busy with them",
    )
}

/// Whether its start no longer takes much CPU: it serves, or something stands in its way.
pub fn has_passed_its_peak(resource: &TenantCluster) -> bool {
    let is_blocked = |kind| {
        let found = condition::find(resource.conditions(), kind).filter(|it| it.status == "False");
        found.is_some_and(|it| it.reason != Reason::Starting && it.reason != Reason::Asleep)
    };
    let serves = resource.status.as_ref().is_some_and(|status| status.ready_replicas > Some(0));
    serves || is_blocked(APPLIED) || is_blocked(CONTROL_PLANE_READY)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::Typed;

    #[test]
    fn only_cores_that_are_really_there_count() {
        let count = |nodes: &[(&str, &str, &str)], own_cores| {
            let mut cores = Cores::default();
            for (number, (boot, cpu, ready)) in nodes.iter().enumerate() {
                let conditions = json!([{ "type": "Ready", "status": ready }]);
                let status =
                    json!({ "capacity": { "cpu": cpu }, "nodeInfo": { "bootID": boot }, "conditions": conditions });
                cores.add(
                    &Node::from_json(&json!({ "metadata": { "name": format!("n{number}") }, "status": status }))
                        .unwrap(),
                );
            }
            cores.real(&OwnMachine { node: "n0".into(), cores: own_cores })
        };
        assert_eq!(count(&[("own", "4", "True"), ("b", "16", "True"), ("c", "16", "False")], 4), 20);
        assert_eq!(count(&[("own", "8", "True"), ("own", "8", "True")], 8), 8);
        assert_eq!(count(&[("own", "32", "True"), ("b", "32", "True")], 2), 4);
        assert_eq!(count(&[("own", "1", "True")], 1), 1);
        assert_eq!(count(&[], 2), usize::MAX);
    }
}
