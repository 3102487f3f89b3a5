//! From an app's route to the tenant's workers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use berth_api::gateway::AppRoute;

use super::replicas::{self, Endpoint, Purpose};
use super::{Key, Table};

/// For workers and their pods, once the control plane is back.
const TIME_TO_START: Duration = Duration::from_mins(3);

pub struct AppState {
    /// In the order to try them.
    pub backends: Vec<SocketAddr>,
    /// Whether a request that finds none should wait.
    pub is_waking: bool,
    /// The tenant, if it is time to tell the operator to wake it.
    pub to_wake: Option<Key>,
}

impl Table {
    /// For a request that has come.
    pub fn app(&mut self, route: &AppRoute, turn: usize) -> AppState {
        let (key, mut state) = (tenant(route), AppState { backends: Vec::new(), is_waking: false, to_wake: None });
        if let Some(entry) = self.tenants.get_mut(&key) {
            entry.visitors.has_come = true;
            state.is_waking =
                entry.is_away() || entry.visitors.away_until.is_some_and(|at| at.elapsed() < TIME_TO_START);
            if entry.is_asleep() {
                return AppState { to_wake: entry.visitors.ring().then_some(key), ..state };
            }
        }
        state.backends.extend(
            route.node_port.iter().flat_map(|port| replicas::choose(self.workers(route), Purpose::App(*port), turn)),
        );
        state
    }

    /// Notes the activity of a connection to `worker`. Returns whether it may stay: a worker that has gone sends no reset,
    /// and the controller would go on using the connection.
    pub fn keep_app_connection(&mut self, route: &AppRoute, worker: IpAddr, was_used: bool) -> bool {
        let entry = self.tenants.get_mut(&tenant(route));
        let is_asleep = entry.as_ref().is_some_and(|entry| entry.is_asleep());
        if let Some(entry) = entry {
            entry.visitors.has_come |= was_used;
        }
        !is_asleep && self.workers(route).any(|endpoint| endpoint.address == worker)
    }

    fn workers(&self, route: &AppRoute) -> impl Iterator<Item = &Endpoint> {
        let slices = self.endpoints.get(&(route.namespace.clone(), route.workers.clone()));
        slices.into_iter().flat_map(BTreeMap::values).flatten()
    }
}

fn tenant(route: &AppRoute) -> Key {
    (route.namespace.clone(), route.tenant.clone())
}
