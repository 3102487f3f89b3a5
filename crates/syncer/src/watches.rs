//! Fills the caches, and queues the items that each change concerns.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use berth_api::shared::workloads::{OBJECTS_OWNER, OPEN_POLICY, PODS_OWNER};
use berth_kube::watch::{self, Config, Event, Metadata};
use berth_plan::objects::{Kind, has_ended, items, kind, name, text};
use futures::StreamExt;
use futures::future::join_all;
use kube::core::{ApiResource, DynamicObject, DynamicResourceScope};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::cache::{Place, lock, place};
use crate::item::namespace;
use crate::sync::setup::WEBHOOKS;
use crate::{Item, Syncer, What, translate};

/// Short and even, since every pod of the tenant waits meanwhile.
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// For a kind that the tenant gets only with an upgrade.
const UNSERVED_PAUSE: Duration = Duration::from_mins(1);
const PAGE: u32 = 50;
const NOT_FROM_SELECTORS: &str = "endpointslice.kubernetes.io/managed-by!=endpointslice-controller.k8s.io";

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Tenant,
    Management,
}

/// Returns once all is listed.
pub async fn follow_management(syncer: &Arc<Syncer>) {
    let whole = [kind::CLAIM, kind::NETWORK_POLICY, kind::POD, kind::SERVICE].map(|kind| (kind, Config::default()));
    let slices = (kind::ENDPOINT_SLICE, Config::default().labels(NOT_FROM_SELECTORS));
    let outlines = [kind::CONFIG_MAP, kind::DISRUPTION_BUDGET, kind::SECRET].map(|kind| (kind, Config::default()));
    follow_all(syncer, Side::Management, whole.into(), outlines.into_iter().chain([slices]).collect()).await;
}

/// The same.
pub async fn follow_tenant(syncer: &Arc<Syncer>) {
    let whole = [kind::CLAIM, kind::DISRUPTION_BUDGET, kind::NETWORK_POLICY, kind::POD, kind::SERVICE, kind::VOLUME];
    let mut whole = Vec::from(whole.map(|kind| (kind, Config::default())));
    whole.push((kind::TRUST_BUNDLE, Config::default()));
    whole.push((kind::NODE, Config::default().labels(&syncer.config.nodes)));
    whole.push((kind::ENDPOINT_SLICE, Config::default().labels(NOT_FROM_SELECTORS)));
    let mut outlines =
        Vec::from([kind::CONFIG_MAP, kind::NAMESPACE, kind::SECRET].map(|kind| (kind, Config::default())));
    outlines.extend([kind::MUTATING_WEBHOOKS, kind::VALIDATING_WEBHOOKS].map(|kind| (kind, watch::named(WEBHOOKS))));
    follow_all(syncer, Side::Tenant, whole, outlines).await;
    syncer.queue.add([What::Setup.at("", ""), translate::dns::service()]);
    syncer.queue.add(crate::sync::files::pull_secrets(syncer));
}

/// Of `outlines`, only the metadata is fetched.
async fn follow_all(syncer: &Arc<Syncer>, side: Side, whole: Vec<(Kind, Config)>, outlines: Vec<(Kind, Config)>) {
    let whole = whole.into_iter().map(|(kind, config)| follow::<DynamicObject>(syncer.clone(), side, kind, config));
    let outlines = outlines.into_iter().map(|(kind, config)| follow::<Metadata>(syncer.clone(), side, kind, config));
    join_all(whole.chain(outlines)).await;
}

