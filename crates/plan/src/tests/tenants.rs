//! What changes in a tenant's plan, and what does not, when the world does.

use berth_api::Reason;
use berth_api::condition::{self, Conditioned, READY};
use berth_pki::Authority;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::api::typed;
use super::fixture::{Fixture, resource};
use crate::Error;
use crate::objects::{HasFiles, Key, kind};
use crate::reconcile::Pass;
use crate::render::secret;
use crate::tenant::planners::control_plane::{self, Around, Observed};
use crate::tenant::{record, start};

#[test]
fn a_second_plan_changes_nothing_and_nor_does_a_new_berth() {
    let mut fixture = Fixture::new(&json!({}));
    let first = fixture.plan().unwrap();
    fixture.now += SignedDuration::from_hours(1000);
    fixture.settings.image = "registry.test/berth:2".into();
    fixture.settings.etcd_version = "9.9.9".into();
    assert_eq!(fixture.plan().unwrap().changed_since(&first), [""; 0]);

    fixture.resource.spec.control_plane.scheduler.extra_args.push("--v=2".into());
    fixture.plan().unwrap();
    let deployment = fixture.inventory.find(&kind::DEPLOYMENT, "demo-api").unwrap();
    assert_eq!(deployment["spec"]["template"]["spec"]["initContainers"][0]["image"], "registry.test/berth:2");
}

#[test]
fn certificates_are_renewed_when_due_and_their_pods_replaced() {
    let mut fixture = Fixture::new(&json!({}));
    let first = fixture.plan().unwrap();
    fixture.now = first.renew_at;
    let expected = [
        "Secret team/demo-certs",
        "Secret team/demo-etcdcerts",
        "Secret team/demo-kubeconfig",
        "Deployment team/demo-api",
    ];
    assert_eq!(fixture.plan().unwrap().changed_since(&first), expected);
}

#[test]
fn a_new_address_reaches_certificates_and_kubeconfig_but_not_etcd() {
    let mut fixture = Fixture::new(&json!({}));
    let first = fixture.plan().unwrap();
    fixture.resource.spec.endpoint.address = Some("2001:db8::7".into());
    let second = fixture.plan().unwrap();
    assert_eq!(second.address.users.https_url(), "https://[2001:db8::7]:443");
    assert_eq!(
        second.changed_since(&first),
        [
            "Secret team/demo-certs",
            "Secret team/demo-kubeconfig",
            "ConfigMap team/demo-address",
            "ConfigMap team/demo-admitted",
            "Deployment team/demo-api"
        ]
    );
}

#[test]
fn a_damaged_ca_is_never_replaced() {
    let mut fixture = Fixture::new(&json!({}));
    fixture.plan().unwrap();
    let key = |name| Key::new(kind::SECRET, "team", name);
    let other_key = fixture.inventory.0[&key("demo-proxy")]["data"]["tls.key"].clone();
    fixture.inventory.0.get_mut(&key("demo-ca")).unwrap()["data"]["tls.key"] = other_key;
    let cause = fixture.plan().err().unwrap();
    assert_eq!(cause.reason, Reason::KeyDamaged);
    assert!(cause.message.starts_with("Secret team/demo-ca: its private key does not belong"), "{cause}");
}

#[test]
fn default_ranges_avoid_the_management_cluster_and_follow_the_given_families() {
    let mut fixture = Fixture::new(&json!({}));
    fixture.management.add_service_range(&typed(&json!({ "spec": { "cidrs": ["10.0.0.0/8"] } })));
    let ranges = |spec| {
        let chosen = record::choose(&resource("n", "t", &spec), &fixture.settings, &fixture.management).unwrap();
        json!([chosen.pod_cidrs, chosen.service_cidrs])
    };
    assert_eq!(ranges(json!({})), json!([["100.112.0.0/12"], ["172.27.0.0/16"]]));
    let given = json!(["fd00::/56", "172.27.0.0/16"]);
    assert_eq!(
        ranges(json!({ "network": { "podCIDRs": given } })),
        json!([given, ["fd62:6572:7468:1::/112", "100.91.0.0/16"]])
    );
}

#[test]
fn retained_data_is_not_adopted_with_another_network() {
    let mut fixture = Fixture::new(&json!({}));
    fixture.plan().unwrap();
    fixture.resource = resource("team", "demo", &json!({ "network": { "domain": "other.local" } }));
    assert_eq!(fixture.plan().err().unwrap().reason, Reason::DataMismatch);
}

#[test]
fn an_expired_ca_is_replaced_at_any_stage() {
    let mut fixture = Fixture::new(&json!({ "certificates": { "ca": "own" } }));
    let years = |count: i64| SignedDuration::from_hours(count * 365 * 24);
    // It has a day left, of its ten years.
    let bring = |fixture: &mut Fixture| {
        let authority = Authority::generate("own", fixture.now - years(10) + SignedDuration::from_hours(24)).unwrap();
        let files = [("tls.crt", &authority.pair().public), ("tls.key", &authority.pair().private)];
        fixture.secrets.insert(Key::new(kind::SECRET, "team", "own"), typed(&json!({ "data": secret::data(files) })));
        authority.pair().public.clone()
    };
    bring(&mut fixture);
    fixture.plan().unwrap();
    // The second time, the rotation to the expired one has not ended.
    for _ in 0..2 {
        fixture.now += SignedDuration::from_hours(48);
        assert_eq!(fixture.plan().err().unwrap().reason, Reason::KeyExpired);
        let next = bring(&mut fixture);
        fixture.plan().unwrap();
        assert_eq!(
            typed::<Secret>(fixture.inventory.find(&kind::SECRET, "demo-ca").unwrap()).file("tls.crt"),
            Some(next)
        );
    }
}

