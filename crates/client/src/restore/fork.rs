//! Forks a tenant, through a Restore.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::backup_job::{Manifest, Summary};
use berth_api::condition::{Conditioned, READY};
use berth_api::names::Name;
use berth_api::restore::{RestoreStatus, RestoreStorage};
use berth_api::volume::VolumeChoice;
use berth_api::{Restore, without_empty_fields};
use berth_kube::Query;
use berth_plan::objects::{Key, Object, Typed, kind, name};
use berth_plan::restore::{Asker, Request};
use berth_plan::secret_access;
use serde_json::json;

use super::surroundings;
use crate::wait::{Check, FinalFault, why_not};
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
        start(target, original, new, storage.as_ref(), volumes).await?
    };
    let fault = FinalFault::default();
    let check = async || {
        let restore = target.cluster.find::<Restore>(&key).await?.with_context(|| format!("{key} was deleted"))?;
        fault.check(&restore)?;
        Ok(if restore.has_ended() { Check::Done(restore) } else { Check::NotYet(why_not(&restore, READY)) })
    };
    let restore = target.wait_for("the fork, which goes on without this command", check).await?;
    ensure!(!restore.is_deleted(), "{key} was deleted");
    if let Err(error) = target.cluster.delete(&key, &json!(restore)).await {
        target.reporter.note(&format!("warning: {error}"));
    }
    ensure!(restore.is(READY), "the fork failed: {}", harmless(&why_not(&restore, READY)));
    Ok(restore.status.unwrap_or_default())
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
        asker: Asker::Command,
    };
    let around = Box::pin(surroundings(&target.cluster, &request)).await?;
    request.decide(&around).map(drop).map_err(|why| anyhow!(harmless(&why)))
}

async fn start(
    target: &Target,
    original: &str,
    new: &str,
    storage: Option<&RestoreStorage>,
    volumes: Option<VolumeChoice>,
) -> Result<Key> {
    let body = json!({
        "metadata": { "generateName": Name::new(new).workload("") },
        "spec": { "cluster": new, "from": { "cluster": original }, "storage": storage, "volumes": volumes },
    });
    let mut restore = Object::verbatim(target.key(kind::RESTORE, ""), without_empty_fields(body));
    let created = match target.cluster.create(&restore).await {
        // Who may not get all Secrets of the namespace has to list those that the new tenant may name.
        Err(error) if error.has_code(403) => {
            let (spec, pools) = (json!(target.tenant(original).await?.spec), Query::within(&target.namespace));
            let pools = target.cluster.list(&kind::WORKER_POOL, pools).await?;
            let own = pools.iter().map(|pool| &pool["spec"]).filter(|spec| spec["cluster"] == original);
            restore.body["spec"]["allowedSecrets"] = json!(BTreeSet::from_iter(secret_access::named_by(&spec, own)));
            target.cluster.create(&restore).await?
        }
        created => created?,
    };
    Ok(target.key(kind::RESTORE, name(&created)))
}
