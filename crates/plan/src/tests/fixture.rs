//! A tenant planned from start to end, with an inventory that holds whatever was planned before.

use berth_api::TenantCluster;
use berth_api::settings::Settings;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::inside::Inside;
use crate::objects::{Inventory, Object, merge};
use crate::tenant::address::{Address, Surroundings};
use crate::tenant::authorities::{Authorities, Brought};
use crate::tenant::credentials::Credentials;
use crate::tenant::{Management, Tenant, control_plane, etcd, record, services};
use crate::verdict::Cause;

pub struct Fixture {
    pub resource: TenantCluster,
    pub settings: Settings,
    pub management: Management,
    pub inventory: Inventory,
    pub brought: Brought,
    pub now: Timestamp,
}

pub struct Planned {
    pub outside: Vec<Object>,
    pub inside: Vec<Object>,
    pub address: Address,
    pub renew_at: Timestamp,
}

pub fn resource(namespace: &str, name: &str, spec: &Value) -> TenantCluster {
    let metadata = json!({ "namespace": namespace, "name": name, "uid": format!("uid-{namespace}-{name}") });
    serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()
}

impl Fixture {
    pub fn new(spec: &Value) -> Self {
        Self {
            resource: resource("team", "demo", spec),
            settings: Settings { image: "registry.test/berth:1".into(), ..Settings::default() },
            management: Management::default(),
            inventory: Inventory::default(),
            brought: Brought::new(),
            now: "2030-01-01T00:00:00Z".parse().unwrap(),
        }
    }

    pub fn plan(&mut self) -> Result<Planned, Cause> {
        let Self { resource, settings, management, inventory, brought, now } = self;
        let existing = record::existing(resource, inventory)?;
        let is_new = existing.is_none();
        let record = existing.map_or_else(|| record::choose(resource, settings, management), Ok)?;
        let tenant = Tenant::new(resource, settings, record)?;
        let home = &tenant.home;
        let authorities = Authorities::ensure(resource, inventory, brought, is_new, *now)?;
        let mut outside =
            [authorities.objects(home), vec![record::object(home, &tenant.record)], services::objects(&tenant)]
                .concat();

        let gateway = json!({ "spec": { "type": "LoadBalancer" }, "status": { "loadBalancer": { "ingress": [{ "ip": "192.0.2.1" }] } } });
        for service in services::objects(&tenant) {
            merge(inventory.0.entry(service.key).or_default(), service.body);
        }
        let surroundings =
            Surroundings { inventory, gateway_service: Some(&gateway), management, custom_names: Vec::new() };
        let address = Address::find(&tenant, surroundings)?;
        let credentials = Credentials::ensure(&tenant, &address, &authorities, inventory, *now)?;
        outside.extend(credentials.objects(home));
        outside.extend(etcd::objects(&tenant, &credentials, inventory));
        outside.extend(control_plane::objects(&tenant, &address, &credentials, inventory));
        let outside: Vec<_> = outside.into_iter().map(|object| home.set.stamp(object)).collect();
        for object in &outside {
            merge(inventory.0.entry(object.key.clone()).or_default(), object.body.clone());
        }
        let inside = Inside {
            tenant: &tenant,
            address: &address,
            bundle: "BUNDLE",
            authorities: &authorities,
            version: tenant.version,
            inventory: &Inventory::default(),
        };
        Ok(Planned { outside, inside: inside.objects(), address, renew_at: credentials.renew_at })
    }
}

impl Planned {
    /// The objects that `earlier` did not have as they are now.
    pub fn changed_since(&self, earlier: &Self) -> Vec<String> {
        self.outside
            .iter()
            .filter(|object| !earlier.outside.contains(object))
            .map(|object| object.key.to_string())
            .collect()
    }
}
