//! Plans what each task's state calls for. All of it can be done again and again.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::Operation;
use berth_api::operation::{Action, Mode, TaskPhase};
use berth_api::settings::Settings;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::Value;

use super::agent::{self, Agent, is_agent};
use super::node;
use super::planner::{Observed, Plan};
use super::progress::{Progress, Seen, State, Task};
use super::runbook::{CONTROL_PLANE_LABEL, NodeGroup, Runbook};
use crate::calendar::after;
use crate::install::is_operator;
use crate::objects::{Inventory, PodExt, Typed, kind};
use crate::reconcile::Members;
use crate::render::images::ImageSource;
use crate::{Result, drain};

const DONE: Seen = Seen::Done(None);

/// The part of the cluster that the tasks work on.
#[derive(Default)]
pub struct Scene {
    /// Of [`agent::set`].
    pub agents: Inventory,
    /// The tasks' Nodes that exist, each with the pods that its task [`waits_for`].
    pub nodes: BTreeMap<String, (Node, Vec<Pod>)>,
    /// While a task [`needs_the_control_plane`]: its Nodes, each with the pods that are [`is_unwell`].
    pub control_plane: Vec<(Node, Vec<Pod>)>,
    /// The names of the namespace's Operations.
    pub operations: BTreeSet<String>,
}

/// What an Operation that has lost its progress may have left.
pub struct Leftovers {
    pub agents: Inventory,
    /// Those that it holds.
    pub nodes: Vec<Node>,
}

/// Which pods of its Node the task waits for. `None` if it looks at none.
pub fn waits_for<'a>(
    operation: &'a Operation,
    settings: &'a Settings,
    node_group: &NodeGroup,
    task: &Task,
) -> Option<impl Fn(&Pod) -> bool + use<'a>> {
    let action = task.current(node_group).action;
    // Where this is the only node, nobody would be left to uncordon it.
    let is_own = move |pod: &Pod| operation.spec.cluster.is_none() && is_operator(pod, settings);
    (task.state == State::Running && matches!(action, Action::Drain | Action::HealthGate)).then_some(
        move |pod: &Pod| {
            if action == Action::Drain {
                drain::is_evictable(pod) && !is_agent(pod, operation) && !is_own(pod)
            } else {
                is_unwell(pod, operation)
            }
        },
    )
}

pub fn is_unwell(pod: &Pod, operation: &Operation) -> bool {
    node::is_critical(pod) && !pod.is_ready() && !is_agent(pod, operation)
}

/// Two control-plane nodes that are down at once may cost etcd its quorum.
pub fn needs_the_control_plane(operation: &Operation, task: &Task, node: &Node) -> bool {
    task.state == State::Claiming && operation.spec.cluster.is_none() && node.label(CONTROL_PLANE_LABEL).is_some()
}

/// Returns what comes of it, by node.
pub(super) fn work(
    observed: &Observed,
    scene: &Scene,
    runbook: &Runbook,
    progress: &Progress,
    plan: &mut Plan,
) -> Result<BTreeMap<String, Seen>> {
    let (operation, settings, mut seen) = (observed.resource, observed.settings, BTreeMap::new());
    let Some(node_group) = runbook.node_groups.get(progress.node_group).filter(|_| !progress.tasks.is_empty()) else {
        return Ok(seen);
    };
    let images = ImageSource::new(settings);
    let images = observed.tenant.as_ref().map_or(images.clone(), |tenant| images.overridden_by(&tenant.spec.images));
    let (mut members, mut running) = (Members::new(observed.api(), agent::set(operation), &scene.agents), Vec::new());
    for task in &progress.tasks {
        let Some((found, pods)) = scene.nodes.get(&task.node) else {
            seen.insert(task.node.clone(), Seen::NodeGone);
            continue;
        };
        let agent = Agent::of(operation, runbook, progress.node_group, task);
        let started = agent.as_ref().map_or(Ok(()), |agent| {
            // A pod cannot be changed. One that a shutdown has ended is pruned, and then made again.
            let pod = scene.agents.get::<Pod>(&agent.key(kind::POD));
            running.extend(pod.iter().all(|pod| !pod.has_ended()).then(|| agent.key(kind::POD)));
            let pod = pod.is_none().then(|| agent.pod(found, settings, &images)).transpose()?;
            members.apply(&mut plan.actions, agent.objects().into_iter().chain(pod))
        });
        let work = Work { observed, scene, runbook, node_group, task, node: found, pods };
        let outcome = started.and_then(|()| match (task.state, &agent) {
            (State::Claiming, _) => work.claim(plan),
            (State::Running | State::Failed, Some(agent)) if task.current(node_group).action.is_on_the_node() => {
                Ok(agent.progress(&scene.agents))
            }
            (State::Running, _) => work.step(plan),
            (State::Releasing(phase), _) => work.release(phase != TaskPhase::Succeeded, plan),
            (State::Before | State::Failed, _) => Ok(Seen::Pending(String::new())),
        });
        let outcome = match outcome {
            // A refusal is one more thing that a step waits for, until its deadline. Silence counts against no step.
            Err(error) if error.has_code(409) => continue,
            Err(error) if error.status().is_some() => Seen::Pending(error.to_string()),
            outcome => outcome?,
        };
        seen.insert(task.node.clone(), outcome);
    }
    members.prune(&mut plan.actions, |key| running.contains(key))?;
    Ok(seen)
}

