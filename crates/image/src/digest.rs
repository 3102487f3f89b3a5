//! SHA-256, by which a registry names everything.

use std::io::{self, Write};

use aws_lc_rs::digest::{Context, SHA256, digest};

/// The SHA-256 of `bytes`, in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// What a manifest says of a blob.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Blob {
    pub hash: String,
    pub size: usize,
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { hash: sha256(bytes), size: bytes.len() }
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", self.hash)
    }

    pub fn descriptor(&self, media_type: &str) -> serde_json::Value {
        serde_json::json!({"digest": self.digest(), "mediaType": media_type, "size": self.size})
    }
}

/// Measures what is written to it, and keeps none of it.
pub(crate) struct Measure {
    context: Context,
    size: usize,
}

impl Measure {
    pub fn new() -> Self {
        Self { context: Context::new(&SHA256), size: 0 }
    }

    pub fn finish(self) -> Blob {
        Blob { hash: hex::encode(self.context.finish()), size: self.size }
    }
}

impl Write for Measure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.context.update(bytes);
        self.size += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
