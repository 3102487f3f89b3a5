//! Builds and pushes OCI images without a container engine.
//!
//! ```text
//! Files ──seal──► Layer ──► Image ──Registry::push──► a registry
//!                   ▲
//!  Executable ──────┘   Berth's binary, with the loader and libraries that it was linked against
//! ```
//!
//! Nothing in an image depends on the time, the owner of a file or the order in which files were added, so the same
//! content always has the same digest.

mod archive;
mod credentials;
mod digest;
mod executable;
mod image;
mod layer;
mod program;
mod registry;

use std::path::{Path, PathBuf};

pub use credentials::Credentials;
pub use digest::sha256;
pub use executable::Executable;
pub use image::Image;
pub use layer::{Files, Layer};
pub use program::{Architecture, Program};
pub use registry::{PushOptions, Registry};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: std::io::Error },
    #[error("cannot write in {}", path.display())]
    Write { path: PathBuf, source: std::io::Error },
    #[error("cannot pack {} into an image", path.display())]
    Pack { path: PathBuf, source: std::io::Error },
    #[error("{} is no path for a file in an image: it must be absolute and free of `..`", .0.display())]
    Destination(PathBuf),
    #[error("{} is not a 64-bit Linux program for x86_64 or aarch64, so no image can be made of it", .0.display())]
    NotLinux(PathBuf),
    #[error("cannot find the shared libraries of {}: {reason}", path.display())]
    Libraries { path: PathBuf, reason: String },
    #[error("cannot get the login for {host} from Docker's configuration: {reason}")]
    Credentials { host: String, reason: String },
    #[error("{0:?} is no registry: expected HOST[:PORT][/PATH], such as registry.example.com/berth")]
    RegistryName(String),
    #[error("{reference:?} is no image name: {reason}")]
    Reference { reference: String, reason: String },
    #[error("cannot push {reference}")]
    Push { reference: String, source: Box<dyn std::error::Error + Send + Sync> },
}

impl Error {
    fn reading(path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Read { path: path.to_owned(), source }
    }
}
