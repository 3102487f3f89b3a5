//! The user's tasks, and the progress of each.

use axum::extract::Path;
use axum::response::Response;
use maud::{Markup, html};

use crate::activity::{Step, Task};
use crate::html::{Page, Problem, Result, kubeconfig_file, widgets};
use crate::summary::{State, Tone};
use crate::visit::Visit;

pub async fn list(visit: Visit) -> Page {
    let tasks = visit.tasks();
    let row = |task: &Task| {
        let title = html! { a.name href={ "/activity/" (task.id) } { (task.title) } };
        (task.id.clone(), [title, widgets::state(state(task)), widgets::time(task.began)])
    };
    let about = "What you have started in this console. A task stays here for an hour after it ends.";
    let body = html! {
        (widgets::heading("Activity", about, &html! {}))
        @if tasks.is_empty() {
            (widgets::nothing("No tasks", "When you create, upgrade or restore a tenant, its progress appears here."))
        } @else {
            (widgets::table(["Task", "State", "Begun"], tasks.iter().map(row)))
        }
    };
    Page::live("Activity", body)
}

pub async fn page(visit: Visit, Path(id): Path<String>) -> Result<Page> {
    let missing = || Problem::missing("there is no such task: it ended over an hour ago, or the console was restarted");
    let task = visit.tasks().into_iter().find(|task| task.id == id).ok_or_else(missing)?;
    let end = task.end.as_ref().map(|(_, outcome)| outcome.as_ref());
    let outcome = end.and_then(Result::ok);
    let subject = outcome.and_then(|it| it.subject.as_ref()).unwrap_or(&task.subject);
    let body = html! {
        (widgets::trail(&[("Activity", "/activity")]))
        header.heading { div.title { h1 { (task.title) } span role="status" { (widgets::badge(state(&task))) } } }
        div.card.dialog {
            ol.steps {
                @for (index, it) in task.steps.iter().enumerate() {
                    (step(it, index + 1 == task.steps.len() && matches!(end, Some(Err(_)))))
                }
            }
            @match end {
                None => p.faint { "You can leave this page, and find the task again under Activity." },
                Some(Err(why)) => div.callout.failing role="alert" { p.message { (widgets::prose(why)) } },
                Some(Ok(_)) => {}
            }
            div #buttons .actions {
                a.button.primary[outcome.is_some()] href=(subject) { (destination(subject)) }
                @if outcome.is_some_and(|it| it.kubeconfig.is_some()) {
                    (widgets::button("Download its kubeconfig", &format!("/activity/{id}/kubeconfig")))
                    span.faint { "You can download it only once." }
                }
            }
        }
    };
    Ok(Page::live(task.title.clone(), body))
}

pub async fn kubeconfig(visit: Visit, Path(id): Path<String>) -> Result<Response> {
    let gone = || Problem::missing("the kubeconfig is handed out once, and is no longer here");
    visit.take_kubeconfig(&id).map(|(tenant, content)| kubeconfig_file(&tenant, content)).ok_or_else(gone)
}

fn state(task: &Task) -> State<'_> {
    match &task.end {
        None => {
            let reason = task.steps.iter().rev().find_map(|step| step.reason.as_deref());
            State { message: reason.unwrap_or_default(), ..State::plain(Tone::Working, "Running") }
        }
        Some((_, Ok(_))) => State::plain(Tone::Ready, "Done"),
        Some((_, Err(why))) => State { message: why, ..State::plain(Tone::Failing, "Failed") },
    }
}

fn step(Step { text, reason }: &Step, was_the_end: bool) -> Markup {
    let tone = match reason {
        Some(_) => Tone::Working,
        None if was_the_end => Tone::Idle,
        None => Tone::Ready,
    };
    html! { li.(tone.name()) { (text) @if let Some(reason) = reason { small { (widgets::prose(reason)) } } } }
}

fn destination(path: &str) -> &'static str {
    match path.split(['/', '?']).nth(1) {
        Some("tenants") => "Go to the tenant",
        Some("operations") => "Go to the operation",
        Some("hosts") => "Go to the hosts",
        Some("pools") => "Go to the pools",
        _ => "Go to the tenants",
    }
}
