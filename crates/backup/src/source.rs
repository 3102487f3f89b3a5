//! A Restore's pod, and how it is asked. It speaks TLS, and only to the holders of its own certificate.
//!
//! A caller sends one byte, and gets the summary or the decrypted file in the parts of [`file_stream`].

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::backup_job::{SOURCE_NAME, SourcePod, Summary};
use berth_api::roles::port;
use berth_net::socket;
use berth_net::tls::{self, Identity, TlsAcceptor};
use berth_volume::record::write_field;
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::backup_job::{from_thread, parts};
use crate::keys::Keys;
use crate::{file_stream, summary};

const SUMMARY: u8 = b's';
const FILE: u8 = b'f';
const TIME_TO_ASK: Duration = Duration::from_secs(10);
const LONGEST_SUMMARY: usize = 16 << 20;

/// A backup on the pod's disk, as encrypted as it came.
#[derive(Clone)]
pub struct Stored {
    path: PathBuf,
    keys: Keys,
}

impl Stored {
    pub async fn write(directory: &Path, keys: Keys, file: impl Stream<Item = Result<Bytes>>) -> Result<Self> {
        let path = directory.join("backup");
        let mut sink = File::create(&path)?;
        file.try_for_each(|part| std::future::ready(sink.write_all(&part).map_err(Into::into))).await?;
        Ok(Self { path, keys })
    }

    /// Checks it, and then serves until the pod is deleted. `files` has the certificates.
    pub async fn serve(self, url: Option<String>, files: &Path) -> Result<std::convert::Infallible> {
        let summary = Summary { url, ..summary::read(self.keys.open(BufReader::new(File::open(&self.path)?))?)? };
        let summary = Bytes::from(serde_json::to_vec(&summary)?);
        let [ca, certificate, key] =
            ["ca.crt", "tls.crt", "tls.key"].map(|name| std::fs::read_to_string(files.join(name)));
        let (tls, listener) =
            (tls::mutual_acceptor(&ca?, &certificate?, &key?)?, socket::listen(socket::any_address(port::BACKUP_JOB))?);
        let shared = Arc::new((self, tls));
        loop {
            let ((stream, _), shared, summary) = (socket::accept(&listener).await, shared.clone(), summary.clone());
            tokio::spawn(async move {
                shared.0.answer(&shared.1, stream, summary).await.inspect_err(|error| tracing::warn!("{error:#}"))
            });
        }
    }

    async fn answer(&self, tls: &TlsAcceptor, stream: TcpStream, summary: Bytes) -> Result<()> {
        let mut stream = timeout(TIME_TO_ASK, tls.accept(stream)).await??;
        ensure!(stream.get_ref().1.peer_certificates().is_some(), "a caller has no certificate");
        if timeout(TIME_TO_ASK, stream.read_u8()).await?? == SUMMARY {
            return file_stream::send(&mut stream, stream::iter([Ok(summary)])).await;
        }
        let Self { path, keys } = self.clone();
        file_stream::send(&mut stream, upload(summary, move || File::open(path), keys)).await
    }
}

/// What a backup job loads: the [`Summary`] as JSON, and then the file that `open` gives, without its encryption.
pub fn upload(
    summary: Bytes,
    open: impl FnOnce() -> std::io::Result<File> + Send + 'static,
    keys: Keys,
) -> impl Stream<Item = Result<Bytes>> {
    from_thread(move |send| {
        let mut sink = parts(send);
        write_field(&mut sink, &summary)?;
        std::io::copy(&mut keys.open(BufReader::new(open()?))?, &mut sink)?;
        Ok(sink.flush()?)
    })
}

/// Fails until the pod at `ip` has checked its file.
pub async fn summary(ip: &str, identity: &Identity) -> Result<Summary> {
    let add = async |mut all: Vec<u8>, part: Bytes| {
        all.extend(part);
        ensure!(all.len() <= LONGEST_SUMMARY, "the backup's spec and keys have over {} MiB", LONGEST_SUMMARY >> 20);
        Ok(all)
    };
    let whole =
        timeout(TIME_TO_ASK, async { ask(ip, identity, SUMMARY).await?.try_fold(Vec::new(), add).await }).await??;
    serde_json::from_slice(&whole).ok().context("the summary cannot be read")
}

pub async fn file(pod: &SourcePod) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let [ca, certificate, key] = ["ca.crt", "tls.crt", "tls.key"].map(|name| pod.files.join(name));
    ask(&pod.ip, &Identity::load(&ca, &certificate, &key)?, FILE).await.context("cannot reach the Restore's pod")
}

async fn ask(ip: &str, identity: &Identity, what: u8) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let stream = socket::connect(ip, port::BACKUP_JOB, TIME_TO_ASK).await?;
    let mut stream = timeout(TIME_TO_ASK, identity.connect(SOURCE_NAME, stream)).await??;
    stream.write_u8(what).await?;
    stream.flush().await?;
    Ok(file_stream::receive(stream))
}
