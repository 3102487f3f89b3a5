//! What the sandbox's root processes do.
//!
//! ```text
//! task up ─┬─► daemon ─┬─► docker-registry       cgroup berth-sandbox-NAME/daemon
//!          │           └─► slirp4netns
//!          └─► supervisor                            cgroup berth-sandbox-NAME/machine-M/supervisor
//!                └─► init, which becomes systemd                           machine-M/system
//! ```
//!
//! The daemon and the supervisors outlive the task that starts them, and do not depend on each other.

mod builds;
mod cgroup;
mod cluster;
mod daemon;
mod host;
mod ingress;
mod lifecycle;
mod lock;
mod machine;
mod network;
mod node_images;
mod nodes;
mod parts;
mod process;
mod progress;

use anyhow::Result;
pub use machine::exec::exec;
use nix::sys::stat::{Mode, umask};
pub use node_images::NodeImages;
pub use parts::conda;
pub use parts::debian::extract as extract_debian;
pub use parts::kubernetes::PROGRAMS as KUBERNETES_PROGRAMS;

use crate::Task;
use crate::paths::Paths;

pub fn perform(paths: &Paths, task: Task) -> Result<()> {
    // sudo keeps the user's mask, which may hide the state from them or open it to others.
    umask(Mode::from_bits_truncate(0o022));
    match task {
        Task::Prepare(release) => {
            parts::prepare()?;
            release.map_or(Ok(()), |(version, source)| parts::add_kubernetes(version, &source))
        }
        Task::Up(options) => lifecycle::up(paths, options),
        Task::Down { purge } => lifecycle::down(paths, purge),
        Task::Add { name, version, nat } => lifecycle::add(paths, &name, version, nat),
        Task::Halt(name) => lifecycle::halt(paths, &name),
        Task::Boot(name) => lifecycle::boot(paths, &name),
        Task::Remove(name) => lifecycle::remove(paths, &name),
        Task::Daemon => daemon::run(paths),
        Task::Keep(name) => machine::supervisor::run(paths, &name),
        Task::Init(name) => machine::init::run(paths, &name),
    }
}
