//! A tenant's volume as a stream of records.
//!
//! ```text
//! directory ─► Scanner ─► pass 1: everything ─► pass 2, 3…: what has changed ─► Filler ─► directory
//! ```
//!
//! Workloads run during all passes but the last. A [`Filler`] that is given them in order ends with what the last one
//! saw. The tenant controls every name and link, so both sides go from one open directory to the next, a name at a
//! time, and follow no link.

#[cfg(target_os = "linux")]
mod confined;
#[cfg(target_os = "linux")]
mod fill;
pub mod hooks;
pub mod protocol;
#[cfg(target_os = "linux")]
pub mod quota;
pub mod record;
#[cfg(target_os = "linux")]
mod scan;
pub mod server;
pub mod syntax;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

#[cfg(target_os = "linux")]
pub use self::fill::Filler;
#[cfg(target_os = "linux")]
pub use self::scan::{Pass, Scanner};
