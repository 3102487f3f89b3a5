//! A confined worker is root only in its pod's user namespace.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_api::roles::LEAST_SEND_BUFFER;
use nix::sys::socket::sockopt::SndBuf;
use nix::sys::socket::{getsockopt, setsockopt};

use super::cgroups;

/// Whether this process is in another than the computer's own.
pub fn is_entered() -> Result<bool> {
    let map = fs::read_to_string("/proc/self/uid_map").context("cannot read /proc/self/uid_map")?;
    Ok(!map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// The lesser of what a socket gets unasked and what it may ask for. Not every kernel shows those settings to a pod.
pub fn send_buffer() -> Result<usize> {
    let socket = UnixDatagram::unbound()?;
    let unasked = getsockopt(&socket, SndBuf)?;
    setsockopt(&socket, SndBuf, &unasked)?;
    // The kernel doubles what it grants.
    Ok(unasked.min(getsockopt(&socket, SndBuf)? / 2))
}

/// Fails with what a worker would lack in this container's place.
pub fn probe() -> Result<()> {
    let root = Path::new(cgroups::ROOT);
    ensure!(is_entered()?, "a pod with hostUsers: false gets no user namespace");
    ensure!(cgroups::is_unified(root), "the kernel runs with cgroup v1, and confined workers need v2");
    let controllers = fs::read_to_string(root.join("cgroup.controllers"))?;
    for needed in ["cpu", "memory", "pids"] {
        ensure!(controllers.split_whitespace().any(|it| it == needed), "a container lacks the {needed} controller");
    }
    fs::create_dir(root.join("probe"))
        .and_then(|()| fs::remove_dir(root.join("probe")))
        .context(cgroups::NOT_DELEGATED)?;
    let may_set_limit = fs::OpenOptions::new().write(true).open(root.join("memory.max")).is_ok();
    ensure!(!may_set_limit, "a container can lift its own limits");
    ensure!(
        send_buffer()? >= LEAST_SEND_BUFFER.try_into()?,
        "net.core.wmem_default or net.core.wmem_max is below {LEAST_SEND_BUFFER}, which kube-proxy needs in a user namespace"
    );
    Ok(())
}
