//! Tells the tenant's users what the management cluster says of their pods and claims.

use std::convert::Infallible;

use berth_kube::watch::{self, Config};
use berth_plan::objects::{kind, text};
use berth_plan::reconcile::Event;
use berth_plan::render::event;
use futures::StreamExt;
use kube::core::DynamicObject;
use serde_json::Value;

use crate::item::uid;
use crate::watches::RETRY_PAUSE;
use crate::{Item, Syncer, What};

/// An Event only adds to what the object itself shows, so a failure is not tried again.
pub async fn record(syncer: &Syncer, item: &Item, source: &Value, what: &Event) {
    if let Some(key) = item.key() {
        drop(syncer.tenant.create(&event::object(&key, uid(source), what, jiff::Timestamp::now())).await);
    }
}

pub async fn relay(syncer: &Syncer) -> Infallible {
    // The tenant's scheduler has said so already, and of a Node that the tenant knows.
    let config = Config::default().fields("reason!=Scheduled").page_size(50);
    let mut events = watch::events_in::<DynamicObject>(
        &syncer.management.client,
        &kind::EVENT,
        Some(&syncer.config.namespace),
        config,
    );
    loop {
        match events.next().await {
            Some(Ok(watch::Event::Apply(DynamicObject { data, .. }))) => drop(pass_on(syncer, &data).await),
            Some(Ok(_)) => {}
            _ => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

async fn pass_on(syncer: &Syncer, event: &Value) -> Option<()> {
    let (about, reason) = (&event["involvedObject"], text(&event["reason"]));
    let name = text(&about["name"]);
    let item = match text(&about["kind"]) {
        "Pod" => Item::behind(&syncer.find(&kind::POD, name).filter(|pod| about["uid"] == uid(pod))?)?,
        "PersistentVolumeClaim" => {
            super::volumes::claim_of(&syncer.source(&What::Volume.at("", name.split('.').next()?))?)
        }
        _ => return None,
    };
    let message = text(&event["message"]).replace(name, &item.name);
    let what =
        if event["type"] == "Warning" { Event::warning(reason, message) } else { Event::normal(reason, message) };
    record(syncer, &item, &syncer.source(&item)?, &what).await;
    Some(())
}
