//! An image as one tar archive in the OCI layout, which a container runtime can import.

use std::io::Write;

use oci_client::Reference;
use oci_client::manifest::{IMAGE_LAYER_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE};
use serde_json::json;
use tar::{Builder, Header};

use crate::digest::Blob;
use crate::{Error, Image};

impl Image {
    /// `name` is as a pod would give it. No layer is held in memory.
    pub fn write_archive(&self, name: &str, output: impl Write) -> Result<(), Error> {
        let failure = |source| Error::Pack { path: name.into(), source };
        let layers: Vec<_> = self.layers.iter().map(|layer| layer.tar.descriptor(IMAGE_LAYER_MEDIA_TYPE)).collect();
        let (manifest, configuration) = (self.manifest(&layers), self.configuration());
        let mut entry = Blob::of(&manifest).descriptor(OCI_IMAGE_MEDIA_TYPE);
        entry["annotations"] = json!({"io.containerd.image.name": as_runtimes_file_it(name)?});
        let small = [
            ("oci-layout".to_owned(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into_bytes()),
            ("index.json".to_owned(), json!({"schemaVersion": 2, "manifests": [entry]}).to_string().into_bytes()),
            (place(&Blob::of(&manifest)), manifest),
            (place(&Blob::of(&configuration)), configuration),
        ];
        let mut archive = Builder::new(output);
        for (path, bytes) in small {
            archive.append_data(&mut header(bytes.len()), path, &*bytes).map_err(failure)?;
        }
        for layer in &self.layers {
            // A layer is itself whole blocks of tar, so it needs no padding.
            archive.append_data(&mut header(layer.tar.size), place(&layer.tar), std::io::empty()).map_err(failure)?;
            layer.files.pack(archive.get_mut())?;
        }
        archive.into_inner().and_then(|mut output| output.flush()).map_err(failure)
    }
}

/// With its registry, and with either a digest or a tag.
fn as_runtimes_file_it(name: &str) -> Result<String, Error> {
    let reference = name
        .parse::<Reference>()
        .map_err(|error| Error::Reference { reference: name.into(), reason: error.to_string() })?;
    Ok(reference.digest().map_or(reference.clone(), |digest| reference.clone_with_digest(digest.into())).whole())
}

fn place(blob: &Blob) -> String {
    format!("blobs/sha256/{}", blob.hash)
}

fn header(size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.set_mode(0o644);
    header.set_size(size as u64);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_filed_as_the_kubelet_asks_for_it() {
        let digest = format!("sha256:{}", "0".repeat(64));
        for (name, filed) in [
            ("r.test:5000/berth:1".to_owned(), "r.test:5000/berth:1".to_owned()),
            ("team/berth".to_owned(), "docker.io/team/berth:latest".to_owned()),
            (format!("r.test/berth:1@{digest}"), format!("r.test/berth@{digest}")),
        ] {
            assert_eq!(as_runtimes_file_it(&name).unwrap(), filed);
        }
    }
}
