//! One port for each backend that a tenant has published. Bytes pass unread, and count as the tenant's activity.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use berth_api::gateway::{APP_ROUTE_ANNOTATION, AppRoute};
use berth_net::{copy, socket};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::router::SharedTable;
use crate::table::{Key, Listing};

const MOST_FOR_ONE_TENANT: usize = 4096;
const FIRST_BYTE_DEADLINE: Duration = Duration::from_mins(1);
const WORKER_PATIENCE: Duration = Duration::from_secs(2);
/// For an app whose tenant is awake, and has been for a while.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_HOLD: Duration = Duration::from_mins(5);
const POLL: Duration = Duration::from_millis(200);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Apps {
    table: SharedTable,
    bytes: Counter,
    /// Dropping a route's task closes its port and its connections.
    ports: Mutex<(Listing, HashMap<Key, Port>)>,
}

type Port = (App, JoinSet<Infallible>);

impl Apps {
    pub fn new(table: SharedTable, registry: &mut Registry) -> Self {
        let bytes = Counter::default();
        registry.register("berth_gateway_app_bytes", "Bytes passed to and from tenants' published apps", bytes.clone());
        Self { table, bytes, ports: Mutex::default() }
    }

    pub fn is_synced(&self) -> bool {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner).0.synced
    }

    pub fn service_event(&self, event: Event<Service>) {
        let (listing, ports) = &mut *self.ports.lock().unwrap_or_else(PoisonError::into_inner);
        for (key, service) in listing.changes(event, ports.keys()) {
            let route = service
                .and_then(|it| serde_json::from_str::<AppRoute>(it.annotations().get(APP_ROUTE_ANNOTATION)?).ok());
            if ports.get(&key).map(|(known, _)| &known.route) == route.as_ref() {
                continue;
            }
            ports.remove(&key);
            let Some(route) = route else { continue };
            let mut apps = ports.values().map(|(app, _)| app);
            let sibling = apps.find(|app| app.route.tenant == route.tenant && app.route.namespace == route.namespace);
            let places = sibling.map_or_else(|| Semaphore::new(MOST_FOR_ONE_TENANT).into(), |app| app.places.clone());
            let app = App { route, table: self.table.clone(), bytes: self.bytes.clone(), places };
            ports.insert(key, (app.clone(), JoinSet::from_iter([app.serve()])));
        }
    }
}

#[derive(Clone)]
struct App {
    route: AppRoute,
    table: SharedTable,
    bytes: Counter,
    /// For the connections to all apps of its tenant.
    places: Arc<Semaphore>,
}

impl App {
    async fn serve(self) -> Infallible {
        let listener = loop {
            match socket::listen(socket::any_address(self.route.port)) {
                Ok(listener) => break listener,
                // The task of its earlier route may not have ended yet.
                Err(error) => tracing::debug!(%error, port = self.route.port, "cannot listen"),
            }
            sleep(POLL).await;
        };
        let (mut connections, mut turn) = (JoinSet::new(), 0_usize);
        loop {
            let (client, _) = socket::accept(&listener).await;
            while connections.try_join_next().is_some() {}
            turn = turn.wrapping_add(1);
            if let Ok(place) = self.places.clone().try_acquire_owned() {
                connections.spawn(self.clone().carry(client, turn, place));
            }
        }
    }

    async fn carry(self, client: TcpStream, turn: usize, _place: OwnedSemaphorePermit) -> Option<()> {
        // A check of the port alone wakes nobody.
        timeout(FIRST_BYTE_DEADLINE, client.peek(&mut [0])).await.ok()?.ok().filter(|count| *count > 0)?;
        let worker = timeout(LONGEST_HOLD, self.dial(turn)).await.ok()??;
        let (address, moved, mut counted) = (worker.peer_addr().ok()?.ip(), Counter::default(), 0);
        let mut check = || {
            let new = moved.get() - std::mem::replace(&mut counted, moved.get());
            self.bytes.inc_by(new);
            self.table.lock().keep_app_connection(&self.route, address, new > 0)
        };
        let watch = async {
            while check() {
                sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            _ = copy::join(client, worker, &moved) => {}
            () = watch => {}
        }
        check().then_some(())
    }

    async fn dial(&self, turn: usize) -> Option<TcpStream> {
        let began = Instant::now();
        loop {
            let state = self.table.lock().app(&self.route, turn);
            state.to_wake.into_iter().for_each(|tenant| self.table.wake(tenant));
            // kube-proxy refuses a connection to a Service that has no ready pod.
            if let Ok(worker) = socket::connect_any(state.backends, WORKER_PATIENCE).await {
                return Some(worker);
            } else if !state.is_waking && began.elapsed() > PATIENCE {
                return None;
            }
            sleep(POLL).await;
        }
    }
}
