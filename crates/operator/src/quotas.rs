//! Keeps the remainders of `berth_plan::shared::quota`.
//!
//! It has a watch of its own. The cache leaves out what a quota has used, or every new pod would cause reconciles.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use berth_api::names::SET_LABEL;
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
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// Those of one namespace.
#[derive(Default, PartialEq)]
struct Remainders {
    wanted: Vec<Object>,
    /// It shows when somebody has deleted one.
    found: usize,
}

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
        let mut applied = BTreeMap::new();
        loop {
            let (all, mut wanted) = (store.state(), BTreeMap::<String, Remainders>::new());
            for object in quota::remainders(&all.iter().map(AsRef::as_ref).collect::<Vec<_>>(), namespace) {
                wanted.entry(object.key.namespace.clone().unwrap_or_default()).or_default().wanted.push(object);
            }
            for found in all.iter().filter(|it| quota::is_remainder(it.label(SET_LABEL))) {
                wanted.entry(found.namespace_name().into()).or_default().found += 1;
            }
            applied.retain(|namespace, last| wanted.get(namespace) == Some(last));
            wanted.retain(|namespace, _| !applied.contains_key(namespace));
            let mut has_failed = false;
            // Each namespace by itself, so that one which refuses holds up no other.
            for (namespace, remainders) in wanted {
                match operator.management.sync_set(quota::set(&namespace), remainders.wanted.clone(), |_| false).await {
                    Ok(_) => drop(applied.insert(namespace, remainders)),
                    Err(error) => {
                        tracing::warn!("cannot limit the quota of namespace {namespace}: {error}");
                        has_failed = true;
                    }
                }
            }
            sleep(SHORTEST_PAUSE).await;
            tokio::select! {
                () = changed.notified() => {}
                () = sleep(RETRY_PAUSE), if has_failed => {}
            }
        }
    };
    tokio::select! {
        never = watch => never,
        never = apply => never,
    }
}
