//! The agents that a server has, and the choice among them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use h2::client::SendRequest;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Route;

/// An agent that is being replaced overlaps with its successor.
const MOST_FOR_ONE_NODE: usize = 2;

pub struct Session {
    pub node: String,
    pub requests: SendRequest<Bytes>,
    pub streams: Semaphore,
    pub end: CancellationToken,
}

#[derive(Default)]
pub struct Sessions {
    /// Oldest first, and never empty.
    by_node: BTreeMap<String, Vec<Arc<Session>>>,
    turn: AtomicUsize,
}

impl Sessions {
    pub fn add(&mut self, session: Arc<Session>) {
        let sessions = self.by_node.entry(session.node.clone()).or_default();
        sessions.push(session);
        if sessions.len() > MOST_FOR_ONE_NODE {
            sessions.remove(0).end.cancel();
        }
    }

    pub fn remove(&mut self, session: &Arc<Session>) {
        if let Some(sessions) = self.by_node.get_mut(&session.node) {
            sessions.retain(|other| !Arc::ptr_eq(other, session));
            if sessions.is_empty() {
                self.by_node.remove(&session.node);
            }
        }
    }

    pub fn end(&mut self, node: &str) {
        for session in self.by_node.remove(node).into_iter().flatten() {
            session.end.cancel();
        }
    }

    pub fn nodes(&self) -> usize {
        self.by_node.len()
    }

    /// The newest, since an older one may be on a link that was cut.
    pub fn of(&self, node: &str) -> Option<&Arc<Session>> {
        self.by_node.get(node)?.last()
    }

    pub fn choose(&self, route: &Route) -> Result<Arc<Session>, String> {
        let any = || {
            let turn = self.turn.fetch_add(1, Ordering::Relaxed).checked_rem(self.by_node.len())?;
            self.by_node.values().nth(turn)?.last()
        };
        let chosen = match route {
            Route::Machine { node, .. } | Route::Through(node) => {
                return self.of(node).cloned().ok_or_else(|| format!("no tunnel agent is connected from node {node}"));
            }
            Route::Prefer(node) => self.of(node).or_else(any),
            Route::Any => any(),
        };
        chosen.cloned().ok_or_else(|| "no tunnel agent is connected; does the cluster have a running node?".to_owned())
    }
}
