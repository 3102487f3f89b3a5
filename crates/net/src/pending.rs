//! Where connections wait until they have said who they are.
//!
//! When it is full, the oldest is closed. Honest clients leave within a few round trips, so silent ones can use up
//! neither memory nor the room that others need.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

use crate::socket::within;

pub(crate) const DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct PendingConnections {
    capacity: usize,
    deadline: Duration,
    waiting: Mutex<Pending>,
}

#[derive(Default)]
struct Pending {
    arrivals: u64,
    by_arrival: BTreeMap<u64, oneshot::Sender<()>>,
}

struct Place<'a>(&'a PendingConnections, u64);

impl PendingConnections {
    pub fn new(capacity: usize) -> Self {
        Self::with_deadline(capacity, DEADLINE)
    }

    pub fn with_deadline(capacity: usize, deadline: Duration) -> Self {
        Self { capacity, deadline, waiting: Mutex::default() }
    }

    /// Runs `greeting` until it ends, the deadline passes or its seat is needed.
    pub async fn hold<T>(&self, greeting: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let (keep, turned_out) = oneshot::channel();
        let _place = {
            let mut waiting = self.waiting();
            waiting.arrivals += 1;
            let arrival = waiting.arrivals;
            waiting.by_arrival.insert(arrival, keep);
            if waiting.by_arrival.len() > self.capacity {
                waiting.by_arrival.pop_first();
            }
            Place(self, arrival)
        };
        tokio::select! {
            biased;
            result = within(self.deadline, "the handshake", greeting) => result,
            _ = turned_out => Err(io::Error::new(io::ErrorKind::QuotaExceeded, "too many handshakes are unfinished")),
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Pending> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.waiting().by_arrival.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::future::{self, ready};
    use std::pin::pin;

    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn the_oldest_makes_room() {
        let pending = PendingConnections::new(2);
        let (mut first, mut second) =
            (pin!(pending.hold::<()>(future::pending())), pin!(pending.hold::<()>(future::pending())));
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        pending.hold(ready(Ok(()))).await.unwrap();
        assert!(first.await.unwrap_err().to_string().contains("too many"));
        assert!(poll!(second).is_pending());
    }
}
