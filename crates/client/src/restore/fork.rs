//! Forks a tenant, through a Restore.

use anyhow::{Result, anyhow};
use berth_api::Restore;
use berth_api::backup_job::{Manifest, Summary};
use berth_api::restore::{RestoreStatus, RestoreStorage};
use berth_api::volume::VolumeChoice;
use berth_kube::Query;
use berth_plan::objects::Typed;
use berth_plan::restore::Request;
use serde_json::json;

use super::{resource, surroundings};
use crate::{Target, harmless};

/// Returns once `new` is ready. The same fork that is under way is waited for, and not followed by another.
pub async fn fork(
    target: &Target,
    original: &str,
    new: &str,
    storage: Option<RestoreStorage>,
    volumes: Option<VolumeChoice>,
) -> Result<RestoreStatus> {
    let spec = json!(target.tenant(original).await?.spec);
    let is_same = |it: &Restore| {
        *it.spec.cluster == *new
            && it.spec.from.cluster.as_deref() == Some(original)
            && (&it.spec.storage, it.spec.volumes) == (&storage, volumes)
    };
    let all = target.cluster.all::<Restore>(Query::within(&target.namespace)).await?;
    let key = if let Some(earlier) = all.iter().find(|it| is_same(it) && !it.has_ended()) {
        earlier.key()
    } else {
        let manifest =
            Manifest { name: original.into(), namespace: target.namespace.clone(), spec, ..Manifest::default() };
        check_name(target, manifest, new, storage.as_ref()).await?;
        let spec = json!({ "cluster": new, "from": { "cluster": original }, "storage": storage, "volumes": volumes });
        resource::create(target, spec, original).await?
    };
    resource::finish(target, &key, "the fork").await
}

/// The Restore would refuse it too, but only once it has copied all the data.
async fn check_name(target: &Target, manifest: Manifest, new: &str, storage: Option<&RestoreStorage>) -> Result<()> {
    let request = Request {
        summary: &Summary { manifest, ..Summary::default() },
        namespace: &target.namespace,
        name: new,
        id: "",
        storage: storage.map(|storage| json!(storage)),
        is_same_store: false,
        replaces_another_tenant: false,
        volumes: None,
        is_fork: true,
    };
    let around = Box::pin(surroundings(&target.cluster, &request)).await?;
    request.decide(&around).map(drop).map_err(|why| anyhow!(harmless(&why)))
}
