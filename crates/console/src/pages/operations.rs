//! Operations, and how far each has come on each node.

use axum::extract::Path;
use axum::response::Response;
use berth_api::Operation;
use berth_api::operation::{GroupStatus, Phase, TaskPhase, TaskStatus};
use berth_client::operation::{Handle, message, phase, purpose};
use berth_plan::objects::{Typed, kind};
use maud::{Markup, Render, html};

use super::list::List;
use super::tenant_path;
use crate::activity::Outcome;
use crate::html::form::Fields;
use crate::html::{Page, Problem, Result, require_name, widgets};
use crate::session::Right;
use crate::summary::{State, Tone};
use crate::visit::Visit;

pub async fn list(visit: Visit, fields: Fields) -> Page {
    let list = List::<Operation>::read(&visit, &fields).await;
    let row = |operation: &Operation| {
        [
            widgets::name(operation, Some(&path(operation.namespace_name(), operation.name()))),
            badge(operation),
            cluster(operation),
            purpose(operation).render(),
            progress(operation),
            widgets::time(operation.created_at()),
        ]
    };
    let nothing =
        widgets::nothing("No operations", "`berth operation create` upgrades or reboots nodes, a few at a time.");
    let body = html! {
        (widgets::heading("Operations", "Steps that are taken on the nodes of a cluster.", &html! {}))
        (list.filters(&html! {}))
        (list.table(["Operation", "Phase", "Cluster", "Kind", "Progress", "Created"], row, &nothing))
    };
    Page::live("Operations", body)
}

pub async fn page(visit: Visit, Path((namespace, name)): Path<(String, String)>) -> Result<Page> {
    let missing = || Problem::missing(format!("there is no Operation {name} in namespace {namespace}"));
    let operation = visit.one::<Operation>(&namespace, &name).await?.ok_or_else(missing)?;
    let may_steer = visit.session.may(Right::to("patch", &kind::OPERATION, &namespace).named(&name)).await?;
    let (status, phase, path) =
        (operation.status.clone().unwrap_or_default(), phase(&operation), path(&namespace, &name));
    let facts = widgets::facts([
        ("Cluster", Some(cluster(&operation))),
        ("Kind", Some(purpose(&operation).render())),
        ("Mode", Some(format!("{:?}", operation.spec.mode).render())),
        ("Progress", Some(progress(&operation))),
        ("Begun", status.started_at.map(widgets::time)),
        ("Ended", status.finished_at.map(widgets::time)),
        ("Status", Some(message(&operation)).filter(|it| !it.is_empty()).map(|it| it.render())),
    ]);
    let body = html! {
        (widgets::trail(&[("Operations", "/operations")]))
        header.heading {
            div.title { h1 { (name) } (badge(&operation)) }
            div.actions {
                @if may_steer && !phase.is_final() {
                    @if operation.spec.paused || phase == Phase::Held {
                        (widgets::button("Resume", &format!("{path}/resume")))
                    }
                    @if !operation.spec.paused { (widgets::button("Pause", &format!("{path}/pause"))) }
                }
            }
        }
        (widgets::card("Details", &facts))
        @if !status.groups.is_empty() {
            h2 { "Groups" }
            (widgets::table(["Group", "Progress", "Steps", "Next nodes"], status.groups.iter().map(group)))
        }
        h2 { "Nodes" }
        @if status.tasks.is_empty() {
            (widgets::nothing("No node has begun", "Each node appears here when its turn comes."))
        } @else {
            @let rows = status.tasks.iter().map(|it| task(it, &status.groups));
            (widgets::table(["Node", "Phase", "Step", "Begun", "Message"], rows))
        }
    };
    Ok(Page::live(name, body))
}

pub async fn pause(visit: Visit, Path((namespace, name)): Path<(String, String)>) -> Result<Response> {
    steer(&visit, &namespace, name, true)
}

pub async fn resume(visit: Visit, Path((namespace, name)): Path<(String, String)>) -> Result<Response> {
    steer(&visit, &namespace, name, false)
}

fn steer(visit: &Visit, namespace: &str, name: String, pauses: bool) -> Result<Response> {
    require_name("namespace", namespace).and(require_name("name", &name))?;
    let title = format!("{} {name}", if pauses { "Pause" } else { "Resume" });
    visit.start(title, (namespace, path(namespace, &name)), |target| async move {
        let handle = Handle { key: target.key(kind::OPERATION, &name), target };
        if pauses { handle.pause().await } else { handle.resume().await }.map(|()| Outcome::default())
    })
}

fn path(namespace: &str, name: &str) -> String {
    format!("/operations/{namespace}/{name}")
}

fn badge(operation: &Operation) -> Markup {
    let tone = match phase(operation) {
        Phase::Succeeded => Tone::Ready,
        Phase::Failed | Phase::Refused => Tone::Failing,
        Phase::Held | Phase::Paused | Phase::Cancelled => Tone::Idle,
        Phase::Pending | Phase::Running | Phase::Waiting => Tone::Working,
    };
    widgets::badge(State::plain(tone, &format!("{:?}", phase(operation))))
}

fn cluster(operation: &Operation) -> Markup {
    match operation.spec.cluster.as_deref() {
        Some(tenant) => html! { a href=(tenant_path(operation.namespace_name(), tenant)) { (tenant) } },
        None => "The management cluster".render(),
    }
}

fn progress(operation: &Operation) -> Markup {
    let groups = operation.status.iter().flat_map(|status| &status.groups);
    let (done, all) = groups.fold((0, 0), |sum, it| (sum.0 + it.succeeded + it.skipped, sum.1 + it.nodes));
    widgets::or_dash((all > 0).then(|| widgets::progress(done, all)))
}

fn group(group: &GroupStatus) -> (String, [Markup; 4]) {
    let cells = [
        html! { b { (group.name) } },
        widgets::progress(group.succeeded + group.skipped, group.nodes),
        html! { div.chips { @for step in &group.steps { span.chip { (format!("{step:?}")) } } } },
        widgets::or_dash((!group.next.is_empty()).then(|| group.next.join(", "))),
    ];
    (group.name.clone(), cells)
}

fn task(task: &TaskStatus, groups: &[GroupStatus]) -> (String, [Markup; 5]) {
    let tone = match task.phase {
        TaskPhase::Succeeded => Tone::Ready,
        TaskPhase::Failed => Tone::Failing,
        TaskPhase::Running => Tone::Working,
        TaskPhase::Queued | TaskPhase::Held | TaskPhase::Skipped | TaskPhase::Cancelled => Tone::Idle,
    };
    let steps = groups.iter().find(|group| group.name == task.group).map(|group| group.steps.len());
    let step = task.step.map(|step| {
        html! {
            (format!("{step:?}"))
            @if let Some((number, all)) = task.step_number.zip(steps) { small { "Step " (number) " of " (all) } }
        }
    });
    let cells = [
        html! { b { (task.node) } small { (task.group) } },
        widgets::badge(State::plain(tone, &format!("{:?}", task.phase))),
        widgets::or_dash(step),
        widgets::time(task.started_at),
        widgets::or_dash(task.message.as_ref().map(|message| html! { span.message { (message) } })),
    ];
    (format!("{}/{}", task.group, task.node), cells)
}
