//! A newer version of Kubernetes.

use anyhow::bail;
use axum::response::Response;
use berth_api::minors::MINORS;
use berth_api::version::Version;
use berth_client::upgrade::{Upgrade, reached};
use berth_plan::objects::kind;
use berth_plan::tenant::upgrade;
use maud::html;

use super::Context;
use crate::activity::Outcome;
use crate::html::form::Dialog;
use crate::html::{Problem, Result, widgets};

const NOT_OFFERED: &str = "has no images here, or the namespace's policy does not allow it";

/// The newer versions with an available patch of each minor on the way, the oldest first.
fn reachable(now: Version, available: &[Version]) -> Vec<Version> {
    let has_way = |wanted| upgrade::path(now, wanted, available).iter().all(|it| available.contains(it));
    available.iter().rev().copied().filter(|it| *it > now && has_way(*it)).collect()
}

pub async fn form(context: &Context) -> Result<Dialog<'static>> {
    let (Context { visit, fields, target, name }, tenant) = (context, context.tenant().await?);
    let about = "Berth upgrades the control plane and then the workers, one minor version at a time. You cannot return to an older minor version.";
    let dialog = |controls| Dialog::new(format!("Upgrade {name}"), about, "Upgrade", controls);
    let Some(now) = reached(&tenant) else {
        let why = html! { p { "The tenant has not started yet. Wait for it, or change its " code { "spec.version" } " with kubectl." } };
        return Ok(Dialog { submit: None, ..dialog(why) });
    };
    let versions = visit.choices(&target.namespace).await?.versions;
    let newer: Vec<_> = reachable(now, &versions).into_iter().map(|it| (it.to_string(), it.to_string())).collect();
    if newer.is_empty() {
        let newest = if MINORS.iter().all(|minor| minor.version.minor <= now.minor) {
            "The console knows no newer version. To name one yourself, use `berth upgrade`.".to_owned()
        } else {
            format!("The next minor version {NOT_OFFERED}. To learn which, try it with `berth upgrade`.")
        };
        let newest = widgets::prose(&newest);
        let why = html! { p { "The tenant runs " (now.to_string()) ". " (newest) } };
        return Ok(Dialog { submit: None, ..dialog(why) });
    }
    let may_choose = !tenant.spec.upgrade_machines && visit.may("create", &kind::OPERATION, &target.namespace).await?;
    Ok(dialog(html! {
        (fields.control("version", "Version", &format!("It runs {now} now.")).select(newer))
        @if may_choose {
            @let label = "Also upgrade joined machines";
            (fields.control("machines", label, "Workers in a worker pool are always upgraded.").checkbox(true))
        } @else if !tenant.spec.upgrade_machines {
            p.faint { "Joined machines stay as they are, since you may not create Operations." }
        }
    }))
}

pub async fn submit(context: &Context) -> Result<Response> {
    let Context { visit, fields, target, name } = context;
    let version: Version = fields.parse("version")?.ok_or_else(|| Problem::bad_input("choose a version"))?;
    let skips_machines = fields.get("machines").is_none() && !context.tenant().await?.spec.upgrade_machines;
    let available = visit.choices(&target.namespace).await?.versions;
    let upgrade = Upgrade { version, via: available.clone(), skips_machines };
    let check = move |path: &[Version]| match path.iter().find(|it| !available.contains(it)) {
        Some(missing) => bail!("the upgrade needs {missing}, which {NOT_OFFERED}"),
        None => Ok(()),
    };
    context.start(format!("Upgrade {name} to {version}"), |target, name| async move {
        Box::pin(upgrade.run(&target, &name, check)).await.map(|()| Outcome::default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_version_is_offered_beyond_a_missing_minor() {
        let [old, now, next, far] = [(33, 4), (34, 3), (35, 1), (37, 2)].map(|(minor, patch)| Version { minor, patch });
        assert_eq!(reachable(old, &[far, next, now, old]), [now, next]);
        assert_eq!(reachable(now, &[far, now, old]), []);
    }
}
