//! What to do next with a pool's workers.
//!
//! A worker that must go, or be replaced, passes through these states. All of them are read from its pod and its Node,
//! so a new operator carries on where the last one stopped.
//!
//! ```text
//! serving ─cordon─► draining ─evict─► drained ─┬─ fewer replicas ─► no pod ─delete Node─► gone
//!                                              └─ delete pod ─► joining ─uncordon─► serving
//! ```

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};

use super::Pool;
use super::node::{has_address_of, is_prepared};
use crate::objects::{NodeExt, PodExt, Typed, Workload};

/// On a worker's Node and its pod: when Berth began to drain it. The deadline counts from the pod's, which the tenant
/// cannot write.
const DRAINING_ANNOTATION: &str = "berth.dev/draining-since";
/// On a Node of a WorkerPool: Berth has cordoned it for a drain, and may lift the cordon.
const CORDONED_ANNOTATION: &str = "berth.dev/cordoned";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodState {
    Missing,
    Stopping,
    Running { outdated: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Missing,
    Open,
    /// `done` once it has no pods left to evict, or the deadline has passed.
    Draining {
        done: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Worker {
    pub pod: PodState,
    pub node: NodeState,
    /// Its pod is ready, and its Node is ready as that pod.
    pub ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Cordon,
    Evict,
    /// Of the pods that no eviction has removed by the deadline.
    DeleteWorkloads,
    DeletePod,
    Uncordon,
    DeleteNode,
}

#[derive(Debug, PartialEq)]
pub struct Next {
    /// For the StatefulSet.
    pub replicas: i32,
    pub steps: Vec<(i32, Step)>,
}

impl Next {
    /// Drains a worker that must go on running, whatever else was planned for it.
    pub fn empty(&mut self, ordinal: i32, workers: &BTreeMap<i32, Worker>) {
        self.steps.retain(|(other, _)| *other != ordinal);
        let step = workers.get(&ordinal).and_then(|worker| match worker.node {
            NodeState::Missing => None,
            NodeState::Open => Some(Step::Cordon),
            NodeState::Draining { done: false } => Some(Step::Evict),
            NodeState::Draining { done: true } => Some(Step::DeleteWorkloads),
        });
        self.steps.extend(step.map(|step| (ordinal, step)));
    }
}

pub fn next(wanted: i32, may_replace: bool, workers: &BTreeMap<i32, Worker>) -> Next {
    let is_outdated = |worker: &Worker| may_replace && worker.pod == PodState::Running { outdated: true };
    let is_calm = (0..wanted)
        .all(|ordinal| workers.get(&ordinal).is_some_and(|it| it.ready && it.node == NodeState::Open))
        && workers.keys().all(|ordinal| *ordinal < wanted);
    // One at a time, and only while all the others can take its pods.
    let next_to_replace = workers.iter().rfind(|(_, worker)| is_outdated(worker)).filter(|_| is_calm).map(|it| *it.0);

    let mut next = Next { replicas: wanted, steps: Vec::new() };
    for (&ordinal, worker) in workers {
        let leaving = ordinal >= wanted;
        let step = match (worker.pod, worker.node) {
            (PodState::Missing, NodeState::Open | NodeState::Draining { .. }) if leaving => Some(Step::DeleteNode),

            (PodState::Running { .. }, node) if leaving || is_outdated(worker) => match node {
                NodeState::Open if worker.ready && (leaving || next_to_replace == Some(ordinal)) => Some(Step::Cordon),
                NodeState::Open if worker.ready => None,
                NodeState::Draining { done: false } if worker.ready => Some(Step::Evict),
                // Drained, or not working, so that its pods could not be stopped in good order anyway.
                _ => (!leaving).then_some(Step::DeletePod),
            },
            (PodState::Running { .. }, NodeState::Draining { .. }) => worker.ready.then_some(Step::Uncordon),
            _ => None,
        };
        if matches!(step, Some(Step::Cordon | Step::Evict)) {
            next.replicas = next.replicas.max(ordinal + 1);
        }
        next.steps.extend(step.map(|step| (ordinal, step)));
    }
    next
}

/// What was seen of a pool.
pub struct Seen<'a> {
    pub stateful_set: Option<&'a Workload>,
    pub pods: &'a [Pod],
    pub nodes: &'a [Node],
    /// The pods that are left to evict, by the name of each draining Node.
    pub evictable: &'a BTreeMap<String, Vec<Pod>>,
}

impl Seen<'_> {
    pub fn workers(&self, pool: &Pool, drain_timeout: SignedDuration, now: Timestamp) -> BTreeMap<i32, Worker> {
        let worker = |worker_name: &str| {
            let (pod, node) = self.find(worker_name);
            let is_empty = self.evictable.get(worker_name).is_none_or(Vec::is_empty);
            let is_overdue = pod.and_then(draining_since).is_some_and(|it| now.duration_since(it) >= drain_timeout);
            Worker {
                pod: match pod {
                    None => PodState::Missing,
                    Some(pod) if pod.is_deleted() => PodState::Stopping,
                    Some(pod) => {
                        PodState::Running { outdated: self.stateful_set.is_some_and(|it| it.has_outdated(pod)) }
                    }
                },
                node: match node.map(draining_since) {
                    None => NodeState::Missing,
                    Some(_) if is_overdue => NodeState::Draining { done: true },
                    Some(None) => NodeState::Open,
                    Some(Some(_)) => NodeState::Draining { done: is_empty },
                },
                ready: pod.zip(node).is_some_and(|(pod, node)| serves_as(pod, node)),
            }
        };
        let names = self.pods.iter().map(Typed::name).chain(self.nodes.iter().map(Typed::name));
        names.filter_map(|name| Some((pool.ordinal(name)?, worker(name)))).collect()
    }

    pub fn find(&self, worker: &str) -> (Option<&Pod>, Option<&Node>) {
        (self.pods.iter().find(|pod| pod.name() == worker), self.nodes.iter().find(|node| node.name() == worker))
    }

    /// How far a worker that is not ready has come.
    pub fn why_not_ready(&self, pool: &Pool, ordinal: i32) -> String {
        let worker = pool.worker_name(ordinal);
        let (pod, node) = self.find(&worker);
        let Some(pod) = pod.filter(|pod| pod.phase() == "Running" && !pod.is_deleted()) else {
            return format!("{worker} is starting");
        };
        match node.filter(|node| has_address_of(node, pod)) {
            None => format!("{worker} has not registered its Node"),
            Some(node) if !node.is_ready() => {
                let why = node.ready_condition().and_then(|ready| ready.message.as_deref()).unwrap_or_default();
                if is_only_starting(why) {
                    format!("{worker} is setting up its kubelet and its pod network")
                } else {
                    format!("{worker} is not a ready Node: {why}")
                }
            }
            Some(node) if !is_prepared(node) => format!("{worker} waits for the pool's labels and taints"),
            Some(_) => format!("{worker} waits for its serving certificate, its addons or its pods"),
        }
    }
}

/// Whether a Node that is not ready gives only the reasons that every kubelet gives in its first seconds.
fn is_only_starting(reasons: &str) -> bool {
    let usual = [
        "cni plugin not initialized",
        "CSINode is not yet initialized",
        "failed to initialize CSINode",
        "container runtime status check may not have completed yet",
        "pleg has yet to be successful",
        "missing node capacity for resources: ephemeral-storage",
    ];
    reasons.trim_matches(['[', ']']).split(", ").all(|reason| usual.iter().any(|words| reason.contains(words)))
}

fn serves_as(pod: &Pod, node: &Node) -> bool {
    pod.is_ready() && node.is_ready() && is_prepared(node) && has_address_of(node, pod)
}

pub fn draining_since(object: &impl Typed) -> Option<Timestamp> {
    object.annotation(DRAINING_ANNOTATION)?.parse().ok()
}

/// The merge patch that starts or stops the drain's clock on a worker's pod, before `step` is taken.
pub fn clock(pod: &Pod, step: Step, now: Timestamp) -> Option<Value> {
    let since = match (step, draining_since(pod)) {
        (Step::Cordon | Step::Evict, None) => Some(now),
        (Step::Uncordon, Some(_)) => None,
        _ => return None,
    };
    Some(json!({ "metadata": { "uid": pod.metadata.uid, "annotations": { DRAINING_ANNOTATION: since } } }))
}

/// The merge patch for [`Step::Cordon`].
pub fn cordon(node: &Node, now: Timestamp) -> Value {
    let own = (!node.is_cordoned()).then_some("true");
    let annotations = json!({ DRAINING_ANNOTATION: now.to_string(), CORDONED_ANNOTATION: own });
    json!({ "metadata": { "annotations": annotations }, "spec": { "unschedulable": true } })
}

/// The merge patch for [`Step::Uncordon`].
pub fn uncordon(node: &Node) -> Value {
    let mut patch = json!({ "metadata": { "annotations": { DRAINING_ANNOTATION: null, CORDONED_ANNOTATION: null } } });
    if node.annotation(CORDONED_ANNOTATION).is_some() {
        patch["spec"] = json!({ "unschedulable": null });
    }
    patch
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SERVING: Worker = Worker { pod: PodState::Running { outdated: false }, node: NodeState::Open, ready: true };

    #[derive(Clone, Debug)]
    enum Event {
        Scale(i32),
        Edit,
        Kill(i32),
        Pass,
    }

    /// One reconcile of the operator, and then one of the StatefulSet controller and the kubelets.
    fn reconcile(wanted: i32, workers: &mut BTreeMap<i32, Worker>) -> Result<(), TestCaseError> {
        let Next { replicas, steps } = next(wanted, true, workers);
        let holds_pods = |worker: &Worker| worker.ready && worker.node != NodeState::Draining { done: true };
        let replaced = steps.iter().filter(|(ordinal, step)| *ordinal < wanted && *step == Step::Cordon).count();
        prop_assert!(replaced <= 1, "two workers were taken out for replacement at once");
        for (ordinal, step) in steps {
            let worker = workers.get_mut(&ordinal).unwrap();
            match step {
                Step::Cordon => worker.node = NodeState::Draining { done: false },
                Step::Evict | Step::DeleteWorkloads => worker.node = NodeState::Draining { done: true },
                Step::Uncordon => worker.node = NodeState::Open,
                Step::DeleteNode => {
                    prop_assert_eq!(worker.pod, PodState::Missing);
                    worker.node = NodeState::Missing;
                }
                Step::DeletePod => {
                    prop_assert!(!holds_pods(worker), "a worker was replaced before it was drained");
                    (worker.pod, worker.ready) = (PodState::Stopping, false);
                }
            }
        }
        for ordinal in 0..6 {
            let worker = workers.entry(ordinal).or_insert(Worker {
                pod: PodState::Missing,
                node: NodeState::Missing,
                ready: false,
            });
            match worker.pod {
                PodState::Stopping => worker.pod = PodState::Missing,
                PodState::Missing if ordinal < replicas => worker.pod = SERVING.pod,
                PodState::Missing => {}
                PodState::Running { .. } if ordinal >= replicas => {
                    prop_assert!(!holds_pods(worker), "a worker was removed before it was drained");
                    (worker.pod, worker.ready) = (PodState::Stopping, false);
                }
                PodState::Running { .. } if worker.node == NodeState::Missing => worker.node = NodeState::Open,
                PodState::Running { .. } => worker.ready = true,
            }
        }
        workers.retain(|_, worker| (worker.pod, worker.node) != (PodState::Missing, NodeState::Missing));
        Ok(())
    }

    fn event() -> impl Strategy<Value = Event> {
        prop_oneof![1 => (0..6).prop_map(Event::Scale), 1 => Just(Event::Edit), 1 => (0..6).prop_map(Event::Kill), 4 => Just(Event::Pass)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn drains_first_and_ends_with_exactly_the_wanted_workers(events in prop::collection::vec(event(), 0..60)) {
            let (mut wanted, mut workers) = (3, BTreeMap::<i32, Worker>::new());
            for event in events.into_iter().chain(vec![Event::Pass; 60]) {
                match event {
                    Event::Scale(replicas) => wanted = replicas,
                    Event::Edit => workers.values_mut().filter(|it| it.pod == SERVING.pod).for_each(|it| it.pod = PodState::Running { outdated: true }),
                    Event::Kill(ordinal) => workers.get_mut(&ordinal).into_iter().for_each(|it| (it.pod, it.ready) = (PodState::Missing, false)),
                    Event::Pass => reconcile(wanted, &mut workers)?,
                }
            }
            prop_assert_eq!(workers, (0..wanted).map(|ordinal| (ordinal, SERVING)).collect::<BTreeMap<_, _>>());
        }
    }
}
