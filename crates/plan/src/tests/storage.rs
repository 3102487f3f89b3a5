//! What each kind of storage adds to a tenant's plan.

use berth_api::Reason;
use serde_json::json;

use super::api::typed;
use super::fixture::Fixture;
use crate::objects::{items, kind};
use crate::tenant::etcd::member_config::{self, MemberConfig};
use crate::tenant::{Home, Tenant, record, storage};

#[test]
fn a_lost_member_config_never_lets_an_empty_cluster_start() {
    let mut fixture = Fixture::new(&json!({}));
    let (home, peers) = (Home::of(&fixture.resource), "demo-etcd-0=https://demo-etcd-0.demo-peers.team.svc:2380");
    fixture.plan().unwrap();
    let first = fixture.inventory.0.remove(&member_config::key(&home)).unwrap();
    assert_eq!([&first["data"]["state"], &first["data"]["peers"]], ["new", peers]);

    fixture.plan().unwrap();
    let second = &fixture.inventory.0[&member_config::key(&home)]["data"];
    assert_eq!([&second["state"], &second["peers"]], ["existing", &peers.replacen("demo-etcd-0", "peer0", 1)]);
}

#[test]
fn a_change_of_size_leaves_the_pod_template_alone() {
    let mut fixture = Fixture::new(&json!({ "storage": { "etcd": { "members": 5 } } }));
    fixture.plan().unwrap();
    let spec = |fixture: &Fixture| fixture.inventory.find(&kind::STATEFUL_SET, "demo-etcd").unwrap()["spec"].clone();
    let first = spec(&fixture);
    let grown = MemberConfig { founded: true, size: 5, ..MemberConfig::NEW }.object(&fixture.tenant());
    fixture.inventory.0.insert(grown.key, grown.body);
    fixture.plan().unwrap();
    assert_eq!([&first["replicas"], &spec(&fixture)["replicas"]], [1, 5]);
    assert_eq!(first["template"], spec(&fixture)["template"]);
    assert_eq!(fixture.inventory.of_kind(&kind::CLAIM).count(), 5);
    assert_eq!(fixture.inventory.find(&kind::DISRUPTION_BUDGET, "demo-etcd").unwrap()["spec"]["minAvailable"], 3);
}

#[test]
fn a_host_path_does_not_lift_the_pods_affinity() {
    let term = json!({ "matchExpressions": [{ "key": "pool", "operator": "Exists" }] });
    let affinity = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } });
    let etcd = json!({ "volume": { "hostPath": { "node": "n1", "path": "/data" } }, "pod": { "affinity": affinity } });
    let mut fixture = Fixture::new(&json!({ "storage": { "etcd": etcd } }));
    fixture.plan().unwrap();
    let pod = &fixture.inventory.find(&kind::STATEFUL_SET, "demo-etcd").unwrap()["spec"]["template"]["spec"];
    let terms =
        items(&pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]);
    assert_eq!((terms.len(), &terms[0]["matchExpressions"]), (1, &term["matchExpressions"]));
    assert_eq!(terms[0]["matchFields"][0]["values"], json!(["n1"]));
}

#[test]
fn a_record_of_another_tenant_or_another_store_is_refused() {
    let fixture = Fixture::new(&json!({ "storage": { "dataStore": "one" } }));
    let record = record::choose(&fixture.resource, &fixture.settings, &fixture.management).unwrap();
    let check = |namespace, store: &str| {
        let resource = super::fixture::resource(namespace, "demo", &json!({ "storage": { "dataStore": store } }));
        storage::check(
            &Tenant::new(&resource, &fixture.settings, record.clone(), crate::render::ids::PodIds::default()).unwrap(),
        )
        .map_err(|cause| cause.reason)
    };
    assert_eq!(
        [check("team", "one"), check("team", "two"), check("other", "one")],
        [Ok(()), Err(Reason::DataMismatch), Err(Reason::RecordDamaged)]
    );
}

#[test]
fn a_postgresql_database_that_kine_would_rename_is_refused() {
    let link = |url: &str| {
        let secret = json!({ "data": crate::render::secret::data([("url", url)]) });
        storage::Link::own(&crate::objects::Key::new(kind::SECRET, "team", "db"), Some(&typed(&secret)))
    };
    assert!(link("postgres://u:p@db/Mine").unwrap_err().message.contains("in the database mine"));
    assert!(link("postgres://u:p@db/mine").is_ok() && link("mysql://u:p@db/Mine").is_ok());
}
