//! The check of a tenant's pools. A broken one may have no Node that would show it.

use berth_api::condition::{self, Conditioned, NODE_LIMITS_SUFFICE, READY, UP_TO_DATE};
use berth_api::{Reason, TenantCluster, WorkerPool};
use kube::ResourceExt;

use super::Finding;
use super::advice::{JOINING_HOST, next_step};

pub const CHECK: &str = "pools";

pub fn state(pool: &WorkerPool, tenant: &TenantCluster) -> Finding {
    let (name, wanted) = (pool.name_any(), pool.spec.replicas);
    let ready = pool.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or_default();
    let mut conditions = [READY, UP_TO_DATE, NODE_LIMITS_SUFFICE]
        .into_iter()
        .filter_map(|kind| condition::find(pool.conditions(), kind));
    match conditions.find(|it| it.status != "True") {
        _ if tenant.is_handed_over() => Finding::ok(CHECK, format!("{name} has stopped, since its tenant has left")),
        _ if tenant.is_asleep() => Finding::ok(CHECK, format!("{name} is not checked while its tenant sleeps")),
        Some(fault) => {
            let namespace = pool.namespace().unwrap_or_default();
            let finding = if ready < wanted { Finding::failure } else { Finding::warning };
            let mend = match pool.spec.hosts {
                Some(_) if fault.reason == Reason::Joining => JOINING_HOST.into(),
                _ => next_step(fault, (&namespace, &pool.spec.cluster), &format!("workerpool {name}")),
            };
            finding(CHECK, format!("{name}: {}", fault.message), mend)
        }
        None if pool.current(READY).is_none() => {
            let mend = "run this again; if it stays so, the operator is down or the tenant is paused";
            Finding::warning(CHECK, format!("the operator has not looked at the spec of {name}"), mend)
        }
        None => Finding::ok(CHECK, format!("{name} has {ready} of {wanted} workers ready")),
    }
}

#[cfg(test)]
mod tests {
    use berth_plan::objects::Typed;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_advice_for_a_joining_worker_suits_its_kind() {
        let advice = |spec: Value| {
            let time = jiff::Timestamp::UNIX_EPOCH;
            let fault = json!({ "type": "Ready", "status": "False", "reason": "Joining", "message": "why", "lastTransitionTime": time });
            let pool = json!({ "metadata": {}, "spec": spec, "status": { "conditions": [fault] } });
            let tenant = TenantCluster::from_json(&json!({ "metadata": {}, "spec": {} })).unwrap();
            state(&WorkerPool::from_json(&pool).unwrap(), &tenant).mend.unwrap()
        };
        assert!(advice(json!({ "cluster": "demo", "hosts": {} })).contains("berth host list"));
        assert!(!advice(json!({ "cluster": "demo" })).contains("host"));
    }
}
