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

use anyhow::Result;
use berth_e2e::{Kubectl, Run, step};
use serde_json::Value;

/// Applies without the OpenAPI document, which takes an API server seconds of CPU time to make.
fn put(kubectl: &Kubectl, object: &Value) -> Result<()> {
    kubectl.command("apply --server-side --validate=false --filename=-").run_with(&object.to_string()).map(drop)
}
