//! What every controller needs, whatever its kind.

pub mod controller;
pub mod leader;
pub mod metrics;
pub mod rollouts;
pub mod triggers;
