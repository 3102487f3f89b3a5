//! Which steps are taken on which nodes. Every kind of Operation becomes groups, as a custom one has.

use berth_api::Reason;
use berth_api::names::{POOL_LABEL, digest};
use berth_api::operation::{Action, Filter, Group, Mode, OperationSpec, Pace, Rollout, Step};
use berth_api::version::Version;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::core::{Selector, SelectorExt};
use serde::{Deserialize, Serialize};

use super::{Stored, skew};
use crate::calendar;
use crate::objects::{NodeExt, Typed};
use crate::verdict::Cause;

pub const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Runbook {
    /// In the names of its agents.
    pub id: String,
    /// Of its agents, so that a new Berth interrupts no step.
    pub image: String,
    pub version: Option<Version>,
    pub started_at: Timestamp,
    #[serde(rename = "legs")]
    pub node_groups: Vec<NodeGroup>,
}

/// A group, with its nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub name: String,
    pub nodes: Vec<String>,
    /// All that it would do.
    pub shown: Vec<Action>,
    /// What it does, which in a dry run is only the checks.
    pub steps: Vec<Step>,
    pub pace: Pace,
}

impl Stored for Runbook {
    const SUFFIX: &'static str = "itinerary";
}

/// All that is needed of a Node, of which there may be thousands.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: String,
    pub labels: std::collections::BTreeMap<String, String>,
    pub kubelet: Option<Version>,
}

impl Candidate {
    /// With only the labels that `spec` looks at, since a tenant can give a Node any number.
    pub fn of(node: &Node, spec: &OperationSpec) -> Self {
        let keys = groups(spec).into_iter().map(|group| group.rollout.selector).flat_map(|it| {
            let compared = it.match_expressions.into_iter().flatten().map(|expression| expression.key);
            it.match_labels.unwrap_or_default().into_keys().chain(compared)
        });
        let label = |key: String| node.label(&key).map(|value| (key, value.to_owned()));
        let labels = keys.chain([CONTROL_PLANE_LABEL.into(), POOL_LABEL.into()]).filter_map(label).collect();
        let kubelet = Version::reported(&node.system().kubelet_version);
        Self { name: node.name().to_owned(), labels, kubelet }
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE_LABEL)
    }
}

/// The cluster as it is at the start.
pub struct Site {
    pub nodes: Vec<Candidate>,
    pub api: Version,
    /// The short names of the pools whose workers are pods.
    pub virtual_pools: Vec<String>,
}

impl Runbook {
    /// A failure is the Operation's refusal.
    pub fn fix(spec: &OperationSpec, site: &Site, image: &str, now: Timestamp) -> Result<Self, Cause> {
        let asked =
            spec.upgrade.as_ref().map(|it| &it.version).or(spec.custom.iter().find_map(|it| it.version.as_ref()));
        let version = asked.map(|text| text.parse::<Version>()).transpose();
        let version = version.map_err(|why| Cause::new(Reason::BadVersion, why.to_string()))?;
        let mut node_groups = Vec::new();
        for group in groups(spec) {
            group.rollout.pace.window.iter().try_for_each(|window| calendar::next_opening(window, now).map(drop))?;
            let mut nodes = choose(&group, site)?;
            let moves_the_api = group.filter == Filter::Head && Some(site.api) != version;
            nodes.retain(|node| spec.upgrade.is_none() || node.kubelet != version || moves_the_api);
            node_groups.push(NodeGroup::new(group, &nodes, spec.mode));
        }
        if spec.upgrade.is_none() && node_groups.iter().all(|node_group| node_group.nodes.is_empty()) {
            let why = "no Node is selected. Virtual workers count only for steps that need no systemd";
            return Err(Cause::new(Reason::NoNodes, why));
        }
        node_groups.retain(|node_group| spec.custom.is_some() || !node_group.nodes.is_empty());
        version.iter().try_for_each(|version| skew::check(*version, &node_groups, site))?;
        Ok(Self { id: digest(&now.to_string(), 8), image: image.to_owned(), version, started_at: now, node_groups })
    }
}

