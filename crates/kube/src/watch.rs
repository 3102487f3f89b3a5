//! Watches that start again after any failure, with growing pauses.

use std::fmt::Debug;

use berth_api::names::SET_LABEL;
use berth_plan::objects::{Kind, kind};
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::core::{ApiResource, DynamicObject, DynamicResourceScope, PartialObjectMeta};
pub use kube::runtime::watcher::{Config, Event};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

const LARGEST_PAGE: u32 = 250;

pub type Metadata = PartialObjectMeta<DynamicObject>;

/// Not by `managed-by`, which Helm overwrites on the gateway's Service.
pub fn made_by_berth() -> Config {
    Config::default().labels(SET_LABEL)
}

pub fn named(name: &str) -> Config {
    Config::default().fields(&format!("metadata.name={name}"))
}

/// `K` is [`DynamicObject`] or [`Metadata`].
pub fn events<K>(client: &Client, kind: &Kind, config: Config) -> BoxStream<'static, watcher::Result<Event<K>>>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + 'static,
{
    events_in(client, kind, None, config).default_backoff().boxed()
}

/// The same in one namespace or in all, for a caller that pauses after a failure itself.
pub fn events_in<K>(
    client: &Client,
    kind: &Kind,
    namespace: Option<&str>,
    config: Config,
) -> BoxStream<'static, watcher::Result<Event<K>>>
where
    K: Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + 'static,
{
    let resource = ApiResource {
        group: kind.group().to_owned(),
        version: kind.api_version.rsplit('/').next().unwrap_or_default().to_owned(),
        api_version: kind.api_version.to_string(),
        kind: kind.name.to_string(),
        plural: kind.plural.to_string(),
    };
    let api = match namespace {
        Some(namespace) => Api::<K>::namespaced_with(client.clone(), namespace, &resource),
        None => Api::<K>::all_with(client.clone(), &resource),
    };
    let page = config.page_size.unwrap_or(LARGEST_PAGE).min(LARGEST_PAGE);
    watcher(api, config.page_size(page)).boxed()
}

pub(crate) fn definition(client: &Client, of: &Kind) -> BoxStream<'static, watcher::Result<Event<Metadata>>> {
    events(client, &kind::CRD, named(&of.definition()))
}

/// Returns once the cluster has the CustomResourceDefinition of the kind.
pub async fn until_defined(client: &Client, kind: &Kind) {
    let mut events = definition(client, kind);
    while !matches!(events.next().await, None | Some(Ok(Event::Apply(_) | Event::InitApply(_)))) {}
}

/// Whether the cluster has no such kind.
pub fn is_unserved(error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchStartFailed};
    matches!(error, InitialListFailed(kube::Error::Api(it)) | WatchStartFailed(kube::Error::Api(it)) if it.code == 404)
}
