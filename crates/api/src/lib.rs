//! Berth's Kubernetes kinds, their rules and their conditions. Nothing here does I/O.

pub mod address;
pub mod gateway;
pub mod names;
pub mod roles;
