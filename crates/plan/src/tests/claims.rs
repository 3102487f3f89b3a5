//! A TenantClaim takes one tenant, once.

use berth_api::condition::{self, Conditioned, READY};
use berth_api::tenant_pool::{CLAIMABLE_LABEL, CLAIMED_LABEL, SPARE_LABEL};
use berth_api::{TenantClaim, TenantCluster};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::api::{carry_out, typed};
use super::fixture::resource;
use crate::objects::{Inventory, Typed};
use crate::reconcile::{Next, Pass, status};
use crate::tenant_claim::{Observed, plan};

fn spares(names: &[&str]) -> Inventory {
    let spare = |name: &&str| {
        let mut tenant = resource("team", name, &json!({}));
        tenant.metadata.labels = Some(typed(&json!({ SPARE_LABEL: "ci", CLAIMABLE_LABEL: "true" })));
        (tenant.key(), json!(tenant))
    };
    Inventory(names.iter().map(spare).collect())
}

fn claim(uid: &str) -> TenantClaim {
    typed(&json!({ "metadata": { "namespace": "team", "name": "run", "uid": uid }, "spec": { "pool": "ci" } }))
}

/// Returns the reason of `Ready`, the number of actions and the next look.
fn reconcile(claim: &mut TenantClaim, tenants: &mut Inventory) -> (String, usize, Next) {
    let (claimed, spares) =
        tenants.all::<TenantCluster>().into_iter().partition(|it| it.label(CLAIMED_LABEL).is_some());
    let plan = plan(
        &Observed {
            issuer: crate::access::Issuer::default(),
            resource: claim,
            pass: &Pass::default(),
            claimed,
            pool: None,
            spares,
        },
        Timestamp::UNIX_EPOCH,
    );
    plan.actions.iter().for_each(|action| carry_out(tenants, action));
    if plan.actions.is_cut_short() {
        let (reason, later, next) = reconcile(claim, tenants);
        return (reason, plan.actions.iter().count() + later, next);
    }
    *claim = status::merge(claim, &plan, claim, true).unwrap();
    let reason = condition::find(claim.conditions(), READY).map(|it| it.reason.clone());
    (reason.unwrap_or_default(), plan.actions.iter().count(), plan.next)
}

#[test]
fn a_claim_that_has_lost_its_status_finds_its_tenant_again() {
    let (mut tenants, mut own) = (spares(&["a", "b"]), claim("1"));
    assert_eq!(reconcile(&mut own, &mut tenants), ("Ready".into(), 1, Next::DORMANT));
    let before = own.status.take();
    assert_eq!(reconcile(&mut own, &mut tenants).1, 0);
    assert_eq!(own.status, before);
    assert_eq!(before.unwrap().expires_at.map(Timestamp::as_second), Some(3601));
}

#[test]
fn a_claim_whose_tenant_is_gone_takes_no_other() {
    let (mut tenants, mut own) = (spares(&["a", "b"]), claim("1"));
    reconcile(&mut own, &mut tenants);
    tenants.0.retain(|_, found| found["metadata"]["labels"][CLAIMED_LABEL].is_null());
    assert_eq!(reconcile(&mut own, &mut tenants), ("TenantDeleted".into(), 0, Next::DORMANT));
}

#[test]
fn a_deleted_claim_deletes_its_own_tenant_and_no_other() {
    let (mut tenants, mut own, mut other) = (spares(&["a"]), claim("1"), claim("2"));
    reconcile(&mut own, &mut tenants);
    assert_eq!(reconcile(&mut other, &mut tenants).1, 0);
    other.status.clone_from(&own.status);
    for claim in [&mut own, &mut other] {
        claim.metadata.deletion_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
    }
    assert_eq!((reconcile(&mut other, &mut tenants).2, tenants.0.len()), (Next::Released, 1));
    assert_eq!((reconcile(&mut own, &mut tenants).1, tenants.0.len()), (1, 0));
    assert_eq!(reconcile(&mut own, &mut tenants).2, Next::Released);
}