impl NodeGroup {
    fn new(Group { name, rollout, mut steps, .. }: Group, nodes: &[&Candidate], mode: Mode) -> Self {
        // The next node begins only when this one is healthy.
        let telling = steps.iter().rfind(|it| it.action.disturbs_the_node() || it.action == Action::HealthGate);
        if telling.is_some_and(|step| step.action != Action::HealthGate) {
            steps.push(Action::HealthGate.into());
        }
        let (shown, mut pace) = (steps.iter().map(|step| step.action).collect(), rollout.pace);
        if mode == Mode::DryRun {
            (steps, pace.window, pace.pause) = (vec![Action::Preflight.into()], None, None);
        }
        Self { name, nodes: nodes.iter().map(|node| node.name.clone()).collect(), shown, steps, pace }
    }

    pub fn timeout(&self, step: &Step) -> SignedDuration {
        let is_slow = matches!(step.action, Action::UpgradeApply | Action::UpgradeNode | Action::Reboot);
        let default = SignedDuration::from_mins(if is_slow { 20 } else { 10 });
        let chosen = [&step.duration, &step.timeout, &self.pace.timeout].into_iter().flatten().next();
        chosen.map_or(default, berth_api::span::Span::duration)
    }
}

fn choose<'a>(group: &Group, site: &'a Site) -> Result<Vec<&'a Candidate>, Cause> {
    let selector = Selector::try_from(group.rollout.selector.clone());
    let selector =
        selector.map_err(|why| Cause::new(Reason::BadSelector, format!("the selector of {}: {why}", group.name)))?;
    let needs_machines = group.steps.iter().any(|step| step.action.needs_a_machine());
    let is_virtual = |node: &Candidate| node.labels.get(POOL_LABEL).is_some_and(|it| site.virtual_pools.contains(it));
    let mut nodes: Vec<_> =
        site.nodes.iter().filter(|it| selector.matches(&it.labels) && !(needs_machines && is_virtual(it))).collect();
    nodes.sort_by_key(|node| &node.name);
    let tail = nodes.split_off(nodes.len().min(1));
    Ok(match group.filter {
        Filter::All => [nodes, tail].concat(),
        Filter::Head => nodes,
        Filter::Tail => tail,
    })
}

fn groups(spec: &OperationSpec) -> Vec<Group> {
    use Action::{
        CheckCertificates, Drain, Fetch, HealthGate, Install, Preflight, Reboot, RenewCertificates, RestartComponents,
        RestartKubelet, Uncordon, UpgradeApply, UpgradeNode,
    };
    if let Some(upgrade) = &spec.upgrade {
        let steps = |kubeadm: Action| {
            let mut steps =
                [Preflight, Fetch, Drain, kubeadm, Install, RestartKubelet, HealthGate, Uncordon].map(Step::from);
            steps
                .iter_mut()
                .filter(|it| it.action == kubeadm)
                .for_each(|it| it.flags.extend(upgrade.flags.iter().map(|flag| flag.0.clone())));
            steps.into()
        };
        vec![
            control_plane("first-control-plane", Filter::Head, &upgrade.rollout, steps(UpgradeApply)),
            control_plane("control-plane", Filter::Tail, &upgrade.rollout, steps(UpgradeNode)),
            workers(&upgrade.rollout, steps(UpgradeNode)),
        ]
    } else if let Some(rollout) = &spec.renew_certificates {
        let steps = [Preflight, RenewCertificates, RestartComponents, CheckCertificates, HealthGate].map(Step::from);
        vec![control_plane("control-plane", Filter::All, rollout, steps.into())]
    } else if let Some(rollout) = &spec.reboot {
        let steps = Vec::from([Preflight, Drain, Reboot, HealthGate, Uncordon].map(Step::from));
        vec![control_plane("control-plane", Filter::All, rollout, steps.clone()), workers(rollout, steps)]
    } else {
        spec.custom.iter().flat_map(|custom| custom.groups.clone()).collect()
    }
}

fn control_plane(name: &str, filter: Filter, rollout: &Rollout, steps: Vec<Step>) -> Group {
    let mut rollout = by_role(rollout, "Exists");
    rollout.pace.concurrency = 1;
    Group { name: name.into(), filter, rollout, steps }
}

fn workers(rollout: &Rollout, steps: Vec<Step>) -> Group {
    Group { name: "workers".into(), filter: Filter::All, rollout: by_role(rollout, "DoesNotExist"), steps }
}

fn by_role(rollout: &Rollout, operator: &str) -> Rollout {
    let role = LabelSelectorRequirement { key: CONTROL_PLANE_LABEL.into(), operator: operator.into(), values: None };
    let mut rollout = rollout.clone();
    rollout.selector.match_expressions.get_or_insert_default().push(role);
    rollout
}
