//! The endpoint that hosts' agents report to.

mod archive;
pub mod heartbeats;
pub mod server;
