//! From a server name to backends.
//!
//! ```text
//! server name ─► claims, best first ─► tenant ─► its Service ─► slices ─► replicas
//! ```
//!
//! An event touches only the entries of its own object.

mod apps;
mod replicas;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::address::HostPort;
use berth_api::gateway::{GatewayRoute, Presence};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::runtime::watcher::Event;
use kube::{Resource, ResourceExt};

use self::replicas::{Endpoint, Purpose};
use crate::tenant::Tenant;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const RING_INTERVAL: Duration = Duration::from_millis(500);

/// A namespace and a name.
pub type Key = (String, String);

/// Ordered by precedence: a generated name, then the older tenant.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    custom: bool,
    created: Option<Time>,
    tenant: Key,
    purpose: Purpose<'static>,
}

struct Entry {
    route: GatewayRoute,
    created: Option<Time>,
    /// Goes up with each connection, to spread them over the replicas.
    turn: usize,
    visitors: Visitors,
}

#[derive(Default)]
struct Visitors {
    /// Each open connection of a user holds a copy.
    open: Arc<()>,
    has_come: bool,
    rung_at: Option<Instant>,
    /// When it was last known to be asleep or on its way back.
    away_until: Option<Instant>,
}

impl Visitors {
    fn is_open(&self) -> bool {
        Arc::strong_count(&self.open) > 1
    }

    /// Whether it is time to tell the operator again that somebody waits.
    fn ring(&mut self) -> bool {
        let is_due = self.rung_at.is_none_or(|at| at.elapsed() > RING_INTERVAL);
        self.rung_at = self.rung_at.filter(|_| !is_due).or(Some(Instant::now()));
        is_due
    }
}

impl Entry {
    fn is_away(&self) -> bool {
        self.is_asleep() || self.route.presence == Some(Presence::Returning)
    }

    fn is_asleep(&self) -> bool {
        self.is_suspended() || self.route.presence == Some(Presence::Asleep)
    }

    fn is_suspended(&self) -> bool {
        self.route.presence == Some(Presence::Suspended)
    }
}

/// What a user's connection has to wait for.
pub enum Wait {
    None,
    /// With the tenant, if it is time to tell the operator.
    Waking(Option<Key>),
    /// The same for one that is starting, or waits for its turn to.
    Replica(Option<Key>),
}

#[derive(Default)]
pub struct Table {
    tenants: HashMap<Key, Entry>,
    claims: HashMap<String, BTreeSet<Claim>>,
    /// By Service, then by slice.
    endpoints: HashMap<Key, BTreeMap<String, Vec<Endpoint>>>,
    service_of_slice: HashMap<Key, Key>,
    tenant_listing: Listing,
    slice_listing: Listing,
}

impl Table {
    pub fn is_synced(&self) -> bool {
        self.tenant_listing.synced && self.slice_listing.synced
    }

