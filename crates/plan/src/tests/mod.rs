//! Whole plans, from a spec to its objects.

mod fixture;
mod load_balancers;
mod pools;
pub mod snapshots;
mod storage;
mod tenants;
