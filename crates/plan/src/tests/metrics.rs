//! When a tenant has metrics-server, and when its API.

use serde_json::{Value, json};

use super::fixture::Fixture;
use crate::inside::{SYSTEM, metrics};
use crate::objects::{Inventory, Key, kind};

/// Whether there is a Deployment, and whether an APIService.
fn rendered(spec: &Value, (nodes, ready): (u8, u8), has_other_metrics: bool) -> [bool; 2] {
    let server = Key::new(kind::DEPLOYMENT, SYSTEM, metrics::NAME);
    let inventory = &Inventory(
        [
            (
                Key::new(kind::DAEMON_SET, SYSTEM, "berth-agent"),
                json!({ "status": { "desiredNumberScheduled": nodes } }),
            ),
            (server.clone(), json!({ "status": { "readyReplicas": ready } })),
        ]
        .into(),
    );
    let objects = Fixture::new(spec).addons(inventory, |inside| inside.has_other_metrics = has_other_metrics);
    [server, metrics::api_key()].map(|key| objects.iter().any(|object| object.key == key))
}

#[test]
fn it_runs_only_where_it_can_answer_and_gives_way_to_a_users_own() {
    let default = json!({});
    assert_eq!(
        [(0, 0), (1, 0), (1, 1)].map(|it| rendered(&default, it, false)),
        [[false; 2], [true, false], [true; 2]]
    );
    assert_eq!(rendered(&default, (1, 1), true), [false; 2]);
    for spec in [json!({ "tunnel": { "provider": "None" } }), json!({ "addons": { "metrics": { "enabled": false } } })]
    {
        assert_eq!(rendered(&spec, (1, 1), false), [false; 2]);
    }
}
