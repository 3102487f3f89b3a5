//! Each of the tenant's PersistentVolumes is a claim of the management cluster, with the name of its directory.
//!
//! ```text
//! claim, once a worker is chosen ─► volume ─► the management cluster's claim
//! volume released ─► that claim deleted ─► volume deleted
//! ```
//!
//! A claim that no volume names is kept, since a restore may be filling it.

use anyhow::{Context, Result};
use berth_api::shared::SHARED;
use berth_api::volume::Location;
use berth_plan::objects::{Key, Object, Typed, is_terminating, kind, text};
use berth_plan::pool::volumes::{SELECTED_NODE, is_abandoned, location, volume_for, wants_a_volume};
use berth_plan::render::quantity;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::{Value, json};

use crate::item::uid;
use crate::translate::{self, Refusal, allowed};
use crate::{Item, Syncer, What};

fn management_claim(syncer: &Syncer, volume: &Value, directory: &str) -> Object {
    let body = translate::claim(&translate::shape(volume), &syncer.config.workers);
    Object::new(kind::CLAIM, &syncer.config.namespace, directory, body)
}

/// Gives a claim of the tenant its volume.
pub async fn answer(syncer: &Syncer, source: Option<&Value>) -> Result<()> {
    let Some((found, claim)) = source.and_then(|it| Some((it, PersistentVolumeClaim::from_json(it)?))) else {
        return Ok(());
    };
    if let Some(volume) = found["spec"]["volumeName"].as_str() {
        // It may ask for more.
        syncer.queue.add([What::Volume.at("", volume)]);
    }
    let place = Location { worker: SHARED.into(), directory: format!("pvc-{}", uid(found)) };
    if !wants_a_volume(&claim) || syncer.source(&What::Volume.at("", &place.directory)).is_some() {
        return Ok(());
    }
    allowed::check(found, &syncer.config.workers)?;
    if found["spec"]["selector"].is_object() {
        return Err(Refusal::new("spec.selector", "cannot be met by a new volume").into());
    }
    let class = Key::new(kind::STORAGE_CLASS, "", text(&found["spec"]["storageClassName"]));
    let class: StorageClass = syncer.tenant.find(&class).await?.with_context(|| format!("there is no {class}"))?;
    if class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer") && claim.annotation(SELECTED_NODE).is_none()
    {
        return Ok(());
    }
    let volume = volume_for(&claim, Some(&class), &place);
    // So that a claim over the quota stays Pending, and says why.
    syncer.management.try_out(&management_claim(syncer, &volume.body, &place.directory)).await?;
    Ok(syncer.tenant.create(&volume).await.map(drop)?)
}

pub async fn keep(syncer: &Syncer, item: &Item, source: Option<&Value>) -> Result<()> {
    let Some((found, volume)) = source.and_then(|it| Some((it, PersistentVolume::from_json(it)?))) else {
        return Ok(());
    };
    let Some(Location { directory, .. }) = location(&volume).filter(|it| it.worker == SHARED) else { return Ok(()) };
    match (syncer.find(&kind::CLAIM, &directory), is_spent(syncer, found)) {
        (Some(_), true) => {
            // Afresh, since its policy may just have been changed to keep it.
            let fresh = syncer.tenant.get(&volume.key()).await?;
            if fresh.is_none_or(|it| is_spent(syncer, &it)) {
                syncer.delete(kind::CLAIM, &directory).await
            } else {
                Ok(())
            }
        }
        (None, _) if is_terminating(found) => Ok(()),
        (None, true) => Ok(syncer.tenant.delete(&volume.key(), found).await?),
        (None, false) => Ok(syncer.management.create(&management_claim(syncer, found, &directory)).await.map(drop)?),
        (Some(held), false) => grow(syncer, item, found, &held, &directory).await,
    }
}

pub(super) fn claim_of(volume: &Value) -> Item {
    What::Claim.at(text(&volume["spec"]["claimRef"]["namespace"]), text(&volume["spec"]["claimRef"]["name"]))
}

/// Whether its data is to be erased. A volume that is deleted before its claim goes with that, and is never seen released.
fn is_spent(syncer: &Syncer, volume: &Value) -> bool {
    let is_going = is_terminating(volume) && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete";
    PersistentVolume::from_json(volume).is_some_and(|it| is_abandoned(&it))
        || (is_going && syncer.source(&claim_of(volume)).is_none_or(|claim| is_terminating(&claim)))
}

/// The tenant is told of a size once the management cluster's claim has it.
async fn grow(syncer: &Syncer, item: &Item, volume: &Value, held: &Value, directory: &str) -> Result<()> {
    let (reference, claim_item) = (&volume["spec"]["claimRef"], claim_of(volume));
    let claim = syncer.source(&claim_item).filter(|it| reference["uid"] == uid(it) && it["status"]["phase"] == "Bound");
    let Some((claim, key)) = claim.zip(claim_item.key()) else { return Ok(()) };
    let asked = &claim["spec"]["resources"]["requests"];
    let is_below =
        |amounts: &Value| quantity::value(text(&amounts["storage"])) < quantity::value(text(&asked["storage"]));
    let size = json!({ "storage": asked["storage"] });
    if is_below(&held["spec"]["resources"]["requests"]) {
        let patch = json!({ "spec": { "resources": { "requests": size } } });
        let grown = syncer.management.patch(&syncer.key(kind::CLAIM, directory), &patch).await;
        if let Err(error) = &grown {
            let refused = berth_plan::reconcile::Event::warning("VolumeResizeFailed", error.to_string());
            super::events::record(syncer, &claim_item, &claim, &refused).await;
        }
        grown?;
    } else if !is_below(&held["status"]["capacity"]) && is_below(&claim["status"]["capacity"]) {
        syncer.tenant.patch(&Key::new(kind::VOLUME, "", &item.name), &json!({ "spec": { "capacity": size } })).await?;
        syncer.tenant.patch_status(&key, &json!({ "status": { "capacity": size } })).await?;
    }
    Ok(())
}
