//! Keeps the remainders of `berth_plan::shared::quota`.
//!
//! It has a watch of its own. The cache leaves out what a quota has used, or every new pod would cause reconciles.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use berth_plan::objects::{Key, Object, Typed, kind};
use berth_plan::shared::quota;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, ResourceExt};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Operator;

/// Lets changes that come together cause one write.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub async fn keep_remainders(operator: &Operator) -> Infallible {
    let ((store, writer), changed) = (reflector::store::<ResourceQuota>(), Notify::new());
    let watch = async {
        let events = watcher(Api::all(operator.management.client.clone()), watcher::Config::default());
        let mut events = pin!(
            events.default_backoff().modify(|it: &mut ResourceQuota| it.managed_fields_mut().clear()).reflect(writer)
        );
        loop {
            if let Some(Err(error)) = events.next().await {
                tracing::warn!("cannot watch ResourceQuotas: {error}");
            }
            changed.notify_one();
        }
    };
    let namespace = |name: &str| {
        let found = operator.cache.select(&(&Key::new(kind::NAMESPACE, "", name)).into())?;
        Namespace::from_json(found.first()?)
    };
    let apply = async {
        // The writer is never dropped.
        let _ = store.wait_until_ready().await;
        let mut applied: Option<(Vec<Object>, usize)> = None;
        loop {
            let all = store.state();
            let wanted = quota::remainders(&all.iter().map(AsRef::as_ref).collect::<Vec<_>>(), namespace);
            // The count shows that somebody has deleted one.
            let state = Some((wanted.clone(), all.iter().filter(|it| quota::is_remainder(it)).count()));
            if state == applied {
                changed.notified().await;
            } else if let Err(error) = operator.management.sync_set(quota::set(), wanted, |_| false).await {
                tracing::warn!("cannot share a quota with shared workers: {error}");
                sleep(RETRY_PAUSE).await;
            } else {
                applied = state;
            }
            sleep(SHORTEST_PAUSE).await;
        }
    };
    tokio::select! {
        never = watch => never,
        never = apply => never,
    }
}
