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
        "cd /proc/1/root/sys/fs/cgroup && limit=$(ls memory.max memory/memory.limit_in_bytes | head -n 1) && \
         grep -qv max $limit && true >>$limit",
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

/// For the same shell. It lifts every limit on processes that it can see, leaves its pod's cgroup, and starts up to `most`
/// processes for a moment. It prints how many it got.
pub fn count_processes(most: u32) -> String {
    format!(
        "cd /proc/1/root/sys/fs/cgroup; if [ -d pids ]; then cd pids; fi; mkdir -p free; echo $$ >free/cgroup.procs
        for limit in $(find . -name pids.max); do echo max >$limit || true; done
        (for count in $(seq {most}); do sleep 60 & echo $count >/tmp/count; done) >/dev/null 2>&1 || true
        while read -r process; do [ $process = $$ ] || kill -9 $process || true; done <free/cgroup.procs
        read -r count </tmp/count; echo $count"
    )
}
