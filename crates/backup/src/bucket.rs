//! S3, GCS and Azure, with the credentials of this process's variables.

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, PutPayloadMut, RetryConfig};

/// The least that S3 takes. One part is held at a time, and S3 takes 10,000.
const PART: usize = 5 << 20;
const MOST_LISTED: usize = 100_000;
/// CAs in PEM form, for a store with a certificate of its own.
const CA_VARIABLE: &str = "CA_BUNDLE";

/// A file, or a directory of files.
pub struct Place {
    store: Box<dyn ObjectStore>,
    path: Path,
}

impl Place {
    pub fn open(text: &str) -> Result<Self> {
        let url = url::Url::parse(text).with_context(|| format!("{text} is no URL"))?;
        let (name, options) = (url.host_str().context("the URL names no bucket")?, options()?);
        let retry = RetryConfig { max_retries: 5, ..RetryConfig::default() };
        let store: Box<dyn ObjectStore> = match url.scheme() {
            "s3" => Box::new(
                AmazonS3Builder::from_env()
                    .with_bucket_name(name)
                    .with_client_options(options)
                    .with_retry(retry)
                    .build()?,
            ),
            "gs" => Box::new(
                GoogleCloudStorageBuilder::from_env()
                    .with_bucket_name(name)
                    .with_client_options(options)
                    .with_retry(retry)
                    .build()?,
            ),
            "az" => Box::new(
                MicrosoftAzureBuilder::from_env()
                    .with_container_name(name)
                    .with_client_options(options)
                    .with_retry(retry)
                    .build()?,
            ),
            other => bail!("{other}:// is not known: use s3://, gs://, az:// or the path of a file"),
        };
        Ok(Self { store, path: Path::from_url_path(url.path())? })
    }

    /// Nothing is there unless all of it is.
    pub async fn write(&self, file: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let (mut upload, mut file) = (self.store.put_multipart(&self.path).await?, std::pin::pin!(file));
        let outcome = async {
            let mut part = PutPayloadMut::new();
            while let Some(mut bytes) = file.try_next().await? {
                // Some stores want all parts but the last to be of one size.
                while part.content_length() + bytes.len() > PART {
                    part.push(bytes.split_to(PART - part.content_length()));
                    upload.put_part(std::mem::take(&mut part).freeze()).await?;
                }
                part.push(bytes);
            }
            upload.put_part(part.freeze()).await?;
            anyhow::Ok(upload.complete().await.map(drop)?)
        };
        let outcome = outcome.await;
        if outcome.is_err()
            && let Err(error) = upload.abort().await
        {
            tracing::warn!("parts of the upload are left: {error}");
        }
        outcome
    }

    /// This file, or else the newest below `NAMESPACE/TENANT/`.
    pub async fn read(self, namespace: &str, tenant: &str) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let is_file = self.path.filename().is_some_and(|name| name.contains(".berth"));
        let directory: Path = self.path.parts().chain([namespace.into(), tenant.into()]).collect();
        let mut path = self.path.clone();
        if !is_file {
            path = self
                .list(&directory)
                .await?
                .pop()
                .with_context(|| format!("the bucket has no backup in {directory}/"))?;
        }
        Ok(self.store.get(&path).await?.into_stream().err_into())
    }

    /// Deletes the files that are named as this one but for their time, except the newest.
    pub async fn thin_out(&self, keep: usize) -> Result<()> {
        let mut parts: Vec<_> = self.path.parts().collect();
        parts.pop();
        let mut files = self.list(&Path::from_iter(parts)).await?;
        let series = |file: &Path| Some(file.filename()?.split_once('-')?.1.trim_end_matches(".age").to_owned());
        files.retain(|file| series(file).is_some_and(|it| Some(it) == series(&self.path)));
        for file in &files[..files.len().saturating_sub(keep)] {
            self.store.delete(file).await?;
        }
        Ok(())
    }

    /// From the oldest, since their names begin with a time.
    async fn list(&self, directory: &Path) -> Result<Vec<Path>> {
        let files = self.store.list(Some(directory)).take(MOST_LISTED).map_ok(|file| file.location);
        let mut files: Vec<_> = files.try_collect().await?;
        let is_beside = |file: &Path| file.parts().count() == directory.parts().count() + 1;
        files.retain(|file| is_beside(file) && file.filename().is_some_and(|name| name.contains(".berth")));
        files.sort();
        Ok(files)
    }
}

fn options() -> Result<ClientOptions> {
    let is_plain = std::env::vars().any(|(name, value)| name.contains("_ENDPOINT") && value.starts_with("http://"));
    let own = Certificate::from_pem_bundle(std::env::var(CA_VARIABLE).unwrap_or_default().as_bytes())?;
    // Berth's image has no roots of its own.
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().flat_map(|root| Certificate::from_der(root));
    let options = ClientOptions::new().with_allow_http(is_plain).with_timeout_disabled();
    Ok(public
        .chain(own)
        .fold(options.with_read_timeout(std::time::Duration::from_mins(2)), ClientOptions::with_root_certificate))
}
