//! Pushes images, sending only the blobs that the registry lacks.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::manifest::{
    IMAGE_LAYER_GZIP_MEDIA_TYPE, IMAGE_LAYER_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use serde_json::{Value, json};

use crate::digest::Blob;
use crate::{Credentials, Error, Image, Layer};

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug, Default)]
pub struct PushOptions {
    pub credentials: Option<Credentials>,
    /// Use no TLS. A registry on loopback is always reached without.
    pub plain_http: bool,
    /// Send layers as they are, which is quicker when the registry is on the same computer.
    pub uncompressed: bool,
}

/// A place to push to: `HOST[:PORT][/PATH]`.
pub struct Registry {
    prefix: String,
    client: Client,
    auth: RegistryAuth,
    uncompressed: bool,
    /// Where each blob was last seen, so that another repository can link to it.
    seen: HashMap<String, Reference>,
    /// What each layer became, by its own hash, so that none is compressed twice.
    compressed: HashMap<String, Blob>,
}

impl Registry {
    pub fn new(prefix: &str, options: PushOptions) -> Result<Self, Error> {
        let prefix = prefix.trim_end_matches('/');
        let host = prefix.split_once('/').map_or(prefix, |(host, _)| host);
        // A first part that does not look like a host would be taken for a user of Docker's own registry.
        if !format!("{prefix}/image").parse::<Reference>().is_ok_and(|it| it.registry() == host) {
            return Err(Error::RegistryName(prefix.to_owned()));
        }
        let loopback = is_loopback(host);
        let config = ClientConfig {
            protocol: if options.plain_http || loopback { ClientProtocol::Http } else { ClientProtocol::Https },
            use_monolithic_push: true,
            connect_timeout: Some(Duration::from_secs(30)),
            // The answer to an upload comes only when the whole layer has been sent.
            read_timeout: Some(Duration::from_mins(30)),
            // Naming a proxy and exempting loopback is the only way to make this client ignore HTTP_PROXY.
            http_proxy: loopback.then(|| format!("http://{host}")),
            no_proxy: loopback.then(|| "localhost,127.0.0.0/8,::1".to_owned()),
            ..ClientConfig::default()
        };
        let client = Client::try_from(config)
            .map_err(|error| Error::Push { reference: prefix.to_owned(), source: error.into() })?;
        let auth =
            options.credentials.map_or(RegistryAuth::Anonymous, |it| RegistryAuth::Basic(it.username, it.password));
        Ok(Self {
            prefix: prefix.to_owned(),
            client,
            auth,
            uncompressed: options.uncompressed,
            seen: HashMap::new(),
            compressed: HashMap::new(),
        })
    }

    /// Pushes `image` as `name`, which is `REPOSITORY:TAG`, and returns its whole reference.
    ///
    /// Layers are packed in memory on the calling thread, one at a time.
    pub async fn push(&mut self, name: &str, image: &Image) -> Result<String, Error> {
        let reference = self.reference(name)?;
        let sent = async {
            let manifest = self.send_blobs(&reference, image).await?;
            self.send_manifest(&reference, manifest, OCI_IMAGE_MEDIA_TYPE).await
        };
        sent.await.map(|()| reference.whole()).map_err(|source| Error::Push { reference: reference.whole(), source })
    }

    /// The same for an index of images of different architectures.
    pub async fn push_index(&mut self, name: &str, images: &[Image]) -> Result<String, Error> {
        let reference = self.reference(name)?;
        let sent = async {
            let mut entries = Vec::new();
            for image in images {
                let manifest = self.send_blobs(&reference, image).await?;
                let blob = Blob::of(&manifest);
                self.send_manifest(&reference.clone_with_digest(blob.digest()), manifest, OCI_IMAGE_MEDIA_TYPE).await?;
                let mut entry = blob.descriptor(OCI_IMAGE_MEDIA_TYPE);
                entry["platform"] = json!({"architecture": image.architecture.as_str(), "os": "linux"});
                entries.push(entry);
            }
            let index = json!({"manifests": entries, "mediaType": OCI_IMAGE_INDEX_MEDIA_TYPE, "schemaVersion": 2});
            self.send_manifest(&reference, index.to_string().into_bytes(), OCI_IMAGE_INDEX_MEDIA_TYPE).await
        };
        sent.await.map(|()| reference.whole()).map_err(|source| Error::Push { reference: reference.whole(), source })
    }

