//! The backup job's side of volumes. The workers read and write them.

pub mod arrival;
pub mod erase;
pub mod load;
pub mod moves;
pub mod objects;
pub mod placement;
pub mod save;
mod snapshots;
mod worker;

/// Of one tenant, whoever provides them.
pub const MOST_VOLUMES: usize = 20_000;
