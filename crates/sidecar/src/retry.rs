//! Pauses between attempts at things that normally fail while a tenant starts.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::{Instant, sleep};

const QUIET: Duration = Duration::from_secs(30);
const SLOW_PAUSE: Duration = Duration::from_secs(1);

/// Quick and quiet at first. Once failures last, it slows down and logs now and then.
pub struct Retry {
    pause: Duration,
    /// When the failures began, and when they were last reported.
    failing: Option<(Instant, Instant)>,
}

impl Retry {
    pub fn new(pause: Duration) -> Self {
        Self { pause, failing: None }
    }

    pub fn succeeded(&mut self) {
        self.failing = None;
    }

    pub async fn after(&mut self, attempt: &str, error: &(impl Display + Sync)) {
        let now = Instant::now();
        let (began, reported) = self.failing.get_or_insert((now, now));
        if now - *reported >= QUIET {
            tracing::warn!(%error, "cannot {attempt}; trying on");
            *reported = now;
        }
        sleep(if now - *began < 2 * QUIET { self.pause } else { SLOW_PAUSE }).await;
    }
}
