//! The form that takes a tenant from a TenantPool.

use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use berth_client::claim::{Claim, Claimed};

use super::tenant_path;
use crate::activity::Outcome;
use crate::html::form::{Dialog, Fields};
use crate::html::{Result, link, require_name, widgets};
use crate::visit::Visit;

pub async fn page(visit: Visit, Path((namespace, pool)): Path<(String, String)>, fields: Fields) -> Result<Response> {
    require_name("namespace", &namespace).and(require_name("name", &pool))?;
    let back = link("/pools", &[("namespace", &namespace)]);
    let refusal = match fields.is_submitted.then(|| submit(&visit, &fields, (&namespace, back.clone()), pool.clone())) {
        Some(Ok(response)) => return Ok(response),
        outcome => outcome.and_then(Result::err),
    };
    let ttl = fields
        .control("ttl", "Keep it for", "A time such as `30m` or `8h`. Berth deletes the tenant when that time is up.")
        .required("1h");
    let about = "You get a ready tenant, and a kubeconfig as its admin.";
    Ok(Dialog::new(format!("Claim a tenant of {pool}"), about, "Claim", ttl)
        .page(("Pools", &back), refusal.as_ref())
        .into_response())
}

fn submit(visit: &Visit, fields: &Fields, place: (&str, String), pool: String) -> Result<Response> {
    let ttl = fields.duration("ttl")?;
    visit.start(format!("Claim a tenant of {pool}"), place, |target| async move {
        let claim = Claim::create(&target, &pool, None, ttl).await?;
        let claimed = claim.wait(&target).await;
        if claimed.is_err() {
            claim.withdraw(&target).await.unwrap_or_else(|error| target.reporter.note(&format!("warning: {error:#}")));
        }
        let Claimed { tenant, until, access } = claimed?;
        target.reporter.note(&format!("Tenant {tenant} is yours until {}.", widgets::date(until)));
        let subject = Some(tenant_path(&target.namespace, &tenant));
        Ok(Outcome { subject, kubeconfig: Some((tenant, access.to_kubeconfig())) })
    })
}
