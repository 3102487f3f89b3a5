//! Berth's Kubernetes kinds, their rules and their conditions. Nothing here does I/O.
//!
//! The doc comments on the kinds' fields are what `kubectl explain` and the API reference show.

#[macro_use]
mod schema;

pub mod access;
pub mod account;
pub mod address;
pub mod backup;
pub mod backup_file;
pub mod backup_job;
pub mod bucket_login;
pub mod cluster_api;
pub mod condition;
pub mod connection;
pub mod data_store;
pub mod gateway;
pub mod host;
pub mod join_token;
pub mod minors;
pub mod names;
pub mod operation;
pub mod pod;
pub mod policy;
pub mod pool;
mod reason;
pub mod restore;
pub mod roles;
pub mod settings;
pub mod shared;
pub mod snapshot;
pub mod span;
pub mod tenant;
pub mod tenant_claim;
pub mod tenant_pool;
pub mod time;
pub mod version;
pub mod volume;
pub mod workers;

pub use access::AccessRequest;
pub use backup::Backup;
pub use data_store::DataStore;
pub use host::Host;
pub use join_token::JoinToken;
pub use operation::Operation;
pub use policy::TenantPolicy;
pub use pool::WorkerPool;
pub use reason::Reason;
pub use restore::Restore;
pub use schema::{UPSTREAM_FIELDS, crds, without_empty_fields};
pub use tenant::TenantCluster;
pub use tenant_claim::TenantClaim;
pub use tenant_pool::TenantPool;

pub const GROUP: &str = "berth.dev";