    fn find<'a>(&self, name: &'a str) -> Option<(Key, Purpose<'a>)> {
        match self.owner(name) {
            Some(claim) if !claim.custom => Some((claim.tenant.clone(), claim.purpose)),
            custom => self.replica(name).or_else(|| custom.map(|claim| (claim.tenant.clone(), claim.purpose))),
        }
    }

    /// The gateway of the cluster to which the tenant with this name has moved.
    pub fn forward_to(&self, name: &str) -> Option<HostPort> {
        self.tenants.get(&self.find(name)?.0)?.route.forward_to.clone()
    }

    /// `None` if no tenant has the name.
    pub fn backends(&mut self, name: &str) -> Option<Vec<SocketAddr>> {
        let (key, purpose) = self.find(name)?;
        let entry = self.tenants.get_mut(&key)?;
        // Its pods are ready, but nodes must find no API there.
        if entry.is_suspended() {
            return Some(Vec::new());
        }
        entry.turn = entry.turn.wrapping_add(1);
        let slices = self.endpoints.get(&(key.0, entry.route.service.clone()));
        Some(replicas::choose(slices.into_iter().flat_map(BTreeMap::values).flatten(), purpose, entry.turn))
    }

    /// The tenant whose users dial this name. Its nodes have other names, and never count.
    fn visited(&mut self, name: &str) -> Option<(Key, &mut Entry)> {
        let Claim { tenant, custom, .. } = self.claims.get(name)?.first()?;
        let entry = self
            .tenants
            .get_mut(tenant)
            .filter(|entry| *custom || entry.route.names.users() == name || entry.route.names.users_relay() == name)?;
        Some((tenant.clone(), entry))
    }

    pub fn attend(&mut self, name: &str) -> Option<Arc<()>> {
        let visitors = &mut self.visited(name)?.1.visitors;
        visitors.has_come = true;
        Some(visitors.open.clone())
    }

    pub fn wait(&mut self, name: &str) -> Wait {
        let Some((key, entry)) = self.visited(name) else { return Wait::None };
        match entry.route.presence {
            None | Some(Presence::Watched) => Wait::None,
            Some(Presence::Returning) => Wait::Replica(entry.visitors.ring().then_some(key)),
            Some(Presence::Asleep | Presence::Suspended) => Wait::Waking(entry.visitors.ring().then_some(key)),
        }
    }

    /// A stopped API server closes no connection, so its users would not dial again.
    pub fn suspended_with_users(&self) -> Vec<Key> {
        let stranded = self.tenants.iter().filter(|(_, entry)| entry.is_suspended() && entry.visitors.is_open());
        stranded.map(|(key, _)| key.clone()).collect()
    }

    /// The tenants that could fall asleep, and have had a user since the last call.
    pub fn take_visited(&mut self) -> Vec<Key> {
        let watched = self.tenants.iter_mut().filter(|(_, entry)| entry.route.presence == Some(Presence::Watched));
        let visited = watched.filter_map(|(key, Entry { visitors, .. })| {
            let is_open = visitors.is_open();
            (std::mem::replace(&mut visitors.has_come, is_open) || is_open).then(|| key.clone())
        });
        visited.collect()
    }

    pub fn operators(&self, namespace: &str) -> Vec<SocketAddr> {
        let slices = self.endpoints.get(&(namespace.to_owned(), berth_api::settings::OPERATOR.to_owned()));
        replicas::choose(slices.into_iter().flat_map(BTreeMap::values).flatten(), Purpose::Hosts, 0)
    }

    fn owner(&self, name: &str) -> Option<&Claim> {
        self.claims.get(name)?.first()
    }

    fn replica<'a>(&self, name: &'a str) -> Option<(Key, Purpose<'a>)> {
        let (label, domain) = name.split_once('.')?;
        let (stem, id) = label.rsplit_once("-r")?;
        let tenant = &self.owner(&format!("{stem}.{domain}"))?.tenant;
        (self.tenants.get(tenant)?.route.names.replica(id) == name).then(|| (tenant.clone(), Purpose::Replica(id)))
    }

    pub fn tenant_event(&mut self, event: Event<Tenant>) {
        for (key, tenant) in self.tenant_listing.changes(event, self.tenants.keys()) {
            let old = self.tenants.remove(&key);
            for (name, claim) in old.iter().flat_map(|old| claims(&key, old)) {
                if self.claims.get_mut(&name).is_some_and(|claims| claims.remove(&claim) && claims.is_empty()) {
                    self.claims.remove(&name);
                }
            }
            let Some(Tenant { metadata, status }) = tenant else { continue };
            let Some(route) = status.and_then(|status| status.gateway) else { continue };
            let was_away = old.as_ref().is_some_and(Entry::is_away);
            let (turn, mut visitors) = old.map(|old| (old.turn, old.visitors)).unwrap_or_default();
            visitors.away_until = was_away.then(Instant::now).or(visitors.away_until);
            let entry = Entry { route, created: metadata.creation_timestamp, turn, visitors };
            for (name, claim) in claims(&key, &entry) {
                self.claims.entry(name).or_default().insert(claim);
            }
            self.tenants.insert(key, entry);
        }
    }

    pub fn slice_event(&mut self, event: Event<EndpointSlice>) {
        for (key, slice) in self.slice_listing.changes(event, self.service_of_slice.keys()) {
            if let Some(service) = self.service_of_slice.remove(&key)
                && let Some(slices) = self.endpoints.get_mut(&service)
            {
                slices.remove(&key.1);
                if slices.is_empty() {
                    self.endpoints.remove(&service);
                }
            }
            let Some(slice) = slice else { continue };
            let Some(service) = slice.labels().get(SERVICE_LABEL) else { continue };
            let service = (key.0.clone(), service.clone());
            self.endpoints.entry(service.clone()).or_default().insert(key.1.clone(), replicas::endpoints(&slice));
            self.service_of_slice.insert(key, service);
        }
    }
}

fn claims(tenant: &Key, entry: &Entry) -> impl Iterator<Item = (String, Claim)> {
    let names = &entry.route.names;
    let generated = [
        (names.users(), Purpose::Api),
        (names.nodes(), Purpose::Api),
        (names.relay(), Purpose::Relay),
        (names.users_relay(), Purpose::Relay),
        (names.tunnel(), Purpose::Tunnel),
    ];
    let generated = generated.into_iter().map(|(name, purpose)| (name, purpose, false));
    let custom = entry.route.custom_names.iter().map(|name| (name.clone(), Purpose::Api, true));
    generated.chain(custom).map(|(name, purpose, custom)| {
        (name.to_ascii_lowercase(), Claim { custom, created: entry.created.clone(), tenant: tenant.clone(), purpose })
    })
}

/// Turns a watch's events into changes, finding what was deleted while the watch was broken.
#[derive(Default)]
pub struct Listing {
    unseen: HashSet<Key>,
    pub synced: bool,
}

impl Listing {
    pub fn changes<'a, K: Resource>(
        &mut self,
        event: Event<K>,
        known: impl Iterator<Item = &'a Key>,
    ) -> Vec<(Key, Option<K>)> {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => {
                self.unseen = known.cloned().collect();
                Vec::new()
            }
            Event::InitApply(object) | Event::Apply(object) => {
                self.unseen.remove(&key(&object));
                vec![(key(&object), Some(object))]
            }
            Event::Delete(object) => vec![(key(&object), None)],
            Event::InitDone => {
                self.synced = true;
                std::mem::take(&mut self.unseen).into_iter().map(|key| (key, None)).collect()
            }
        }
    }
}
