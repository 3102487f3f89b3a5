//! Layers, and how to run them.

use oci_client::manifest::{IMAGE_CONFIG_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE};
use serde_json::{Value, json};

use crate::digest::Blob;
use crate::{Architecture, Layer};

const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A Linux image for one architecture.
#[derive(Clone, Debug)]
pub struct Image {
    pub architecture: Architecture,
    /// The lowest first.
    pub layers: Vec<Layer>,
    pub entrypoint: Vec<String>,
    /// The default arguments.
    pub command: Vec<String>,
    /// `UID:GID`. Root when unset.
    pub user: Option<String>,
}

impl Image {
    pub fn new(architecture: Architecture, layers: impl Into<Vec<Layer>>) -> Self {
        Self { architecture, layers: layers.into(), entrypoint: Vec::new(), command: Vec::new(), user: None }
    }

    pub fn with_entrypoint(self, entrypoint: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { entrypoint: entrypoint.into_iter().map(Into::into).collect(), ..self }
    }

    /// `layers` are the descriptors of its layers, in the form in which they are stored.
    pub(crate) fn manifest(&self, layers: &[Value]) -> Vec<u8> {
        let config = Blob::of(&self.configuration()).descriptor(IMAGE_CONFIG_MEDIA_TYPE);
        let manifest =
            json!({"config": config, "layers": layers, "mediaType": OCI_IMAGE_MEDIA_TYPE, "schemaVersion": 2});
        manifest.to_string().into_bytes()
    }

    /// The configuration blob. It names every layer, so its digest stands for the whole image.
    pub(crate) fn configuration(&self) -> Vec<u8> {
        let layers: Vec<_> = self.layers.iter().map(|layer| layer.tar.digest()).collect();
        // Keys are in order, so the bytes are the same whether or not serde_json sorts them.
        let configuration = json!({
            "architecture": self.architecture.as_str(),
            "config": {
                "Cmd": self.command,
                "Entrypoint": self.entrypoint,
                "Env": [PATH],
                "User": self.user.as_deref().unwrap_or_default(),
                "WorkingDir": "/",
            },
            "os": "linux",
            "rootfs": {"diff_ids": layers, "type": "layers"},
        });
        configuration.to_string().into_bytes()
    }
}
