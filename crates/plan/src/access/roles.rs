//! The ClusterRoles that the platform's admin binds in a team's namespace. None has a right on Secrets.

use berth_api::GROUP;
use berth_api::access::Role;
use serde_json::{Map, Value, json};

use super::guard::VERB;
use crate::objects::{Object, kind};
use crate::render::rbac::{READ, rule};

const WRITE: &[&str] = &["create", "update", "patch", "delete", "deletecollection"];
const EVERYDAY: [&str; 6] = ["backups", "restores", "tenantclaims", "tenantclusters", "tenantpools", "workerpools"];
const OF_MACHINES: [&str; 7] = [
    "berthclusters",
    "berthclustertemplates",
    "berthcontrolplanes",
    "berthcontrolplanetemplates",
    "berthmachines",
    "berthmachinetemplates",
    "jointokens",
];

pub fn objects() -> [Object; 6] {
    let connect = |role: Role| rule(GROUP, &[&format!("tenantclusters/{role}")], &[VERB]);
    let read = vec![rule(GROUP, &[&EVERYDAY[..], &OF_MACHINES, &["operations"]].concat(), READ)];
    let view = [
        rule(GROUP, &["accessrequests"], &["create", "get", "list", "watch"]),
        connect(Role::Viewer),
        rule("", &["events", "pods"], READ),
    ];
    let edit = [
        rule(GROUP, &EVERYDAY, WRITE),
        rule(GROUP, &["tenantclusters/scale", "tenantpools/scale", "workerpools/scale"], &["get", "update", "patch"]),
        connect(Role::Editor),
        // Whoever writes a tenant's spec can put anything in it anyway.
        connect(Role::Admin),
        // A fork looks for retained data, and a backup's file comes through a port-forward.
        rule("", &["configmaps", "pods/log"], &["get"]),
        rule("", &["pods/portforward"], &["get", "create"]),
    ];
    let machines = vec![rule(GROUP, &OF_MACHINES, WRITE)];
    let claim = [rule(GROUP, &["tenantclaims"], &["create", "get", "delete"]), rule(GROUP, &["tenantpools"], &["get"])];
    let view = [&read[..], &view].concat();
    let edit = [&view[..], &edit].concat();
    // An Operation is root on nodes, so no built-in role gets it.
    let admin = [&edit[..], &machines, &[rule(GROUP, &["operations"], WRITE)]].concat();
    [
        // Those who may view a whole management cluster, such as its monitoring, get no way into its tenants.
        role("berth-aggregate-to-view", &read, Some("view")),
        role("berth-aggregate-to-admin", &machines, Some("admin")),
        role("berth-view", &view, None),
        role("berth-edit", &edit, Some("edit")),
        role("berth-admin", &admin, None),
        role("berth-claim", &claim, None),
    ]
}

/// Kubernetes passes the rules of view on to edit, and those on to admin.
fn role(name: &str, rules: &[Value], built_in: Option<&str>) -> Object {
    let labels = built_in.map(|role| (format!("rbac.authorization.k8s.io/aggregate-to-{role}"), json!("true")));
    Object::global(
        kind::CLUSTER_ROLE,
        name,
        json!({ "metadata": { "labels": Map::from_iter(labels) }, "rules": rules }),
    )
}
