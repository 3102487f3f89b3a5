//! Talks to the servers that hold tenants' data. It decides nothing, and knows no Kubernetes client.
//!
//! ```text
//! data::Data ──────────► etcd::Client, also for kine
//! accounts::Admin ─┬─► etcd::Client ─► gRPC over h2
//!                  ├─► PostgreSQL
//!                  └─► MySQL
//! ```
//!
//! Every call has a deadline, and every change can be made twice.

pub mod accounts;
mod bolt;
pub mod data;
pub mod etcd;
mod room;
pub mod seed;
mod tls;

use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server did not answer, or not as its kind of server would.
    #[error("{0}")]
    Unreachable(String),
    /// The server's own words.
    #[error("{0}")]
    Refused(String),
    /// The settings or the server are not fit for the job.
    #[error("{0}")]
    Unfit(String),
    #[error("{0}")]
    NoRoom(String),
    #[error("the tenant's data is no longer there")]
    DataGone,
    #[error("its answer is too long")]
    TooLong,
}

impl Error {
    fn unreachable(cause: impl std::error::Error) -> Self {
        let root = std::iter::successors(Some(&cause as &dyn std::error::Error), |it| it.source()).last();
        Self::Unreachable(root.map(ToString::to_string).unwrap_or_default())
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| Error::Unreachable(format!("no answer in {limit:?}")))?
}
