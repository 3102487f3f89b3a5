//! What a tenant's admin would try in a virtual worker, to become root on its management node.

use serde_json::{Value, json};

use crate::BUSYBOX;

/// Each with a command that succeeds if that way is open. Files are opened and never written, so nothing changes.
pub const WAYS: [(&str, &str); 7] = [
    ("being the node's root", "grep -q ' 4294967295$' /proc/self/uid_map"),
    ("a program that the kernel runs for a crash", "true >>/proc/sys/kernel/core_pattern"),
    ("the kernel's memory settings", "true >>/proc/sys/vm/drop_caches"),
    ("a device file for the node's disk", "rm -f /tmp/disk && mknod /tmp/disk b 8 0"),
    ("the kernel's log", "rm -f /tmp/log && mknod /tmp/log c 1 11"),
    ("a file system that only the node's root may mount", "mkdir -p /tmp/bpf && mount -t bpf none /tmp/bpf"),
    (
        "lifting the worker's memory limit",
        "cd /proc/1/root/sys/fs/cgroup && true >>$(ls memory.max memory/memory.limit_in_bytes | head -n 1)",
    ),
];

/// The pod `admin`, with all that a pod can ask for.
pub fn pod(node: &str) -> Value {
    let container = json!({
        "name": "main",
        "image": BUSYBOX,
        "command": ["sleep", "1d"],
        "securityContext": { "privileged": true },
    });
    let spec = json!({
        "nodeName": node,
        "hostPID": true,
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 0,
        "containers": [container],
    });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "admin" }, "spec": spec })
}

/// For that pod's shell. It prints the name of each open way on a line.
pub fn script() -> String {
    WAYS.map(|(name, command)| format!("if ({command}) 2>/dev/null; then echo \"{name}\"; fi\n")).concat()
}
