//! Logging for work that is retried without end.

/// Keeps a lasting failure from filling the log.
#[derive(Default)]
pub struct RepeatedErrors {
    last: String,
}

impl RepeatedErrors {
    pub fn note(&mut self, goal: &str, error: &anyhow::Error) {
        let cause = format!("{error:#}");
        if cause != self.last {
            tracing::warn!(cause, "cannot {goal}; trying on");
            self.last = cause;
        }
    }
}
