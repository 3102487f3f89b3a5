//! Berth's access to Kubernetes, with none of its decisions.
//!
//! ```text
//! watches ─► Cache ─┬─► Reader ─► what a planner is told
//!              ▲    │
//!   own writes │    └─► a listener, which is told of each change
//!              │
//!           Cluster ◄── Reader, where it must be fresh
//! ```

mod apply;
pub mod cache;
mod cluster;
pub mod election;
mod pods;
mod reader;
mod sets;
pub mod transport;
pub mod watch;

pub use berth_plan::{Error, Result};

pub use self::cluster::{Cluster, Query};
pub use self::reader::Reader;
