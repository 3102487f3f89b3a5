//! Keeps a Service in the management cluster for each of the tenant's, and the two at the same address.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_plan::objects::{Key, kind, text};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Next;
use crate::cache::lock;
use crate::translate::{dns, service};
use crate::{Item, Syncer, What};

/// For the tenant to store a Service that the webhook has given an address.
const TIME_TO_STORE: Duration = Duration::from_secs(30);

/// For a Service that the tenant is about to store. Returns its address.
pub async fn reserve(syncer: &Syncer, asked: &Value) -> Result<String> {
    let item = What::Service.of(asked);
    lock(&syncer.reserved).insert(item.clone(), Instant::now());
    // One that exists is left as it is, since this request may yet be refused.
    let found = match syncer.management.get(&syncer.key(kind::SERVICE, &item.management_name())).await? {
        Some(found) => found,
        None => syncer.write(&item, kind::SERVICE, "", service::translate(asked, &syncer.config)?).await?,
    };
    syncer.queue.add([item]);
    Ok(text(&found["spec"]["clusterIP"]).into())
}

pub async fn keep(syncer: &Syncer, item: &Item, source: Option<&Value>) -> Result<Next> {
    let found = source.cloned().map(service::as_written).filter(|(it, _)| service::has_address(it));
    let Some((asked, is_between)) = found else {
        syncer.node_ports.close(item);
        return give_up(syncer, item).await;
    };
    lock(&syncer.reserved).remove(item);
    let address = if *item == service::of_the_api() {
        syncer.config.api.to_string()
    } else {
        let made = syncer.mirror(item, kind::SERVICE, Some(service::translate(&asked, &syncer.config)?)).await?;
        text(&made.unwrap_or_default()["spec"]["clusterIP"]).to_owned()
    };
    let key = Key::new(kind::SERVICE, &item.namespace, &item.name);
    if is_between {
        syncer.tenant.replace(&key, &service::with_address(asked, &address, &syncer.config)).await?;
    } else if asked["spec"]["clusterIP"] != address {
        ensure!(
            syncer.is_set_up.load(Ordering::Relaxed),
            "the tenant does not have the management cluster's range yet"
        );
        // It was restored, or made while the webhook was not there.
        syncer.tenant.replace(&key, &service::without_address(asked)).await?;
    } else {
        syncer.node_ports.open(item, address.parse()?, &asked["spec"]["ports"], syncer.started)?;
    }
    Ok(None)
}

async fn give_up(syncer: &Syncer, item: &Item) -> Result<Next> {
    let left = lock(&syncer.reserved).get(item).and_then(|since| TIME_TO_STORE.checked_sub(since.elapsed()));
    if left.is_some() {
        return Ok(left);
    }
    lock(&syncer.reserved).remove(item);
    let empty = (*item == dns::service())
        .then(|| json!({ "spec": { "ports": [{ "name": "dns", "port": 53, "protocol": "UDP" }] } }));
    let wanted = empty.map(|it| service::translate(&it, &syncer.config)).transpose()?;
    syncer.mirror(item, kind::SERVICE, wanted).await.map(|_| None)
}

/// For one that the tenant's users have written, or have had mirrored from their Endpoints.
pub fn slice(syncer: &Syncer, slice: &Value) -> Option<Value> {
    syncer.find(&kind::SERVICE, &service::of_slice(slice).management_name())?;
    service::slice(slice, |address| syncer.has_address(What::Pod, address))
}
