//! Whole plans, from a spec to its objects.

mod fixture;
mod load_balancers;
mod pools;
mod snapshots;
mod storage;
mod tenants;
