//! What hosts last said and what they are to do. It is only in memory, so a heartbeat writes nothing.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use berth_api::host::protocol::{AgentBuild, LONGEST_HOLD, Orders, Report, Task};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

/// After this long without a report, a host is not connected.
pub const SILENCE: Duration = LONGEST_HOLD.saturating_mul(2);

#[derive(Default)]
pub struct Hub {
    hosts: Mutex<HashMap<String, Entry>>,
    /// What agents should run, and since when the door is open.
    opened: OnceLock<(AgentBuild, Instant)>,
}

struct Entry {
    key: String,
    last: Option<Sighting>,
    orders: watch::Sender<Orders>,
}

#[derive(Clone)]
pub struct Sighting {
    pub report: Report,
    pub skew: SignedDuration,
    pub at: Instant,
}

impl Hub {
    pub fn open(&self, agent: AgentBuild) {
        self.opened.get_or_init(|| (agent, Instant::now()));
    }

    /// Whether agents may not have had the time to find this replica.
    pub fn is_new(&self) -> bool {
        self.opened.get().is_none_or(|(_, since)| since.elapsed() < SILENCE)
    }

    /// Lets the holder of `key` speak as this host, and returns what it said lately.
    pub fn admit(&self, name: &str, key: &str) -> Option<Sighting> {
        let mut hosts = self.lock();
        if hosts.get(name).is_none_or(|entry| entry.key != key) {
            hosts.insert(name.to_owned(), Entry { key: key.to_owned(), last: None, orders: watch::Sender::default() });
        }
        hosts.get(name)?.last.clone().filter(|last| last.at.elapsed() < SILENCE)
    }

    pub fn order(&self, name: &str, task: Option<Task>) {
        let new = Orders { agent: self.opened.get().map(|(agent, _)| agent.clone()), task };
        if let Some(entry) = self.lock().get(name) {
            entry.orders.send_if_modified(|orders| std::mem::replace(orders, new.clone()) != new);
        }
    }

    pub fn forget(&self, name: &str) {
        self.lock().remove(name);
    }

    /// Returns the host's orders and whether the report has news, or `None` if it is not admitted.
    pub fn hear(&self, name: &str, key: &str, report: Report) -> Option<(watch::Receiver<Orders>, bool)> {
        let mut hosts = self.lock();
        let entry = hosts.get_mut(name).filter(|entry| entry.key == key)?;
        let is_news = entry.last.as_ref().is_none_or(|Sighting { report: last, at, .. }| {
            at.elapsed() >= SILENCE || (&last.inventory, &last.standing) != (&report.inventory, &report.standing)
        });
        entry.last = Some(Sighting { skew: report.clock.duration_since(Timestamp::now()), report, at: Instant::now() });
        Some((entry.orders.subscribe(), is_news))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.hosts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
