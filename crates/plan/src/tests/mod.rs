//! Whole plans, from a spec to its objects.

pub mod fixture;
mod load_balancers;
mod pools;
pub mod snapshots;
mod storage;
mod tenants;
