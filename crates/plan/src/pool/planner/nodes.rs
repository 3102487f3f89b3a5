//! The steps that are taken on a pool's Nodes.

use berth_api::roles::WorkerOrders;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::json;

use super::{Nodes, Plan};
use crate::objects::{NodeExt, Typed};
use crate::pool::steps::{self, Seen, Step};
use crate::pool::{Pool, node};
use crate::reconcile::{Api, Verb};
use crate::{Result, drain, unless_overtaken};

impl Nodes {
    /// Gives each Node the pool's labels and taints, and its worker's orders.
    pub(super) fn prepare(&self, pool: &Pool, orders: impl Fn(&Node) -> WorkerOrders, plan: &mut Plan) -> Result<()> {
        let patches = self
            .all
            .iter()
            .filter_map(|it| Some(Api::Tenant.patch(it.key(), node::preparation(pool, it, &orders(it))?)));
        plan.actions.run_each(patches).into_iter().try_for_each(unless_overtaken)
    }

    pub(super) fn forget_stale_addresses(&self, pods: &[Pod], plan: &mut Plan) -> Result<()> {
        let patches = self.all.iter().filter(|found| node::has_stale_address(found, pods)).map(|found| {
            let unchanged = json!({ "resourceVersion": found.metadata.resource_version });
            Api::Tenant.action(
                found.key(),
                Verb::PatchStatus(json!({ "metadata": unchanged, "status": { "addresses": null } })),
            )
        });
        plan.actions.run_each(patches).into_iter().try_for_each(unless_overtaken)
    }

    /// Returns why a pod could not be evicted, if one could not.
    pub(super) fn take(
        &self,
        steps: &[(i32, Step)],
        pool: &Pool,
        seen: &Seen,
        plan: &mut Plan,
    ) -> Result<Option<String>> {
        let (mut blocker, now) = (None, plan.now);
        for &(ordinal, step) in steps {
            let worker = pool.worker_name(ordinal);
            let (pod, node) = seen.find(&worker);
            plan.actions
                .run_all(pod.and_then(|pod| Some(Api::Management.patch(pod.key(), steps::clock(pod, step, now)?))))?;
            let action = match step {
                Step::Cordon => node.map(|node| Api::Tenant.patch(node.key(), steps::cordon(node, now))),
                Step::Uncordon => node.map(|node| Api::Tenant.patch(node.key(), steps::uncordon(node))),
                Step::DeleteNode => node.map(|node| Api::Tenant.delete(node)),
                Step::DeletePod => pod.map(|pod| Api::Management.delete(pod)),
                Step::DeleteWorkloads => {
                    let left = self.evictable.get(&worker).into_iter().flatten().filter(|pod| !pod.is_deleted());
                    plan.actions.run_all(left.map(|pod| Api::Tenant.delete(pod)))?;
                    None
                }
                Step::Evict => {
                    blocker = blocker.or(self.evict(&worker, plan)?);
                    None
                }
            };
            plan.actions.run_all(action)?;
        }
        Ok(blocker)
    }

    /// Cordons the Node, or else evicts its pods. Returns why a pod could not be evicted, if one could not.
    pub(super) fn drain(&self, worker: &str, plan: &mut Plan) -> Result<Option<String>> {
        let is_open = |node: &Node| steps::draining_since(node).is_none() || !node.is_cordoned();
        match self.all.iter().find(|node| node.name() == worker && is_open(node)) {
            Some(open) => plan.run(Api::Tenant.patch(open.key(), steps::cordon(open, plan.now))).map(|()| None),
            None => self.evict(worker, plan),
        }
    }

    fn evict(&self, worker: &str, plan: &mut Plan) -> Result<Option<String>> {
        drain::evict(&mut plan.actions, Api::Tenant, self.evictable.get(worker).map_or(&[], Vec::as_slice))
    }
}
