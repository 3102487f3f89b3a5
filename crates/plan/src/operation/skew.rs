//! Which upgrades of nodes Kubernetes can bear.

use std::collections::BTreeSet;

use berth_api::Reason;
use berth_api::operation::Action;
use berth_api::version::Version;

use super::runbook::{Candidate, NodeGroup, Site};
use crate::tenant::upgrade::KUBELET_SKEW;
use crate::verdict::{Cause, Verdict};

pub fn check(wanted: Version, node_groups: &[NodeGroup], site: &Site) -> Verdict {
    let refuse = |why: String| Err(Cause::new(Reason::UpgradeRefused, why));
    let nodes_with = |test: fn(Action) -> bool| {
        let node_groups = node_groups.iter().filter(|node_group| node_group.shown.iter().copied().any(test));
        node_groups.flat_map(|node_group| &node_group.nodes).collect::<BTreeSet<_>>()
    };
    let (moved, api) = (nodes_with(|it| it.needs_a_version() && it != Action::Fetch), site.api);
    let find = |test: &dyn Fn(&Candidate, Version) -> bool| {
        site.nodes.iter().find_map(|node| node.kubelet.filter(|it| test(node, *it)).map(|it| (&node.name, it)))
    };

    if let Some((node, has)) = find(&|node, has| moved.contains(&node.name) && has.minor > wanted.minor) {
        return refuse(format!("{node} runs {has}, and cannot go back to an older minor"));
    }
    if nodes_with(|it| it == Action::UpgradeApply).is_empty() {
        if !moved.is_empty() && wanted.minor > api.minor {
            return refuse(format!(
                "no node may be newer than the control plane, which runs {api}: upgrade that first"
            ));
        }
    } else if wanted.minor < api.minor {
        return refuse(format!("the control plane runs {api}, and cannot go back to an older minor"));
    } else if wanted.minor > api.minor + 1 {
        return refuse(format!("{wanted} skips a minor after {api}: take them in turn"));
    } else if let Some((node, has)) = find(&|_, has| has.minor + KUBELET_SKEW < wanted.minor) {
        return refuse(format!("the kubelet of {node} ({has}) would be too old for {wanted}: upgrade it first"));
    }
    let has_workers = site.nodes.iter().any(|node| !node.is_control_plane() && moved.contains(&node.name));
    let trails = |node: &Candidate, has: Version| has.minor < wanted.minor && !moved.contains(&node.name);
    match find(&|node, has| has_workers && node.is_control_plane() && trails(node, has)) {
        Some((node, has)) => refuse(format!("workers would be newer than the control plane on {node} ({has})")),
        None => Ok(()),
    }
}
