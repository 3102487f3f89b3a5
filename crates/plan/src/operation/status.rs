//! What an Operation shows.

use berth_api::Reason;
use berth_api::operation::{GroupStatus, OperationStatus, Phase, TaskPhase};
use jiff::Timestamp;

use super::progress::{Controls, Progress, State};
use super::runbook::Runbook;
use crate::verdict::{Cause, Verdict};

const MOST_NEXT: usize = 10;

/// All but the conditions, and the verdict for `Ready`.
pub fn draw(runbook: &Runbook, progress: &Progress, controls: &Controls, now: Timestamp) -> (OperationStatus, Verdict) {
    let groups = runbook.node_groups.iter().enumerate().map(|(number, node_group)| {
        let counts = progress.counts_by_group.get(number).cloned().unwrap_or_default();
        GroupStatus {
            name: node_group.name.clone(),
            steps: node_group.shown.clone(),
            nodes: node_group.nodes.len(),
            succeeded: counts.succeeded,
            skipped: counts.skipped,
            next: node_group.nodes.iter().skip(counts.begun).take(MOST_NEXT).cloned().collect(),
            started_at: counts.started_at,
            finished_at: counts.last_ended_at.filter(|_| number < progress.node_group),
        }
    });
    let groups: Vec<_> = groups.collect();
    let ended: usize = groups.iter().map(|group| group.succeeded + group.skipped).sum();

    let node_group = runbook.node_groups.get(progress.node_group);
    let mut tasks: Vec<_> =
        node_group.iter().flat_map(|node_group| progress.tasks.iter().map(|task| task.status(node_group))).collect();
    tasks.sort_by_key(|task| task.phase != TaskPhase::Failed);
    tasks.extend(progress.history.iter().cloned());

    let (phase, verdict) = judge(runbook, progress, controls, now);
    let status = OperationStatus {
        phase: Some(phase),
        progress: Some(format!("{ended}/{}", groups.iter().map(|group| group.nodes).sum::<usize>())),
        started_at: Some(runbook.started_at),
        finished_at: progress.finished_at,
        groups,
        tasks,
        heard: progress.heard.iter().map(|(request, value)| (request.annotation().to_owned(), value.clone())).collect(),
        ..OperationStatus::default()
    };
    (status, verdict)
}

fn judge(runbook: &Runbook, progress: &Progress, controls: &Controls, now: Timestamp) -> (Phase, Verdict) {
    let not_yet = |phase, reason, message: String| (phase, Err(Cause::new(reason, message)));
    let Some(node_group) = runbook.node_groups.get(progress.node_group) else { return (Phase::Succeeded, Ok(())) };
    let first = |state| {
        let task = progress.tasks.iter().find(|task| task.state == state)?;
        let note = if task.note.is_empty() { String::new() } else { format!(": {}", task.note) };
        Some((format!("{:?} on {}", task.current(node_group).action, task.node), note))
    };
    if progress.finished_at.is_some() {
        not_yet(Phase::Cancelled, Reason::Cancelled, "it was cancelled".into())
    } else if let Some((step, note)) = first(State::Failed) {
        not_yet(Phase::Failed, Reason::StepFailed, format!("{step} failed{note}"))
    } else if let Some((step, note)) = first(State::Running) {
        not_yet(Phase::Running, Reason::Running, format!("{step}{note}"))
    } else if controls.paused && !controls.cancelled {
        not_yet(Phase::Paused, Reason::OnHold, "it is paused".into())
    } else if let Some(turn) =
        progress.next_start(node_group, now).filter(|_| progress.tasks.iter().all(|task| task.step == 0))
    {
        not_yet(Phase::Waiting, Reason::Waiting, format!("the next node may begin at {turn:.0}"))
    } else if let Some((step, _)) = first(State::Before).filter(|_| controls.is_controlled) {
        not_yet(Phase::Held, Reason::OnHold, format!("{step} waits for `berth operation resume`"))
    } else if let Some(task) = progress.tasks.iter().find(|task| task.state == State::Claiming && !task.note.is_empty())
    {
        not_yet(Phase::Waiting, Reason::Waiting, format!("{}: {}", task.node, task.note))
    } else {
        not_yet(Phase::Running, Reason::Running, "between two nodes".into())
    }
}
