//! The management cluster's addresses and cores, worked out again when its Nodes or ranges change.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use berth_kube::Reader;
use berth_kube::cache::Cache;
use berth_plan::objects::{Kind, Selection, Typed, kind};
use berth_plan::tenant::Management;
use k8s_openapi::api::discovery::v1::EndpointSlice;

static SOURCES: [Kind; 3] = [kind::ENDPOINT_SLICE, kind::NODE, kind::SERVICE_CIDR];

#[derive(Default)]
pub struct Network {
    changes: AtomicU64,
    /// With the count of changes that it knows of.
    known: Mutex<Option<(u64, Arc<Management>)>>,
}

impl Network {
    pub fn note(&self, changed: &Kind) {
        self.changes.fetch_add(SOURCES.contains(changed).into(), Ordering::SeqCst);
    }

    /// It grows whenever a Node changes, among others.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::SeqCst)
    }

    pub fn get(&self, reader: Reader) -> Arc<Management> {
        for kind in &SOURCES {
            reader.follow(&Selection::all(kind.clone()));
        }
        self.of(reader.cache)
    }

    /// For what is no reconcile, and so follows nothing.
    pub fn of(&self, cache: &Cache) -> Arc<Management> {
        let (mut known, changes) = (self.known.lock().unwrap_or_else(PoisonError::into_inner), self.changes());
        known.take_if(|(seen, _)| *seen != changes);
        known.get_or_insert_with(|| (changes, Arc::new(read(cache)))).1.clone()
    }
}

fn read(cache: &Cache) -> Management {
    let mut management = Management::default();
    all(cache).for_each(|node| management.add_node(&node));
    // Clusters before 1.33 do not tell their service range.
    all(cache).for_each(|range| management.add_service_range(&range));
    let api_servers = all::<EndpointSlice>(cache).filter(|slice| slice.namespace_name() == "default");
    api_servers.for_each(|slice| management.add_api_servers(&slice));
    // Some networks leave Nodes without pod ranges, and these two addresses hint at what is in use.
    for variable in [berth_api::roles::POD_IP_VARIABLE, "KUBERNETES_SERVICE_HOST"] {
        management.add_address(&std::env::var(variable).unwrap_or_default());
    }
    management.add_resolvers(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
    management
}

fn all<K: Typed>(cache: &Cache) -> impl Iterator<Item = K> + use<K> {
    cache.select(&Selection::all(K::KIND)).into_iter().flatten().filter_map(|found| K::from_json(&found))
}
