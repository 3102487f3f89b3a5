//! More or fewer workers and control-plane pods.

use axum::response::Response;
use berth_api::policy::WorkerKind;
use berth_client::require_unmanaged;
use berth_client::scale::{REPLICAS, Scale, WORKERS, is_scalable};
use berth_plan::objects::{Typed, kind};
use maud::html;

use super::Context;
use crate::activity::Outcome;
use crate::html::form::Dialog;
use crate::html::{Problem, Result};

/// Before a pool's name, in the name of its field. With no name after it, the field is for a new pool.
const POOL: &str = "workers:";
/// Before a field's name: what it showed. Only what the user has changed is written.
const SHOWN: &str = "shown:";

pub async fn form(context: &Context) -> Result<Dialog<'static>> {
    let (Context { visit, fields, target, name }, tenant) = (context, context.tenant().await?);
    let mut pools = target.pools_of(name).await?;
    pools.retain(is_scalable);
    let may = |verb| visit.may(verb, const { &kind::WORKER_POOL }, &target.namespace);
    let may_add = pools.is_empty()
        && may("create").await?
        && visit.choices(&target.namespace).await?.workers.contains(&WorkerKind::Virtual);
    let may_change = may("patch").await?;
    let count = |field: &str, label: &str, hint: &str, now: i32, range| {
        html! {
            (fields.control(field, label, hint).number(now, range))
            input type="hidden" name={ (SHOWN) (field) } value=(now);
        }
    };
    let controls = html! {
        @for pool in pools.iter().filter(|_| may_change) {
            @let (field, label) = (format!("{POOL}{}", pool.name()), format!("Workers of pool {}", pool.name()));
            (count(&field, &label, "", pool.spec.replicas, WORKERS))
        }
        @if may_add {
            (count(POOL, "Workers", "The tenant has no pool, so it gets one of virtual workers.", 0, WORKERS))
        }
        @if require_unmanaged(&tenant).is_ok() {
            (count("replicas", "Control-plane pods", "", tenant.spec.replicas, REPLICAS))
        }
    };
    Ok(Dialog::new(format!("Scale {name}"), "A tenant that sleeps is woken first.", "Scale", controls))
}

pub fn submit(context: &Context) -> Result<Response> {
    let (fields, mut changes) = (&context.fields, Vec::new());
    for field in fields.names().filter(|field| fields.get(field) != fields.get(&format!("{SHOWN}{field}"))) {
        if let Some(pool) = field.strip_prefix(POOL) {
            let pool = Some(pool.to_owned()).filter(|pool| !pool.is_empty());
            changes.push(Scale { workers: fields.number(field, WORKERS)?, pool, replicas: None });
        } else if field == "replicas" {
            changes.push(Scale { workers: None, pool: None, replicas: fields.number(field, REPLICAS)? });
        }
    }
    if changes.is_empty() {
        return Err(Problem::bad_input("no number was changed"));
    }
    context.start(format!("Scale {}", context.name), |target, name| async move {
        let mut applied = Vec::new();
        for change in changes {
            applied.push(Box::pin(change.apply(&target, &name)).await?);
        }
        for changed in applied {
            changed.wait(&target).await?;
        }
        target.reporter.note(&format!("Tenant {name} is scaled."));
        Ok(Outcome::default())
    })
}
