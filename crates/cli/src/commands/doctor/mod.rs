//! `berth doctor`. It only reads, and does not wake a tenant.

mod management;
mod tenant;

use anyhow::{Result, ensure};
use berth_client::diagnosis::{Finding, Level};
use serde_json::json;

use crate::output::{self, Data, harmless};
use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    /// A tenant to check as well
    name: Option<String>,
    /// Print the findings as data
    #[arg(short, long)]
    output: Option<Data>,
}

fn lines(Finding { check, level, message, mend }: &Finding) -> String {
    let level = match level {
        Level::Ok => "ok",
        Level::Warning => "warn",
        Level::Failure => "FAIL",
    };
    let mend = mend.as_ref().map(|mend| format!("\n{:21}To fix it, {}.", "", harmless(mend)));
    format!("{level:6}{check:15}{}{}", harmless(message), mend.unwrap_or_default())
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.bare_target().await?;
        let mut findings = management::check(&target).await?;
        if let Some(name) = &self.name {
            match target.tenant(name).await {
                Ok(found) => findings.extend(tenant::check(&target, &found).await),
                Err(error) => findings.push(Finding::failure(
                    "tenant",
                    format!("{error:#}"),
                    "check its name and its namespace with `berth list -A`",
                )),
            }
        }
        match self.output {
            Some(format) => format.print(&json!({ "findings": findings }))?,
            None => output::print(&findings.iter().map(lines).collect::<Vec<_>>().join("\n"))?,
        }
        let failed: Vec<_> = findings.iter().filter(|it| it.level == Level::Failure).map(|it| it.check).collect();
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        Ok(())
    }
}
