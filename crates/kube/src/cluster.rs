//! Reads and writes objects of any kind, in any cluster, with a deadline on every request.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use berth_api::names::BERTH;
use berth_plan::objects::{Inventory, Key, Kind, Object, Set, Typed, name, text};
use berth_plan::reconcile::Deletion;
use futures::future::try_join_all;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{Method, Request};
use kube::Client;
use kube::core::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use url::Url;

use crate::cache::Cache;
use crate::transport::TooLarge;
use crate::{Error, Result};

const DEADLINE: Duration = Duration::from_secs(15);
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(200)];
const QUICK_FAILURE: Duration = Duration::from_secs(2);
const PAGE: usize = 100;
const MOST_PAGES: usize = 200;
const MOST_FROM_A_TENANT: usize = 500;
const JSON: &str = "application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    /// How many objects [`Self::list`] may hold at once.
    most_listed: usize,
    /// By uid, the version at which an object was last left by an apply that does not look like it took.
    pub(crate) settled: Arc<Mutex<HashMap<String, String>>>,
    cache: Option<Arc<Cache>>,
}

/// Which objects of a kind to list.
#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    pub namespace: Option<&'a str>,
    pub labels: &'a str,
    pub fields: &'a str,
    pub only_metadata: bool,
}

impl<'a> Query<'a> {
    pub fn within(namespace: &'a str) -> Self {
        Self { namespace: Some(namespace), ..Self::default() }
    }

    pub fn labels(self, labels: &'a str) -> Self {
        Self { labels, ..self }
    }

    pub fn fields(self, fields: &'a str) -> Self {
        Self { fields, ..self }
    }
}

