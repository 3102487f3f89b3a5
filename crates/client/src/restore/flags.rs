//! A backup can hold flags that an earlier Berth took and this one refuses. They must not keep its data shut.

use berth_kube::{Cluster, Result};
use berth_plan::objects::{Object, items, text};
use berth_plan::render::flags::name;
use serde_json::Value;

use crate::harmless;

const COMPONENTS: [&str; 3] = ["apiServer", "controllerManager", "scheduler"];

/// A TenantCluster that is about to be created, without those flags, and a warning for each. The rules are in the CRD,
/// so the API is asked. Fails if that refuses the tenant for another reason.
pub async fn without_refused(cluster: &Cluster, tenant: &Object) -> Result<(Object, Vec<String>)> {
    let mut warnings = Vec::new();
    if !is_invalid(cluster, tenant).await? {
        return Ok((tenant.clone(), warnings));
    }
    let mut mended = COMPONENTS.into_iter().fold(tenant.clone(), |object, component| with(object, component, &[]));
    try_out(cluster, &mended).await?;
    for component in COMPONENTS {
        let mut kept = Vec::new();
        for flag in items(&tenant.body["spec"]["controlPlane"][component]["extraArgs"]) {
            kept.push(flag.clone());
            if is_invalid(cluster, &with(mended.clone(), component, &kept)).await? {
                kept.pop();
                let flag = harmless(&name(text(flag)));
                warnings.push(format!(
                    "--{flag} is left out of controlPlane.{component}.extraArgs, since it is now refused"
                ));
            }
        }
        mended = with(mended, component, &kept);
    }
    Ok((mended, warnings))
}

fn with(mut tenant: Object, component: &str, flags: &[Value]) -> Object {
    if let Some(list) = tenant.body.pointer_mut(&format!("/spec/controlPlane/{component}/extraArgs")) {
        *list = flags.into();
    }
    tenant
}

async fn is_invalid(cluster: &Cluster, tenant: &Object) -> Result<bool> {
    match try_out(cluster, tenant).await {
        Err(error) if error.has_code(422) => Ok(true),
        outcome => outcome.map(|()| false),
    }
}

/// Passes if it exists, since an earlier try may have made it. The API checks its rules first.
pub async fn try_out(cluster: &Cluster, object: &Object) -> Result<()> {
    cluster.try_out(object).await.map(drop).or_else(|error| if error.has_code(409) { Ok(()) } else { Err(error) })
}
