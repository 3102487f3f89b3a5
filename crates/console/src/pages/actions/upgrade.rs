//! A newer version of Kubernetes.

use anyhow::bail;
use axum::response::Response;
use berth_api::version::Version;
use berth_client::upgrade::{Upgrade, reached};
use berth_plan::objects::kind;
use maud::html;

use super::Context;
use crate::activity::Outcome;
use crate::html::form::Dialog;
use crate::html::{Problem, Result};

pub async fn form(context: &Context) -> Result<Dialog<'static>> {
    let (Context { visit, fields, target, name }, tenant) = (context, context.tenant().await?);
    let about =
        "The control plane goes first and its workers follow, one minor at a time. A minor cannot be taken back.";
    let dialog = |controls| Dialog::new(format!("Upgrade {name}"), about, "Upgrade", controls);
    let Some(now) = reached(&tenant) else {
        let why = html! { p { "The tenant has never run. Change its " code { "spec.version" } " instead." } };
        return Ok(Dialog { submit: None, ..dialog(why) });
    };
    let versions = visit.choices(&target.namespace).await?.versions;
    let newer: Vec<_> =
        versions.iter().rev().filter(|it| **it > now).map(|it| (it.to_string(), it.to_string())).collect();
    if newer.is_empty() {
        let why =
            html! { p { "The tenant runs " (now.to_string()) ", and nothing newer is available in its namespace." } };
        return Ok(Dialog { submit: None, ..dialog(why) });
    }
    let may_choose = !tenant.spec.upgrade_machines && visit.may("create", &kind::OPERATION, &target.namespace).await?;
    Ok(dialog(html! {
        (fields.control("version", "Version", &format!("It runs {now} now.")).select(newer))
        @if may_choose {
            @let label = "Also upgrade joined machines";
            (fields.control("machines", label, "The workers of pools follow in any case.").checkbox(true))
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
        Some(missing) => bail!("the way leads through {missing}, which is not available in this namespace"),
        None => Ok(()),
    };
    context.start(format!("Upgrade {name} to {version}"), |target, name| async move {
        Box::pin(upgrade.run(&target, &name, check)).await.map(|()| Outcome::default())
    })
}
