//! What every controller needs, whatever its kind.

pub mod controller;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub mod heap;
pub mod leader;
pub mod metrics;
pub mod rollouts;
pub mod triggers;
