//! The management cluster's objects, as watches and Berth's own writes have told of them.
//!
//! kube's reflector stores hold parsed objects, which take about ten times the memory, have no indexes, and do not show
//! a write until its watch does.

mod named;
mod store;
mod trim;

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, RwLock};

use berth_api::names::SET_LABEL;
use berth_plan::objects::{Key, Kind, Selection};
use futures::StreamExt;
use kube::core::DynamicObject;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::oneshot;

pub(crate) use self::named::Named;
pub use self::store::Packed;
use self::store::Store;
use crate::cluster::with_kind;
use crate::watch::{self, Config, Event, Metadata};

/// All kinds are listed at once, a parsed object is many times as large as a cached one, and the heap seldom shrinks.
const PAGE: u32 = 40;

/// Stands for a [`Selection`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(u64);

impl Tag {
    pub fn of(selection: &Selection) -> Self {
        Self(hash(selection))
    }
}

/// Its key is secret, so nobody can choose names that collide.
fn hash(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}

pub struct Change<'a> {
    pub key: Key,
    /// Of the selections that the object is in, or was.
    pub tags: Vec<Tag>,
    /// Both `None` for an object that is only known to have changed.
    pub old: Option<&'a Packed>,
    pub new: Option<&'a Value>,
}

type Listener = dyn Fn(&Change) + Send + Sync;

pub struct Cache {
    /// Has a connection of its own, so that no request waits behind a list.
    client: Client,
    stores: RwLock<HashMap<Kind, Arc<Watched>>>,
    pub(crate) named: Named,
    listener: Box<Listener>,
}

struct Watched {
    config: Config,
    store: Mutex<Store>,
}

impl Watched {
    fn lock(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cache {
    /// `listener` hears of each change before any reader sees it, and must not read the cache.
    pub fn new(client: Client, listener: impl Fn(&Change) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { client, stores: RwLock::default(), named: Named::default(), listener: Box::new(listener) })
    }

    /// Keeps the kind for as long as the runtime lasts. Returns once it has been listed.
    pub async fn keep(self: &Arc<Self>, kind: Kind, config: Config) {
        let mut events = watch::events::<DynamicObject>(&self.client, &kind, config.clone().page_size(PAGE));
        let watched = Arc::new(Watched { config, store: Mutex::new(Store::new(kind.clone())) });
        self.stores.write().unwrap_or_else(PoisonError::into_inner).insert(kind.clone(), watched.clone());
        let (cache, (listed, has_listed)) = (self.clone(), oneshot::channel::<()>());
        tokio::spawn(async move {
            let (mut listed, read) = (Some(listed), |object| with_kind(&kind, json!(object)));
            while let Some(event) = events.next().await {
                let listener = &*cache.listener;
                match event {
                    Ok(Event::Init) => watched.lock().begin_list(),
                    Ok(Event::InitApply(it) | Event::Apply(it)) => watched.lock().add_watched(read(it), listener),
                    Ok(Event::Delete(it)) => watched.lock().remove_watched(&read(it), listener),
                    Ok(Event::InitDone) => {
                        watched.lock().end_list(listener);
                        listed.take();
                    }
                    Err(error) if watch::is_unserved(&error) => drop(listed.take()),
                    Err(error) if listed.is_some() => tracing::warn!(%error, "cannot list {}", kind.plural),
                    Err(error) => tracing::info!(%error, "cannot watch {}", kind.plural),
                }
            }
        });
        drop(has_listed.await);
    }

    /// Lets single objects of the kind be cached as they are asked for, whoever has made them. Others take no memory.
    pub async fn keep_named(self: &Arc<Self>, kind: Kind) {
        let mut events = watch::events::<Metadata>(&self.client, &kind, Config::default());
        let (cache, (listed, has_listed)) = (self.clone(), oneshot::channel::<()>());
        tokio::spawn(async move {
            let mut listed = Some(listed);
            while let Some(event) = events.next().await {
                let stale = match event {
                    Ok(Event::Apply(it) | Event::Delete(it)) => {
                        let key = Key::new(kind.clone(), &it.namespace().unwrap_or_default(), it.name_any());
                        cache.named.forget(key).into_iter().collect()
                    }
                    Ok(Event::InitDone) => {
                        let stale = cache.named.begin(&kind);
                        listed.take();
                        stale
                    }
                    Ok(Event::Init | Event::InitApply(_)) => continue,
                    Err(error) => {
                        tracing::info!(%error, "cannot watch {}", kind.plural);
                        continue;
                    }
                };
                for key in stale {
                    (cache.listener)(&Change { tags: vec![Tag::of(&(&key).into())], key, old: None, new: None });
                }
            }
        });
        drop(has_listed.await);
    }

    pub async fn await_definition(&self, kind: &Kind) {
        watch::until_defined(&self.client, kind).await;
    }

    /// Whether the cluster has the CustomResourceDefinition of the kind now.
    pub async fn is_defined(&self, kind: &Kind) -> bool {
        let events = watch::definition(&self.client, kind);
        let listing = events.take_while(|event| std::future::ready(!matches!(event, Ok(Event::InitDone))));
        listing.any(async |event| matches!(event, Ok(Event::InitApply(_)))).await
    }

    /// `None` for a kind that is not kept.
    pub fn select(&self, selection: &Selection) -> Option<Vec<Value>> {
        let packed = self.watched(&selection.kind)?.lock().select(selection);
        Some(packed.iter().map(Packed::unpack).collect())
    }

    pub fn keeps(&self, kind: &Kind) -> bool {
        self.watched(kind).is_some()
    }

    pub fn has(&self, key: &Key) -> bool {
        self.watched(&key.kind).is_some_and(|watched| !watched.lock().select(&key.into()).is_empty())
    }

    /// Whether an object of the kind that is not here does not exist.
    pub(crate) fn keeps_all(&self, kind: &Kind) -> bool {
        self.watched(kind).is_some_and(|it| it.config.label_selector.is_none() && it.config.field_selector.is_none())
    }

    pub(crate) fn note_write(&self, kind: &Kind, written: &Value) {
        let Some(watched) = self.watched(kind).filter(|it| it.config.field_selector.is_none()) else { return };
        // No watch would tell of the end of any other.
        if watched.config.label_selector.is_none() || !written["metadata"]["labels"][SET_LABEL].is_null() {
            watched.lock().add_written(written.clone(), &*self.listener);
        }
    }

    fn watched(&self, kind: &Kind) -> Option<Arc<Watched>> {
        self.stores.read().unwrap_or_else(PoisonError::into_inner).get(kind).cloned()
    }
}
