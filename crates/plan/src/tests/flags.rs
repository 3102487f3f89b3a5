//! A user's flags beside Berth's own.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::api::typed;
use super::fixture::Fixture;
use crate::objects::{Key, items, kind, text};
use crate::tenant::health;

/// The values that a program gets for `flag`, when it has these extra flags.
fn passed(component: &str, extra: &[&str], flag: &str) -> Vec<String> {
    let mut fixture = Fixture::new(&json!({ "controlPlane": { component: { "extraArgs": extra } } }));
    fixture.plan().unwrap();
    let pod = &fixture.inventory.find(&kind::DEPLOYMENT, "demo-api").unwrap()["spec"]["template"]["spec"];
    let container = &pod["containers"][if component == "apiServer" { 1 } else { 2 }];
    let values = items(&container["args"]).iter().filter_map(|it| text(it).strip_prefix(&format!("--{flag}=")));
    values.map(str::to_owned).collect()
}

#[test]
fn a_list_that_nodes_and_tokens_rely_on_is_added_to() {
    let issuer = "https://kubernetes.default.svc.cluster.local";
    for (flag, given, expected) in [
        ("enable-admission-plugins", "AlwaysPullImages", &["AlwaysPullImages", "NodeRestriction"][..]),
        ("enable-admission-plugins", "NodeRestriction,AlwaysPullImages", &["NodeRestriction,AlwaysPullImages"]),
        ("service-account-issuer", "https://id.test", &["https://id.test", issuer]),
        ("service-account-key-file", "/etc/old/sa.pub", &["/etc/old/sa.pub", "/etc/berth/sa.pub"]),
        ("api-audiences", "vault", &["vault", issuer]),
        ("requestheader-username-headers", "X-User", &["X-User", "X-Remote-User"]),
    ] {
        assert_eq!(passed("apiServer", &[&format!("--{flag}={given}")], flag), expected);
    }
    assert_eq!(
        passed("controllerManager", &["--controllers=*,-ttl"], "controllers"),
        ["*,-ttl", "bootstrapsigner", "tokencleaner"]
    );
}

#[test]
fn no_flags_leave_the_api_server_without_an_authorizer() {
    let modes = |extra| passed("apiServer", extra, "authorization-mode");
    assert_eq!(modes(&["--authorization-mode-"]), ["Node,RBAC"]);
    assert_eq!(
        modes(&["--authorization-mode-", "--authorization-config=/a", "--authorization-config="]),
        ["Node,RBAC"]
    );
    assert!(modes(&["--authorization-mode-", "--authorization-config=/a"]).is_empty());
}

#[test]
fn a_list_is_replaced_once_its_default_is_removed() {
    let extra = ["--enable-admission-plugins-", "--enable-admission-plugins=AlwaysPullImages"];
    assert_eq!(passed("apiServer", &extra, "enable-admission-plugins"), ["AlwaysPullImages"]);
}

#[test]
fn a_default_gives_way_to_a_flag_that_cannot_stand_beside_it() {
    assert_eq!(passed("apiServer", &["--authorization-config=/etc/own/a.yaml"], "authorization-mode"), [""; 0]);
    let extra = ["--disable-admission-plugins=NodeRestriction", "--enable-admission-plugins=AlwaysPullImages"];
    assert_eq!(passed("apiServer", &extra, "enable-admission-plugins"), ["AlwaysPullImages"]);
}

#[test]
fn a_leader_with_a_long_lease_renews_it_seldom() {
    let (key, then) = (Key::new(kind::LEASE, "kube-system", "kube-scheduler"), Timestamp::UNIX_EPOCH);
    let leads = |seconds: i32| {
        let lease = json!({ "spec": { "renewTime": then, "leaseDurationSeconds": seconds } });
        health::has_leader(&key, Some(&typed(&lease)), then + SignedDuration::from_secs(60)).is_ok()
    };
    assert_eq!([15, 137].map(leads), [false, true]);
}
