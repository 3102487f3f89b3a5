//! Hosts: how they enrol, what is said of them, and how pools take and give them back.
//!
//! ```text
//!          claim             too many, unfit, or broken        drained              agent has cleaned
//! free ──────────► Bound ─────────────────────────► Draining ───────────► Cleaning ──────────────────► free
//! ```
//!
//! The pool takes the first three steps and the Host's own round the last. Each is one compare-and-swap on the Host's spec.

pub mod claims;
pub mod door;
pub mod enrolment;
pub mod health;
#[cfg(test)]
mod simulation;

use berth_api::Host;
use berth_api::host::protocol::Standing;
use berth_api::host::{Binding, BindingState, Phase};
use berth_api::names::digest;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::objects::{Key, kind};

pub const ROLE: &str = "host";

pub fn key(name: &str) -> Key {
    Key::new(kind::HOST, "", name)
}

/// A merge patch that fails if the Host has changed since it was read.
fn swap(host: &Host, binding: &Value) -> Value {
    json!({ "metadata": { "resourceVersion": host.resource_version() }, "spec": { "binding": binding } })
}

pub fn claim(host: &Host, pool: &berth_api::WorkerPool, now: Timestamp) -> Value {
    let binding = Binding {
        id: digest(&json!([host.uid(), host.resource_version(), pool.uid()]).to_string(), 16),
        namespace: pool.namespace().unwrap_or_default(),
        pool: pool.name_any(),
        cluster: pool.spec.cluster.0.clone(),
        state: BindingState::Bound,
        since: now,
    };
    swap(host, &json!(binding))
}

pub fn advance(host: &Host, state: BindingState, now: Timestamp) -> Value {
    swap(host, &json!({ "state": state, "since": now }))
}

pub fn free(host: &Host) -> Value {
    swap(host, &Value::Null)
}

/// What a host's agent should do.
#[derive(Debug, PartialEq)]
pub enum Duty<'a> {
    Rest,
    Join(&'a Binding),
    Clean(&'a str),
    /// It has cleaned, and its binding can end.
    Done(&'a Binding),
}

pub fn duty<'a>(binding: Option<&'a Binding>, standing: &'a Standing) -> Duty<'a> {
    let holds = standing.holds.as_deref();
    match binding {
        Some(binding) if binding.state == BindingState::Cleaning => {
            let is_clean = holds.is_none() && standing.cleaned.as_ref() == Some(&binding.id);
            if is_clean { Duty::Done(binding) } else { Duty::Clean(&binding.id) }
        }
        Some(binding) if holds.is_none_or(|id| id == binding.id) => match binding.state {
            BindingState::Bound => Duty::Join(binding),
            _ => Duty::Rest,
        },
        // It was deleted while it served a tenant, and has enrolled again.
        _ => holds.map_or(Duty::Rest, Duty::Clean),
    }
}

pub fn phase(host: &Host, standing: &Standing) -> Phase {
    match (host.spec.binding.as_ref().map(|binding| binding.state), duty(host.spec.binding.as_ref(), standing)) {
        (_, Duty::Clean(_) | Duty::Done(_)) => Phase::Cleaning,
        (_, Duty::Join(_)) if standing.joined => Phase::Joined,
        (_, Duty::Join(_)) => Phase::Joining,
        (Some(_), Duty::Rest) => Phase::Draining,
        (None, Duty::Rest) if host.spec.approved => Phase::Free,
        (None, Duty::Rest) => Phase::Pending,
    }
}
