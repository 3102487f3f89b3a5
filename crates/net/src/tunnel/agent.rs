//! Keeps one session to every replica.
//!
//! Each session brings its replica's list of all replicas. There is one *seeker* for every id in any of those lists,
//! and one more, which dials the name that leads to any replica while there is no session at all.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::Node;
use super::session::Session;
use crate::dial::Dialer;
use crate::tls::Trust;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub struct Agent {
    pub dialer: Dialer,
    /// Its name is also the server name that leads to any replica.
    pub trust: Trust,
    pub node: Arc<dyn Node>,
    /// The server name that leads to the replica with an id.
    pub replica_name: Box<dyn Fn(&str) -> String + Send + Sync>,
    /// Set to the number of sessions.
    pub sessions: Gauge,
}

/// The replicas with a session, and the list that each has sent.
type Connected = BTreeMap<String, BTreeSet<String>>;
/// A replica's id, or `None` for any replica.
type Goal = Option<String>;

fn missing(connected: &Connected) -> BTreeSet<Goal> {
    if connected.is_empty() {
        return [None].into();
    }
    connected.values().flatten().filter(|id| !connected.contains_key(*id)).cloned().map(Some).collect()
}

impl Agent {
    pub async fn run(self) -> Infallible {
        let connected = Arc::new(watch::Sender::new(Connected::new()));
        let mut changes = connected.subscribe();
        let (mut seekers, mut sessions) = (FuturesUnordered::new(), JoinSet::new());
        let mut sought = BTreeSet::new();
        loop {
            for goal in missing(&changes.borrow_and_update()) {
                if sought.insert(goal.clone()) {
                    seekers.push(self.seek(goal, &connected));
                }
            }
            self.sessions.set(connected.borrow().len().try_into().unwrap_or(i64::MAX));
            tokio::select! {
                Some((goal, session)) = seekers.next() => {
                    sought.remove(&goal);
                    if let Some(session) = session {
                        sessions.spawn(keep(session, connected.clone()));
                    }
                }
                Some(_) = sessions.join_next() => {}
                _ = changes.changed() => {}
            }
        }
    }

    /// Dials until it has entered a new session in `connected`, or the goal is no longer missing.
    async fn seek(&self, goal: Goal, connected: &watch::Sender<Connected>) -> (Goal, Option<Session>) {
        let name = goal.as_deref().map_or_else(|| self.trust.name.clone(), &self.replica_name);
        let (mut pause, mut last_cause) = (FIRST_PAUSE, String::new());
        while missing(&connected.borrow()).contains(&goal) {
            let cause = match Session::open(self, &name).await {
                Ok(session) if !connected.borrow().contains_key(&session.replica) => {
                    connected.send_modify(|connected| drop(connected.insert(session.replica.clone(), BTreeSet::new())));
                    return (goal, Some(session));
                }
                Ok(_) => "another replica answered".to_owned(),
                Err(error) => error.to_string(),
            };
            if cause != last_cause {
                tracing::warn!(name, cause, "cannot open a tunnel session; trying on");
                last_cause = cause;
            }
            sleep(jitter(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        (goal, None)
    }
}

async fn keep(session: Session, connected: Arc<watch::Sender<Connected>>) {
    let (replica, began) = (session.replica.clone(), Instant::now());
    tracing::info!(replica, "a tunnel session began");
    let learn = |list: BTreeSet<String>| {
        connected.send_if_modified(|connected| connected.insert(replica.clone(), list.clone()) != Some(list));
    };
    let cause = Box::pin(session.serve(learn)).await.err();
    tracing::info!(replica, cause = cause.map(tracing::field::display), "a tunnel session ended");
    // Spreads the agents of a replica that died, and slows a loop of sessions that end at once.
    sleep(jitter(if began.elapsed() < LONGEST_PAUSE { FIRST_PAUSE * 10 } else { FIRST_PAUSE })).await;
    connected.send_modify(|connected| drop(connected.remove(&replica)));
}

/// Between half of `pause` and all of it.
fn jitter(pause: Duration) -> Duration {
    let mut random = [0];
    let _ = aws_lc_rs::rand::fill(&mut random);
    pause * (256 + u32::from(random[0])) / 512
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_are_spread_over_their_upper_half() {
        let pauses: BTreeSet<_> = (0..1000).map(|_| jitter(LONGEST_PAUSE)).collect();
        assert!(pauses.len() > 100 && pauses.iter().all(|pause| (LONGEST_PAUSE / 2..LONGEST_PAUSE).contains(pause)));
    }
}
