//! Answers the tenant's claims, and grows and deletes its volumes.

use berth_api::volume::PROVISIONER;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::json;

use super::{Plan, VirtualInside};
use crate::objects::{Key, Typed, kind};
use crate::pool::Pool;
use crate::pool::volumes::{self, Answer, SELECTED_NODE, Volume, Volumes};
use crate::reconcile::{Api, Deletion, Verb};
use crate::render::event;
use crate::render::quantity::mebibytes;
use crate::{Result, unless_overtaken};

/// Answers the claims that wait for the pool, which keeps its first `staying` workers.
pub fn provide(pool: &Pool, inside: &VirtualInside, staying: i32, plan: &mut Plan) -> Result<()> {
    report(pool, &inside.volumes, plan);
    let (classes, waiting) = inside.claims.as_ref().map_err(Clone::clone)?;
    let class = volumes::storage_class(classes).filter(|_| pool.resource.spec.r#virtual.volumes.enabled.0);
    unless_overtaken(plan.actions.run_all(class.map(|class| Api::Tenant.create(class))))?;

    let (mut known, mut answers, mut refused) = (inside.volumes.clone(), Vec::new(), Vec::new());
    for claim in waiting.claims() {
        let asked = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref());
        match known.answer(pool, claim, classes.iter().find(|class| Some(class.name()) == asked), staying) {
            Answer::Make(volume) => {
                Typed::from_json(&volume.body).inspect(|made| known.add(pool, made));
                answers.push((claim, Api::Tenant.create(volume)));
            }
            Answer::Wait => {}
            Answer::ChooseAgain => {
                let metadata = json!({ "annotations": { SELECTED_NODE: null }, "resourceVersion": claim.metadata.resource_version });
                answers.push((claim, Api::Tenant.patch(claim.key(), json!({ "metadata": metadata }))));
            }
            Answer::Refuse(cause) => refused.push((claim, cause)),
        }
    }
    report(pool, &known, plan);
    let (claims, actions): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
    for (claim, outcome) in claims.into_iter().zip(plan.actions.run_each(actions)) {
        match unless_overtaken(outcome) {
            Err(error) if error.status().is_some() => refused.push((claim, error.cause())),
            outcome => outcome?,
        }
    }
    event::warn(&mut plan.actions, refused, plan.now);
    grow(&inside.volumes, classes, &waiting.growing, plan)
}

fn report(pool: &Pool, volumes: &Volumes, plan: &mut Plan) {
    plan.status.volumes = volumes.count().try_into().ok();
    // The tenant writes the volumes, and could name any number of workers.
    let existing = volumes.holders().filter(|ordinal| Some(*ordinal) < plan.status.replicas);
    plan.status.workers_with_volumes = existing.map(|ordinal| pool.worker_name(ordinal)).collect();
}

/// A directory needs only to be allowed more.
fn grow(known: &Volumes, classes: &[StorageClass], claims: &[PersistentVolumeClaim], plan: &mut Plan) -> Result<()> {
    let is_unsaid = |it: &&StorageClass| {
        it.name() == volumes::CLASS && it.provisioner == PROVISIONER && it.allow_volume_expansion.is_none()
    };
    let allowed = |class: &StorageClass| Api::Tenant.patch(class.key(), json!({ "allowVolumeExpansion": true }));
    unless_overtaken(plan.actions.run_all(classes.iter().filter(is_unsaid).map(allowed)))?;
    for (claim, (volume, size)) in claims.iter().filter_map(|claim| Some((claim, known.growth(claim)?))) {
        let capacity = json!({ "capacity": { "storage": size } });
        if volume.mebibytes() < mebibytes(&size.0) {
            let patch = json!({ "metadata": { "uid": volume.uid }, "spec": capacity });
            plan.run(Api::Tenant.patch(Key::new(kind::VOLUME, "", &volume.name), patch))?;
        }
        let unchanged = json!({ "resourceVersion": claim.metadata.resource_version });
        let patch = Verb::PatchStatus(json!({ "metadata": unchanged, "status": capacity }));
        unless_overtaken(plan.run(Api::Tenant.action(claim.key(), patch)))?;
    }
    Ok(())
}

/// Those whose data is gone, or is about to go. A claim that is still bound to one shows as lost.
pub fn delete<'a>(volumes: impl IntoIterator<Item = &'a Volume>, plan: &mut Plan) -> Result<()> {
    for volume in volumes {
        let key = Key::new(kind::VOLUME, "", &volume.name);
        let deletion = Deletion { uid: Some(volume.uid.clone()), ..Deletion::default() };
        plan.run(Api::Tenant.action(key.clone(), Verb::Delete(deletion)))?;
        let released = json!({ "metadata": { "uid": volume.uid, "finalizers": null } });
        unless_overtaken(plan.run(Api::Tenant.patch(key, released)))?;
    }
    Ok(())
}
