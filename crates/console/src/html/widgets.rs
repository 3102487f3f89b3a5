//! Small parts that several pages have.

use berth_api::condition::Condition;
use berth_client::time::time_between;
use berth_plan::objects::Typed;
use jiff::Timestamp;
use maud::{Markup, Render, html};

use crate::summary::{Requests, State, Tone};

pub fn heading(title: &str, about: &str, actions: &Markup) -> Markup {
    html! { header.heading { div { h1 { (title) } p { (about) } } div.actions { (actions) } } }
}

/// The way back, as names with their paths.
pub fn trail(steps: &[(&str, &str)]) -> Markup {
    html! { nav.trail aria-label="Breadcrumbs" { @for (name, path) in steps { a href=(path) { (name) } } } }
}

/// Each with its label, its path, and whether it is open.
pub fn tabs<const N: usize>(tabs: [(&str, String, bool); N]) -> Markup {
    html! {
        nav.tabs aria-label="Tabs" {
            @for (label, path, is_open) in tabs { a href=(path) aria-current=[is_open.then_some("page")] { (label) } }
        }
    }
}

pub fn card(title: &str, content: &Markup) -> Markup {
    html! { section.card { h2 { (title) } (content) } }
}

pub fn empty(title: &str, content: &Markup) -> Markup {
    html! { div.empty { h2 { (title) } (content) } }
}

/// For a list with nothing in it.
pub fn nothing(title: &str, advice: &str) -> Markup {
    empty(title, &html! { p { (prose(advice)) } })
}

pub fn callout(tone: Tone, title: &str, content: &Markup) -> Markup {
    html! { div.callout.(tone.name()) { h2 { (title) } (content) } }
}

/// Berth's messages put commands between backticks.
pub fn prose(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } }
    }
}

pub fn badge(state: State) -> Markup {
    html! { span.badge.(state.tone.name()) { (state.label) } }
}

pub fn state(state: State) -> Markup {
    html! { (badge(state)) @if !state.message.is_empty() { small.clipped title=(state.message) { (state.message.replace('`', "")) } } }
}

/// Its name, above its namespace.
pub fn name(resource: &impl Typed, path: Option<&str>) -> Markup {
    html! {
        @if let Some(path) = path { a.name href=(path) { (resource.name()) } } @else { b { (resource.name()) } }
        @if !resource.namespace_name().is_empty() { small { (resource.namespace_name()) } }
    }
}

pub fn or_dash(value: Option<impl Render>) -> Markup {
    html! { @if let Some(value) = value { (value) } @else { span.none { "–" } } }
}

pub fn count((ready, wanted): (i32, i32)) -> Markup {
    html! { (ready) span.faint { " / " (wanted) } }
}

/// With no seconds, which would change the page all the time.
pub fn time(time: Timestamp) -> Markup {
    let now = Timestamp::now();
    let length = match time.duration_since(now).abs().as_secs() {
        ..60 => None,
        60..120 => Some("1m".to_owned()),
        _ => Some(time_between(Some(time.min(now)), Some(time.max(now)))),
    };
    let text = match length {
        None if time > now => "in under a minute".to_owned(),
        None => "just now".to_owned(),
        Some(length) if time > now => format!("in {length}"),
        Some(length) => format!("{length} ago"),
    };
    html! { time datetime=(format!("{time:.0}")) title=(date(time)) { (text) } }
}

pub fn date(time: Timestamp) -> String {
    time.strftime("%F %R UTC").to_string()
}

pub fn size(bytes: f64) -> String {
    let mebibytes = bytes / f64::from(1 << 20);
    if mebibytes < 1024.0 { format!("{mebibytes:.0} MiB") } else { format!("{:.1} GiB", mebibytes / 1024.0) }
}

pub fn requests(Requests { cores, bytes }: Requests) -> Markup {
    or_dash((cores > 0.0 || bytes > 0.0).then(|| html! { (format!("{cores:.2} CPU")) small { (size(bytes)) } }))
}

pub fn progress(done: usize, total: usize) -> Markup {
    html! {
        span.progress { progress value=(done) max=(total.max(1)) aria-label="Nodes done" {} (done) " of " (total) }
    }
}

/// Those with no value are left out.
pub fn facts<const N: usize>(facts: [(&str, Option<Markup>); N]) -> Markup {
    html! {
        dl.facts {
            @for (name, value) in facts { @if let Some(value) = value { div { dt { (name) } dd { (value) } } } }
        }
    }
}

/// An id lets the script keep a row, with its focus and its tick, while others come and go.
pub fn id(resource: &impl Typed) -> String {
    format!("{}/{}", resource.namespace_name(), resource.name())
}

/// Each row comes with its id.
pub fn table<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = (String, [Markup; N])>) -> Markup {
    let section = columns[0].to_lowercase().replace(' ', "-");
    html! {
        div.table { table {
            thead { tr { @for column in columns { th scope="col" { (column) } } } }
            tbody {
                @for (id, cells) in rows {
                    tr id={ (section) ":" (id) } {
                        @for (column, cell) in columns.iter().zip(cells) { td data-label=(column) { div { (cell) } } }
                    }
                }
            }
        } }
    }
}

pub fn conditions(conditions: &[Condition]) -> Markup {
    let row = |condition: &Condition| {
        let state = State::of_condition(Some(condition));
        let cells = [
            html! { b { (condition.type_) } },
            badge(State { label: &condition.status, ..state }),
            or_dash((condition.reason != condition.type_).then_some(&condition.reason)),
            time(condition.last_transition_time.0),
            html! { span.message { (condition.message) } },
        ];
        (condition.type_.clone(), cells)
    };
    if conditions.is_empty() {
        return nothing(
            "No conditions yet",
            "The operator has not looked at this resource. `berth doctor` checks that the operator runs.",
        );
    }
    table(["Condition", "Status", "Reason", "Changed", "Message"], conditions.iter().map(row))
}

/// A form of one button.
pub fn button(label: &str, path: &str) -> Markup {
    html! { form method="post" action=(path) { button { (label) } } }
}
