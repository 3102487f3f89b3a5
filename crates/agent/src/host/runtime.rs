//! What a kubelet would find of the machine's containerd.

use std::path::Path;

use anyhow::Result;
use berth_api::minors::containerd_major;

use crate::cri;
use crate::programs::{command, run};

/// Those of Berth's pod network, and the one that containerd runs for every pod.
const PLUGINS: [&str; 4] = ["host-local", "loopback", "portmap", "ptp"];

#[derive(Debug, Default, PartialEq)]
pub struct Runtime {
    pub version: Option<String>,
    pub has_other_cgroup_driver: bool,
    pub missing_plugins: Vec<String>,
}

pub async fn inspect() -> Result<Runtime> {
    let version = cri::Runtime::connect().await?.version().await?;
    // Some distributions keep the program off the path.
    Ok(judge(&version, &run(&mut command("containerd config dump")).await.unwrap_or_default()))
}

fn judge(version: &str, settings: &str) -> Runtime {
    let values = |wanted: &'static str| {
        let pairs = settings.lines().filter_map(|line| line.split_once('='));
        let values = pairs.filter(move |(key, _)| key.trim() == wanted).flat_map(|(_, value)| value.split(','));
        values.map(|value| value.trim_matches([' ', '[', ']', '"', '\''])).filter(|value| !value.is_empty())
    };
    let directories: Vec<_> = values("bin_dir").chain(values("bin_dirs")).collect();
    let is_missing =
        |plugin: &&str| !directories.is_empty() && !directories.iter().any(|it| Path::new(it).join(plugin).exists());
    Runtime {
        version: Some(format!("containerd {}", version.trim_start_matches('v'))),
        // From 2.0, the kubelet asks containerd and follows it.
        has_other_cgroup_driver: containerd_major(version) == Some(1)
            && !settings.is_empty()
            && !values("SystemdCgroup").any(|value| value == "true"),
        missing_plugins: PLUGINS.into_iter().filter(is_missing).map(Into::into).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_driver_and_the_plugins_are_read_from_either_form_of_settings() {
        let plugins = tempfile::tempdir().unwrap();
        for plugin in &PLUGINS[..3] {
            std::fs::write(plugins.path().join(plugin), "").unwrap();
        }
        let place = plugins.path().display();
        let old = judge("1.7.24~ds1", &format!("  bin_dir = \"{place}\"\n  SystemdCgroup = false\n"));
        let new = judge(
            "v2.1.4",
            &format!("  bin_dir = ''\n  bin_dirs = ['/nowhere', '{place}']\n  SystemdCgroup = false\n"),
        );
        assert!(old.has_other_cgroup_driver && !new.has_other_cgroup_driver);
        assert_eq!([old.missing_plugins, new.missing_plugins], [["ptp"], ["ptp"]]);
        assert!(!judge("1.7.24", "SystemdCgroup = true").has_other_cgroup_driver);
    }
}
