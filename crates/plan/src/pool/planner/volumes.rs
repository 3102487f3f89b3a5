//! Answers the tenant's claims, and deletes its volumes.

use serde_json::json;

use super::{Plan, VirtualInside};
use crate::objects::{Key, Typed, kind};
use crate::pool::Pool;
use crate::pool::volumes::{self, Answer, SELECTED_NODE, Volume};
use crate::reconcile::{Api, Deletion, Verb};
use crate::render::event;
use crate::{Result, unless_overtaken};

/// Answers the claims that wait for the pool, which keeps its first `staying` workers.
pub fn provide(pool: &Pool, inside: &VirtualInside, staying: i32, plan: &mut Plan) -> Result<()> {
    plan.status.volumes = inside.volumes.count().try_into().ok();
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
    plan.status.volumes = known.count().try_into().ok();
    let (claims, actions): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
    for (claim, outcome) in claims.into_iter().zip(plan.actions.run_each(actions)) {
        match unless_overtaken(outcome) {
            Err(error) if error.status().is_some() => refused.push((claim, error.cause())),
            outcome => outcome?,
        }
    }
    event::warn(&mut plan.actions, refused, plan.now);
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
