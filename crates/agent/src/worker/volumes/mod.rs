//! Serves the worker's volumes to backup jobs, as `berth_volume::protocol` describes. It needs no API server.

mod backup;
pub(super) mod claim;
mod freezer;
mod halt;
mod hooks;
mod pause;
mod restore;
pub(super) mod sizes;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Result, bail};
use berth_api::roles::WorkerConfig;
use berth_api::snapshot::VolumeServerConfig;
use berth_volume::protocol::{Answer, Frame, Request};
use berth_volume::server::{Connection, Conversation, serve};

use self::backup::Backup;

/// Returns only if it cannot listen.
pub async fn serve_own(config: &WorkerConfig) -> Result<()> {
    let Some([certificate, key]) = config.volume_identity.clone() else { return std::future::pending().await };
    tokio::task::spawn_blocking(|| claim::tidy().inspect_err(|error| tracing::warn!("{error:#}"))).await?.ok();
    serve(VolumeServerConfig { ca: config.ca.clone(), certificate, key }, Backup::default).await
}

/// For a pod that has a snapshot of a worker's claim in its place. Returns at SIGTERM.
pub async fn serve_snapshot(files: VolumeServerConfig) -> Result<()> {
    tokio::select! {
        result = serve(files, Backup::default) => result,
        () = berth_net::terminated() => Ok(()),
    }
}

impl Conversation for Backup {
    fn answer(&mut self, frame: Frame<Request>, connection: &mut Connection) -> Result<Answer> {
        answer(frame, self, connection)
    }
}

fn answer(frame: Frame<Request>, backup: &mut Backup, connection: &mut Connection) -> Result<Answer> {
    match frame {
        Frame::Message(Request::Describe | Request::Inspect) => return claim::describe().map(Answer::Claim),
        Frame::Message(Request::Thaw) => return backup.thaw(connection),
        Frame::Message(Request::Measure(directories)) => {
            let bytes = claim::measure(&directories)?;
            let pod_uids = pause::pods_using(&directories.into_keys().collect::<Vec<_>>())?;
            return Ok(Answer::Sizes { bytes, pod_uids });
        }
        Frame::Message(Request::Retire(directory)) => claim::retire(&directory)?,
        Frame::Message(Request::Release(directories)) => return backup.release(&directories, connection),
        Frame::Message(Request::Copy(directories)) => backup.copy(&directories, connection)?,
        Frame::Message(Request::Prepare { volumes, hooks }) => backup.prepare(volumes, hooks)?,
        Frame::Message(Request::Halt) => backup.halt()?,
        Frame::Message(Request::Sync) => claim::sync()?,
        Frame::Message(Request::Freeze(milliseconds)) => backup.freeze(Duration::from_millis(milliseconds))?,
        Frame::Message(Request::Fill(directories)) => restore::fill(&directories, connection)?,
        Frame::Message(Request::Erase(directories)) => directories.iter().try_for_each(|it| claim::erase(it))?,
        Frame::Message(Request::Discard(suffix)) => claim::discard(&suffix)?,
        Frame::Message(Request::Shapes(_)) => bail!("its volumes share one claim"),
        Frame::Message(Request::ReadBack | Request::Commit) | Frame::Record(_) => bail!("nothing is being filled"),
    }
    Ok(Answer::Done)
}
