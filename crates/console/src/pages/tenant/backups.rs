//! A tenant's Backups, on a time line and in a table.

use std::cmp::Reverse;

use axum::extract::Path;
use berth_api::{Backup, TenantCluster};
use berth_plan::backup::schedule;
use berth_plan::objects::Typed;
use jiff::{SignedDuration, Timestamp};
use maud::{Markup, html};

use super::{frame, missing};
use crate::html::{Page, Result, link, widgets};
use crate::mirror::Selection;
use crate::pages::actions::Action;
use crate::pages::tenant_path;
use crate::summary::{State, Tone};
use crate::visit::Visit;

const MOST_SHOWN: usize = 100;
const SHORTEST: SignedDuration = SignedDuration::from_mins(1);

pub async fn page(visit: Visit, Path((namespace, name)): Path<(String, String)>) -> Result<Page> {
    let Some(tenant) = visit.one::<TenantCluster>(&namespace, &name).await? else {
        return missing(&visit, &namespace, &name).await;
    };
    let may_restore = Action::Restore.is_offered(&visit, &tenant).await?;
    let restore = may_restore.then(|| format!("{}/{}", tenant_path(&namespace, &name), Action::Restore));
    let content = match newest_first(&visit, &namespace, &name).await {
        Err(problem) => problem.panel(),
        Ok(backups) if backups.is_empty() => widgets::nothing(
            "No backups in a bucket",
            "Backups to a file are not listed. Set `spec.backup.schedule` to back up to a bucket regularly.",
        ),
        Ok(backups) => {
            let rows = backups.iter().map(|backup| (widgets::id(backup), row(backup, restore.as_deref())));
            html! {
                (widgets::card("Timeline", &time_line(&tenant, &backups)))
                (widgets::table(["Backup", "State", "Begun", "Holds", "File", ""], rows))
            }
        }
    };
    frame(&visit, &tenant, "/backups", &content).await
}

pub async fn newest_first(visit: &Visit, namespace: &str, tenant: &str) -> Result<Vec<Backup>> {
    let all = visit.all::<Backup>(Selection::within(namespace)).await?;
    let mut own: Vec<_> = all.values().filter(|backup| *backup.spec.cluster == *tenant).collect();
    own.sort_by_key(|backup| Reverse(backup.created_at()));
    Ok(own.into_iter().take(MOST_SHOWN).map(|backup| Backup::clone(backup)).collect())
}

/// If it can be restored from.
pub fn file(backup: &Backup) -> Option<&str> {
    backup.status.as_ref()?.url.as_deref().filter(|_| backup.has_succeeded())
}

fn state(backup: &Backup) -> State<'_> {
    if backup.has_succeeded() { State::plain(Tone::Ready, "Succeeded") } else { State::of(backup) }
}

fn row(backup: &Backup, restore: Option<&str>) -> [Markup; 6] {
    let status = backup.status.clone().unwrap_or_default();
    let holds = status
        .objects
        .map(|objects| html! { (objects) " objects" small { (status.volumes.unwrap_or_default()) " volumes" } });
    let restore = restore.filter(|_| file(backup).is_some()).map(|path| link(path, &[("backup", backup.name())]));
    [
        html! { b { (backup.name()) } small { @if schedule::has_made(backup) { "Scheduled" } @else { "On request" } } },
        widgets::state(state(backup)),
        widgets::time(backup.created_at()),
        widgets::or_dash(holds),
        widgets::or_dash(file(backup).map(|url| html! { code { (url) } })),
        html! { @if let Some(path) = restore { a.button href=(path) { "Restore" } } },
    ]
}

/// From the oldest to now. The next that is due stands apart, since it would crowd the rest together.
fn time_line(tenant: &TenantCluster, backups: &[Backup]) -> Markup {
    let now = Timestamp::now();
    let due = tenant.status.as_ref().and_then(|status| status.backup_due_at).filter(|due| *due > now);
    let start = backups.iter().map(Typed::created_at).min().unwrap_or(now);
    let (length, width) = (now.duration_since(start).max(SHORTEST), if due.is_some() { 75.0 } else { 100.0 });
    let place =
        |time: Timestamp| format!("{:.1}%", width * time.duration_since(start).div_duration_f64(length).min(1.0));
    let (good, present) = (backups.iter().filter(|backup| backup.has_succeeded()).count(), format!("{width}%"));
    html! {
        svg.timeline role="img" aria-label={ (good) " of " (backups.len()) " backups have succeeded" } {
            line x1="0" x2=(present) y1="16" y2="16" {}
            line x1=(present) x2=(present) y1="8" y2="24" {}
            text x="-7" y="50" { (widgets::date(start)) }
            text x=(present) y="50" text-anchor="middle" { "Now" }
            @if let Some(due) = due {
                line.future x1=(present) x2="100%" y1="16" y2="16" {}
                circle.due cx="100%" cy="16" r="6" { title { "Due " (widgets::date(due)) } }
                text x="100%" dx="7" y="50" text-anchor="end" { "Next" }
            }
            @for backup in backups.iter().rev() {
                @let state = state(backup);
                circle.(state.tone.name()) cx=(place(backup.created_at())) cy="16" r="7" {
                    title { (widgets::date(backup.created_at())) ": " (state.label) }
                }
            }
        }
    }
}
