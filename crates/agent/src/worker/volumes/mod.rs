//! Serves the worker's volumes to backup jobs, as `berth_volume::protocol` describes. It needs no API server.

mod backup;
pub(super) mod claim;
mod freezer;
mod hooks;
mod pause;
mod restore;
pub(super) mod sizes;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_api::roles::{WorkerConfig, port};
use berth_api::snapshot::VolumeServerConfig;
use berth_api::volume::KUBELET_CLIENT_USER;
use berth_net::{socket, tls};
use berth_pki::Certificate;
use berth_volume::protocol::{Answer, Frame, Request};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use self::backup::Backup;

/// Each has a thread.
const MOST_CONNECTIONS: usize = 32;
const TIME_TO_GREET: Duration = Duration::from_secs(5);
/// A job may be busy with other workers for as long as it lives. TCP's probes tell of one that is gone.
const PATIENCE: Duration = Duration::from_hours(24);

type Connection = berth_volume::protocol::Connection<tls::BlockingServer>;

/// Returns only if it cannot listen.
pub async fn serve_own(config: &WorkerConfig) -> Result<()> {
    let Some([certificate, key]) = config.volume_identity.clone() else { return std::future::pending().await };
    tokio::task::spawn_blocking(|| claim::tidy().inspect_err(|error| tracing::warn!("{error:#}"))).await?.ok();
    serve(VolumeServerConfig { ca: config.ca.clone(), certificate, key }).await
}

/// For a pod that has a snapshot of a worker's claim in its place. Returns at SIGTERM.
pub async fn serve_snapshot(files: VolumeServerConfig) -> Result<()> {
    tokio::select! {
        result = serve(files) => result,
        () = berth_net::terminated() => Ok(()),
    }
}

async fn serve(files: VolumeServerConfig) -> Result<()> {
    let listener = socket::listen(socket::any_address(port::VOLUMES))?;
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await?;
        let ((stream, caller), files) = (socket::accept(&listener).await, files.clone());
        tokio::task::spawn_blocking(move || {
            if let Err(error) = admit(stream, &files).and_then(converse) {
                tracing::warn!("serving volumes to {caller}: {error:#}");
            }
            drop(place);
        });
    }
}

/// The files are read each time, since certificates are renewed.
fn admit(stream: TcpStream, files: &VolumeServerConfig) -> Result<Connection> {
    let read = |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let acceptor = tls::mutual_acceptor(&read(&files.ca)?, &read(&files.certificate)?, &read(&files.key)?)?;
    let (stream, certificate) = tls::accept_blocking(&acceptor, socket::blocking(stream, TIME_TO_GREET)?)?;
    let caller = Certificate::parse(&berth_pki::to_pem(&certificate.context("the caller has no certificate")?))?;
    ensure!(caller.common_name == KUBELET_CLIENT_USER, "{:.64} may not ask for volumes", caller.common_name);
    stream.sock.set_read_timeout(Some(PATIENCE))?;
    stream.sock.set_write_timeout(Some(PATIENCE))?;
    Ok(Connection::new(stream))
}

/// Until the job hangs up, or something fails.
fn converse(mut connection: Connection) -> Result<()> {
    let mut backup = Backup::default();
    while let Ok(frame) = connection.receive() {
        match answer(frame, &mut backup, &mut connection) {
            Ok(answer) => connection.send(&answer)?,
            Err(error) => {
                // First, so that the job ends only once the pods run again.
                drop(backup);
                return connection.send(&Answer::Failed(format!("{error:#}"))).and(Err(error));
            }
        }
    }
    Ok(())
}

fn answer(frame: Frame<Request>, backup: &mut Backup, connection: &mut Connection) -> Result<Answer> {
    match frame {
        Frame::Message(Request::Describe) => return claim::describe().map(Answer::Claim),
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
        Frame::Message(Request::Sync) => claim::sync()?,
        Frame::Message(Request::Freeze(milliseconds)) => backup.freeze(Duration::from_millis(milliseconds))?,
        Frame::Message(Request::Fill(directories)) => restore::fill(&directories, connection)?,
        Frame::Message(Request::Erase(directories)) => directories.iter().try_for_each(|it| claim::erase(it))?,
        Frame::Message(Request::Discard(suffix)) => claim::discard(&suffix)?,
        Frame::Message(Request::ReadBack | Request::Commit) | Frame::Record(_) => bail!("nothing is being filled"),
    }
    Ok(Answer::Done)
}
