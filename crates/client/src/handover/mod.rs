//! Takes a cluster that serves from one place to another: into Berth, to another management cluster, or out of Berth.
//!
//! ```text
//! copy and follow ─► the source stops ─► the last changes ─► the source hands over, for good ─► the other starts
//!        └────────────────┴────────────────────┴─ a failure ─► the source serves again, and the other is deleted
//! ```
//!
//! The command keeps no state. Run again, it finishes a try that was handed over, and turns any other back first.

mod arrival;
mod departure;
pub mod export;
pub mod import;
mod machine;
mod original;
pub mod relocation;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use berth_api::tenant::{SOURCE_STOPPED_ANNOTATION, TransferStage};
use berth_backup::lines;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use self::arrival::Arrival;
use crate::file_stream::Line;
use crate::harmless;

const AFTER_A_BROKEN_LINE: Duration = Duration::from_millis(200);

/// The cluster that the data comes from.
trait Source {
    /// Leads to its store, or to whichever worker is asked for.
    async fn line(&self) -> Result<Line>;
    /// Returns once it takes no more writes.
    async fn stop(&self) -> Result<()>;
}

/// Returns once the tenant that arrives has all the data, and the source has stopped.
async fn copy(source: &impl Source, arrival: &Arrival<'_>) -> Result<()> {
    let steps = async {
        arrival.wait_for(TransferStage::Pausing).await?;
        source.stop().await?;
        arrival.tell(SOURCE_STOPPED_ANNOTATION).await?;
        arrival.wait_for(TransferStage::Sealed).await
    };
    tokio::select! {
        biased;
        outcome = Box::pin(steps) => outcome,
        Err(error) = Box::pin(keep_a_line_spare(source, arrival)) => Err(error),
    }
}

async fn keep_a_line_spare(source: &impl Source, arrival: &Arrival<'_>) -> Result<Infallible> {
    let until_used = async || loop {
        let (mut near, mut far) = tokio::try_join!(arrival.line(), source.line())?;
        tokio::select! {
            first = near.stream.read_u8() => if let Ok(first) = first && far.stream.write_u8(first).await.is_ok() {
                return anyhow::Ok((near, far));
            },
            // The source never speaks first, so this is its end.
            _ = far.stream.read_u8() => {}
        }
        sleep(AFTER_A_BROKEN_LINE).await;
    };
    let (mut in_use, mut spare) = (FuturesUnordered::new(), Box::pin(until_used()));
    loop {
        tokio::select! {
            used = &mut spare => {
                let (mut near, mut far) = used?;
                in_use.push(async move { lines::join(&mut near.stream, &mut far.stream).await });
                spare = Box::pin(until_used());
            }
            Some(()) = in_use.next() => {}
        }
    }
}

/// Fails with all of them, if there are any.
fn refuse(what: &str, obstacles: &[String]) -> Result<()> {
    if obstacles.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> = obstacles.iter().map(|obstacle| format!("\n  - {}", harmless(obstacle))).collect();
    bail!("{what}, and nothing was changed:{}", lines.concat())
}