#[test]
fn etcds_quota_waits_for_its_claim_to_grow() {
    let mut fixture = Fixture::new(&json!({ "storage": { "etcd": { "volume": { "claim": { "size": "9Gi" } } } } }));
    fixture.plan().unwrap();
    for (capacity, quota) in [("3Gi", 1_u64 << 30), ("10Gi", 3 << 30)] {
        let claim = json!({ "status": { "capacity": { "storage": capacity } } });
        fixture.inventory.0.insert(Key::new(kind::CLAIM, "team", "data-demo-etcd-0"), claim);
        fixture.plan().unwrap();
        let members = fixture.inventory.find(&kind::STATEFUL_SET, "demo-etcd").unwrap().to_string();
        assert!(members.contains(&format!("--quota-backend-bytes={quota}\"")), "{members}");
    }
}

#[test]
fn a_backup_of_ones_own_choosing_must_list_the_keys_that_were_brought() {
    let usual = json!({ "target": { "url": "s3://a", "secret": "s" }, "encryption": { "disabled": true } });
    let tenant = super::api::typed(&json!({ "certificates": { "ca": "corp" }, "backup": usual }));
    let is_allowed = |spec: serde_json::Value| {
        let spec = crate::objects::merged(spec, json!({ "cluster": "demo" }));
        crate::backup::check_rights(&super::api::typed(&json!({ "metadata": {}, "spec": spec })), &tenant).is_ok()
    };
    assert!(
        is_allowed(json!({}))
            && is_allowed(usual)
            && is_allowed(json!({ "download": true, "allowedSecrets": ["corp"] }))
    );
    for own in [
        json!({ "download": true }),
        json!({ "target": { "url": "s3://b" } }),
        json!({ "encryption": { "recipients": ["age1a"] } }),
    ] {
        assert!(!is_allowed(own));
    }
}

#[test]
fn go_is_told_what_follows_from_a_containers_resources() {
    let variables = |resources: serde_json::Value| {
        let mut fixture = Fixture::new(&json!({ "controlPlane": { "controllerManager": { "resources": resources } } }));
        fixture.plan().unwrap();
        let deployment = fixture.inventory.find(&kind::DEPLOYMENT, "demo-api").unwrap();
        deployment["spec"]["template"]["spec"]["containers"][2]["env"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["value"].clone())
            .collect::<serde_json::Value>()
    };
    assert_eq!(variables(json!(null)), json!([null, "1"]));
    assert_eq!(variables(json!({ "requests": { "cpu": "2" } })), json!([null]));
    assert_eq!(variables(json!({ "limits": { "memory": "1Gi" } })), json!(["870MiB"]));
}

#[test]
fn a_tenant_gets_no_object_before_its_turn_and_says_so() {
    let mut fixture = Fixture::new(&json!({}));
    let mut pass = Pass::default();
    pass.note_failure(fixture.look().actions.iter().next().unwrap(), Error::Queued);
    let plan = control_plane::plan(&Observed { basics: fixture.basics(&pass), around: Around::default() }, fixture.now);
    fixture.follow(&plan);
    let ready = condition::find(fixture.resource.conditions(), READY).unwrap();
    assert!(fixture.applied.is_empty() && plan.error.is_none());
    assert!(ready.message.starts_with("it waits for other tenants to start"), "{ready:?}");
    assert!(!start::has_passed_its_peak(&fixture.resource));
    assert!(!fixture.plan().unwrap().outside.is_empty());
    assert!(start::urgency(&fixture.resource, &fixture.inventory).is_none());
}

#[test]
fn only_a_lone_etcd_with_default_timing_elects_itself_early() {
    let timeout = |members: u8, flags: &[&str]| {
        let mut fixture = Fixture::new(&json!({ "storage": { "etcd": { "members": members, "extraArgs": flags } } }));
        fixture.plan().unwrap();
        let members = fixture.inventory.find(&kind::STATEFUL_SET, "demo-etcd").unwrap().to_string();
        let stored = &fixture.inventory.find(&kind::CONFIG_MAP, "demo-roster").unwrap()["data"]["election-timeout"];
        members.contains("ETCD_ELECTION_TIMEOUT").then(|| stored.clone())
    };
    assert_eq!([timeout(1, &[]), timeout(3, &[])], [Some(json!("500")), Some(json!("1000"))]);
    assert_eq!([timeout(1, &["--heartbeat-interval=200"]), timeout(1, &["--election-timeout=3000"])], [None, None]);
}
