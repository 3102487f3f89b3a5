//! Workers that join from anywhere: joining, the tunnel, each exposure, and the addons.

mod addons;
mod exposure;
mod joining;
mod manifests;
mod probes;
mod providers;
mod replicas;
mod streams;
mod tunnel;
mod webhooks;

use std::time::Instant;

use anyhow::{Context, Result};
use berth_e2e::{Kubectl, Run};
use serde_json::Value;

/// One named part of a long test.
fn step(name: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let began = Instant::now();
    work().with_context(|| format!("step failed: {name}"))?;
    eprintln!("{name}: {:.0?}", began.elapsed());
    Ok(())
}

/// Applies without the OpenAPI document, which takes an API server seconds of CPU time to make.
fn put(kubectl: &Kubectl, object: &Value) -> Result<()> {
    kubectl.command("apply --server-side --validate=false --filename=-").run_with(&object.to_string()).map(drop)
}
