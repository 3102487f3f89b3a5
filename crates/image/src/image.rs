//! Layers, and how to run them.

use serde_json::json;

use crate::Layer;

const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A Linux image for one architecture.
#[derive(Clone, Debug)]
pub struct Image {
    /// As Go names it: `amd64` or `arm64`.
    pub architecture: &'static str,
    /// The lowest first.
    pub layers: Vec<Layer>,
    pub entrypoint: Vec<String>,
    /// The default arguments.
    pub command: Vec<String>,
    /// `UID:GID`. Root when unset.
    pub user: Option<String>,
}

impl Image {
    pub fn new(architecture: &'static str, layers: impl Into<Vec<Layer>>) -> Self {
        Self { architecture, layers: layers.into(), entrypoint: Vec::new(), command: Vec::new(), user: None }
    }

    pub fn with_entrypoint(self, entrypoint: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { entrypoint: entrypoint.into_iter().map(Into::into).collect(), ..self }
    }

    /// The configuration blob. It names every layer, so its digest stands for the whole image.
    pub(crate) fn configuration(&self) -> Vec<u8> {
        let layers: Vec<_> = self.layers.iter().map(|layer| layer.tar.digest()).collect();
        // Keys are in order, so the bytes are the same whether or not serde_json sorts them.
        let configuration = json!({
            "architecture": self.architecture,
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
