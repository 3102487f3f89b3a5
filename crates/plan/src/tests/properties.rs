//! What holds for a tenant's planners, whatever its spec and wherever the operator is stopped.

use berth_api::condition::{ADDONS_APPLIED, Conditioned};
use berth_api::tenant::{SleepState, SleepStatus};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::api::carry_out;
use super::fixture::Fixture;
use crate::Error;
use crate::objects::{Inventory, kind};
use crate::reconcile::{Pass, Verb, status};
use crate::tenant::planners::{Plan, addons};
use crate::tenant::{Home, record};

fn storage() -> impl Strategy<Value = Value> {
    let host_path = json!({ "etcd": { "volume": { "hostPath": { "node": "n1", "path": "/data" } } } });
    select(vec![json!({}), host_path, json!({ "dataStore": "shared" })])
}

fn spec() -> impl Strategy<Value = Value> {
    let endpoints = select(vec![
        json!({}),
        json!({ "address": "api.test" }),
        json!({ "exposure": "LoadBalancer", "address": "192.0.2.7" }),
    ]);
    let labels = select(vec![json!({}), json!({ "labels": { "team": "a" } })]);
    (storage(), endpoints, 1..3, labels).prop_map(|(storage, endpoint, replicas, labels)| {
        json!({ "storage": storage, "endpoint": endpoint, "controlPlane": { "replicas": replicas }, "commonMetadata": labels })
    })
}

/// A check of an account changes nothing where the account works.
fn writes(plan: &Plan) -> Vec<String> {
    plan.actions.iter().filter(|it| !matches!(it.verb, Verb::GrantAccount(_))).map(ToString::to_string).collect()
}

/// The operator is stopped after this many actions, with no status written.
fn interrupt(fixture: &mut Fixture, actions: usize) {
    fixture.look().actions.iter().take(actions).for_each(|action| fixture.carry_out(action));
}

fn assert_at_rest(fixture: &mut Fixture) {
    // The second stores the record that the first has put into the status.
    fixture.plan().unwrap();
    fixture.plan().unwrap();
    let (before, plan) = (status::stored(&fixture.resource), fixture.look());
    assert_eq!(writes(&plan), [""; 0]);
    assert!(fixture.follow(&plan));
    assert_eq!(status::stored(&fixture.resource), before);
}

fn plan_addons(fixture: &Fixture, inside: &Inventory) -> Plan {
    let (inventory, pass) = (inside.clone(), Pass::default());
    let found = addons::Found {
        has_other_metrics: false,
        shared_pool: None,
        api_service: None,
        inventory,
        exemptions: Vec::new(),
        unlisted: Ok(()),
        answers: Ok(Vec::new()),
        manifests: Err(Error::Queued),
    };
    addons::plan(&addons::Observed { basics: fixture.basics(&pass), found: Some(Ok(found)) }, fixture.now)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_applied_to_its_own_result_does_nothing(spec in spec(), stop in 0..24_usize) {
        let mut fixture = Fixture::new(&spec);
        interrupt(&mut fixture, stop);
        let keys = fixture.inventory.find(&kind::SECRET, "demo-ca").map(|found| found["data"].clone());
        assert_at_rest(&mut fixture);
        prop_assert!(keys.is_none_or(|keys| keys == fixture.inventory.find(&kind::SECRET, "demo-ca").unwrap()["data"]));
        fixture.run_pods();
        assert_at_rest(&mut fixture);

        let mut inside = Inventory::default();
        let first = plan_addons(&fixture, &inside);
        first.actions.iter().for_each(|action| carry_out(&mut inside, action));
        fixture.follow(&first);
        prop_assert!(fixture.resource.is(ADDONS_APPLIED) && !inside.0.is_empty());
        prop_assert_eq!(writes(&plan_addons(&fixture, &inside)), [""; 0]);

        fixture.resource.status.as_mut().unwrap().sleep = Some(SleepStatus { state: SleepState::Asleep, ..SleepStatus::default() });
        for _ in 0..2 {
            assert_at_rest(&mut fixture);
            fixture.run_pods();
        }
        prop_assert!(fixture.pods.is_empty() && fixture.erased.is_empty());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn retained_data_is_erased_only_by_a_tenant_that_adopted_it_and_says_so(
        (old, new) in storage().prop_flat_map(|old| (Just(old.clone()), prop_oneof![Just(old), storage()])),
        policy in select(vec![json!({}), json!({ "data": "Retain" }), json!({ "data": "Delete" }), json!({ "data": "Delete" })]),
        has_record in prop::bool::weighted(0.7),
        stop in prop::option::of(0..12_usize),
    ) {
        let mut first = Fixture::new(&json!({ "storage": old, "deletion": { "data": "Retain" } }));
        first.plan().unwrap();
        first.run_pods();
        first.plan().unwrap();
        prop_assert!(first.delete() && first.erased.is_empty());

        let mut next = first.succeeded_by(&json!({ "storage": new, "deletion": policy }));
        let key = record::key(&Home::of(&next.resource));
        if !has_record {
            next.inventory.0.remove(&key);
        }
        let left = next.inventory.0.get(&key).cloned();
        match stop {
            Some(actions) => interrupt(&mut next, actions),
            None => drop(next.reconcile()),
        }
        let has_adopted = has_record && old == new && next.inventory.0.get(&key) != left.as_ref();
        next.delete();
        prop_assert_eq!(!next.erased.is_empty(), has_adopted && policy["data"] == "Delete", "{:?}", next.erased);
    }
}
