//! Asks the tenant's signers for the certificates that pods project, as a kubelet would.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::names::digest;
use berth_pki::Request;
use berth_plan::objects::{Key, Object, annotation, condition, has_ended, kind, text};
use berth_plan::reconcile::Event;
use berth_plan::render::secret;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::own_files::RENEWAL_ANNOTATION;
use super::{Next, events};
use crate::cache::lock;
use crate::item::namespace;
use crate::translate::certificates;
use crate::{Item, Syncer};

/// A request that has no answer yet. A syncer that has lost it asks anew.
#[derive(Clone)]
pub struct Asked {
    stub: String,
    private_key: String,
}

pub async fn keep(syncer: &Syncer, item: &Item) -> Result<Next> {
    let of_pod = certificates::pod_of(item);
    let pod = syncer.source(&of_pod).filter(|pod| !has_ended(pod)).unwrap_or_default();
    let Some(projection) = certificates::of(&pod).remove(item) else {
        lock(&syncer.certificates).remove(item);
        return syncer.remove(item, kind::SECRET).await.map(|()| None);
    };
    if let Some(left) = time_to_renewal(syncer, item) {
        if lock(&syncer.certificates).remove(item).is_some() {
            syncer.queue.add([of_pod]);
        }
        return Ok(Some(left));
    }
    let Asked { stub, private_key } = key_for(syncer, item, text(&projection["keyType"])).await?;
    let request = Key::new(kind::POD_CERTIFICATE_REQUEST, &item.namespace, format!("req-{}", digest(&stub, 20)));
    let answer = match syncer.tenant.get(&request).await? {
        Some(found) => found,
        None => ask(syncer, &request, (&pod, projection), &stub).await?,
    };
    if let Some(refusal) = ["Denied", "Failed"].into_iter().find_map(|kind| condition(&answer, kind)) {
        let message = format!("{request} was not granted: {}", text(&refusal["message"]));
        events::record(syncer, &of_pod, &pod, &Event::warning("NotSynced", message)).await;
        return Ok(None);
    }
    condition(&answer, "Issued").context("its signer has not answered")?;
    let metadata = json!({ "annotations": { RENEWAL_ANNOTATION: answer["status"]["beginRefreshAt"] } });
    let body = json!({ "metadata": metadata, "data": secret::data(certificates::files(&answer, &private_key)) });
    // The watch then tells of it.
    syncer.write(item, kind::SECRET, &request.name, body).await.map(|_| None)
}

/// `None` if it is due.
pub fn time_to_renewal(syncer: &Syncer, item: &Item) -> Option<Duration> {
    let stored = syncer.find(&kind::SECRET, &item.management_name())?;
    Timestamp::now().duration_until(annotation(&stored, RENEWAL_ANNOTATION)?.parse().ok()?).try_into().ok()
}

async fn key_for(syncer: &Syncer, item: &Item, key_type: &str) -> Result<Asked> {
    /// An RSA key can take a core for seconds.
    static ONE_AT_A_TIME: Semaphore = Semaphore::const_new(1);

    if let Some(known) = lock(&syncer.certificates).get(item) {
        return Ok(known.clone());
    }
    let (key_type, _turn) = (key_type.to_owned(), ONE_AT_A_TIME.acquire().await?);
    let (stub, private_key) = tokio::task::spawn_blocking(move || Request::stub(&key_type)).await??;
    Ok(lock(&syncer.certificates).entry(item.clone()).or_insert(Asked { stub, private_key }).clone())
}

async fn ask(syncer: &Syncer, request: &Key, (pod, projection): (&Value, &Value), stub: &str) -> Result<Value> {
    let node = syncer.inside.get(&kind::NODE, "", text(&pod["spec"]["nodeName"])).context("its Node is gone")?;
    let account = Key::new(kind::SERVICE_ACCOUNT, namespace(pod), text(&pod["spec"]["serviceAccountName"]));
    let account = syncer.tenant.get(&account).await?.context("its ServiceAccount is gone")?;
    let body = certificates::request(pod, projection, [&account, &node], stub);
    Ok(syncer.tenant.create(&Object::new(request.kind.clone(), namespace(pod), &request.name, body)).await?)
}
