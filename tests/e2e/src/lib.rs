//! What end-to-end tests are written with. They drive `berth` and `kubectl` as a user would, in the sandbox.
//!
//! ```text
//! Lab ──► Space (a namespace for one test) ──► Tenant ──► Kubectl
//! ```

mod bucket;
mod cluster_api;
mod contents;
pub mod databases;
mod konnectivity;
mod kubectl;
mod lab;
mod machine;
mod process;
mod space;
mod tenant;
pub mod tls;
pub mod tools;
mod visitor;
mod wait;
mod writer;

pub use bucket::Bucket;
pub use cluster_api::Clusterctl;
pub use contents::Contents;
pub use kubectl::Kubectl;
pub use lab::{Lab, berth_executable};
pub use machine::Machine;
pub use process::{Background, Run, refusal};
pub use space::Space;
pub use tenant::Tenant;
pub use wait::{PATIENCE, eventually, eventually_within, step};
pub use writer::{Tally, Writer};

/// Every sandbox node can pull it.
pub const BUSYBOX: &str = "sandbox.local/busybox:latest";
