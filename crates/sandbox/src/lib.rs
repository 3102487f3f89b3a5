//! A management cluster on one computer, which is also Berth's test lab.
//!
//! ```text
//!  the computer            the switch (a network namespace with no way out)
//!  127.0.0.1:API ───┐      10.77.0.1   DNS and the registry
//!  127.0.0.1:GATEWAY├─►    10.77.0.10  machine `management`: a kubeadm cluster
//!  127.0.0.1:REGISTRY      10.77.0.N   more nodes of that cluster, and more machines
//!     (the daemon)         10.77.0.2   NAT router ──► 192.168.77.N  machines added with `--nat`
//! ```
//!
//! [`Sandbox`] is the handle, and any user may hold it: it reads world-readable state, and hands every change to a
//! fresh root process as a [`Task`]. The `linux` module is what those processes run. No process is known by a saved id
//! alone: each lives in one of the sandbox's cgroups, which is how `down` finds them all after any crash.

// Elsewhere than on Linux only the handle is built, and it reports that there can be no sandbox.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

pub mod addresses;
mod files;
mod handle;
mod images;
#[cfg(target_os = "linux")]
mod linux;
mod names;
mod paths;
mod state;
mod system;
mod task;

pub use handle::{Access, MachineStatus, Sandbox, Status};
pub use images::{COREDNS_TAG, ETCD_TAG, HELM_TAG, core_dns as core_dns_image};
#[cfg(target_os = "linux")]
pub use linux::{KUBERNETES_PROGRAMS, NodeImages, conda, extract_debian};
pub use names::{MachineName, Version};
pub use paths::{
    cached_versions, containerd as cached_containerd, coredns as cached_coredns, kubernetes as cached_kubernetes,
    system as cached_system,
};
pub use system::command as cached_program;
pub use task::{Source, Task, UpOptions};

/// Names a second, independent sandbox.
pub const NAME_VARIABLE: &str = "BERTH_SANDBOX";
