//! Which change calls for a round of which resource.
//!
//! An object that Berth made names its owner. For any other object, a resource says that it follows it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_api::names::{OWNER_ANNOTATION, SET_LABEL};
use berth_plan::objects::{Key, Kind, kind};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::core::{ApiResource, DynamicObject, PartialObjectMeta};
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};

use crate::client::Cluster;

/// An object's metadata.
pub type Stub = PartialObjectMeta<DynamicObject>;

static MADE_BY_BERTH: &[Kind] = &[
    kind::CLAIM,
    kind::DEPLOYMENT,
    kind::DISRUPTION_BUDGET,
    kind::LIMIT_RANGE,
    kind::NETWORK_POLICY,
    kind::OPERATION,
    kind::POD,
    kind::RESOURCE_QUOTA,
    kind::SERVICE,
    kind::STATEFUL_SET,
];
/// Specs refer to these, so all are watched. None is kept.
static MADE_BY_ANYONE: [Kind; 3] = [kind::CONFIG_MAP, kind::NAMESPACE, kind::SECRET];

#[derive(Default)]
pub struct Triggers(Mutex<State>);

#[derive(Default)]
struct State {
    controllers: Vec<(Kind, UnboundedSender<Key>)>,
    /// By resource.
    followed: HashMap<Key, Vec<Key>>,
    /// The same by object, so that a change costs no more in a large cluster.
    followers: HashMap<Key, HashSet<Key>>,
}

impl Triggers {
    pub fn subscribe(&self, kind: Kind) -> UnboundedReceiver<Key> {
        let (sender, receiver) = unbounded();
        self.lock().controllers.push((kind, sender));
        receiver
    }

    /// Replaces all that `resource` followed before.
    pub fn follow(&self, resource: &Key, objects: Vec<Key>) {
        let state = &mut *self.lock();
        for object in state.followed.remove(resource).into_iter().flatten() {
            if let Entry::Occupied(mut followers) = state.followers.entry(object) {
                followers.get_mut().remove(resource);
                if followers.get().is_empty() {
                    followers.remove();
                }
            }
        }
        for object in &objects {
            state.followers.entry(object.clone()).or_default().insert(resource.clone());
        }
        state.followed.extend((!objects.is_empty()).then(|| (resource.clone(), objects)));
    }

    pub fn changed(&self, object: &Key) {
        let (state, all) = (self.lock(), every(object.kind.clone()));
        let followers = [object, &all].into_iter().filter_map(|key| state.followers.get(key));
        followers.flatten().for_each(|resource| state.wake(resource));
    }

    pub fn wake(&self, resource: &Key) {
        self.lock().wake(resource);
    }

    /// Does not return.
    pub async fn watch(&self, management: &Cluster) {
        let own = MADE_BY_BERTH.iter().map(|kind| (kind, made_by_berth()));
        let all = MADE_BY_ANYONE.iter().map(|kind| (kind, watcher::Config::default()));
        join_all(own.chain(all).map(|(kind, config)| {
            stubs(management, kind, config).touched_objects().for_each(move |stub| async move {
                let Ok(stub) = stub else { return };
                self.changed(&key_of(kind, &stub));
                owner_of(&stub).inspect(|owner| self.wake(owner));
            })
        }))
        .await;
    }

    /// For a kind whose status changes often and tells Berth nothing. Does not return.
    pub async fn watch_specs(&self, management: &Cluster, kind: Kind) {
        let kind = &kind;
        let (mut events, mut generations) = (stubs(management, kind, watcher::Config::default()), HashMap::new());
        while let Some(event) = events.next().await {
            let (key, generation) = match event {
                Ok(Event::Apply(it) | Event::InitApply(it)) => (key_of(kind, &it), Some(it.metadata.generation)),
                Ok(Event::Delete(it)) => (key_of(kind, &it), None),
                _ => continue,
            };
            let before = generations.remove(&key);
            if before != generation {
                self.changed(&key);
            }
            generations.extend(generation.map(|generation| (key, generation)));
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn wake(&self, resource: &Key) {
        for (_, controller) in self.controllers.iter().filter(|(kind, _)| *kind == resource.kind) {
            // It is gone only while the process is ending.
            let _ = controller.unbounded_send(resource.clone());
        }
    }
}

/// Stands for all objects of a kind that has no namespace, for resources that follow them.
pub fn every(kind: Kind) -> Key {
    Key::new(kind, "", "")
}

/// Not by `managed-by`, which Helm overwrites on the gateway's Service.
pub fn made_by_berth() -> watcher::Config {
    watcher::Config::default().labels(SET_LABEL)
}

/// Starts again after any failure, with growing pauses.
pub fn stubs(
    cluster: &Cluster,
    kind: &Kind,
    config: watcher::Config,
) -> BoxStream<'static, watcher::Result<Event<Stub>>> {
    let (api, plural) = (Api::<Stub>::all_with(cluster.client.clone(), &api_resource(kind)), kind.plural.clone());
    let slim = |stub: &mut Stub| {
        stub.metadata.managed_fields = None;
        stub.annotations_mut().retain(|name, _| name == OWNER_ANNOTATION);
    };
    let events = watcher(api, config.page_size(100)).default_backoff().modify(slim);
    events.inspect_err(move |error| tracing::info!(%error, "cannot watch {plural}")).boxed()
}

pub fn api_resource(kind: &Kind) -> ApiResource {
    ApiResource {
        group: kind.group().to_owned(),
        version: kind.api_version.rsplit('/').next().unwrap_or_default().to_owned(),
        api_version: kind.api_version.to_string(),
        kind: kind.name.to_string(),
        plural: kind.plural.to_string(),
    }
}

pub fn key_of(kind: &Kind, stub: &Stub) -> Key {
    Key::new(kind.clone(), &stub.namespace().unwrap_or_default(), stub.name_any())
}

fn owner_of(stub: &Stub) -> Option<Key> {
    let kind = match stub.labels().get(SET_LABEL)?.split_once('.')?.0 {
        berth_plan::tenant::ROLE | berth_plan::load_balancers::ROLE => kind::TENANT_CLUSTER,
        berth_plan::pool::ROLE => kind::WORKER_POOL,
        berth_plan::join_token::ROLE => kind::JOIN_TOKEN,
        berth_plan::policy::ROLE => kind::TENANT_POLICY,
        berth_plan::operation::ROLE | berth_plan::operation::agent::ROLE => kind::OPERATION,
        berth_plan::backup::ROLE => kind::BACKUP,
        _ => return None,
    };
    Some(Key::new(kind, &stub.namespace()?, stub.annotations().get(OWNER_ANNOTATION)?))
}
