//! What the operator makes for shared workers. The `syncer` crate does the rest.
//!
//! ```text
//! the tenant's namespace:    control plane ◄─ Service on 443 ◄─┬─ syncer
//!                                                              │    │ a Role, here alone
//! the workloads' namespace:  the tenant's pods ────────────────┘ ◄──┘
//! ```

pub mod guard;
pub mod namespace;
pub mod quota;
pub mod syncer;

use berth_api::names::{POOL_LABEL, digest};
use berth_api::roles::WorkerOrders;
use berth_api::shared::{SHARED, SharedWorkers, WORKERS_LABEL};
use berth_api::{Reason, WorkerPool};
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use crate::objects::{Object, Typed, kind, merged};
use crate::pool::{Pool, node};
use crate::tenant::authorities::Signer;
use crate::verdict::Cause;

pub const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";

/// Of a tenant's pools, the one of shared workers that its planner has accepted.
pub fn accepted(pools: &[WorkerPool]) -> Option<&WorkerPool> {
    pools.iter().find(|pool| pool.status.as_ref().is_some_and(|status| status.workload_namespace.is_some()))
}

/// An older pool of the same tenant. Shared workers take the management cluster's pod and Service ranges, which no
/// other kind of worker can have.
pub fn rival<'a>(pool: &WorkerPool, of_the_tenant: &'a [WorkerPool]) -> Option<&'a WorkerPool> {
    let rank = |it: &WorkerPool| (accepted(std::slice::from_ref(it)).is_none(), it.created_at(), it.name().to_owned());
    of_the_tenant.iter().find(|other| rank(other) < rank(pool))
}

pub fn not_alone(other: &str) -> Cause {
    Cause::new(Reason::Forbidden, format!("the tenant has the pool {other}{}", guard::ALONE))
}

/// Changes whenever a node would have to move to a new CA.
pub fn keys_mark(signer: &Signer) -> String {
    digest(&json!([signer.bundle, signer.authority.pair().public]).to_string(), 16)
}

/// A Node has one architecture, so the pods behind it must too.
pub fn architecture(workers: &SharedWorkers) -> &str {
    workers.node_selector.get(ARCHITECTURE_LABEL).map_or("amd64", String::as_str)
}

/// A new Node, on which the syncer reports.
pub fn node(pool: &Pool, workers: &SharedWorkers, ordinal: i32) -> Object {
    let name = pool.worker_name(ordinal);
    let labels = json!({
        POOL_LABEL: pool.name.short(),
        WORKERS_LABEL: SHARED,
        ARCHITECTURE_LABEL: architecture(workers),
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux",
    });
    let prepared = node::preparation(pool, &Node::default(), &WorkerOrders::default()).unwrap_or_default();
    Object::global(kind::NODE, name, merged(prepared, json!({ "metadata": { "labels": labels } })))
}
