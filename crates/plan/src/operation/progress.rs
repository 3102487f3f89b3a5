//! The state machine of an Operation.
//!
//! ```text
//!                       ┌───────── step done, or skip ────────┐
//!                       ▼                                     │
//! Claiming ──► Before a step ──► Running ──► Failed ──────────┤
//!                       ▲           │          │ retry        ▼ last step, or cancel
//!                       └───────────┴──────────┘          Releasing ──► history
//! ```

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use berth_api::Operation;
use berth_api::operation::{Action, Mode, Request, Step, TaskPhase, TaskStatus};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::Stored;
use super::runbook::{NodeGroup, Runbook};
use crate::calendar;

const MOST_REMEMBERED: usize = 100;
const BEGUN: &str = "the agent has begun";
const LONGEST_NOTE: usize = 1600;
/// For an agent to report that its step ran out of time, with the step's output.
const TIME_TO_REPORT: SignedDuration = SignedDuration::from_secs(20);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    /// Why it was refused, which is final.
    pub refusal: Option<String>,
    /// The group that is under way.
    #[serde(rename = "leg")]
    pub node_group: usize,
    /// One for each group that has begun.
    #[serde(rename = "tallies")]
    pub counts_by_group: Vec<Counts>,
    pub tasks: Vec<Task>,
    /// From the latest.
    pub history: VecDeque<TaskStatus>,
    pub heard: BTreeMap<Request, String>,
    pub paused: bool,
    pub finished_at: Option<Timestamp>,
}

impl Stored for Progress {
    const SUFFIX: &'static str = "ledger";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    pub begun: usize,
    pub succeeded: usize,
    pub skipped: usize,
    pub started_at: Option<Timestamp>,
    pub last_ended_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub node: String,
    pub state: State,
    pub step: usize,
    pub tries: u32,
    pub since: Timestamp,
    pub is_begun: bool,
    pub started_at: Timestamp,
    pub note: String,
    pub skipped: Vec<Action>,
    /// The boot id that its agent last reported.
    pub boot: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Claiming,
    Before,
    Running,
    Failed,
    Releasing(TaskPhase),
}

/// What came of the work that a task's state calls for.
#[derive(Clone, Debug, PartialEq)]
pub enum Seen {
    Pending(String),
    /// The agent is at it.
    Begun,
    /// With a boot id, if an agent did it.
    Done(Option<String>),
    Failed(String),
    NodeGone,
}

/// What the user asks for at present.
#[derive(Clone, Debug, Default)]
pub struct Controls {
    pub is_controlled: bool,
    pub paused: bool,
    pub cancelled: bool,
    pub requests: BTreeMap<Request, String>,
}

impl Controls {
    pub fn of(operation: &Operation) -> Self {
        let (spec, asked) =
            (&operation.spec, |it: Request| Some((it, operation.annotations().get(it.annotation())?.clone())));
        Self {
            is_controlled: spec.mode == Mode::Controlled,
            paused: spec.paused,
            cancelled: spec.cancelled || operation.metadata.deletion_timestamp.is_some(),
            requests: Request::ALL.into_iter().filter_map(asked).collect(),
        }
    }
}