pub(super) fn sweep(observed: &Observed, leftovers: &Leftovers, plan: &mut Plan) -> Result<()> {
    Members::new(observed.api(), agent::set(observed.resource), &leftovers.agents).prune_all(&mut plan.actions)?;
    plan.actions.run_all(leftovers.nodes.iter().map(|it| observed.api().patch(it.key(), node::release(it, true))))
}

/// One task.
struct Work<'a> {
    observed: &'a Observed<'a>,
    scene: &'a Scene,
    runbook: &'a Runbook,
    node_group: &'a NodeGroup,
    task: &'a Task,
    node: &'a Node,
    pods: &'a [Pod],
}

impl Work<'_> {
    fn claim(&self, plan: &mut Plan) -> Result<Seen> {
        let operation = self.observed.resource;
        if operation.spec.mode == Mode::DryRun || node::holder(self.node) == Some(operation.name()) {
            return Ok(DONE);
        }
        let others =
            self.scene.control_plane.iter().filter(|_| needs_the_control_plane(operation, self.task, self.node));
        let mut idle =
            others.clone().filter(|(other, _)| other.name() != self.task.node && node::holder(other).is_none());
        if let Some(fault) = idle.find_map(|(other, pods)| node::fault(other, None, None).or_else(|| not_ready(pods))) {
            return Ok(Seen::Pending(format!("another control-plane node is unwell: {fault}")));
        }
        for rival in [self.node].into_iter().chain(others.map(|(other, _)| other)) {
            // One that was deleted by force holds nothing.
            if let Some(holder) = node::holder(rival).filter(|holder| self.scene.operations.contains(*holder)) {
                return Ok(Seen::Pending(format!("Operation {holder} is at work on {}", rival.name())));
            }
        }
        self.change(Some(node::claim(self.node, operation.name())), plan)?;
        if needs_the_control_plane(operation, self.task, self.node) {
            // The next task must see this claim.
            plan.actions.plan_again();
        }
        Ok(DONE)
    }

    fn release(&self, lifts_cordon: bool, plan: &mut Plan) -> Result<Seen> {
        let is_held = node::holder(self.node) == Some(self.observed.resource.name());
        self.change(is_held.then(|| node::release(self.node, lifts_cordon)), plan)
    }

    fn change(&self, patch: Option<Value>, plan: &mut Plan) -> Result<Seen> {
        plan.actions.run_all(patch.map(|patch| self.observed.api().patch(self.node.key(), patch))).map(|()| DONE)
    }

    /// One of those that need no agent.
    fn step(&self, plan: &mut Plan) -> Result<Seen> {
        let step = self.task.current(self.node_group);
        let awaited = match step.action {
            Action::Drain => self.drain(plan)?,
            Action::HealthGate => self.fault(),
            Action::Uncordon if self.node_group.shown.contains(&Action::Drain) => {
                return self.change(node::uncordon(self.node), plan);
            }
            // With no drain of its own, it can only be meant for another's cordon.
            Action::Uncordon => return self.change(Some(node::lift_any_cordon(self.node)), plan),
            _ => (plan.now < after(self.task.since, self.node_group.timeout(step))).then(String::new),
        };
        Ok(awaited.map_or(DONE, Seen::Pending))
    }

    fn drain(&self, plan: &mut Plan) -> Result<Option<String>> {
        // Only the pods that are found after the cordon are all that there will be.
        if let Some(cordon) = node::cordon(self.node) {
            return self.change(Some(cordon), plan).map(|_| Some(String::new()));
        }
        let stopping = self.pods.first().map(|pod| format!("{} has not stopped", pod.key()));
        Ok(drain::evict(&mut plan.actions, self.observed.api(), self.pods)?.or(stopping))
    }

    fn fault(&self) -> Option<String> {
        let has_passed =
            |action| self.node_group.shown[..self.task.step].contains(&action) && !self.task.skipped.contains(&action);
        let is_new = has_passed(Action::Install) && (has_passed(Action::RestartKubelet) || has_passed(Action::Reboot));
        let boot = self.task.boot.as_deref().filter(|_| has_passed(Action::Reboot));
        node::fault(self.node, boot, self.runbook.version.filter(|_| is_new)).or_else(|| not_ready(self.pods))
    }
}

fn not_ready(unwell: &[Pod]) -> Option<String> {
    unwell.first().map(|pod| format!("{} is not ready", pod.key()))
}
