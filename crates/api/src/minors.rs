//! All that differs from one minor of Kubernetes to the next.

use jiff::Timestamp;
use jiff::civil::{Date, date};
use jiff::tz::TimeZone;

use crate::version::Version;

#[derive(Clone, Copy, Debug)]
pub struct Minor {
    /// The patch that Berth takes where only the minor is known.
    pub version: Version,
    /// The day of upstream's last patch.
    pub end_of_support: Date,
    /// The tags of the images that go with it.
    pub etcd: &'static str,
    pub core_dns: &'static str,
    pub pause: &'static str,
    /// The version of the API that serves MutatingAdmissionPolicies.
    pub mutating_policies: &'static str,
    /// Whether a port-forward over a WebSocket takes the verb `create` as well as `get`.
    pub forwards_need_create: bool,
    /// Whether its kubelet runs on cgroup v1 only with `failCgroupV1: false`.
    pub refuses_cgroup_v1: bool,
    /// The oldest major of containerd on which Berth starts its kubelet.
    pub oldest_containerd: u32,
}

const V1_33: Minor = Minor {
    version: Version { minor: 33, patch: 4 },
    end_of_support: date(2026, 6, 28),
    // Newer than kubeadm's, from which 3.7 cannot be reached.
    etcd: "3.6.17-0",
    // Up to 1.36, since stored tenants of those run it.
    core_dns: "v1.12.1",
    pause: "3.10",
    mutating_policies: "v1alpha1",
    forwards_need_create: false,
    refuses_cgroup_v1: false,
    oldest_containerd: 1,
};
const V1_34: Minor = Minor {
    version: Version { minor: 34, patch: 3 },
    end_of_support: date(2026, 10, 27),
    mutating_policies: "v1beta1",
    ..V1_33
};
const V1_35: Minor = Minor {
    version: Version { minor: 35, patch: 4 },
    end_of_support: date(2027, 2, 28),
    pause: "3.10.1",
    forwards_need_create: true,
    refuses_cgroup_v1: true,
    ..V1_34
};
const V1_36: Minor = Minor {
    version: Version { minor: 36, patch: 3 },
    end_of_support: date(2027, 6, 28),
    pause: "3.10.2",
    mutating_policies: "v1",
    ..V1_35
};
const V1_37: Minor = Minor {
    version: Version { minor: 37, patch: 2 },
    end_of_support: date(2027, 10, 28),
    etcd: "3.7.0-0",
    core_dns: "v1.14.6",
    ..V1_36
};
const V1_38: Minor = Minor {
    version: Version { minor: 38, patch: 0 },
    end_of_support: date(2028, 2, 28),
    etcd: "3.7.1-0",
    core_dns: "v1.14.7",
    // 1.7 had reached its end before this minor came out.
    oldest_containerd: 2,
    ..V1_37
};

/// Those that Berth accepts, from the oldest.
pub const MINORS: [Minor; 6] = [V1_33, V1_34, V1_35, V1_36, V1_37, V1_38];
pub const OLDEST: Minor = MINORS[0];
pub const NEWEST: Minor = MINORS[MINORS.len() - 1];
/// The newest that has been run with Berth.
pub const DEFAULT: Minor = V1_37;

/// What a machine has, of the things that a kubelet may refuse.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    /// On cgroup v1, with no setting that lets a kubelet run there.
    pub lacks_cgroup_v2: bool,
    /// The major of its containerd, if it runs that.
    pub containerd: Option<u32>,
}

/// Of a version as containerd reports it, such as `v2.1.4` or `1.7.24~ds1`.
pub fn containerd_major(version: &str) -> Option<u32> {
    version.trim_start_matches('v').split_once('.')?.0.parse().ok()
}

impl Minor {
    /// The nearest for a version that Berth does not accept, as a management cluster may run.
    pub fn of(version: Version) -> Self {
        MINORS.into_iter().rfind(|it| it.version.minor <= version.minor).unwrap_or(OLDEST)
    }

    /// Says so once upstream has stopped mending it.
    pub fn out_of_support(self, now: Timestamp) -> Option<String> {
        let (minor, end) = (self.version.minor, self.end_of_support);
        (now.to_zoned(TimeZone::UTC).date() > end)
            .then(|| format!("Kubernetes 1.{minor} left support on {end}, and gets no more security fixes"))
    }

    /// Why its kubelet would not start there.
    pub fn obstacle(self, machine: Machine) -> Option<String> {
        let (minor, oldest) = (self.version.minor, self.oldest_containerd);
        if self.refuses_cgroup_v1 && machine.lacks_cgroup_v2 {
            let mend = "boot with cgroup v2, or set failCgroupV1 to false in the cluster's kubelet configuration";
            return Some(format!("on cgroup v1, which Kubernetes 1.{minor} refuses ({mend})"));
        }
        let found = machine.containerd.filter(|major| *major < oldest)?;
        Some(format!("on containerd {found}, which is too old for Kubernetes 1.{minor} (install containerd {oldest})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_minor_is_missing() {
        for [one, next] in MINORS.array_windows() {
            assert!(one.version.minor + 1 == next.version.minor && one.end_of_support < next.end_of_support);
        }
    }

    #[test]
    fn support_ends_after_its_last_day() {
        let said = |time: &str| V1_34.out_of_support(time.parse().unwrap());
        assert_eq!(said("2026-10-27T23:59:59Z"), None);
        assert!(said("2026-10-28T00:00:00Z").unwrap().starts_with("Kubernetes 1.34 left support on 2026-10-27"));
    }

    #[test]
    fn old_cgroups_and_runtimes_are_obstacles_only_to_new_minors() {
        let refused = |machine| MINORS.map(|minor| minor.obstacle(machine).is_some());
        let (old_cgroups, old_runtime) = (
            Machine { lacks_cgroup_v2: true, containerd: Some(2) },
            Machine { lacks_cgroup_v2: false, containerd: Some(1) },
        );
        assert_eq!(refused(old_cgroups), [false, false, true, true, true, true]);
        assert_eq!(refused(old_runtime), [false, false, false, false, false, true]);
        assert_eq!(refused(Machine::default()), [false; 6]);
    }
}