/// A reason and a message for an Event.
pub type News = (&'static str, String);

impl Progress {
    /// Whoever may write ConfigMaps in the namespace can edit both, and the rest of this module relies on this.
    pub fn fits(&self, runbook: &Runbook) -> bool {
        let is_sound = |node_group: &NodeGroup| {
            (1..=node_group.shown.len()).contains(&node_group.steps.len()) && node_group.pace.concurrency <= 100
        };
        let has_step = |task: &Task| {
            let steps = runbook.node_groups.get(self.node_group).map_or(0, |node_group| node_group.steps.len());
            task.step < steps + usize::from(matches!(task.state, State::Releasing(_)))
        };
        runbook.node_groups.iter().all(is_sound) && self.tasks.len() <= 100 && self.tasks.iter().all(has_step)
    }

    /// `seen` is by node. Returns what the user's requests have done.
    pub fn advance(
        &mut self,
        runbook: &Runbook,
        controls: &Controls,
        seen: &BTreeMap<String, Seen>,
        now: Timestamp,
    ) -> Vec<News> {
        let is_new = |(request, value): &(&Request, &String)| self.heard.get(request) != Some(value);
        let asked: BTreeSet<_> = controls.requests.iter().filter(is_new).map(|(request, _)| *request).collect();
        self.heard.extend(controls.requests.clone());
        let mut news = Vec::new();
        if std::mem::replace(&mut self.paused, controls.paused) != controls.paused {
            let (paused, resumed) = (("Paused", "no further step begins"), ("Resumed", "steps begin again"));
            let (reason, message) = if self.paused { paused } else { resumed };
            news.push((reason, message.to_owned()));
        }

        if let Some(node_group) = runbook.node_groups.get(self.node_group) {
            // A request is about what its sender could see, and not about what this reconcile finds.
            let held: Vec<_> =
                self.tasks.iter().filter(|it| it.state == State::Before).map(|it| it.node.clone()).collect();
            for mut task in std::mem::take(&mut self.tasks) {
                let (was, seen) = (task.state, seen.get(&task.node));
                if let (State::Releasing(phase), Some(Seen::Done(_) | Seen::NodeGone)) = (was, seen) {
                    self.close(&task, node_group, phase, now);
                    continue;
                }
                if let Some(seen) = seen {
                    task.take_in(seen, node_group, now);
                }
                if was == State::Failed {
                    news.extend(task.answer(&asked, node_group, now));
                }
                if controls.cancelled {
                    task.cancel(node_group, now);
                }
                self.tasks.push(task);
            }
            if !controls.paused && !controls.cancelled && self.tasks.iter().all(|task| task.state != State::Failed) {
                self.begin_nodes(node_group, now);
                let is_open = opening(node_group, now).is_none();
                for task in self.tasks.iter_mut().filter(|it| it.state == State::Before && (it.step > 0 || is_open)) {
                    let is_resumed = asked.contains(&Request::Resume) && held.contains(&task.node);
                    if controls.is_controlled && is_resumed {
                        news.push((
                            "Resumed",
                            format!("{:?} begins on {}", task.current(node_group).action, task.node),
                        ));
                    }
                    if !controls.is_controlled || is_resumed {
                        task.enter(State::Running, now);
                    }
                }
            }
            let counts = self.counts();
            if self.tasks.is_empty() && counts.succeeded + counts.skipped == node_group.nodes.len() {
                self.node_group += 1;
            }
        }
        if self.tasks.is_empty() && (controls.cancelled || self.node_group >= runbook.node_groups.len()) {
            self.finished_at.get_or_insert(now);
        }
        news
    }

    pub fn counts(&self) -> Counts {
        self.counts_by_group.get(self.node_group).cloned().unwrap_or_default()
    }

    fn counts_mut(&mut self) -> &mut Counts {
        self.counts_by_group.resize(self.node_group + 1, Counts::default());
        &mut self.counts_by_group[self.node_group]
    }

    /// When the group's pause and window next let a node begin. `None` if they do now.
    pub fn next_start(&self, node_group: &NodeGroup, now: Timestamp) -> Option<Timestamp> {
        let rested = self
            .counts()
            .last_ended_at
            .zip(node_group.pace.pause.as_ref())
            .map(|(end, pause)| calendar::after(end, pause.duration()));
        rested.filter(|rested| *rested > now).or_else(|| opening(node_group, now))
    }

    fn begin_nodes(&mut self, node_group: &NodeGroup, now: Timestamp) {
        while self.tasks.len() < usize::from(node_group.pace.concurrency) && self.next_start(node_group, now).is_none()
        {
            let Some(node) = node_group.nodes.get(self.counts().begun).cloned() else { return };
            let counts = self.counts_mut();
            counts.begun += 1;
            counts.started_at.get_or_insert(now);
            let (state, skipped) = (State::Claiming, Vec::new());
            self.tasks.push(Task {
                node,
                state,
                step: 0,
                tries: 0,
                since: now,
                is_begun: false,
                started_at: now,
                note: String::new(),
                skipped,
                boot: None,
            });
        }
    }

    fn close(&mut self, task: &Task, node_group: &NodeGroup, phase: TaskPhase, now: Timestamp) {
        let counts = self.counts_mut();
        counts.succeeded += usize::from(phase == TaskPhase::Succeeded);
        counts.skipped += usize::from(phase == TaskPhase::Skipped);
        counts.last_ended_at = Some(now);
        self.history.push_front(TaskStatus { finished_at: Some(now), ..task.status(node_group) });
        self.history.truncate(MOST_REMEMBERED);
    }
}

fn opening(node_group: &NodeGroup, now: Timestamp) -> Option<Timestamp> {
    calendar::next_opening(node_group.pace.window.as_ref()?, now).unwrap_or(Some(Timestamp::MAX))
}

impl Task {
    pub fn current<'a>(&self, node_group: &'a NodeGroup) -> &'a Step {
        &node_group.steps[self.step.min(node_group.steps.len() - 1)]
    }

    /// Tells this try of this step from all others.
    pub fn order_id(&self) -> String {
        format!("{}.{}", self.step, self.tries)
    }

    fn enter(&mut self, state: State, now: Timestamp) {
        (self.state, self.since, self.is_begun) = (state, now, false);
        self.note.clear();
    }

    fn say(&mut self, note: &str) {
        note[note.ceil_char_boundary(note.len().saturating_sub(LONGEST_NOTE))..].clone_into(&mut self.note);
    }

    fn pass(&mut self, node_group: &NodeGroup, now: Timestamp) {
        (self.step, self.tries) = (self.step + 1, 0);
        self.enter(
            if self.step < node_group.steps.len() { State::Before } else { State::Releasing(TaskPhase::Succeeded) },
            now,
        );
    }

    fn take_in(&mut self, seen: &Seen, node_group: &NodeGroup, now: Timestamp) {
        let step = self.current(node_group);
        let limit = node_group.timeout(step);
        let grace = if step.action.is_on_the_node() { TIME_TO_REPORT } else { SignedDuration::ZERO };
        let is_overdue = now.duration_since(self.since) > limit.saturating_add(grace);
        match (self.state, seen) {
            (state, Seen::NodeGone) if !matches!(state, State::Releasing(_)) => {
                self.enter(State::Releasing(TaskPhase::Skipped), now);
                self.say("the Node has left the cluster");
            }
            (State::Claiming, Seen::Done(_)) => self.enter(State::Before, now),
            // Also after it was given up on, or a retry would repeat it.
            (State::Running | State::Failed, Seen::Done(boot)) => {
                self.boot = boot.clone().or(self.boot.take());
                self.pass(node_group, now);
            }
            (State::Running, Seen::Failed(output)) => {
                self.state = State::Failed;
                self.say(output);
            }
            // The agent counts its time from here.
            (State::Running, Seen::Begun) if !self.is_begun => {
                (self.is_begun, self.since, self.note) = (true, now, BEGUN.into());
            }
            (State::Running, Seen::Pending(_) | Seen::Begun) if is_overdue => {
                self.state = State::Failed;
                let note = if let Seen::Pending(note) = seen { note } else { BEGUN };
                self.say(&format!("it did not end within {limit:#}: {note}"));
            }
            (State::Running | State::Claiming, Seen::Pending(note)) => self.say(note),
            _ => {}
        }
    }

    fn answer(&mut self, asked: &BTreeSet<Request>, node_group: &NodeGroup, now: Timestamp) -> Option<News> {
        let request = asked.iter().find(|it| **it != Request::Resume).filter(|_| self.state == State::Failed)?;
        let action = self.current(node_group).action;
        let what = format!("{action:?} on {}", self.node);
        if *request == Request::Retry {
            self.tries += 1;
            self.enter(State::Before, now);
            return Some(("Retried", what));
        }
        self.skipped.push(action);
        if *request == Request::SkipNode {
            self.enter(State::Releasing(TaskPhase::Skipped), now);
            return Some(("Skipped", format!("{what}, and the steps after it")));
        }
        self.pass(node_group, now);
        Some(("Skipped", what))
    }

    fn cancel(&mut self, node_group: &NodeGroup, now: Timestamp) {
        let must_end = self.state == State::Running && self.current(node_group).action.is_delicate();
        if !must_end && !matches!(self.state, State::Releasing(_)) {
            self.enter(State::Releasing(TaskPhase::Cancelled), now);
        }
    }

    pub fn status(&self, node_group: &NodeGroup) -> TaskStatus {
        let phase = match self.state {
            State::Claiming => TaskPhase::Queued,
            State::Before => TaskPhase::Held,
            State::Running => TaskPhase::Running,
            State::Failed => TaskPhase::Failed,
            State::Releasing(phase) => phase,
        };
        let step = node_group.steps.get(self.step).filter(|_| !matches!(self.state, State::Releasing(_)));
        TaskStatus {
            node: self.node.clone(),
            group: node_group.name.clone(),
            phase,
            step: step.map(|step| step.action),
            step_number: step.map(|_| self.step + 1),
            step_started_at: step.map(|_| self.since),
            skipped_steps: self.skipped.clone(),
            message: Some(self.note.clone()).filter(|note| !note.is_empty()),
            started_at: self.started_at,
            finished_at: None,
        }
    }
}
