//! Whether a machine has cgroup v1, and whether its kubelet may run there.

use std::fs;
use std::path::Path;

use serde_json::Value;

/// Where the kubelet of a Host, and of many other machines, finds settings that win over the cluster's.
pub const DROP_INS: &str = "/etc/kubelet.conf.d";

pub fn is_v1() -> bool {
    !Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// What a KubeletConfiguration says, if anything.
pub fn allows_v1(configuration: &str) -> Option<bool> {
    Some(!serde_saphyr::from_str::<Value>(configuration).ok()?["failCgroupV1"].as_bool()?)
}

/// What the last file in `directory` says that says anything.
pub fn drop_ins_allow_v1(directory: impl AsRef<Path>) -> Option<bool> {
    let mut files: Vec<_> = fs::read_dir(directory).ok()?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|it| it == "conf"));
    files.sort();
    files.iter().rev().find_map(|file| allows_v1(&fs::read_to_string(file).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_drop_in_that_has_the_field_decides() {
        let directory = tempfile::tempdir().unwrap();
        let add = |name, content| {
            fs::write(directory.path().join(name), content).unwrap();
            drop_ins_allow_v1(&directory)
        };
        assert_eq!(add("10.conf", "maxPods: 5"), None);
        assert_eq!(add("20.conf", "\u{feff}failCgroupV1: false\r\n"), Some(true));
        assert_eq!(add("30.conf.bak", "failCgroupV1: true"), Some(true));
        assert_eq!(add("30.conf", r#"{"failCgroupV1": true}"#), Some(false));
    }
}
