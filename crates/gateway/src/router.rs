//! Answers from the table, holds users for a tenant that is not there yet, and tells the operator who has come.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_api::gateway::visit;
use berth_api::roles::port;
use berth_api::settings::Settings;
use berth_net::gateway::Router;
use berth_net::web::Place;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use tokio::net::lookup_host;
use tokio::time::{Instant, sleep};

use crate::table::{Key, Table, Wait};

const POLL: Duration = Duration::from_millis(25);
/// Well within the ten seconds that client-go gives a handshake.
const LONGEST_HOLD: Duration = Duration::from_secs(7);
/// A third of the shortest `afterIdle`.
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
const REPORTS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct SharedTable(Arc<Mutex<Table>>, Arc<Operators>);

/// Where the operator runs, and the server names that lead to it.
struct Operators {
    namespace: String,
    names_for_hosts: Vec<String>,
}

impl SharedTable {
    pub fn new(settings: &Settings) -> Self {
        let (namespace, names_for_hosts) = (settings.namespace.clone(), settings.gateway.names_for_hosts());
        Self(Arc::default(), Operators { namespace, names_for_hosts }.into())
    }

    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `pod` is this one's name. The operator lets no tenant fall asleep while a gateway is behind with its reports.
    pub async fn report_visits(&self, pod: &str) -> Infallible {
        let mut untold = BTreeSet::new();
        loop {
            sleep(REPORT_INTERVAL).await;
            let stranded = self.lock().suspended_with_users();
            for tenant in stranded {
                self.wake(tenant);
            }
            untold.extend(self.lock().take_visited());
            let tell = async |tenant: Key| (!self.clone().tell(visit::SEEN, tenant.clone()).await).then_some(tenant);
            untold = stream::iter(untold).map(tell).buffer_unordered(REPORTS_AT_ONCE).filter_map(ready).collect().await;
            if untold.is_empty() {
                self.clone().tell(visit::REPORTED, (self.1.namespace.clone(), pod.to_owned())).await;
            }
        }
    }

    pub fn wake(&self, tenant: Key) {
        tokio::spawn(self.clone().tell(visit::WAKE, tenant));
    }

    /// Returns whether the replica that leads has heard it. No other listens.
    async fn tell(self, verb: &'static str, (namespace, name): Key) -> bool {
        let operators = self.lock().operators(&self.1.namespace);
        let tell = async |operator: &SocketAddr| {
            let path = format!("/{verb}/{namespace}/{name}");
            Place { host: operator.ip().to_string(), port: port::VISITS, path }.get(None, None, 1024).await
        };
        let answers: FuturesUnordered<_> = operators.iter().map(tell).collect();
        answers.any(|answer| ready(answer.is_ok())).await
    }
}

impl Router for SharedTable {
    async fn backends(&self, server_name: &str) -> Option<Vec<SocketAddr>> {
        if self.1.names_for_hosts.iter().any(|name| name == server_name) {
            return Some(self.lock().operators(&self.1.namespace));
        }
        let began = Instant::now();
        loop {
            let (backends, wait, peer) = {
                let mut table = self.lock();
                let backends = table.backends(server_name)?;
                let peer = backends.is_empty().then(|| table.forward_to(server_name)).flatten();
                (backends, table.wait(server_name), peer)
            };
            if let Some(peer) = peer {
                return Some(lookup_host((peer.host(), peer.port())).await.map(Iterator::collect).unwrap_or_default());
            }
            match wait {
                Wait::Waking(Some(tenant)) => self.wake(tenant),
                Wait::Waking(None) => {}
                Wait::Replica(tenant) if backends.is_empty() => tenant.into_iter().for_each(|it| self.wake(it)),
                Wait::Replica(_) | Wait::None => return Some(backends),
            }
            if began.elapsed() > LONGEST_HOLD {
                let operators = self.lock().operators(&self.1.namespace).into_iter();
                return Some(operators.map(|it| SocketAddr::new(it.ip(), port::RETRY_LATER)).collect());
            }
            sleep(POLL).await;
        }
    }

    fn attend(&self, server_name: &str) -> Option<Arc<()>> {
        self.lock().attend(server_name)
    }
}
