//! Which change calls for a round of which resource.
//!
//! An object that Berth made names its owner. For any other object, a resource says that it follows it.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_api::names::{BERTH, MANAGED_BY_LABEL, OWNER_ANNOTATION, SET_LABEL};
use berth_plan::objects::{Key, Kind, kind};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::core::{ApiResource, DynamicObject, PartialObjectMeta};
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
    followed: HashMap<Key, Vec<Key>>,
}

impl Triggers {
    pub fn subscribe(&self, kind: Kind) -> UnboundedReceiver<Key> {
        let (sender, receiver) = unbounded();
        self.lock().controllers.push((kind, sender));
        receiver
    }

    /// Replaces all that `resource` followed before.
    pub fn follow(&self, resource: &Key, objects: Vec<Key>) {
        let followed = &mut self.lock().followed;
        if objects.is_empty() {
            followed.remove(resource);
        } else {
            followed.insert(resource.clone(), objects);
        }
    }

    pub fn changed(&self, object: &Key) {
        let state = self.lock();
        state
            .followed
            .iter()
            .filter(|(_, objects)| {
                objects.iter().any(|it| it == object || (it.name.is_empty() && it.kind == object.kind))
            })
            .for_each(|(resource, _)| state.wake(resource));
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

pub fn made_by_berth() -> watcher::Config {
    watcher::Config::default().labels(&format!("{MANAGED_BY_LABEL}={BERTH}"))
}

/// Starts again after any failure, with growing pauses.
pub fn stubs(
    cluster: &Cluster,
    kind: &Kind,
    config: watcher::Config,
) -> BoxStream<'static, watcher::Result<watcher::Event<Stub>>> {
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