/// The receiver hears when the first list is done.
fn follow<K>(syncer: Arc<Syncer>, side: Side, kind: Kind, config: Config) -> oneshot::Receiver<()>
where
    K: kube::Resource<DynamicType = ApiResource, Scope = DynamicResourceScope>,
    K: Clone + Debug + DeserializeOwned + Serialize + Send + 'static,
{
    let (listed, receiver) = oneshot::channel();
    tokio::spawn(async move {
        let (cluster, cache, namespace) = match side {
            Side::Tenant => (&syncer.tenant, &syncer.inside, None),
            Side::Management => (&syncer.management, &syncer.outside, Some(&*syncer.config.namespace)),
        };
        let mut events = watch::events_in::<K>(&cluster.client, &kind, namespace, config.page_size(PAGE));
        let (mut listed, mut unseen, mut last_error) = (Some(listed), BTreeSet::new(), String::new());
        let note = |place: Place, new: Option<Value>| {
            let old = cache.set(&kind, place, new.as_ref());
            let concerned = if side == Side::Tenant { in_tenant } else { in_management };
            syncer.queue.add(concerned(&syncer, &kind, old.as_ref(), new.as_ref()));
        };
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => unseen = cache.places(&kind, None).into_iter().collect(),
                Ok(Event::Apply(object) | Event::InitApply(object)) => {
                    let object = trimmed(object, side, &kind);
                    unseen.remove(&place(&object));
                    note(place(&object), Some(object));
                }
                Ok(Event::Delete(object)) => note(place(&trimmed(object, side, &kind)), None),
                Ok(Event::InitDone) => {
                    for place in std::mem::take(&mut unseen) {
                        note(place, None);
                    }
                    listed.take().map(|listed| listed.send(()));
                }
                Err(error) if kind == kind::TRUST_BUNDLE && watch::is_unserved(&error) => {
                    listed.take().map(|listed| listed.send(()));
                    tokio::time::sleep(UNSERVED_PAUSE).await;
                }
                Err(error) => {
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        tracing::warn!("cannot watch {}: {error}", kind.plural);
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    });
    receiver
}

fn trimmed<K: kube::Resource + Serialize>(mut object: K, side: Side, kind: &Kind) -> Value {
    object.meta_mut().managed_fields = None;
    // kubectl keeps a whole copy in one.
    if side == Side::Tenant && [kind::CONFIG_MAP, kind::SECRET].contains(kind) {
        object.meta_mut().annotations = None;
    }
    let mut object = json!(object);
    // The items of a list have none, and a write needs them.
    (object["apiVersion"], object["kind"]) = (json!(kind.api_version), json!(kind.name));
    object
}

fn in_tenant(syncer: &Syncer, kind: &Kind, old: Option<&Value>, new: Option<&Value>) -> Vec<Item> {
    let Some(object) = new.or(old) else { return Vec::new() };
    let (own, all) = (|what: What| vec![what.of(object)], |what| syncer.items(what, None));
    let beside = |what| syncer.items(what, Some(namespace(object)));
    let has_come_or_gone = old.is_none() || new.is_none();
    let lists = match &*kind.name {
        "Pod" => vec![own(What::Pod), note_uses(syncer, &What::Pod.of(object), old, new)],
        "Node" if has_come_or_gone => vec![own(What::Node), vec![What::Setup.at("", "")], all(What::Pod)],
        "Node" => vec![own(What::Node)],
        "Service" => vec![own(What::Service), vec![What::ServiceLinks.at(namespace(object), "")]],
        "NetworkPolicy" => vec![own(What::NetworkPolicy), beside(What::Pod)],
        "Namespace" => vec![all(What::NetworkPolicy)],
        "ClusterTrustBundle" => vec![all(What::Pod)],
        "ConfigMap" => vec![own(What::ConfigMap)],
        "Secret" => vec![own(What::Secret)],
        "PersistentVolume" => vec![own(What::Volume)],
        "PersistentVolumeClaim" => vec![own(What::Claim)],
        "EndpointSlice" => vec![own(What::EndpointSlice)],
        "PodDisruptionBudget" => vec![own(What::DisruptionBudget)],
        _ => vec![vec![What::Setup.at("", "")]],
    };
    lists.concat()
}

/// Returns what the pod has begun or ceased to use.
fn note_uses(syncer: &Syncer, pod: &Item, old: Option<&Value>, new: Option<&Value>) -> Vec<Item> {
    let of = |pod: Option<&Value>| pod.filter(|it| !has_ended(it)).map(translate::files::used_by).unwrap_or_default();
    let (old, new, mut uses) = (of(old), of(new), lock(&syncer.uses));
    uses.extend(new.difference(&old).map(|used| (used.clone(), pod.clone())));
    for used in old.difference(&new) {
        uses.remove(&(used.clone(), pod.clone()));
    }
    old.symmetric_difference(&new).cloned().collect()
}

fn in_management(syncer: &Syncer, kind: &Kind, old: Option<&Value>, new: Option<&Value>) -> Vec<Item> {
    let Some(object) = new.or(old) else { return Vec::new() };
    let all = |what| syncer.items(what, None);
    syncer.room.note(syncer.key(kind.clone(), name(object)), new);
    match (Item::behind(object), name(object)) {
        (Some(item), _) if [kind::POD, kind::SERVICE].contains(kind) => {
            let (found, mut known) = (new.map(addresses).unwrap_or_default(), lock(&syncer.addresses));
            let before = if found.is_empty() { known.remove(&item) } else { known.insert(item.clone(), found.clone()) };
            let links = (*kind == kind::SERVICE).then(|| What::ServiceLinks.at(&item.namespace, ""));
            let slices = if before.unwrap_or_default() == found { Vec::new() } else { all(What::EndpointSlice) };
            [item].into_iter().chain(links).chain(slices).collect()
        }
        (Some(item), _) => vec![item],
        (None, name) if *kind == kind::CLAIM => vec![What::Volume.at("", name.split('.').next().unwrap_or_default())],
        (None, PODS_OWNER | OBJECTS_OWNER) => all(What::Pod),
        (None, name) if name.starts_with(OPEN_POLICY) => all(What::NetworkPolicy),
        (None, _) => Vec::new(),
    }
}

/// Of a pod that has not ended, or of a Service.
fn addresses(object: &Value) -> Vec<std::net::IpAddr> {
    let of_pod = items(&object["status"]["podIPs"]).iter().map(|it| &it["ip"]).filter(|_| !has_ended(object));
    of_pod.chain(items(&object["spec"]["clusterIPs"])).filter_map(|it| text(it).parse().ok()).collect()
}