#[derive(Deserialize)]
struct Page {
    items: Option<Vec<Value>>,
    metadata: Value,
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        Self { client, most_listed: usize::MAX, settled: Arc::default(), cache: None }
    }

    /// What it writes is in `cache` at once, so that no later read is older than that.
    pub fn writing_through(self, cache: Arc<Cache>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// For a tenant, whose admin can put Berth's labels on any number of objects.
    pub fn untrusted(client: Client) -> Self {
        Self { most_listed: MOST_FROM_A_TENANT, ..Self::new(client) }
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Value>> {
        absent_if_missing(self.send(Call::on(key, Method::GET, "read")).await)
    }

    pub async fn get_as<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.get(key).await?.map(|found| parse(found, &key.to_string())).transpose()
    }

    pub async fn find<K: Typed>(&self, key: &Key) -> Result<Option<K>> {
        self.get_as(key).await
    }

    pub async fn all<K: Typed>(&self, query: Query<'_>) -> Result<Vec<K>> {
        self.list_as(&K::KIND, query).await
    }

    /// The members of the set that exist.
    pub async fn inventory(&self, set: &Set) -> Result<Inventory> {
        let selector = set.selector();
        let query = Query { namespace: set.namespace.as_deref(), labels: &selector, ..Query::default() };
        let lists: Vec<_> = set.kinds.iter().map(|kind| self.list(kind, query)).collect();
        Ok(members(set, set.kinds.iter().zip(try_join_all(lists).await?)))
    }

    pub async fn list(&self, kind: &Kind, query: Query<'_>) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        self.each_up_to(self.most_listed, kind, query, |item| all.push(item)).await?;
        Ok(all)
    }

    pub async fn list_as<T: DeserializeOwned>(&self, kind: &Kind, query: Query<'_>) -> Result<Vec<T>> {
        self.list(kind, query).await?.into_iter().map(|found| parse(found, &kind.plural)).collect()
    }

    /// Of every namespace. It fetches only metadata, so large objects do not run into the limit on an answer's size.
    pub async fn keys(&self, kind: &Kind) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        self.each(kind, Query { only_metadata: true, ..Query::default() }, |item| keys.push(key_of(kind, &item)))
            .await?;
        Ok(keys)
    }

    /// Holds one page at a time.
    pub async fn each(&self, kind: &Kind, query: Query<'_>, take: impl FnMut(Value)) -> Result<()> {
        self.each_up_to(usize::MAX, kind, query, take).await
    }

    pub async fn each_as<K: Typed>(&self, query: Query<'_>, mut take: impl FnMut(K)) -> Result<()> {
        let (kind, mut outcome) = (K::KIND, Ok(()));
        let read = |found| match parse(found, &kind.plural) {
            Ok(item) => take(item),
            Err(error) => outcome = Err(error),
        };
        self.each(&kind, query, read).await.and(outcome)
    }

    async fn each_up_to(&self, most: usize, kind: &Kind, query: Query<'_>, mut take: impl FnMut(Value)) -> Result<()> {
        let labelled = if query.labels.is_empty() { String::new() } else { format!(" labelled {}", query.labels) };
        let (action, mut resume, mut count) = (format!("list {}{labelled}", kind.plural), String::new(), 0);
        // A server may send short pages, or empty ones without end.
        for _ in 0..MOST_PAGES {
            let call = Call::new(Method::GET, action.clone(), &collection(kind, query.namespace))
                .query(&[("labelSelector", query.labels), ("fieldSelector", query.fields)])
                .query(&[("limit", &PAGE.to_string()), ("continue", &resume)]);
            let call = Call { accept: if query.only_metadata { METADATA_LIST } else { JSON }, ..call };
            let page: Page = parse(self.send(call).await?, &kind.plural)?;
            count += page.items.as_ref().map_or(0, Vec::len);
            if count > most {
                return Err(Error::OverLimit { action, what: format!("there are over {most}") });
            }
            page.items.into_iter().flatten().for_each(|item| take(with_kind(kind, item)));
            match page.metadata["continue"].as_str() {
                None | Some("") => return Ok(()),
                Some(token) => token.clone_into(&mut resume),
            }
        }
        Err(Error::OverLimit { action, what: format!("they take over {MOST_PAGES} pages of {PAGE}") })
    }

    /// As its API server reports it.
    pub async fn version(&self) -> Result<String> {
        let answer = self.send(Call::new(Method::GET, "ask for the version".into(), &["version"])).await?;
        Ok(text(&answer["gitVersion"]).to_owned())
    }

    /// The kinds that the cluster serves under `api_version`.
    pub async fn kinds(&self, api_version: &str) -> Result<Vec<Kind>> {
        let call = Call::new(Method::GET, format!("find the kinds of {api_version}"), &api_root(api_version));
        let list = absent_if_missing(self.send(call).await)?.unwrap_or_default();
        let kind = |resource: &Value| {
            Some(Kind {
                api_version: api_version.to_owned().into(),
                name: resource["kind"].as_str()?.to_owned().into(),
                plural: resource["name"].as_str().filter(|name| !name.contains('/'))?.to_owned().into(),
                namespaced: resource["namespaced"].as_bool()?,
            })
        };
        Ok(list["resources"].as_array().into_iter().flatten().filter_map(kind).collect())
    }

    pub async fn apply(&self, object: &Object) -> Result<Value> {
        self.write(&object.key, Call::on(&object.key, Method::PATCH, "apply").applying(&object.body)).await
    }

    pub async fn apply_status(&self, object: &Object) -> Result<Value> {
        let call = Call::on(&object.key, Method::PATCH, "report on").part("status");
        self.write(&object.key, call.applying(&object.body)).await
    }

    /// Fails with 409 if the object has changed since it was `read`. A status says where a tenant's data is, so a late
    /// write, as of an operator that has lost the lead, must not undo a newer one.
    pub async fn replace_status(&self, key: &Key, read: &ObjectMeta, status: &Value) -> Result<Value> {
        let metadata = json!({ "uid": read.uid, "resourceVersion": read.resource_version });
        self.apply_status(&Object::verbatim(key.clone(), json!({ "metadata": metadata, "status": status }))).await
    }

    /// Fails with 409 if it exists.
    pub async fn create(&self, object: &Object) -> Result<Value> {
        self.write(&object.key, Call::creating(object)).await
    }

    /// Whether its own user may do what these `resourceAttributes` say.
    pub async fn may(&self, attributes: &Value) -> Result<bool> {
        let review = json!({ "spec": { "resourceAttributes": attributes } });
        let kind = berth_plan::objects::kind::OWN_ACCESS_REVIEW;
        Ok(self.create(&Object::global(kind, "", review)).await?["status"]["allowed"] == true)
    }

    /// Answers as [`Self::create`] would, and stores nothing.
    pub async fn try_out(&self, object: &Object) -> Result<Value> {
        self.send(Call::creating(object).query(&[("dryRun", "All")])).await
    }

    /// A JSON merge patch. With a `resourceVersion` in it, it fails with 409 if the object has changed.
    pub async fn patch(&self, key: &Key, patch: &Value) -> Result<Value> {
        self.write(key, Call::on(key, Method::PATCH, "change").body("application/merge-patch+json", patch)).await
    }

    /// The same for the status.
    /// The API server stores an object again, though nothing in it changes, if it is not under the newest key.
    pub async fn rewrite_secrets(&self) -> Result<()> {
        for key in self.keys(&berth_plan::objects::kind::SECRET).await? {
            match self.patch(&key, &json!({})).await {
                Err(error) if !error.has_code(404) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    pub async fn patch_status(&self, key: &Key, patch: &Value) -> Result<Value> {
        let call = Call::on(key, Method::PATCH, "report on").part("status");
        self.write(key, call.body("application/merge-patch+json", patch)).await
    }

    /// With a `resourceVersion` in `body`, it fails with 409 if the object has changed.
    pub async fn replace(&self, key: &Key, body: &Value) -> Result<Value> {
        self.write(key, Call::on(key, Method::PUT, "replace").body(JSON, body)).await
    }

    /// Sends `body` to a subresource.
    pub async fn send_to(&self, key: &Key, method: Method, subresource: &str, body: &Value) -> Result<Value> {
        self.send(Call::on(key, method, &format!("request the {subresource} of")).part(subresource).body(JSON, body))
            .await
    }

    /// Deletes the very object that was `found`, if it is still there.
    pub async fn delete(&self, key: &Key, found: &Value) -> Result<()> {
        self.delete_as(key, &Deletion::of(found)).await
    }

    pub async fn delete_as(&self, key: &Key, how: &Deletion) -> Result<()> {
        let options = json!({
            "preconditions": { "uid": how.uid, "resourceVersion": how.resource_version },
            "propagationPolicy": if how.orphans_pods { "Orphan" } else { "Background" },
            "gracePeriodSeconds": how.grace_seconds,
        });
        match self.send(Call::on(key, Method::DELETE, "delete").body(JSON, &options)).await {
            Err(error) if error.has_code(404) || (error.has_code(409) && how.resource_version.is_none()) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn write(&self, key: &Key, call: Call) -> Result<Value> {
        let written = self.send(call).await?;
        self.cache.as_ref().inspect(|cache| cache.note_write(&key.kind, &written));
        Ok(written)
    }

    /// A read is repeated at once if it met a server that was just stopping, so that a rollout is not taken for a fault.
    async fn send(&self, call: Call) -> Result<Value> {
        let began = Instant::now();
        for pause in PAUSES.into_iter().filter(|_| call.method == Method::GET) {
            match self.send_once(call.clone()).await {
                Err(error @ Error::OverLimit { .. }) => return Err(error),
                Err(error) if error.status().is_none_or(|it| it.code == 429) && began.elapsed() < QUICK_FAILURE => {
                    tokio::time::sleep(pause).await;
                }
                outcome => return outcome,
            }
        }
        self.send_once(call).await
    }

    async fn send_once(&self, call: Call) -> Result<Value> {
        let Call { method, action, url, accept, content_type, body } = call;
        let unanswered = |why: String| Error::Unanswered { action: action.clone(), why };
        let request = Request::builder().header(ACCEPT, accept).method(method).uri(&url[url::Position::BeforePath..]);
        let request =
            request.header(CONTENT_TYPE, content_type).body(body).map_err(|why| unanswered(why.to_string()))?;
        match tokio::time::timeout(DEADLINE, self.client.request(request)).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(Error::Refused { action, status }),
            Ok(Err(error)) => Err(match anyhow::Error::from(error).root_cause() {
                cause if cause.is::<TooLarge>() => Error::OverLimit { action, what: cause.to_string() },
                cause => unanswered(cause.to_string()),
            }),
            Err(_) => Err(unanswered(format!("no answer in {} s", DEADLINE.as_secs()))),
        }
    }
}

/// One request. Its URL is built from segments and pairs, so any name stays a name.
#[derive(Clone)]
struct Call {
    method: Method,
    action: String,
    url: Url,
    accept: &'static str,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Call {
    fn new(method: Method, action: String, segments: &[&str]) -> Self {
        let url = Url::parse("https://cluster").expect("a constant URL");
        let call = Self { method, action, url, accept: JSON, content_type: JSON, body: Vec::new() };
        segments.iter().fold(call, |call, segment| call.part(segment))
    }

    fn on(key: &Key, method: Method, verb: &str) -> Self {
        // These would be dropped from the path, and the request would then be about every object of the kind.
        let name = if matches!(&*key.name, "" | "." | "..") { "%" } else { &key.name };
        Self::new(method, format!("{verb} {key}"), &collection(&key.kind, key.namespace.as_deref())).part(name)
    }

    fn creating(Object { key, body, .. }: &Object) -> Self {
        let call = Self::new(Method::POST, format!("create {key}"), &collection(&key.kind, key.namespace.as_deref()));
        call.query(&[("fieldValidation", "Strict")]).body(JSON, body)
    }

    fn part(mut self, segment: &str) -> Self {
        if let Ok(mut path) = self.url.path_segments_mut() {
            path.push(segment);
        }
        self
    }

    fn query(mut self, pairs: &[(&str, &str)]) -> Self {
        self.url.query_pairs_mut().extend_pairs(pairs.iter().filter(|(_, value)| !value.is_empty()));
        self
    }

    fn body(self, content_type: &'static str, body: &Value) -> Self {
        Self { content_type, body: body.to_string().into_bytes(), ..self }.query(&[("fieldManager", BERTH)])
    }

    fn applying(self, body: &Value) -> Self {
        self.body("application/apply-patch+yaml", body).query(&[("force", "true"), ("fieldValidation", "Strict")])
    }
}

fn api_root(api_version: &str) -> Vec<&str> {
    match api_version.split_once('/') {
        Some((group, version)) => vec!["apis", group, version],
        None => vec!["api", api_version],
    }
}

fn collection<'a>(kind: &'a Kind, namespace: Option<&'a str>) -> Vec<&'a str> {
    let mut path = api_root(&kind.api_version);
    path.extend(namespace.filter(|_| kind.namespaced).into_iter().flat_map(|namespace| ["namespaces", namespace]));
    path.push(&kind.plural);
    path
}

fn absent_if_missing(answer: Result<Value>) -> Result<Option<Value>> {
    match answer {
        Err(error) if error.has_code(404) => Ok(None),
        answer => answer.map(Some),
    }
}

/// Items of a list come without these.
pub(crate) fn with_kind(kind: &Kind, mut item: Value) -> Value {
    if let Some(fields) = item.as_object_mut() {
        fields.insert("apiVersion".into(), json!(kind.api_version));
        fields.insert("kind".into(), json!(kind.name));
    }
    item
}

pub(crate) fn key_of(kind: &Kind, found: &Value) -> Key {
    Key::new(kind.clone(), text(&found["metadata"]["namespace"]), name(found))
}

pub(crate) fn members<'a>(set: &Set, lists: impl Iterator<Item = (&'a Kind, Vec<Value>)>) -> Inventory {
    let all = lists.flat_map(|(kind, list)| list.into_iter().map(move |found| (key_of(kind, &found), found)));
    Inventory(all.filter(|(_, found)| set.recognises(found)).collect())
}

pub(crate) fn parse<T: DeserializeOwned>(found: Value, what: &str) -> Result<T> {
    serde_json::from_value(found)
        .map_err(|why| Error::Unanswered { action: format!("read {what}"), why: why.to_string() })
}

#[cfg(test)]
mod tests {
    use berth_plan::objects::kind;

    use super::*;

    #[test]
    fn a_name_cannot_change_the_request() {
        let path = |name| Call::on(&Key::new(kind::ROLE, "n", name), Method::GET, "read").url.path().to_owned();
        let roles = "/apis/rbac.authorization.k8s.io/v1/namespaces/n/roles";
        assert_eq!(path("a/../b?c#d"), format!("{roles}/a%2F..%2Fb%3Fc%23d"));
        assert_eq!(path(".."), format!("{roles}/%25"));
    }
}
