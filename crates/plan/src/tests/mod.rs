//! Whole plans, from a spec to its objects.

mod fixture;
mod snapshots;
mod tenants;
