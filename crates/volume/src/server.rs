//! Admits backup jobs, and gives each a thread.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::roles::port;
use berth_api::snapshot::VolumeServerConfig;
use berth_api::volume::KUBELET_CLIENT_USER;
use berth_net::{socket, tls};
use berth_pki::Certificate;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::protocol::{self, Answer, Frame, Request};

const MOST_CONNECTIONS: usize = 32;
const TIME_TO_GREET: Duration = Duration::from_secs(5);
/// A job may be busy with other workers for as long as it lives. TCP's probes tell of one that is gone.
const PATIENCE: Duration = Duration::from_hours(24);

pub type Connection = protocol::Connection<tls::BlockingServer>;

/// What one job has begun. Dropping it lets the pods run again.
pub trait Conversation {
    fn answer(&mut self, frame: Frame<Request>, connection: &mut Connection) -> Result<Answer>;
}

/// Returns only if it cannot listen.
pub async fn serve<C: Conversation>(
    files: VolumeServerConfig,
    begin: impl Fn() -> C + Clone + Send + 'static,
) -> Result<()> {
    let listener = socket::listen(socket::any_address(port::VOLUMES))?;
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await?;
        let ((stream, caller), files, begin) = (socket::accept(&listener).await, files.clone(), begin.clone());
        tokio::task::spawn_blocking(move || {
            if let Err(error) = admit(stream, &files).and_then(|connection| converse(begin(), connection)) {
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
fn converse(mut conversation: impl Conversation, mut connection: Connection) -> Result<()> {
    while let Ok(frame) = connection.receive() {
        match conversation.answer(frame, &mut connection) {
            Ok(answer) => connection.send(&answer)?,
            Err(error) => {
                // First, so that the job ends only once the pods run again.
                drop(conversation);
                return connection.send(&Answer::Failed(format!("{error:#}"))).and(Err(error));
            }
        }
    }
    Ok(())
}
