//! When a tenant has metrics-server, and when its API.

use serde_json::{Value, json};

use super::fixture::Fixture;
use crate::inside::{Inside, SYSTEM, metrics};
use crate::objects::{Inventory, Key, kind};
use crate::tenant::Tenant;
use crate::tenant::authorities::Authorities;

/// Whether there is a Deployment, and whether an APIService.
fn rendered(spec: &Value, (nodes, ready): (u8, u8), has_other_metrics: bool) -> [bool; 2] {
    let mut fixture = Fixture::new(spec);
    let address = &fixture.plan().unwrap().address;
    let tenant =
        &Tenant::new(&fixture.resource, &fixture.settings, fixture.resource.record().unwrap().clone()).unwrap();
    let authorities = &Authorities::stored(&tenant.home, &fixture.inventory, fixture.now).unwrap();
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
    let objects =
        Inside { tenant, address, authorities, version: tenant.version, inventory, has_other_metrics }.objects();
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