    fn reference(&self, name: &str) -> Result<Reference, Error> {
        let reference = format!("{}/{name}", self.prefix).parse::<Reference>();
        reference.map_err(|error| Error::Reference { reference: name.to_owned(), reason: error.to_string() })
    }

    /// Returns the manifest that names them.
    async fn send_blobs(&mut self, reference: &Reference, image: &Image) -> Result<Vec<u8>, Failure> {
        self.client.auth(reference, &self.auth, RegistryOperation::Push).await?;
        let mut layers = Vec::new();
        for layer in &image.layers {
            layers.push(self.send_layer(reference, layer).await?);
        }
        self.send_bytes(reference, image.configuration()).await?;
        Ok(image.manifest(&layers))
    }

    async fn send_manifest(&self, reference: &Reference, manifest: Vec<u8>, media_type: &str) -> Result<(), Failure> {
        Ok(self.client.push_manifest_raw(reference, manifest, media_type.parse()?).await.map(drop)?)
    }

    async fn send_layer(&mut self, reference: &Reference, layer: &Layer) -> Result<Value, Failure> {
        if self.uncompressed {
            let pack = || {
                let mut bytes = Vec::with_capacity(layer.tar.size);
                layer.files.pack(&mut bytes).map(|()| bytes)
            };
            self.send_blob(reference, &layer.tar, pack).await?;
            return Ok(layer.tar.descriptor(IMAGE_LAYER_MEDIA_TYPE));
        }
        let compress = || {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
            layer.files.pack(&mut gzip)?;
            gzip.finish().map_err(|source| Error::Pack { path: "/".into(), source })
        };
        let blob = match self.compressed.get(&layer.tar.hash).cloned() {
            Some(blob) => self.send_blob(reference, &blob, compress).await.map(|()| blob)?,
            None => self.send_bytes(reference, compress()?).await?,
        };
        self.compressed.insert(layer.tar.hash.clone(), blob.clone());
        Ok(blob.descriptor(IMAGE_LAYER_GZIP_MEDIA_TYPE))
    }

    async fn send_bytes(&mut self, reference: &Reference, bytes: Vec<u8>) -> Result<Blob, Failure> {
        let blob = Blob::of(&bytes);
        self.send_blob(reference, &blob, || Ok(bytes)).await?;
        Ok(blob)
    }

    async fn send_blob(
        &mut self,
        reference: &Reference,
        blob: &Blob,
        content: impl FnOnce() -> Result<Vec<u8>, Error>,
    ) -> Result<(), Failure> {
        let digest = blob.digest();
        let present = self.client.blob_exists(reference, &digest).await?
            || match self.seen.get(&digest) {
                // Linking is optional for a registry, so a refusal only means that the blob must be sent.
                Some(source) => self.client.mount_blob(reference, source, &digest).await.is_ok(),
                None => false,
            };
        if !present {
            self.client.push_blob(reference, content()?, &digest).await?;
        }
        self.seen.insert(digest, reference.clone());
        Ok(())
    }
}

fn is_loopback(authority: &str) -> bool {
    let host = authority.rsplit_once(':').map_or(authority, |(host, _)| host);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_tls() {
        assert!(["localhost", "localhost:5000", "127.0.0.1:5000"].into_iter().all(is_loopback));
        assert!(!["localhost.example.com", "127.0.0.1.example.com:80", "10.0.0.1"].into_iter().any(is_loopback));
    }

    #[test]
    fn a_registry_starts_with_a_host() {
        for name in ["", "team", "team/berth", "https://registry.test", "registry.test/UPPER"] {
            assert!(matches!(Registry::new(name, PushOptions::default()), Err(Error::RegistryName(_))), "{name}");
        }
        assert!(Registry::new("registry.test:5000/team/", PushOptions::default()).is_ok());
    }
}
