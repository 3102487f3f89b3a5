//! Whole plans, from a spec to its objects.

pub mod api;
mod charts;
mod claims;
mod csi_snapshots;
pub mod fixture;
mod flags;
mod ingress;
mod load_balancers;
mod metrics;
mod pool_properties;
mod pools;
mod properties;
mod real_clusters;
mod restarts;
mod restores;
mod shared;
pub mod snapshots;
mod status;
mod storage;
mod tenants;
