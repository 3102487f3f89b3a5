//! What the syncer needs in the tenant: the management cluster's Service ranges, its webhooks, storage classes and the
//! metrics API.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use berth_api::names::digest;
use berth_api::roles::port;
use berth_api::shared::{SYNCER_ADDRESS, SYNCER_USER};
use berth_kube::Query;
use berth_plan::inside::admission::OPERATOR_USER;
use berth_plan::inside::{SYSTEM, metrics};
use berth_plan::objects::{Key, Kind, Object, items, kind, merged};
use berth_plan::pool::volumes::{CLASS, named_class};
use berth_plan::render::secret::encode;
use berth_plan::shared::syncer::METRICS_SERVICE;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::Next;
use crate::item::uid;
use crate::serve::{admission, usage};
use crate::{Syncer, What};

pub const WEBHOOKS: &str = "berth-shared-workers";
/// For what no watch tells of.
const RESYNC: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(200);

pub async fn keep(syncer: &Syncer) -> Result<Next> {
    // It comes with the addons.
    let Some(owner) = syncer.tenant.get(&Key::new(kind::CLUSTER_ROLE, "", SYNCER_USER)).await? else {
        return Ok(Some(POLL));
    };
    let role = kind::CLUSTER_ROLE;
    let owner = json!({ "apiVersion": role.api_version, "kind": role.name, "name": SYNCER_USER, "uid": uid(&owner) });
    let apply_all = async |objects: Vec<Object>| {
        let adopt = |it: Object| {
            Object::verbatim(it.key, merged(it.body, json!({ "metadata": { "ownerReferences": [owner] } })))
        };
        try_join_all(objects.into_iter().map(adopt).map(async |object| syncer.tenant.apply(&object).await)).await
    };
    let range = |range: &ipnet::IpNet| {
        let name = format!("berth-{}", digest(&range.to_string(), 8));
        Object::global(kind::SERVICE_CIDR, name, json!({ "spec": { "cidrs": [range] } }))
    };
    apply_all(syncer.config.service_ranges.iter().map(range).collect()).await?;

    // The API server reaches the syncer through a Node's agent.
    let has_nodes = !syncer.inside.places(&kind::NODE, None).is_empty();
    let (webhooks, classes) = (webhooks(syncer), syncer.tenant.all(Query::default()).await?);
    for object in webhooks.iter().filter(|_| !has_nodes) {
        remove(syncer, &object.key, &owner).await?;
    }
    apply_all(webhooks.into_iter().filter(|_| has_nodes).collect()).await?;
    let names = [CLASS].into_iter().chain(syncer.config.workers.extra_storage_classes.iter().map(|it| &**it));
    for class in names.filter_map(|name| named_class(name, &classes)) {
        syncer.tenant.create(&class).await?;
    }
    if !syncer.is_set_up.swap(true, Ordering::Relaxed) {
        syncer.queue.add(syncer.items(What::Service, None));
    }

    // An API that is registered and does not answer holds up the deletion of every namespace.
    let is_served = has_nodes && syncer.config.serves_metrics && usage::measured(syncer).await.is_ok();
    let registered = syncer.tenant.get(&metrics::api_key()).await?;
    if is_served && registered.is_none_or(|it| is_owned(&it, &owner)) {
        apply_all(metrics_api(syncer).into()).await?;
    } else {
        remove(syncer, &metrics::api_key(), &owner).await?;
    }
    Ok(Some(RESYNC))
}

fn is_owned(found: &Value, owner: &Value) -> bool {
    items(&found["metadata"]["ownerReferences"]).contains(owner)
}

async fn remove(syncer: &Syncer, key: &Key, owner: &Value) -> Result<()> {
    match syncer.tenant.get(key).await?.filter(|it| is_owned(it, owner)) {
        Some(found) => Ok(syncer.tenant.delete(key, &found).await?),
        None => Ok(()),
    }
}

/// They only tell users at once. What gets past them is refused by the syncer all the same.
fn webhooks(syncer: &Syncer) -> [Object; 2] {
    let rule = |group: &str, resources: &[&str], operations: &[&str]| json!({ "apiGroups": [group], "apiVersions": ["v1"], "resources": resources, "operations": operations });
    let writes = ["CREATE", "UPDATE"];
    let checked = json!([
        rule("", &["persistentvolumeclaims", "persistentvolumes", "pods"], &["CREATE"]),
        rule("", &["endpoints", "pods/ephemeralcontainers", "replicationcontrollers", "services"], &writes),
        rule("apps", &["daemonsets", "deployments", "replicasets", "statefulsets"], &writes),
        rule("batch", &["cronjobs", "jobs"], &writes),
        rule(kind::ENDPOINT_SLICE.group(), &["endpointslices"], &writes),
    ]);
    let webhook = |kind: Kind, path: &str, rules: Value, exempt: &[&str]| {
        // What controllers make comes from what was checked, and must be made also while the syncer is away.
        let user = "request.userInfo.?username.orValue('')";
        let by_others = format!(
            "!({user} in {}) && !{user}.matches('^system:serviceaccount:{SYSTEM}:(.*-controller|generic-garbage-collector)$')",
            json!([&[SYNCER_USER, "system:apiserver"], exempt].concat())
        );
        let webhook = json!({
            "name": "shared-workers.berth.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            // The longest that is allowed, since an address takes a write to the management cluster.
            "timeoutSeconds": 30,
            "clientConfig": { "url": format!("https://{SYNCER_ADDRESS}:{}{path}", port::KUBELET), "caBundle": encode(&syncer.ca) },
            "matchConditions": [{ "name": "not-by-the-system", "expression": by_others }],
            "rules": rules,
        });
        Object::global(kind, WEBHOOKS, json!({ "webhooks": [webhook] }))
    };
    [
        webhook(kind::MUTATING_WEBHOOKS, admission::ADDRESS_PATH, json!([rule("", &["services"], &writes)]), &[]),
        webhook(kind::VALIDATING_WEBHOOKS, admission::CHECK_PATH, checked, &[OPERATOR_USER]),
    ]
}

fn metrics_api(syncer: &Syncer) -> [Object; 4] {
    let ports = json!([{ "name": "https", "port": port::KUBELET, "protocol": "TCP" }]);
    let endpoints = json!({ "subsets": [{ "addresses": [{ "ip": SYNCER_ADDRESS }], "ports": ports }] });
    let mut api = metrics::api(METRICS_SERVICE, port::KUBELET);
    api.body["spec"]["caBundle"] = encode(&syncer.ca).into();
    [
        Object::new(kind::SERVICE, SYSTEM, METRICS_SERVICE, json!({ "spec": { "clusterIP": "None", "ports": ports } })),
        Object::new(kind::ENDPOINTS, SYSTEM, METRICS_SERVICE, endpoints),
        metrics::viewers_role(),
        api,
    ]
}
