//! What hosts last said and what they are to do. It is only in memory, so a heartbeat writes nothing.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_api::host::protocol::{AgentBuild, Orders, Report, Task};
use berth_plan::host::planner::{LastSeen, SILENCE};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;

/// News cause writes. A host may bring some this often, and catch up on what it did not use for [`BURST`].
const NEWS_INTERVAL: Duration = Duration::from_secs(5);
const BURST: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Heartbeats {
    hosts: Mutex<HashMap<String, Entry>>,
    /// What agents should run.
    agent: OnceLock<AgentBuild>,
    /// When this replica first looked at a Host.
    began: OnceLock<Instant>,
}

struct Entry {
    key: String,
    last: Option<Received>,
    orders: watch::Sender<Orders>,
    paid_until: Instant,
}

struct Received {
    report: Report,
    skew: SignedDuration,
    at: Instant,
}

impl Heartbeats {
    pub fn open(&self, agent: AgentBuild) {
        self.agent.get_or_init(|| agent);
    }

    /// Whether agents may not have had the time to find this replica.
    pub fn is_new(&self) -> bool {
        self.began.get_or_init(Instant::now).elapsed() < SILENCE
    }

    /// Lets the holder of `key` speak as this host, and returns what it said lately.
    pub fn admit(&self, name: &str, key: &str) -> Option<LastSeen> {
        let mut hosts = self.lock();
        if hosts.get(name).is_none_or(|entry| entry.key != key) {
            hosts.insert(
                name.to_owned(),
                Entry { key: key.to_owned(), last: None, orders: watch::Sender::default(), paid_until: Instant::now() },
            );
        }
        let last = hosts.get(name)?.last.as_ref().filter(|last| last.at.elapsed() < SILENCE)?;
        Some(LastSeen { report: last.report.clone(), skew: last.skew, ago: last.at.elapsed() })
    }

    pub fn order(&self, name: &str, task: Option<Task>) {
        let new = Orders { agent: self.agent.get().cloned(), task };
        if let Some(entry) = self.lock().get(name) {
            entry.orders.send_if_modified(|orders| std::mem::replace(orders, new.clone()) != new);
        }
    }

    pub fn forget(&self, name: &str) {
        self.lock().remove(name);
    }

    /// Returns the host's orders and whether the report has news.
    pub fn receive(&self, name: &str, key: &str, report: Report) -> Result<(watch::Receiver<Orders>, bool)> {
        let mut hosts = self.lock();
        let entry = hosts.get_mut(name).filter(|entry| entry.key == key).with_context(|| revoked(name))?;
        let is_news = entry.last.as_ref().is_none_or(|Received { report: last, at, .. }| {
            at.elapsed() >= SILENCE || (&last.inventory, &last.host_state) != (&report.inventory, &report.host_state)
        });
        if is_news {
            ensure!(entry.paid_until < Instant::now() + BURST, "this host's reports change too often");
            entry.paid_until = entry.paid_until.max(Instant::now()) + NEWS_INTERVAL;
        }
        entry.last = Some(Received { skew: report.clock.duration_since(Timestamp::now()), report, at: Instant::now() });
        Ok((entry.orders.subscribe(), is_news))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.hosts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn revoked(name: &str) -> String {
    format!("there is no Host {name} with this machine's key")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_admitted_key_is_received_and_only_so_much_of_its_news() {
        let (heartbeats, mut report) = (Heartbeats::default(), Report::default());
        heartbeats.admit("metal", "own");
        assert!(heartbeats.receive("metal", "other", report.clone()).is_err());
        assert!((0..100).all(|_| heartbeats.receive("metal", "own", report.clone()).is_ok()));
        let received = (1..100).filter(|cpus| {
            report.inventory.cpus = *cpus;
            heartbeats.receive("metal", "own", report.clone()).is_ok()
        });
        assert!((20..30).contains(&received.count()));
    }
}
