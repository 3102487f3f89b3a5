//! Approves the machines of the inventory.

use anyhow::{Context, Result};
use berth_api::Host;
use berth_plan::host as plan;

use crate::Target;

pub async fn find(target: &Target, name: &str) -> Result<Host> {
    let host = target.cluster.get_as(&plan::key(name)).await?;
    host.with_context(|| format!("there is no Host {name}; `berth host list` shows all"))
}

pub async fn approve(target: &Target, name: &str) -> Result<()> {
    let (before, note) = (find(target, name).await?.spec, |line: String| target.reporter.note(&line));
    target.cluster.patch(&plan::key(name), &plan::approval()).await?;
    note(format!("Host {name} is approved."));
    if let Some(binding) = before.binding {
        note(format!(
            "Namespace {} still has it. To pass it to another, approve it again once it is free.",
            binding.namespace
        ));
    } else if let Some(namespace) = before.used_by {
        note(format!("Other namespaces may now take it, although a tenant of {} was root on it.", &*namespace));
    }
    Ok(())
}
