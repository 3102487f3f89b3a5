//! How long a deletion takes, and how long a move stops a tenant, each beside the time of a create.

use std::time::Instant;

use anyhow::Result;
use berth_api::data_store::Driver;
use berth_e2e::databases::Database;
use berth_e2e::{Space, Writer};
use serde_json::json;

use super::Options;
use super::create::{USABLE, tenant, time, time_tenant};
use super::figure::{Figure, Target};

const BASELINE: &str = "a create";

pub fn delete(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-delete", |space| {
        let mut figure = Figure::new(BASELINE, ("Delete until gone", "s", Target::AtMost(1.0)));
        for number in 0..options.samples {
            let name = format!("tenant{number}");
            let (created, _) = time(space, &[tenant(&name)], USABLE)?;
            space.tenant(&name)?.wait_until(&["Ready"])?;
            let began = Instant::now();
            space.kubectl.run(&format!("delete tc {name} --timeout=2m"))?;
            figure.add(began.elapsed().as_secs_f64(), created);
        }
        Ok(vec![figure])
    })
}

/// From an etcd of its own to PostgreSQL and back, in turns.
pub fn move_pause(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-move", |space| {
        let (store, own) = (space.name(), space.kubectl.within("berth-system"));
        own.put_secret(store, &Database::start(space, Driver::PostgreSQL)?.admin_files())?;
        let spec = json!({ "driver": Driver::PostgreSQL, "connectionSecret": store, "namespaceSelector": {} });
        space.apply("DataStore", store, &spec)?;
        let tenant = space.create("demo", &json!({}), 0)?;
        let mut figure = Figure::new(BASELINE, ("A move's pause", "s", Target::AtMost(1.0)));
        for place in [Some(store), None].into_iter().cycle().take(options.samples.into()) {
            let (created, writer) = (time_tenant(space)?, Writer::start(&tenant.kubectl)?);
            tenant.change(&json!({ "storage": { "dataStore": place } }))?;
            figure.add(writer.finish("the move")?.longest_gap.as_secs_f64(), created);
        }
        space.kubectl.run(&format!("delete tc/demo datastore/{store} --timeout=2m"))?;
        own.run(&format!("delete secret {store}")).map(|_| vec![figure])
    })
}
