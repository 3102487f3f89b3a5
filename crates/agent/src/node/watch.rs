//! Keeps what the agent needs of all objects of a kind.

use std::collections::BTreeMap;
use std::fmt::Debug;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;

use super::RETRY_PAUSE;
use crate::repeated_errors::RepeatedErrors;

/// A namespace, which may be empty, and a name.
pub type Name = (String, String);
/// `None` until they have been listed.
pub type Known<T> = Option<BTreeMap<Name, T>>;

pub fn unlisted<T>() -> (watch::Sender<Known<T>>, watch::Receiver<Known<T>>) {
    watch::channel(None)
}

/// Publishes only whole listings, so that nothing is dropped for an object that is yet to be listed. Does not return.
pub async fn follow<K, T: Clone + PartialEq>(
    client: Client,
    known: &watch::Sender<Known<T>>,
    read: impl Fn(K) -> Option<T>,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    follow_selected(client, watcher::Config::default(), known, read).await;
}

pub async fn follow_selected<K, T: Clone + PartialEq>(
    client: Client,
    selection: watcher::Config,
    known: &watch::Sender<Known<T>>,
    read: impl Fn(K) -> Option<T>,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher(Api::<K>::all(client), selection.page_size(50)).boxed();
    let (mut listing, mut repeated_errors) = (BTreeMap::new(), RepeatedErrors::default());
    let name = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
    let set = |name: Name, value: Option<T>| {
        known.send_if_modified(|known| match (known, value) {
            (Some(known), Some(value)) => known.insert(name, value.clone()) != Some(value),
            (Some(known), None) => known.remove(&name).is_some(),
            (None, _) => false,
        });
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listing.clear(),
            Ok(Event::InitApply(object)) => listing.extend(Some(name(&object)).zip(read(object))),
            Ok(Event::InitDone) => drop(known.send_replace(Some(std::mem::take(&mut listing)))),
            Ok(Event::Apply(object)) => set(name(&object), read(object)),
            Ok(Event::Delete(object)) => set(name(&object), None),
            Err(error) => {
                repeated_errors.note(&format!("watch {}", K::plural(&())), &error.into());
                sleep(RETRY_PAUSE / 2).await;
            }
        }
    }
}
