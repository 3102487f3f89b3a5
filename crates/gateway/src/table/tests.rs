use berth_api::gateway::{GatewayNames, replica_id};
use serde_json::{from_value, json};

use super::*;

fn names(tenant: &str) -> GatewayNames {
    GatewayNames::new("team", tenant, "example.com")
}

fn tenant(name: &str, year: u32, custom: &[&str]) -> Tenant {
    from_value(json!({
        "metadata": {"namespace": "team", "name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z")},
        "status": {"gateway": {"names": names(name), "customNames": custom, "service": name}},
    }))
    .unwrap()
}

/// Each endpoint is a pod, its address, and whether it is serving and terminating.
fn slice(name: &str, service: &str, endpoints: &[(&str, &str, bool, bool)]) -> EndpointSlice {
    let endpoints = endpoints.iter().map(|(pod, address, serving, terminating)| {
        let conditions = json!({"ready": true, "serving": serving, "terminating": terminating});
        json!({"addresses": [address], "targetRef": {"name": pod}, "conditions": conditions})
    });
    from_value(json!({
        "metadata": {"namespace": "team", "name": name, "labels": {SERVICE_LABEL: service}},
        "addressType": "IPv4",
        "endpoints": endpoints.collect::<Vec<_>>(),
    }))
    .unwrap()
}

fn backends(table: &mut Table, name: &str) -> Vec<String> {
    table.backends(name).unwrap().iter().map(ToString::to_string).collect()
}

#[test]
fn each_name_takes_the_replicas_that_suit_it() {
    let (mut table, names) = (Table::default(), names("a"));
    table.tenant_event(Event::Apply(tenant("a", 2020, &[])));
    assert!(backends(&mut table, &names.users()).is_empty());

    let (leaving, starting) = (("p1", "10.0.0.1", true, true), ("p2", "10.0.0.2", false, false));
    table.slice_event(Event::Apply(slice("s", "a", &[leaving, starting])));
    assert_eq!(backends(&mut table, &names.users()), ["10.0.0.1:6443"]);
    assert_eq!(backends(&mut table, &names.tunnel()), ["10.0.0.2:8132"]);

    table.slice_event(Event::Apply(slice("s", "a", &[leaving, starting, ("p3", "10.0.0.3", true, false)])));
    assert_eq!(backends(&mut table, &names.nodes()), ["10.0.0.3:6443"]);
    assert_eq!(backends(&mut table, &names.relay()), ["10.0.0.3:8133"]);
    assert_eq!(backends(&mut table, &names.tunnel()), ["10.0.0.3:8132"]);
    assert_eq!(backends(&mut table, &names.replica(&replica_id([10, 0, 0, 2].into()))), ["10.0.0.2:8132"]);
    assert_eq!(table.backends("other.example.com"), None);
}

#[test]
fn a_suspended_tenant_takes_no_node_and_is_woken_for_an_open_connection() {
    let (mut table, names, mut sleeper) = (Table::default(), names("a"), tenant("a", 2020, &[]));
    table.tenant_event(Event::Apply(sleeper.clone()));
    table.slice_event(Event::Apply(slice("s", "a", &[("p", "10.0.0.1", true, false)])));
    let connection = table.attend(&names.users());
    assert!(table.suspended_with_users().is_empty());

    sleeper.status.as_mut().unwrap().gateway.as_mut().unwrap().presence = Some(Presence::Suspended);
    table.tenant_event(Event::Apply(sleeper));
    assert!(backends(&mut table, &names.nodes()).is_empty());
    assert_eq!(table.suspended_with_users(), [("team".into(), "a".into())]);
    drop(connection);
    assert!(table.suspended_with_users().is_empty());
}

#[test]
fn dual_stack_replicas_take_turns() {
    let mut table = Table::default();
    table.tenant_event(Event::Apply(tenant("a", 2020, &[])));
    table.slice_event(Event::Apply(slice(
        "4",
        "a",
        &[("p1", "10.0.0.1", true, false), ("p2", "10.0.0.2", true, false)],
    )));
    table.slice_event(Event::Apply(slice("6", "a", &[("p1", "fd00::1", true, false), ("p2", "fd00::2", true, false)])));
    let firsts = [(); 4].map(|()| backends(&mut table, &names("a").users()).remove(0));
    assert_eq!(firsts, ["10.0.0.2:6443", "10.0.0.1:6443", "10.0.0.2:6443", "10.0.0.1:6443"]);
}

#[test]
fn a_name_has_one_owner() {
    let mut table = Table::default();
    let replica = names("new").replica(&replica_id([10, 0, 0, 2].into()));
    let old = tenant("old", 2020, &["API.example.org", &names("new").users(), &replica]);
    table.tenant_event(Event::Apply(tenant("new", 2021, &["api.example.org"])));
    table.tenant_event(Event::Apply(old.clone()));
    table.slice_event(Event::Apply(slice("o", "old", &[("p1", "10.0.0.1", true, false)])));
    table.slice_event(Event::Apply(slice("n", "new", &[("p2", "10.0.0.2", true, false)])));
    assert_eq!(backends(&mut table, "api.example.org"), ["10.0.0.1:6443"]);
    assert_eq!(backends(&mut table, &names("new").users()), ["10.0.0.2:6443"]);
    assert_eq!(backends(&mut table, &replica), ["10.0.0.2:8132"]);

    table.tenant_event(Event::Delete(old));
    assert_eq!(backends(&mut table, "api.example.org"), ["10.0.0.2:6443"]);
}

#[test]
fn a_new_listing_drops_what_it_lacks_once_it_is_whole() {
    let mut table = Table::default();
    table.tenant_event(Event::Apply(tenant("a", 2020, &["api.example.org"])));
    table.slice_event(Event::Apply(slice("s", "a", &[("p1", "10.0.0.1", true, false)])));
    table.tenant_event(Event::Init);
    table.slice_event(Event::Init);
    assert_eq!(backends(&mut table, "api.example.org"), ["10.0.0.1:6443"]);
    table.tenant_event(Event::InitDone);
    table.slice_event(Event::InitDone);
    assert!(table.is_synced() && table.claims.is_empty() && table.tenants.is_empty() && table.endpoints.is_empty());
}
