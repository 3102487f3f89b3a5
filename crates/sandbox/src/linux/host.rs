//! What the sandbox needs to know about the computer.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use berth_api::roles::LEAST_INOTIFY_INSTANCES;

use super::progress;
use crate::files;
use crate::paths::{Paths, STATE_ROOT};
use crate::state::State;

pub fn has_ipv6() -> bool {
    Path::new("/proc/sys/net/ipv6").exists()
}

/// The user behind sudo.
pub fn invoking_user() -> Option<u32> {
    std::env::var("SUDO_UID").ok()?.parse().ok()
}

/// The names of all sandboxes that have state.
pub fn sandboxes() -> Vec<String> {
    files::list(Path::new(STATE_ROOT)).unwrap_or_default()
}

/// Ports that are free and that no stopped sandbox will want back.
pub fn choose_ports<const N: usize>(paths: &Paths) -> Result<[u16; N]> {
    // Below the range of outgoing connections, any of which might otherwise hold a port when it is next needed.
    const FIRST: u16 = 20_000;
    const COUNT: u16 = 9_000;
    let others = sandboxes().into_iter().filter_map(|name| State::load(&Paths::new(&name)).ok().flatten());
    let taken: Vec<_> = others
        .flat_map(|State { ports, .. }| {
            [ports.api, ports.gateway, ports.registry].into_iter().chain(ports.ingress.into_iter().flatten())
        })
        .collect();
    // Sandboxes that are made at the same moment start looking in different places.
    let start = u16::from_str_radix(&berth_image::sha256(paths.name.as_bytes())[..4], 16)? % COUNT;
    let free = (0..COUNT)
        .map(|offset| FIRST + (start + offset) % COUNT)
        .filter(|port| !taken.contains(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok());
    let chosen = free.take(N).collect::<Vec<_>>().try_into().ok();
    chosen.with_context(|| format!("the sandbox needs {N} free loopback ports from {FIRST} to {}", FIRST + COUNT - 1))
}

/// Every machine and container draws on root's allowance, and the sandbox changes no setting of the computer.
pub fn warn_of_low_limits() {
    for (name, needed) in [("max_user_instances", LEAST_INOTIFY_INSTANCES.into()), ("max_user_watches", 65_536)] {
        let limit =
            files::read(format!("/proc/sys/fs/inotify/{name}")).ok().and_then(|it| it.trim().parse::<u64>().ok());
        if let Some(limit) = limit.filter(|limit| *limit < needed) {
            progress::say(&format!(
                "warning: fs.inotify.{name} is {limit}, so with more than a few tenants pods may fail with \
                 \"too many open files\". Raise it with: sudo sysctl fs.inotify.{name}={needed}"
            ));
        }
    }
}
